"""One verdict, from start to end. This runs in a worker that never loads candidate code."""

import statistics
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from typing import Any

import torch

from kernelwright.core.errors import JudgeError
from kernelwright.core.policy import Policy
from kernelwright.core.record import Progress
from kernelwright.core.shortages import full_disk, is_scratch_full
from kernelwright.core.task import Candidate, Task
from kernelwright.core.verdict import DROPPED, Samples, Verdict
from kernelwright.referee.correctness.check import CorrectnessCheck
from kernelwright.referee.evaluation import Evaluation
from kernelwright.referee.isolation.jobs import Job, Reply
from kernelwright.referee.isolation.machine import memory_errors
from kernelwright.referee.isolation.module_worker import Failure, ModuleWorker
from kernelwright.referee.pending import PendingCandidate
from kernelwright.referee.reference.tolerance import Expectation
from kernelwright.referee.stages import COMPILER_MODULES, RUNNING_REFERENCE
from kernelwright.referee.timing import roofline
from kernelwright.referee.timing.benchmark import Benchmark, reason_for_loss
from kernelwright.referee.worker.events import is_own
from kernelwright.toolchain import device, processes, workers

LEAST_KERNEL_SHARE = 0.1
FEW_OPS = 40
OWN_WORK = "the work of its own kernels"


def judge(
    task: Task, candidate: Candidate | PendingCandidate, policy: Policy, unsafe: frozenset[str], progress: Progress
) -> Verdict:
    """`unsafe` names probes that crashed the reference in an earlier attempt."""

    def attempt(was_killed: bool) -> Verdict:
        with memory_errors(), ExitStack() as ending:
            evaluation = ending.enter_context(closing(Evaluation(task, policy, policy.seed or 0)))
            try:
                verdict = _Attempt(evaluation, progress, was_killed).verdict(candidate, unsafe)
            except Failure as failure:
                raise JudgeError(f"A baseline {failure}", short_of_memory=evaluation.ran_short_of_memory) from None
            except JudgeError as error:
                error.short_of_memory |= evaluation.ran_short_of_memory
                raise
            if evaluation.is_small and verdict.probes:  # its workers were ended, and what is left fits beside any other
                ending.pop_all()
                workers.ends_unawaited = True
            return verdict.with_(isolation=evaluation.isolation, short_of_memory=evaluation.ran_short_of_memory)

    with suppress(_Killed):
        return attempt(was_killed=False)
    progress("The candidate's process was killed, so it is judged again")
    return attempt(was_killed=True)


def check(task: Task, candidate: Candidate, policy: Policy, progress: Progress) -> Verdict:
    """For a policy without timing."""
    with memory_errors(), closing(Evaluation(task, policy, policy.seed or 0)) as evaluation:
        return _FirstProbe(evaluation, progress, was_killed=True).verdict(candidate, frozenset())


class _Killed(Exception):
    """The candidate's process was killed. Only if that happens again is it taken for the candidate's doing."""


