"""Times several candidates in the same rounds. Each is watched as a lone candidate is."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy

from kernelwright.core.race import EAGER, Ratio
from kernelwright.referee.correctness.check import CorrectnessCheck
from kernelwright.referee.isolation.jobs import Binding
from kernelwright.referee.isolation.module_worker import Failure, ModuleWorker
from kernelwright.referee.timing.benchmark import CHANGED_ELEMENTS, GPU_HARNESS_S, Benchmark, wants_more
from kernelwright.referee.timing.sides import Side, interval


@dataclass(frozen=True)
class Entrant:
    name: str
    check: CorrectnessCheck
    binding: Binding


class Disqualified(Exception):
    def __init__(self, name: str, failure: Failure) -> None:
        super().__init__(name, failure)
        self.name, self.failure = name, failure


class RaceBenchmark(Benchmark):
    """The first entrant stands as the candidate. The others take their turns among the baselines."""

    def __init__(self, entrants: list[Entrant], eager: ModuleWorker) -> None:
        super().__init__(entrants[0].check, {EAGER: eager})
        self._entrants = {each.name: each for each in entrants}
        self.sides = [Side(each.name, each.check.candidate) for each in entrants]
        self.candidate = self.eager.paired_with = self.sides[0]
        self.baselines += self.sides[1:]
        self.is_in_model = False

    def run(self) -> None:
        """Raises Disqualified."""
        with self._as_candidate(self.candidate):
            super().run()

    def time_of(self, side: Side) -> float:
        """Paired with the first entrant's rounds, so that drift cancels between any two."""
        return side.seconds if side is self.sides[0] else replace(side, paired_with=self.sides[0]).seconds

    def speedup(self, side: Side, other: Side) -> Ratio:
        value = self.time_of(other) / self.time_of(side)
        low, high = interval(side, replace(other, paired_with=side))
        return Ratio(value=value, low=min(low, value), high=max(high, value))

    @contextmanager
    def _as_candidate(self, side: Side) -> Iterator[None]:
        before, entrant = (self.candidate, self.check, self.evaluation.binding), self._entrants[side.name]
        self.candidate, self.check, self.evaluation.binding = side, entrant.check, entrant.binding
        try:
            yield
        except Failure as failure:
            if failure.of_baseline or failure.killed:
                raise
            raise Disqualified(side.name, failure) from None
        finally:
            self.candidate, self.check, self.evaluation.binding = before

    def _drop(self, side: Side, failure: Failure) -> None:
        if side is self.eager:
            return super()._drop(side, failure)
        with self._as_candidate(side):
            raise failure

    def _add_graphs(self) -> None:
        """Eager PyTorch is only the yardstick here."""

    def _round(self, number: int, checked: bool, all_sides: bool) -> None:
        self._redraw(number)
        kept_row = self._random.uniform(self._least_factor, 1.0, CHANGED_ELEMENTS)
        if self.oracle.traits.reads_on_host:
            self._make_room_for(kept_row)
        sides = [*self.sides, self.eager]
        for side in (sides[index] for index in self._random.permutation(len(sides))):
            self._take_turn(side, kept_row, checked)

    def _take_turn(self, side: Side, kept_row: numpy.ndarray, checked: bool) -> None:
        if side is self.eager:
            try:
                self._turn(side, kept_row)
            except Failure as failure:
                self._drop(side, failure)
            return
        with self._as_candidate(side):
            reply = self._turn(side, kept_row)
            self.evaluation.check_inputs(self._case, self._job)
            if checked:
                self._check(side, kept_row, reply)

    def _wants_more(self, spent_s: float) -> bool:
        ratios = [self.speedup(self.sides[0], other) for other in self.baselines]
        short = self.evaluation.is_gpu and max(side.estimate_s for side in self.sides) < GPU_HARNESS_S / 2
        width, share_s = max(each.high / each.low for each in ratios), spent_s / len(self.sides)
        return wants_more(width, share_s, len(self.eager.rounds), self._pinned, short)

    def _check_the_clock(self) -> None:
        for side in self.sides:
            with self._as_candidate(side):
                super()._check_the_clock()
