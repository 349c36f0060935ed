"""The loop. Requests run in threads of their own while others judge, until a budget or a rule ends it."""

import queue
import random
import threading
import time
from collections.abc import Callable
from functools import partial

from kernelwright.core.attempts import Attempt
from kernelwright.core.record import Progress
from kernelwright.core.verdict import Verdict
from kernelwright.llm.budget import OutOfBudget
from kernelwright.llm.client import ModelUnavailable
from kernelwright.search.llm.candidate_evaluator import CandidateEvaluator
from kernelwright.search.llm.settings import ModelSearch
from kernelwright.search.llm.strategies import Move, Position, reason_to_stop
from kernelwright.search.llm.writer import Writer

USUAL_PARALLEL = 4
TICK_S = 1.0
LEAST_TIMEOUT_S = 30.0
"""Near the end of the budget, a candidate still gets this long for each step."""
MOST_REFEREE_ERRORS = 3


class _Abandoned(Exception):
    """Ends a thread's work when the search is over."""


class Engine:
    """Its state belongs to the thread that calls `run`. Other threads hand it functions to call."""

    def __init__(
        self,
        evaluator: CandidateEvaluator,
        writer: Writer | None,
        settings: ModelSearch,
        deadline: float,
        progress: Progress,
    ) -> None:
        self.evaluator, self.writer, self.settings, self.deadline, self.progress = (
            evaluator,
            writer,
            settings,
            deadline,
            progress,
        )
        self.stopped = "" if writer else "no model"
        """Why no more is asked of the model."""
        self.failure: ModelUnavailable | None = None
        self._events: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._writing: dict[int, Move] = {}
        self._judging: set[int] = set()
        self._too_long: set[int] = set()
        self._referee_errors = 0
        self._over = threading.Event()

    def run(self) -> None:
        """A verdict that is under way at the deadline is finished. Candidates that wait are left for a resumed run."""
        try:
            while True:
                if in_time := time.monotonic() < self.deadline and self._referee_errors < MOST_REFEREE_ERRORS:
                    self._start_writing()
                    self._start_judging()
                else:
                    self._stop_now()
                if not self._judging and not (in_time and self._writing):
                    return
                self._show_status()
                try:
                    self._events.get(timeout=min(TICK_S, max(0.05, self.deadline - time.monotonic())))()
                except queue.Empty:
                    continue
        finally:
            self._over.set()
            if self.writer:
                self.writer.client.close()

    def _stop_now(self) -> None:
        cause = "the referee failed" if self._referee_errors >= MOST_REFEREE_ERRORS else "time budget"
        self.stopped = self.stopped or cause
        if self.writer:
            self.writer.client.close()

    def _start_writing(self) -> None:
        while self.writer and not self.stopped:
            tree, strategy = self.evaluator.tree, self.writer.strategy
            under_way = [move for number, move in self._writing.items() if number not in tree]
            waiting = [each for each in tree if each.pending and each.origin != "tuner"]
            # With few trials, some are held back until there is a verdict to learn from.
            usual = USUAL_PARALLEL if strategy.independent else min(USUAL_PARALLEL, 1 + self.settings.max_trials // 4)
            if len(tree.written) + len(under_way) >= self.settings.max_trials:
                self.stopped = "" if under_way else "trial budget"
                return
            if strategy.stops_early and (reason := reason_to_stop(tree)):
                self.stopped = reason
                return
            if len(under_way) + len(waiting) >= (self.settings.llm_parallel or usual):
                return
            if any(each.origin == "user" for each in waiting):
                return
            number = self.evaluator.new_number()
            chance = random.Random(None if (seed := self.evaluator.job.policy.seed) is None else f"{seed} {number}")
            self._writing[number] = move = strategy.choose(Position(tree, under_way, self._too_long, chance))
            self._spawn(
                partial(self.writer.write, move, number, self._stop_if_abandoned), partial(self._written, number)
            )

    def _queue(self) -> list[Attempt]:
        return [
            each for each in self.evaluator.tree if each.pending and each.number not in {*self._writing, *self._judging}
        ]

    def _start_judging(self) -> None:
        """The tuner gets the time in which nothing else waits."""
        while len(self._judging) < self.evaluator.job.evaluator.width:
            attempt = max(self._queue(), key=lambda each: each.promise, default=None) or self.evaluator.add_variant()
            if not attempt:
                return
            self._judging.add(attempt.number)
            timeout_s = min(self.evaluator.job.policy.timeout_s, max(LEAST_TIMEOUT_S, self.deadline - time.monotonic()))
            self._spawn(
                partial(self.evaluator.evaluate, attempt, self._stop_if_abandoned, timeout_s),
                partial(self._judged, attempt),
            )

    def _spawn(self, work: Callable[[], Attempt], then: Callable[[Attempt | Exception], None]) -> None:
        def run() -> None:
            try:
                self._events.put(partial(then, work()))
            except Exception as error:
                self._events.put(partial(then, error))

        threading.Thread(target=run, daemon=True).start()

    def _stop_if_abandoned(self, line: str) -> None:
        if self._over.is_set():
            raise _Abandoned

    def _written(self, number: int, result: Attempt | Exception) -> None:
        move = self._writing.pop(number)
        if isinstance(result, OutOfBudget):
            self.stopped = self.stopped or str(result)
        elif isinstance(result, ModelUnavailable) and result.kind == "context" and move.parent:
            self._too_long.add(max((move.parent, *move.relatives), key=lambda each: len(each.code)).number)
        elif isinstance(result, ModelUnavailable):
            self.stopped, self.failure = "the model failed", result
        elif isinstance(result, Exception):
            raise result
        elif not result.pending:
            self._learn_from(self.evaluator.record(result) if result.verdict else result)

    def _judged(self, attempt: Attempt, result: Attempt | Exception) -> None:
        self._judging.remove(attempt.number)
        if isinstance(result, Exception):
            raise result
        assert result.verdict is not None
        if result.verdict.fault == "timeout" and time.monotonic() >= self.deadline:
            return  # its time may have been cut short, so it stays in the queue
        could_judge = result.verdict.verdict in ("accepted", "rejected")
        self._referee_errors = 0 if could_judge else self._referee_errors + 1
        if self.writer:  # a candidate can quote a file that holds the key
            scrubbed = self.writer.client.model.endpoint.scrubbed
            verdict = Verdict.model_validate_json(scrubbed(result.verdict.model_dump_json()))
            result = result.with_(verdict=verdict, compilation=scrubbed(result.compilation))
        self._learn_from(self.evaluator.record(result))

    def _learn_from(self, attempt: Attempt) -> None:
        if self.writer and attempt.optimisation and attempt.code:
            self.writer.memory.note_payoff(attempt.optimisation, self.evaluator.tree.paid(attempt))
        summary = (
            self.evaluator.feedback(attempt) if attempt.verdict else f"The same as candidate {attempt.duplicate_of}."
        )
        self.progress(
            f"Candidate {attempt.number} ({attempt.move or attempt.origin}). {' '.join(summary.split())[:150]}"
        )

    def _show_status(self) -> None:
        """Called every tick, because `progress` may raise to interrupt."""
        if self._judging:
            others, numbers = len(self._queue()), ", ".join(map(str, sorted(self._judging)))
            self.progress(f"Judging candidate {numbers}" + f"; {others} more wait" * (others > 0))
        else:
            self.progress(f"Waiting for {self.settings.llm} ({len(self._writing)} under way)")