class _Attempt:
    def __init__(self, evaluation: Evaluation, progress: Progress, was_killed: bool) -> None:
        self.evaluation, self.policy, self.progress, self.was_killed = (
            evaluation,
            evaluation.policy,
            progress,
            was_killed,
        )
        self.lost: dict[str, str] = {}
        self.fields: dict[str, Any] = {"seed": evaluation.seed}
        self.warnings: list[str] = []
        self.baselines: dict[str, ModuleWorker] = {}

    def verdict(self, candidate: Candidate | PendingCandidate, unsafe: frozenset[str]) -> Verdict:
        evaluation = self.evaluation
        worker = evaluation.spawn(confined=True)
        if self.policy.timing and not evaluation.is_gpu:
            self.baselines["eager"] = evaluation.spawn()
        self.progress(RUNNING_REFERENCE)
        evaluation.open()
        if self.policy.timing and evaluation.is_gpu:  # the driver makes one context at a time, and this is needed last
            self.baselines["eager"] = evaluation.spawn()
            self._start_compiling()
        if isinstance(candidate, PendingCandidate):
            self.progress("Waiting for the candidate")
            candidate = candidate.wait()
        self.progress("Loading the candidate")
        try:
            worker = evaluation.load_candidate(worker, candidate)
        except Failure as failure:
            return self._rejected(f"While it was loaded, the candidate {failure}", failure)
        if self.policy.timing and not evaluation.is_small:
            evaluation.load_baseline(self.baselines["eager"])
        if evaluation.is_gpu:
            self._finish_compiling()
        check = CorrectnessCheck(evaluation, worker, unsafe, self.progress)
        self.warnings = check.warnings = self.warnings
        with evaluation.device_in_use(last=True, may_share=True):
            try:
                self._run_checks(check)
            except Failure as failure:
                self._note(check)
                return self._rejected(f"On the probe '{check.current}', the candidate {failure}", failure)
        self._note(check)
        passed = sum(probe.outcome == "passed" for probe in check.results)
        refused = [probe.name for probe in check.results if probe.outcome == "refused"]
        reason = f"Right on {passed} probes" + (f"; it raised an error on: {', '.join(refused)}" if refused else "")
        return Verdict(verdict="accepted", reason=reason, warnings=tuple(self.warnings), **self.fields)

    def _run_checks(self, check: CorrectnessCheck) -> None:
        oracle = self.evaluation.oracle
        if self.policy.timing:
            self.fields["target"] = device.describe(self.policy.device)
        self.evaluation.machine.stop_threads()
        little_work = oracle.bytes_moved < 4 << 20 and sum(oracle.traits.flops.values()) < 1e8
        if little_work or processes.is_crowded(torch.get_num_threads()):
            torch.set_num_threads(1)  # threads that share a core wait a time slice for each other at every op
        check.before_timing()
        benchmark = measures = None
        if self.policy.timing:
            if self.evaluation.is_small:
                self.evaluation.load_baseline(self.baselines["eager"])
            if not self.evaluation.is_gpu:
                self._start_compiling()
                self._finish_compiling()
            benchmark = Benchmark(check, self.baselines)
            with check.probing("timed calls"):
                benchmark.prepare()
            with device.exclusive(self.policy.device):
                with check.probing("timed calls"):
                    benchmark.run()
                check.passed()
                if not oracle.large:  # in the same turn, since each must wait for all who share a GPU
                    measures = self._measure(check, with_share=True)
            self._note_times(benchmark)
        check.after_timing(benchmark.time_at if benchmark else None)
        if measures := measures or self._measure(check, check.uses_kernels):
            with check.probing(OWN_WORK):
                self._note_measures(check, measures)

    def _start_compiling(self) -> None:
        for name in dict.fromkeys(self.policy.baselines) if self.policy.timing else ():
            if name != "eager":
                self.progress(f"Building the baseline {name}")
                workers.preload(*COMPILER_MODULES)
                self.baselines[name] = worker = self.evaluation.spawn()
                try:
                    self.evaluation.load_baseline(worker)
                except (Failure, JudgeError) as error:
                    self.baselines.pop(name).stop()
                    self._lose({name: reason_for_loss(error) if isinstance(error, Failure) else str(error)})
                    continue
                worker.send(
                    "compile", name, self.evaluation.dry_run_job(), len(self.evaluation.oracle.traits.ops) < FEW_OPS
                )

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

    def _own_job(self, worker: ModuleWorker) -> Job:
        evaluation = self.evaluation
        case = evaluation.oracle.case("own inputs", evaluation.oracle.draw(0))
        job = evaluation.make_job(Expectation(evaluation.oracle, case))
        evaluation.prepare_worker(worker, case, job)
        return job

    def _measure(self, check: CorrectnessCheck, with_share: bool) -> Reply | None:
        worker = check.candidate
        with check.probing(OWN_WORK):
            job = self._own_job(worker)
            try:
                with self._gpu_alone():
                    return worker.ask("measure", job, with_share)
            except Failure as failure:
                if not failure.raised or self.policy.require_kernel:
                    raise
        return None

    def _note_measures(self, check: CorrectnessCheck, reply: Reply) -> None:
        share = (reply.share or 0.0) * check.uses_kernels
        if self.policy.require_kernel and self.evaluation.is_gpu and share:
            share = min(share, self._share_by_name(check.candidate))
        self.fields |= {"kernel_share": share, "peak_memory_bytes": reply.peak_bytes}
        if self.policy.require_kernel and share < LEAST_KERNEL_SHARE:
            found = (
                f"spends {share:.0%} of its time in them" if share else "computes its result with PyTorch's ops alone"
            )
            raise Failure(
                f"{found}. --require-kernel asks that custom kernels take {LEAST_KERNEL_SHARE:.0%}", "conduct"
            )

    def _share_by_name(self, worker: ModuleWorker) -> float:
        """A replayed CUDA graph hides PyTorch's ops from the dispatcher, but not from the profiler."""
        job = self._own_job(worker)
        with self._gpu_alone():
            events = worker.ask("profile", job, 2).events
        total = sum(event.seconds for event in events)
        return sum(event.seconds for event in events if is_own(event.name)) / total if total else 1.0

    def _gpu_alone(self) -> AbstractContextManager[None]:
        return device.exclusive(self.policy.device) if self.evaluation.is_gpu else nullcontext()

    def _rejected(self, reason: str, failure: Failure) -> Verdict:
        if failure.of_baseline:
            raise JudgeError(f"A baseline {failure}")
        if failure.killed and not self.was_killed:
            raise _Killed
        if failure.fault in ("build", "runtime") and is_scratch_full(reason):
            self.evaluation.close()  # which frees what the candidate wrote itself
            if is_scratch_full(reason):
                raise full_disk(reason)
        if failure.out_of_memory and self.evaluation.lacks_free_memory():
            raise JudgeError("Other work left too little memory to run the candidate", "Free the device and try again.")
        kept = {name: value for name, value in self.fields.items() if name not in _TIMES}
        return Verdict(verdict="rejected", reason=reason, fault=failure.fault, warnings=tuple(self.warnings), **kept)

    def _note(self, check: CorrectnessCheck) -> None:
        self.fields |= {"probes": tuple(check.results), "degenerate": check.degenerate}
        oracle, ours, theirs = self.evaluation.oracle, check.errors, check.reference_errors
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

    def _note_times(self, benchmark: Benchmark) -> None:
        ours, fastest, oracle, target = (
            benchmark.candidate,
            benchmark.fastest,
            self.evaluation.oracle,
            self.fields["target"],
        )
        fastest_s = benchmark.seconds_of(fastest)
        has_device_times = self.evaluation.is_gpu and benchmark.is_in_model
        self._lose(benchmark.lost)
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
            "back_to_back_ms": benchmark.back_to_back_s and benchmark.back_to_back_s * 1e3,
            "baselines_ms": {side.name: benchmark.seconds_of(side) * 1e3 for side in benchmark.baselines},
            "speedup": fastest_s / ours.seconds,
            "speedup_interval": benchmark.interval_over(fastest),
            "speedup_intervals": {side.name: benchmark.interval_over(side) for side in benchmark.baselines},
            "in_model": benchmark.is_in_model,
            "standalone_baselines_ms": {side.name: side.seconds * 1e3 for side in benchmark.baselines},
            "standalone_speedup": min(side.seconds for side in benchmark.baselines) / ours.seconds,
            "device_ms": {side.name: side.device_s * 1e3 for side in (ours, *benchmark.baselines) if has_device_times},
            "lost_baselines": self.lost,
            "eager_peak_memory_bytes": benchmark.peak_bytes,
            "roofline": found,
        }


class _FirstProbe(_Attempt):
    def _run_checks(self, check: CorrectnessCheck) -> None:
        check.own_inputs()


_TIMES = (
    *("time_ms", "samples", "back_to_back_ms", "device_ms", "roofline"),
    *("speedup", "speedup_interval", "speedup_intervals", "standalone_speedup", "lost_baselines"),
)
"""A rejected candidate has none of these."""
