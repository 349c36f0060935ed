"""Named ways to choose the next move. Each is a function of the stored attempts, so a search resumes anywhere."""

import math
import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from kernelwright.core.attempts import Attempt
from kernelwright.search.llm import archive
from kernelwright.search.llm.tree import GAIN, Tree

MOST_REPAIRS = 3
STALL_TRIALS = 16
NEAR_ROOFLINE = (0.95, 1.15)
"""Further past the floor than this, the floor's assumptions do not hold: the data stay in a cache, say."""
TRIALS_AT_ROOFLINE = 4
"""What a model gets when the kernel that it starts from is near the roofline already."""
EXPLORATION = 0.4
FRESH_START_VALUE = 0.6
"""What writing anew is expected to reach, as a share of the best."""
CROSSOVER_SHARE = 0.3


@dataclass(frozen=True)
class Move:
    """What to ask the model for. `judge` and `plan` first ask for advice, and then for code."""

    kind: Literal["write", "improve", "judge", "plan", "mutate", "crossover"]
    parent: Attempt | None = None
    relatives: tuple[Attempt, ...] = ()
    direction: str = ""


@dataclass(frozen=True)
class Position:
    tree: Tree
    under_way: Sequence[Move]
    too_long: Collection[int]
    """Attempts that do not fit the model's context window."""
    chance: random.Random

    @property
    def turn(self) -> int:
        return len(self.tree.written) + len(self.under_way)

    @property
    def ranking(self) -> list[Attempt]:
        return [each for each in self.tree.ranking() if each.number not in self.too_long]

    def visits(self, attempt: Attempt | None) -> int:
        """Moves from it, or fresh starts. Those under way count, so that parallel moves spread out."""
        made = self.tree.children(attempt) if attempt else [each for each in self.tree.written if not each.parents]
        return len(made) + sum(move.parent == attempt for move in self.under_way)

    def opening(self) -> Move:
        """From the user's kernel if there is one, and otherwise from nothing."""
        given = [each for each in self.tree if each.origin == "user" and each.number not in self.too_long]
        return Move("improve", given[0]) if given else Move("write")

    def to_repair(self) -> Attempt | None:
        """The latest rejected attempt that nobody has made a real try at mending."""
        for each in reversed(list(self.tree)):
            failed = each.verdict and each.verdict.verdict == "rejected" and each.code and each.origin != "tuner"
            if not failed or each.number in self.too_long:
                continue
            wasted = sum(not child.code or child.duplicate_of is not None for child in self.tree.children(each))
            if self.visits(each) == wasted and wasted + self.tree.failures_in_a_row(each) <= MOST_REPAIRS:
                return each
        return None

    def most_promising(self) -> Attempt | None:
        """By UCB1, with speed as a share of the best. None is a fresh start."""
        ranking = self.ranking

        def bound(attempt: Attempt | None) -> float:
            value = attempt.score / (ranking[0].score or 1) if attempt else FRESH_START_VALUE
            return value + EXPLORATION * math.sqrt(math.log(2 + self.turn) / (1 + self.visits(attempt)))

        return max([*ranking, None], key=bound)

    def mutation(self, parent: Attempt) -> Move:
        """Contrasted with a faster relative and a slower one, towards a neighbouring cell of the archive."""
        others = [each for each in self.ranking if each.origin != "compiler"]
        faster = [each for each in others if each.score > GAIN * parent.score]
        slower = [each for each in others if GAIN * each.score < parent.score]
        relatives = tuple(self.chance.choice(group) for group in (faster, slower) if group)
        step = archive.direction(archive.cell_of(parent.code), archive.elites(self.ranking), self.chance)
        return Move("mutate", parent, relatives, step)

    def crossover(self, parent: Attempt) -> Move:
        """With an elite from another cell. While there is none, a mutation."""
        mates = [each for cell, each in archive.elites(self.ranking).items() if cell != archive.cell_of(parent.code)]
        return Move("crossover", parent, (self._by_speed(mates),)) if mates else self.mutation(parent)

    def elite(self) -> Attempt:
        return self._by_speed(list(archive.elites(self.ranking).values()))

    def _by_speed(self, attempts: list[Attempt]) -> Attempt:
        return self.chance.choices(attempts, [each.score**2 + 1e-9 for each in attempts])[0]


def _refine(at: Position) -> Move:
    parent = at.to_repair() or next(iter(at.ranking), None)
    return Move("improve", parent) if parent else at.opening()


def _judge(at: Position) -> Move:
    parent = at.to_repair() or max(at.ranking, key=lambda each: at.tree.untuned(each).number, default=None)
    return Move("judge", parent) if parent else at.opening()


def _plan(at: Position) -> Move:
    if broken := at.to_repair():
        return Move("improve", broken)
    return Move("plan", at.ranking[0]) if at.ranking else at.opening()


def _tree(at: Position) -> Move:
    parent = at.to_repair() or at.most_promising()
    return Move("improve", parent) if parent else at.opening()


def _evolve(at: Position) -> Move:
    if broken := at.to_repair():
        return Move("improve", broken)
    if at.turn < 2 or not at.ranking:
        return at.opening()
    return (at.crossover if at.chance.random() < CROSSOVER_SHARE else at.mutation)(at.elite())


def _mixed(at: Position) -> Move:
    if broken := at.to_repair():
        return Move("improve" if at.tree.failures_in_a_row(broken) == 1 else "judge", broken)
    if not at.turn or not (parent := at.most_promising()):
        return at.opening()
    return (Move("plan", parent), Move("judge", parent), at.mutation(parent), at.crossover(parent))[(at.turn - 1) % 4]


def reason_to_stop(tree: Tree) -> str | None:
    had_a_try = sum(not each.pending for each in tree.written) >= TRIALS_AT_ROOFLINE
    best = next(iter(tree.ranking()), None) if had_a_try else tree.best_written()
    roofline = best.verdict.roofline if best and best.verdict else None
    if roofline and roofline.bound != "launches" and NEAR_ROOFLINE[0] <= roofline.share <= NEAR_ROOFLINE[1]:
        return "near the roofline"
    record, since = 0.0, 0
    for each in tree.written:
        record, since = (each.score, 0) if each.score > GAIN * record else (record, since + (not each.pending))
    return "stalled" if since >= STALL_TRIALS else None


@dataclass(frozen=True)
class Strategy:
    choose: Callable[[Position], Move]
    independent: bool = False
    """Every prompt is the same, and shows no other kernel."""
    guided: bool = False
    """The model keeps notes on what has worked, which later prompts carry."""
    stops_early: bool = False


STRATEGIES = {
    "mixed": Strategy(_mixed, guided=True, stops_early=True),
    "sample": Strategy(Position.opening, independent=True),
    "refine": Strategy(_refine),
    "judge": Strategy(_judge),
    "plan": Strategy(_plan),
    "tree": Strategy(_tree, stops_early=True),
    "evolve": Strategy(_evolve, guided=True),
}
DEFAULT_STRATEGY = "mixed"
