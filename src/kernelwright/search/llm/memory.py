"""What outlasts one search: verified kernels to show in prompts, and which optimisations have paid."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kernelwright.core.attempts import Payoff, Precedent, speedup_over_eager
from kernelwright.core.report import Report
from kernelwright.core.verdict import Verdict
from kernelwright.search.llm.facts import Facts
from kernelwright.store import CacheStore

MEMORY_FILE = "memory.sqlite"
LONGEST_PRECEDENT = 8000
PRECEDENTS_SHOWN = 2
RECORDS_READ = 300
MENU_LENGTH = 3
OPTIMISATIONS = {
    "fuse": "join steps, so that no intermediate result goes through memory",
    "tile": "block the loops, so that data are used again from registers, shared memory or cache",
    "vectorise": "use the widest loads, stores and arithmetic that the device has",
    "pipeline": "overlap loads with arithmetic, by prefetching, unrolling or more stages",
    "reorder": "change the order of loops or the layout, so that memory is read in sequence",
    "parallelise": "split the work so that every core or multiprocessor is busy",
    "simplify": "remove arithmetic by algebra, or cut the cost of launches and allocations",
}


@dataclass(frozen=True)
class Optimisation:
    name: str
    meaning: str
    tries: int
    wins: int


class Memory:
    """For one language, one category of task and one model's server. Thread-safe."""

    def __init__(self, path: Path, task: str, language: str, facts: Facts, server: str) -> None:
        self._store, self._task, self._language, self._facts = CacheStore(path), task, language, facts
        self._server = server

    def precedent(self, code: str, verdict: Verdict) -> Precedent:
        return Precedent(
            task=self._task,
            language=self._language,
            category=self._facts.category,
            ops=self._facts.ops,
            code=code,
            score=speedup_over_eager(verdict),
            in_model=verdict.in_model,
        )

    def compiled(self, report: Report) -> list[Precedent]:
        """The compiler's kernels for this task, as many as fit."""
        code = ""
        for kernel in sorted(report.kernels, key=lambda kernel: -(kernel.time_ms or 0)):
            if kernel.language == self._language and len(code) + len(kernel.source) < LONGEST_PRECEDENT:
                code += f"{kernel.source}\n"
        return [self.precedent(code.strip(), report)] if code else []

    def keep(self, precedents: Iterable[Precedent]) -> None:
        known = {each.code for each in self._known()}
        for each in precedents:
            if each.code not in known and len(each.code) <= LONGEST_PRECEDENT:
                self._store.append_precedent(each.with_(server=self._server))

    def nearest(self) -> list[Precedent]:
        """The fastest kernel of each of the tasks that share most ops with this one."""
        ours = set(self._facts.ops)
        fastest = {each.task: each for each in sorted(self._known(), key=lambda each: each.score)}

        def nearness(each: Precedent) -> tuple[float, float]:
            return len(ours & set(each.ops)) / max(1, len(ours | set(each.ops))), each.score

        return sorted(fastest.values(), key=nearness, reverse=True)[:PRECEDENTS_SHOWN]

    def _known(self) -> list[Precedent]:
        stored = self._store.precedents(self._language, self._facts.category, RECORDS_READ)
        return [each for each in stored if each.server in (self._server, "")]

    def note_payoff(self, optimisation: str, paid: bool) -> None:
        category = self._facts.category
        self._store.append_payoff(
            Payoff(language=self._language, category=category, optimisation=optimisation, reward=paid)
        )

    def menu(self, already_tried: Iterable[str] = ()) -> list[Optimisation]:
        """The optimisations with the highest upper confidence bounds. Those tried on this very file come last."""
        payoffs = self._store.payoffs(self._language, self._facts.category, RECORDS_READ)
        options, tried = [], set(already_tried)
        for name, meaning in OPTIMISATIONS.items():
            rewards = [each.reward for each in payoffs if each.optimisation == name]
            options.append(Optimisation(name, meaning, len(rewards), round(sum(rewards))))

        def bound(each: Optimisation) -> tuple[bool, float]:
            doubt = 0.3 * math.sqrt(math.log(2 + len(payoffs)) / (1 + each.tries))
            return each.name not in tried, (each.wins + 0.5) / (each.tries + 2) + doubt

        return sorted(options, key=bound, reverse=True)[:MENU_LENGTH]
