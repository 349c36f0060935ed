"""One verdict, from start to end. This runs in a worker that never loads candidate code."""

import statistics
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from typing import Any

import torch

from kernelwright.core.errors import JudgeError
from kernelwright.core.policy import Policy
from kernelwright.core.record import Progress
from kernelwright.core.shortages import full_disk, is_scratch_full
from kernelwright.core.task import Candidate, Task
from kernelwright.core.verdict import DROPPED, Samples, Verdict
from kernelwright.referee import roofline
from kernelwright.referee.awaited import Awaited
from kernelwright.referee.contestant import Contestant, Failure
from kernelwright.referee.court import Court
from kernelwright.referee.events import is_own
from kernelwright.referee.examination import Examination, own_expectation
from kernelwright.referee.jobs import Job, Reply
from kernelwright.referee.machine import memory_errors
from kernelwright.referee.race import Race, reason_for_loss
from kernelwright.referee.stages import COMPILER_MODULES, RUNNING_REFERENCE
from kernelwright.referee.tolerance import Expectation
from kernelwright.toolchain import device, processes, workers

LEAST_KERNEL_SHARE = 0.1
FEW_OPS = 40
OWN_WORK = "the work of its own kernels"


def check_task(task: Task, policy: Policy, progress: Progress) -> None:
    progress(RUNNING_REFERENCE)
    with memory_errors(), closing(Court(task, policy, policy.seed or 0)) as court:
        court.open(and_then=own_expectation)


def judge(
    task: Task, candidate: Candidate | Awaited, policy: Policy, unsafe: frozenset[str], progress: Progress
) -> Verdict:
    """`unsafe` names probes that crashed the reference in an earlier attempt."""

    def hear(was_killed: bool) -> Verdict:
        with memory_errors(), closing(Court(task, policy, policy.seed or 0)) as court:
            try:
                verdict = _Hearing(court, progress, was_killed).verdict(candidate, unsafe)
            except Failure as failure:
                raise JudgeError(f"A baseline {failure}") from None
            return verdict.with_(isolation=court.isolation)

    with suppress(_Killed):
        return hear(was_killed=False)
    progress("The candidate's process was killed, so it is judged again")
    return hear(was_killed=True)


class _Killed(Exception):
    """The candidate's process was killed. Only if that happens again is it taken for the candidate's doing."""


