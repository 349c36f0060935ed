"""One profile, from start to end. This runs in a worker, and the module in a confined process."""

import statistics
from contextlib import closing, suppress

import numpy
import torch

from kernelwright.core.errors import JudgeError, UsageError
from kernelwright.core.policy import Policy
from kernelwright.core.profile import KernelTime, Profile, Resources
from kernelwright.core.record import Progress
from kernelwright.core.task import Candidate, Task
from kernelwright.referee.correctness.check import own_expectation
from kernelwright.referee.correctness.probes import Probes
from kernelwright.referee.evaluation import Evaluation
from kernelwright.referee.isolation.jobs import Block, Job, Reply
from kernelwright.referee.isolation.machine import memory_errors
from kernelwright.referee.isolation.module_worker import Failure, ModuleWorker
from kernelwright.referee.profiling import nvidia_tools, occupancy
from kernelwright.referee.timing.roofline import LAUNCH_S, roofline
from kernelwright.referee.worker.events import is_own
from kernelwright.toolchain import device

SPAN_S = 0.15
IDLE_GAP_MS = 5.0


def profile(task: Task, candidate: Candidate, policy: Policy, progress: Progress, counters: bool = True) -> Profile:
    with memory_errors(), closing(Evaluation(task, policy, policy.seed or 0)) as evaluation:
        worker = evaluation.spawn(confined=True)
        progress("Running the reference")
        evaluation.open()
        try:
            worker = evaluation.load_candidate(worker, candidate)
            progress("Profiling")
            with evaluation.device_in_use(last=True), device.exclusive(policy.device):
                found = _measure(evaluation, worker, candidate.name, counters)
        except Failure as failure:
            if failure.killed or (failure.out_of_memory and evaluation.lacks_free_memory()):
                raise JudgeError(f"{candidate.name} {failure}", "Free some memory and try again.") from None
            raise UsageError(f"{candidate.name} {failure}", "Mend it until `kernelwright verify` accepts it.") from None
    return (
        nvidia_tools.with_counters(found, task, candidate, policy, progress)
        if evaluation.is_gpu and counters
        else found
    )


def _measure(evaluation: Evaluation, worker: ModuleWorker, name: str, in_detail: bool) -> Profile:
    target = device.describe(evaluation.policy.device)
    expectation = own_expectation(evaluation.oracle)
    job = evaluation.make_job(expectation)
    evaluation.prepare_worker(worker, expectation.case, job)
    del expectation
    evaluation.machine.release()
    with worker.turn():
        calls = int(min(200, max(3, SPAN_S / min(_timed(worker, job, 2).seconds))))
        timed = _timed(worker, job, calls)
        idle = _timed(worker, job, min(calls, 20), (evaluation.policy.idle_gap_ms or IDLE_GAP_MS) / 1e3)
        back_to_back_s = min(worker.ask("burst", job, calls).seconds)
        peak_bytes = worker.ask("measure", job, False).peak_bytes
        uses_kernels = _uses_kernels(worker, job)
        events = worker.ask("profile", job, min(calls, 20)).events
        trace, warnings = Reply(request_id=0), []
        try:
            trace = worker.ask("trace", job) if in_detail else trace
        except Failure as failure:
            if not failure.raised:
                raise
            warnings.append(f"There is no trace: the profiler {failure}")
        uses_kernels = uses_kernels or _uses_kernels_on_large_values(evaluation, worker, job)
        resources = _resources(worker, job, trace, evaluation.policy.device) if trace.launches else {}
    seconds, host_s = statistics.median(timed.seconds), statistics.median(timed.host_seconds)
    total_s, launches = sum(event.seconds for event in events), sum(event.calls for event in events)
    launch_s = host_s if evaluation.is_gpu else min(seconds, launches * LAUNCH_S["cpu"])
    limit = roofline(evaluation.oracle.bytes_moved, evaluation.oracle.traits.flops, target, seconds)
    waits_for_host = total_s < seconds / 2 if evaluation.is_gpu else launch_s > seconds / 2
    return Profile(
        name=name,
        time_ms=seconds * 1e3,
        back_to_back_ms=back_to_back_s * 1e3,
        idle_gap_ms=statistics.median(idle.seconds) * 1e3,
        kernels=tuple(
            KernelTime(
                name=event.name,
                calls=event.calls,
                time_ms=event.seconds * 1e3,
                share=event.seconds / total_s,
                own=uses_kernels and is_own(event.name),
                resources=resources.get(event.name),
            )
            for event in events
            if event.seconds
        ),
        launches=launches,
        launch_ms=launch_s * 1e3,
        queue_ms=max(0.0, seconds - host_s) * 1e3 if evaluation.is_gpu else 0.0,
        bound="launches" if waits_for_host or limit is None else limit.bound,
        roofline=limit,
        peak_memory_bytes=peak_bytes,
        target=target,
        warnings=tuple(warnings),
        spans=tuple(trace.spans),
    )


def _resources(worker: ModuleWorker, job: Job, trace: Reply, gpu: str) -> dict[str, Resources]:
    """The module need not survive this."""
    local: dict[str, int] = {}
    with suppress(Failure):
        local = worker.ask("local_bytes", job).local_bytes
    properties = torch.cuda.get_device_properties(gpu)
    return {each.name: occupancy.resources(each, local.get(each.name), properties) for each in trace.launches}


def _timed(worker: ModuleWorker, job: Job, calls: int, idle_s: float = 0.0) -> Reply:
    reply = worker.ask("warm", job, Block({}, numpy.ones((calls, 0)), idle_s=idle_s), "")
    if not len(reply.seconds) == len(reply.host_seconds) == calls:
        raise Failure("did not report every timed call", "conduct")
    return reply


def _uses_kernels(worker: ModuleWorker, job: Job) -> bool:
    try:
        return worker.ask("inspect", job).uses_kernels
    except Failure as failure:
        if failure.raised or failure.fault == "conduct":
            return True
        raise


def _uses_kernels_on_large_values(evaluation: Evaluation, worker: ModuleWorker, job: Job) -> bool:
    """A kernel that works in place may change nothing in the task's own inputs. The module need not survive this."""
    probes, every = Probes(evaluation.oracle), evaluation.oracle.meta_inputs.floating()
    if not every or evaluation.oracle.large:
        return False
    with suppress(Failure):
        if evaluation.write_inputs_if_alike(job, probes.varied(probes.large_values(), every).inputs.buffers):
            return worker.ask("inspect", job).uses_kernels
    return False
