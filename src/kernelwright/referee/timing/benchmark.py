"""Times the candidate against its baselines: in turns, in rounds, on changing inputs, with answers checked."""

import math
import statistics
import time
from collections.abc import Iterator, Sized
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace

import numpy

from kernelwright.core.errors import JudgeError
from kernelwright.referee.correctness.check import CorrectnessCheck
from kernelwright.referee.isolation.jobs import Block, Job, Reply
from kernelwright.referee.isolation.module_worker import Failure, ModuleWorker
from kernelwright.referee.reference.oracle import Case, OutsideDomain
from kernelwright.referee.reference.tolerance import Expectation
from kernelwright.referee.timing.sides import Side, interval, steady_state
from kernelwright.toolchain import device, processes

BLOCK_S = 0.006
BUDGET_S = 0.4
MOST_CALLS, MOST_PLANNED_ROUNDS, MOST_ROUNDS = 64, 12, 40
PATIENCE = ((1.02, 2 * BUDGET_S, MOST_ROUNDS), (1.2, 6 * BUDGET_S, MOST_ROUNDS), (1.2, 20.0, MOST_PLANNED_ROUNDS))
"""Rounds go on past the plan while the interval is wider than one of these, up to the seconds and rounds beside it.
The last is for slow calls: under nine rounds, a single disturbed one sets an end of the interval."""
SHORT_CALLS_PATIENCE = ((1.02, BUDGET_S, MOST_ROUNDS),)
"""For a GPU call that is shorter than the work round it. Its spread is the host's, which more rounds do not narrow."""
CPU_HARNESS_S, GPU_HARNESS_S = 30e-6, 200e-6
"""The untimed work round each call: changing inputs, and on a GPU flushing the cache and the head start."""
CHANGED_ELEMENTS, CHANGED_BUFFERS = 16, 4
HEAD_START_S, LONGEST_HEAD_START_S = 1.5e-4, 2e-3
LAUNCH_BOUND_S_PER_OP = 60e-6


def wants_more(width: float, spent_s: float, rounds: int, crowded: bool, short: bool = False) -> bool:
    """It does not ask who is ahead, which would favour them. On a crowded machine, many more rounds would not help."""
    limits = SHORT_CALLS_PATIENCE if short else PATIENCE[:1] if crowded else PATIENCE
    return any(width > widest and spent_s < most_s and rounds < most for widest, most_s, most in limits)


def reason_for_loss(failure: Failure) -> str:
    return f"it {str(failure)[:300]}"