class _Hearing:
    def __init__(self, court: Court, progress: Progress, was_killed: bool) -> None:
        self.court, self.policy, self.progress, self.was_killed = court, court.policy, progress, was_killed
        self.lost: dict[str, str] = {}
        self.fields: dict[str, Any] = {"seed": court.seed}
        self.warnings: list[str] = []
        self.baselines: dict[str, Contestant] = {}

    def verdict(self, candidate: Candidate | Awaited, unsafe: frozenset[str]) -> Verdict:
        court = self.court
        contestant = court.summon(confined=True)
        if self.policy.timing:
            self.baselines["eager"] = court.summon()
        self.progress(RUNNING_REFERENCE)
        court.open()
        if court.is_gpu:
            self._start_compiling()
        if isinstance(candidate, Awaited):
            self.progress("Waiting for the candidate")
            candidate = candidate.wait()
        self.progress("Loading the candidate")
        try:
            contestant = court.admit(contestant, candidate)
        except Failure as failure:
            return self._rejected(f"While it was loaded, the candidate {failure}", failure)
        if self.policy.timing:
            court.seat(self.baselines["eager"])
        if court.is_gpu:
            self._finish_compiling()
        examination = Examination(court, contestant, unsafe, self.progress)
        self.warnings = examination.warnings = self.warnings
        with court.device_in_use(last=True, may_share=True):
            try:
                self._examine(examination)
            except Failure as failure:
                self._note(examination)
                return self._rejected(f"On the probe '{examination.current}', the candidate {failure}", failure)
        self._note(examination)
        passed = sum(probe.outcome == "passed" for probe in examination.results)
        refused = [probe.name for probe in examination.results if probe.outcome == "refused"]
        reason = f"Right on {passed} probes" + (f"; it raised an error on: {', '.join(refused)}" if refused else "")
        return Verdict(verdict="accepted", reason=reason, warnings=tuple(self.warnings), **self.fields)

    def _examine(self, examination: Examination) -> None:
        oracle = self.court.oracle
        if self.policy.timing:
            self.fields["target"] = device.describe(self.policy.device)
        self.court.machine.rest()
        little_work = oracle.bytes_moved < 4 << 20 and sum(oracle.traits.flops.values()) < 1e8
        if little_work or processes.is_crowded(torch.get_num_threads()):
            torch.set_num_threads(1)  # threads that share a core wait a time slice for each other at every op
        examination.before_timing()
        race = measures = None
        if self.policy.timing:
            if not self.court.is_gpu:
                self._start_compiling()
                self._finish_compiling()
            race = Race(examination, self.baselines)
            with examination.probing("timed calls"):
                race.prepare()
            with device.exclusive(self.policy.device):
                with examination.probing("timed calls"):
                    race.run()
                examination.passed()
                if not oracle.large:  # in the same turn, since each must wait for all who share a GPU
                    measures = self._measure(examination, with_share=True)
            self._note_times(race)
        examination.after_timing(race.time_at if race else None)
        if measures := measures or self._measure(examination, examination.uses_kernels):
            with examination.probing(OWN_WORK):
                self._note_measures(examination, measures)

    def _start_compiling(self) -> None:
        for name in dict.fromkeys(self.policy.baselines) if self.policy.timing else ():
            if name != "eager":
                self.progress(f"Building the baseline {name}")
                workers.preload(*COMPILER_MODULES)
                self.baselines[name] = contestant = self.court.summon()
                try:
                    self.court.seat(contestant)
                except (Failure, JudgeError) as error:
                    self.baselines.pop(name).stop()
                    self._lose({name: reason_for_loss(error) if isinstance(error, Failure) else str(error)})
                    continue
                contestant.send("compile", name, self.court.rehearsal(), len(self.court.oracle.traits.ops) < FEW_OPS)

    def _finish_compiling(self) -> None:
        for name in self.baselines.keys() - {"eager"}:
            try:
                self.baselines[name].receive(max(self.policy.timeout_s, 60.0))
            except Failure as failure:
                self.baselines.pop(name).stop()
                self._lose({name: reason_for_loss(failure)})

    def _lose(self, baselines: dict[str, str]) -> None:
        self.lost |= baselines
        self.warnings += [DROPPED.format(name, reason) for name, reason in baselines.items()]

    def _own_job(self, contestant: Contestant) -> Job:
        court = self.court
        case = court.oracle.case("own inputs", court.oracle.draw(0))
        job = court.post(Expectation(court.oracle, case))
        court.ready(contestant, case, job)
        return job

    def _measure(self, examination: Examination, with_share: bool) -> Reply | None:
        contestant = examination.candidate
        with examination.probing(OWN_WORK):
            job = self._own_job(contestant)
            try:
                with self._gpu_alone():
                    return contestant.ask("measure", job, with_share)
            except Failure as failure:
                if not failure.raised or self.policy.require_kernel:
                    raise
        return None

    def _note_measures(self, examination: Examination, reply: Reply) -> None:
        share = (reply.share or 0.0) * examination.uses_kernels
        if self.policy.require_kernel and self.court.is_gpu and share:
            share = min(share, self._share_by_name(examination.candidate))
        self.fields |= {"kernel_share": share, "peak_memory_bytes": reply.peak_bytes}
        if self.policy.require_kernel and share < LEAST_KERNEL_SHARE:
            found = (
                f"spends {share:.0%} of its time in them" if share else "computes its result with PyTorch's ops alone"
            )
            raise Failure(
                f"{found}. --require-kernel asks that custom kernels take {LEAST_KERNEL_SHARE:.0%}", "conduct"
            )

    def _share_by_name(self, contestant: Contestant) -> float:
        """A replayed CUDA graph hides PyTorch's ops from the dispatcher, but not from the profiler."""
        job = self._own_job(contestant)
        with self._gpu_alone():
            events = contestant.ask("profile", job, 2).events
        total = sum(event.seconds for event in events)
        return sum(event.seconds for event in events if is_own(event.name)) / total if total else 1.0

    def _gpu_alone(self) -> AbstractContextManager[None]:
        return device.exclusive(self.policy.device) if self.court.is_gpu else nullcontext()

    def _rejected(self, reason: str, failure: Failure) -> Verdict:
        if failure.of_baseline:
            raise JudgeError(f"A baseline {failure}")
        if failure.killed and not self.was_killed:
            raise _Killed
        if failure.fault in ("build", "runtime") and is_scratch_full(reason):
            self.court.close()  # which frees what the candidate wrote itself
            if is_scratch_full(reason):
                raise full_disk(reason)
        if failure.out_of_memory and self.court.is_short_of_memory():
            raise JudgeError("Other work left too little memory to run the candidate", "Free the device and try again.")
        kept = {name: value for name, value in self.fields.items() if name not in _TIMES}
        return Verdict(verdict="rejected", reason=reason, fault=failure.fault, warnings=tuple(self.warnings), **kept)

    def _note(self, examination: Examination) -> None:
        self.fields |= {"probes": tuple(examination.results), "degenerate": examination.degenerate}
        oracle, ours, theirs = self.court.oracle, examination.errors, examination.reference_errors
        if oracle.no_truth:
            self.warnings.append(f"Results were compared with the reference's own, not float64: {oracle.no_truth}.")
        if oracle.has_hidden_state and self.policy.timing:
            self.warnings.append("The reference keeps state outside its state dict, so timed answers went unchecked.")
        if ours and theirs:
            self.fields |= {"error": ours.relative, "reference_error": theirs.relative, "absolute_error": ours.absolute}
            if oracle.traits.tf32 and ours.relative > max(8 * theirs.relative, 1e-5):
                self.warnings.append(
                    f"Less accurate than the reference was ({ours.relative:.1e} against {theirs.relative:.1e}), "
                    "though within the TF32 that PyTorch's flags permit."
                )

    def _note_times(self, race: Race) -> None:
        ours, fastest, oracle, target = race.candidate, race.fastest, self.court.oracle, self.fields["target"]
        fastest_s = race.seconds_of(fastest)
        has_device_times = self.court.is_gpu and race.is_in_model
        self._lose(race.lost)
        calls = [seconds * 1e3 for block in ours.rounds for seconds in block]
        found = roofline.roofline(oracle.bytes_moved, oracle.traits.flops, target, ours.seconds, fastest_s)
        if found and (explanation := roofline.explain_beating(found, target)):
            self.warnings.append(explanation)
        self.fields |= {
            "time_ms": ours.seconds * 1e3,
            "samples": Samples(
                count=len(calls),
                mean_ms=statistics.fmean(calls),
                std_ms=statistics.pstdev(calls),
                min_ms=min(calls),
                max_ms=max(calls),
            ),
            "back_to_back_ms": race.back_to_back_s and race.back_to_back_s * 1e3,
            "baselines_ms": {side.name: race.seconds_of(side) * 1e3 for side in race.baselines},
            "speedup": fastest_s / ours.seconds,
            "speedup_interval": race.interval_over(fastest),
            "speedup_intervals": {side.name: race.interval_over(side) for side in race.baselines},
            "in_model": race.is_in_model,
            "standalone_baselines_ms": {side.name: side.seconds * 1e3 for side in race.baselines},
            "standalone_speedup": min(side.seconds for side in race.baselines) / ours.seconds,
            "device_ms": {side.name: side.device_s * 1e3 for side in (ours, *race.baselines) if has_device_times},
            "lost_baselines": self.lost,
            "eager_peak_memory_bytes": race.peak_bytes,
            "roofline": found,
        }


_TIMES = (
    *("time_ms", "samples", "back_to_back_ms", "device_ms", "roofline"),
    *("speedup", "speedup_interval", "speedup_intervals", "standalone_speedup", "lost_baselines"),
)
"""A rejected candidate has none of these."""