class Benchmark:
    def __init__(self, check: CorrectnessCheck, baselines: dict[str, ModuleWorker]) -> None:
        self.check, self.evaluation, self.oracle = check, check.evaluation, check.oracle
        self.candidate = Side("candidate", check.candidate)
        self.baselines = [Side(name, worker, self.candidate) for name, worker in baselines.items()]
        self.eager = self.baselines[0]
        self.lost: dict[str, str] = {}
        """The baselines that were dropped, and why."""
        self.timing_warnings: list[str] = []
        self.is_in_model = not self.evaluation.policy.idle_gap_ms
        """After an idle gap the module is served alone, and all of its host time is real."""
        self.back_to_back_s: float | None = None
        self.peak_bytes: int | None = None
        self._random = numpy.random.default_rng(self.oracle.seed)
        self._idle_s = self.evaluation.policy.idle_gap_ms / 1e3
        self._between_s = self._idle_s + (GPU_HARNESS_S if self.evaluation.is_gpu else CPU_HARNESS_S)
        self._least_factor = self.oracle.traits.least_factor
        self._pinned, self._unsure, self._redraws = False, False, True
        self._copying_s = 0.0
        self._positions: dict[int, list[int]] = {}

    def seconds_of(self, baseline: Side) -> float:
        return (baseline.in_model() if self.is_in_model else baseline).seconds

    def interval_over(self, baseline: Side) -> tuple[float, float]:
        return baseline.interval_in_model() if self.is_in_model else interval(self.candidate, baseline)

    @property
    def fastest(self) -> Side:
        return min(self.baselines, key=self.seconds_of)

    def prepare(self) -> None:
        """What needs no turn alone on the device."""
        try:
            self._set_case(Expectation(self.oracle, self.oracle.timed_case(self.check.probes.fresh(1))))
            self._choose_positions()
        except OutsideDomain:  # the reference takes nothing but its examples
            self._set_case(Expectation(self.oracle, self.oracle.timed_case(self.oracle.draw(0))))
            self._redraws = False
        if not self.oracle.large:  # its first call loads its kernels
            self.evaluation.prepare_worker(self.eager.worker, self._case, self._job, keep_state=True)
            with suppress(Failure):  # which would show again when it is timed
                self._ask(self.eager, "warm", replace(self._block(1), positions={}, idle_s=0.0))

    def run(self) -> None:
        """Raises Failure for the candidate. A baseline other than eager that fails is dropped, with a warning."""
        load = processes.Load([side.worker.pid for side in (self.candidate, *self.baselines)])
        if self.oracle.large:
            self.evaluation.machine.release()
        self.evaluation.machine.stop_threads()
        self._pinned = not self.evaluation.is_gpu and self._is_crowded(processes.running_now() - 1)
        self._calibrate()
        started, rounds = time.monotonic() - self._copying_s, self._planned_rounds()
        secret = self._random.choice(rounds - 1, 1 if self.oracle.large else 2, replace=False)
        cheap = self.eager.estimate_s < 1e-3 and self.oracle.bytes_moved < 1 << 20
        for number in range(MOST_ROUNDS):
            if number >= rounds and not self._wants_more(time.monotonic() - self._copying_s - started):
                break
            self._pinned |= not self.evaluation.is_gpu and self._is_crowded(load.of_others())
            checked = cheap or number in secret or number == rounds - 1
            self._round(number, checked, all_sides=number == secret[0])
        self._warn_if_busy(load.of_others())
        self._check_the_clock()
        for side in self.baselines if self.oracle.large else ():
            with suppress(Failure):
                side.worker.ask("limit_cached_memory", self.evaluation.spare_bytes)  # which frees what it kept
        self.evaluation.prepare_worker(self.eager.worker, self._case, self._job, keep_state=True)
        self.peak_bytes = self._as_eager("measure", self._job, False).peak_bytes
        if self.candidate.estimate_s < 0.05:
            self.evaluation.prepare_worker(self.candidate.worker, self._case, self._job, keep_state=True)
            with self._turn_of(self.candidate):
                reply = self.candidate.worker.ask("burst", self._job, 2 * self.candidate.calls)
            self.back_to_back_s = min(reply.seconds, default=None)
        del self._case

    def time_at(self, expectation: Expectation) -> None:
        """Warn if the candidate's speed collapses on this case."""
        if self._unsure:
            return
        self._set_case(expectation)
        self._positions = {}
        best = {"candidate": math.inf, "eager": math.inf}
        here = self.eager.seconds / self.candidate.seconds
        load = processes.Load([self.candidate.worker.pid, self.eager.worker.pid])
        try:
            for attempt in range(3):  # only a collapse that shows every time is reported
                is_quick_look = self.evaluation.is_gpu and not attempt  # not worth waiting for those who share the GPU
                with nullcontext() if is_quick_look else device.exclusive(self.evaluation.policy.device):
                    for side in (self.candidate, self.eager):
                        self.evaluation.prepare_worker(side.worker, self._case, self._job)
                        with self._turn_of(side):
                            reply = self._ask(side, "time", self._block(max(2, side.calls)))
                        best[side.name] = min(best[side.name], *reply.seconds)
                there = best["eager"] / best["candidate"]
                if there > 0.5 * min(1.0, here) or best["candidate"] - best["eager"] < 1e-4:
                    return
        except Failure:
            if side is self.candidate:
                raise
            return
        finally:
            del self._case
        self.evaluation.machine.stop_threads()
        if not self._is_crowded(max(load.of_others(), processes.running_now() - 1)):
            self.check.warnings.append(
                f"Its speed collapses at {expectation.case.name}: {there:.2f}x of eager, against {here:.2f}x here."
            )

    def _set_case(self, expectation: Expectation) -> None:
        self._case: Case = expectation.case
        self._job: Job = self.evaluation.make_job(expectation)

    def _choose_positions(self) -> None:
        inputs = self._case.inputs
        changeable = inputs.floating() or inputs.shufflable()
        for index in sorted(changeable, key=lambda index: -inputs.buffers[index].numel())[:CHANGED_BUFFERS]:
            view = inputs.first_view(index)
            places = self._random.integers(0, view.shape or 1, (CHANGED_ELEMENTS, len(view.shape)))
            self._positions[index] = sorted({view.offset + int(place @ numpy.array(view.stride)) for place in places})

    def _block(self, calls: int, kept_row: numpy.ndarray | None = None, head_start_s: float = 0.0) -> Block:
        factors, keep = self._random.uniform(self._least_factor, 1.0, (calls, CHANGED_ELEMENTS)), None
        if kept_row is not None:
            factors[keep := int(self._random.integers(calls))] = kept_row
        return Block(self._positions, factors, keep, self._idle_s, head_start_s, self._pinned)

    def _ask(self, side: Side, operation: str, block: Block) -> Reply:
        patience = None if side.worker is self.candidate.worker else max(self.evaluation.policy.timeout_s, 60.0)
        reply = side.worker.ask(operation, self._job, block, side.variant, timeout_s=patience)
        calls, queued = len(block.factors), len(block.factors) // 2 if block.head_start_s else 0
        reported: tuple[Sized, ...] = (reply.seconds, reply.host_seconds, reply.device_seconds, reply.ran_ahead)
        if [len(each) for each in reported] != [calls, calls, queued, queued]:
            raise Failure("did not report every timed call", "conduct")
        return reply

    def _as_eager(self, operation: str, *args: object) -> Reply:
        try:
            return self.eager.worker.ask(operation, *args, timeout_s=max(self.evaluation.policy.timeout_s, 60.0))
        except Failure as failure:
            raise JudgeError(f"The eager baseline {failure}") from None

    def _drop(self, side: Side, failure: Failure) -> None:
        """A graph that fails by itself is no loss: the reference is of a kind that no graph can replay."""
        if side is self.candidate:
            raise failure
        if side is self.eager:
            raise JudgeError(f"The eager baseline {failure}") from None
        self.baselines.remove(side)
        if not side.variant or failure.out_of_memory or failure.killed or failure.fault == "timeout":
            self.lost[side.name] = reason_for_loss(failure)
        else:
            self.check.warnings.append(f"There is no baseline {side.name}: {reason_for_loss(failure)}")
        if not side.variant:
            side.worker.stop()
        self.evaluation.write_inputs(self._case.inputs.buffers)  # it may have stopped with some of them changed

    def _estimate(self, side: Side) -> None:
        # Building a baseline's module again, for its hidden state, would discard its compiled form.
        self.evaluation.prepare_worker(side.worker, self._case, self._job, keep_state=side is not self.candidate)
        with self._turn_of(side):
            side.estimate_s = min(self._ask(side, "warm", self._block(1)).seconds)
            if side.estimate_s < 0.02 or self.evaluation.is_gpu or side.name not in ("candidate", "eager"):
                calls = 12 if side.estimate_s < 0.003 else 1
                reply = self._ask(side, "time", self._block(calls))
                side.estimate_s, side.host_s = min(reply.seconds), statistics.median(reply.host_seconds)
        if side is not self.eager:  # so that what a baseline spoils is not found after the candidate's turn
            self.evaluation.check_inputs(self._case, self._job)

    def _calibrate(self) -> None:
        try:
            self._estimate(self.eager)
        except Failure as failure:  # the reference checks something that the changes break, such as symmetry
            if failure.killed:
                raise
            self._positions = {}
            self._replace_eager()
            self.evaluation.write_inputs(self._case.inputs.buffers)
        for side in [self.candidate, *self.baselines]:
            try:
                if not side.estimate_s:
                    self._estimate(side)
            except Failure as failure:
                self._drop(side, failure)
        if self.evaluation.is_gpu:
            self._add_graphs()
        self._choose_block_lengths()
        for side in [self.candidate, *self.baselines]:  # a round that does not count, for a better estimate
            try:
                if side.estimate_s < 0.003:
                    reply = self._turn(side.without_rounds(side.calls), numpy.ones(CHANGED_ELEMENTS))
                    side.estimate_s = min(reply.seconds)
            except Failure as failure:
                self._drop(side, failure)
        self._choose_block_lengths()

    def _choose_block_lengths(self) -> None:
        """Caches and the heap settle over a block's first calls, so sides of like speed get blocks of one length."""
        costs = [side.estimate_s + self._between_s for side in (self.candidate, *self.baselines)]
        fastest = min(costs)
        least = 24 if fastest < 1.5e-3 and not self.evaluation.is_gpu else 3 if fastest < 0.02 else 1
        common = min(MOST_CALLS, max(least, BLOCK_S / fastest))
        for side, cost in zip((self.candidate, *self.baselines), costs, strict=True):
            side.calls = max(1, int(common * min(1.0, 4 * fastest / cost)))
            if self.evaluation.is_gpu and cost < 0.05:  # its calls are timed in pairs
                side.calls += side.calls % 2

    def _add_graphs(self) -> None:
        """Baselines are replayed as CUDA graphs if launches may bound any of them, or if the candidate replays one."""
        oracle, eager = self.oracle, self.eager
        required = self.candidate.worker.ask("find_graphs").has_graph
        short_ops = not oracle.large and eager.estimate_s < LAUNCH_BOUND_S_PER_OP * (len(oracle.traits.ops) + 1)
        is_launch_bound = short_ops or any(side.waits_for_host for side in self.baselines)
        may_help = is_launch_bound and not oracle.traits.reads_on_host
        if (required or may_help) and not self._case.backward:
            for plain in list(self.baselines):
                if not self._add_graph(plain, keep_if_slower=required and not oracle.large):
                    break  # what eager cannot record, the others cannot either
        elif required:
            self.check.warnings.append("The candidate replays a CUDA graph. With --backward no baseline does.")

    def _add_graph(self, plain: Side, keep_if_slower: bool) -> bool:
        """Whether it could be recorded."""
        side = Side(f"{plain.name}+graph", plain.worker, self.candidate, "graph")
        self.baselines.append(side)
        try:
            side.worker.ask("capture", self._job, timeout_s=max(self.evaluation.policy.timeout_s, 60.0))
            self._estimate(side)
            if not keep_if_slower and steady_state(side.estimate_s, side.host_s, 0.0) > plain.estimate_s:
                side.worker.ask("drop_graph")
                self.baselines.remove(side)
        except Failure as failure:
            self._drop(side, failure)
            if plain is self.eager:  # a capture that fails can leave its process unusable
                self._replace_eager()
            return False
        return True

    def _replace_eager(self) -> None:
        self.eager.worker.stop()
        self.eager.worker = self.evaluation.spawn()
        self.evaluation.load_baseline(self.eager.worker)
        self.evaluation.prepare_worker(self.eager.worker, self._case, self._job)

    def _planned_rounds(self) -> int:
        sides = (self.candidate, *self.baselines)
        round_s = sum((side.estimate_s + self._between_s) * (side.calls + 1) + 2e-3 for side in sides)
        least = 3 if round_s > 3 else 5 if round_s > 0.2 else 7
        return int(min(MOST_PLANNED_ROUNDS, max(least, BUDGET_S / round_s)))

    def _round(self, number: int, checked: bool, all_sides: bool) -> None:
        """Every side returns an answer in every round. Which of them are checked is the judge's secret."""
        self._redraw(number)
        kept_row = self._random.uniform(self._least_factor, 1.0, CHANGED_ELEMENTS)
        if self.oracle.traits.reads_on_host:  # the answer's shape may depend on the values
            self._make_room_for(kept_row)
        sides = [self.candidate, *self.baselines]
        for side in (sides[index] for index in self._random.permutation(len(sides))):
            try:
                reply = self._turn(side, kept_row)
                if side is self.candidate:
                    self.evaluation.check_inputs(self._case, self._job)
                if (checked and side is self.candidate) or (all_sides and side is not self.eager):
                    self._check(side, kept_row, reply)
            except Failure as failure:
                self._drop(side, failure)

    def _make_room_for(self, kept_row: numpy.ndarray) -> None:
        with suppress(OutsideDomain), self._expecting(kept_row) as expectation:
            self._job = self.evaluation.make_job(expectation)
        self.evaluation.write_inputs(self._case.inputs.buffers)

    def _turn(self, side: Side, kept_row: numpy.ndarray) -> Reply:
        self.evaluation.prepare_worker(side.worker, self._case, self._job, keep_state=True)
        with self._turn_of(side):
            if side.estimate_s < 0.05 or (self.oracle.large and self.evaluation.is_gpu):
                self._ask(side, "warm", self._block(1))
            streamed = self.evaluation.is_gpu and not self._idle_s
            head_start_s = min(2 * side.host_s + HEAD_START_S, LONGEST_HEAD_START_S) if streamed else 0.0
            reply = self._ask(side, "time", self._block(side.calls, kept_row, head_start_s))
            side.record(reply, head_start_s)
        return reply

    @contextmanager
    def _turn_of(self, side: Side) -> Iterator[None]:
        with side.worker.turn():
            if not self.evaluation.copies_weights_in_turn:
                yield
                return
            started = time.monotonic()
            with self.evaluation.with_own_weights(side.worker):
                self._ask(side, "warm", self._block(1))  # in which it packs them
                self._copying_s += time.monotonic() - started
                yield

    def _redraw(self, number: int) -> None:
        if self._redraws and self._case.inputs.nbytes < (1 << 28 if self.evaluation.is_gpu else 1 << 21):
            inputs = self.check.probes.fresh(10 + number)
            if inputs.views == self._case.inputs.views and inputs.nbytes == self._case.inputs.nbytes:
                self._case = replace(self._case, inputs=replace(self._case.inputs, buffers=inputs.buffers))
                self.evaluation.write_inputs(inputs.buffers)

    def _check(self, side: Side, kept_row: numpy.ndarray, reply: Reply) -> None:
        if self.oracle.has_hidden_state or (self.oracle.traits.random and side is not self.candidate):
            return
        with suppress(OutsideDomain), self._expecting(kept_row) as expectation:
            self.check.verify(expectation, self._job, reply, is_baseline=side is not self.candidate)

    @contextmanager
    def _expecting(self, kept_row: numpy.ndarray) -> Iterator[Expectation]:
        """The answer to the call that is copied out."""
        changes = Block(self._positions, kept_row[None]).changes(self._case.inputs.buffers)
        for buffer, positions, rows in changes:
            buffer.index_copy_(0, positions, rows[0])
        try:
            yield Expectation(self.oracle, self._case, self.check.forgiven)
        finally:
            for buffer, positions, rows in changes:
                buffer.index_copy_(0, positions, rows[-1])

    def _wants_more(self, spent_s: float) -> bool:
        low, high = self.interval_over(self.fastest)
        short = self.evaluation.is_gpu and max(self.candidate.estimate_s, self.fastest.estimate_s) < GPU_HARNESS_S / 2
        return wants_more(high / low, spent_s, len(self.candidate.rounds), self._pinned, short)

    def _check_the_clock(self) -> None:
        """What the judge waited, less what the candidate reported, should be what the harness costs for eager too."""
        ours, eager = self.candidate, self.eager
        harness_s = min(eager.unaccounted_s) * max(1.0, ours.calls / eager.calls)
        if min(ours.unaccounted_s) < 1.5 * harness_s + 0.25 * min(ours.reported_s) + 5e-4:
            return
        # That may be noise. Long blocks of equal length settle it.
        call_s = max((min(side.reported_s) + min(side.unaccounted_s)) / side.calls for side in (ours, eager))
        calls = int(min(4 * MOST_CALLS, max(1, 0.1 / call_s)))
        ours, eager = (side.without_rounds(calls) for side in (ours, eager))
        for _ in range(5):
            self._turn(ours, numpy.ones(CHANGED_ELEMENTS))
            try:
                self._turn(eager, numpy.ones(CHANGED_ELEMENTS))
            except Failure as failure:
                self._drop(self.eager, failure)
        reported_s, hidden_s = min(ours.reported_s), min(ours.unaccounted_s)
        if hidden_s > 2 * statistics.median(eager.unaccounted_s) + 0.5 * reported_s + 5e-3:
            raise Failure(
                f"reported {reported_s * 1e3:.3g} ms for calls that took {(reported_s + hidden_s) * 1e3:.3g} ms by the "
                "referee's clock. Do all of the work inside forward, and leave the timers alone",
                "conduct",
            )

    def _is_crowded(self, cores_taken: float) -> bool:
        return cores_taken > processes.spare_cores(self.evaluation.machine.timing_threads) + 0.25

    def _warn_if_busy(self, cores_taken: float) -> None:
        low, high = self.interval_over(self.fastest)
        self._unsure = self._is_crowded(cores_taken) or high / low > 1.25
        if self._is_crowded(cores_taken):
            for side in (self.candidate, *self.baselines):
                side.disturbed = True
            self.timing_warnings.append(
                f"The machine was busy: other work took {cores_taken:.1f} cores during timing, so the times are unsure."
            )
        elif self._unsure:
            self.timing_warnings.append("The timed rounds disagree by over 25%. The machine may be busy.")
        self.check.warnings.extend(self.timing_warnings)
