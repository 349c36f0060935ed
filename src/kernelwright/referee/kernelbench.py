"""KernelBench's own protocol, quirks included, for showing its result beside the verdict.

Reference and candidate share a process here, as they do there, so this result can be forged.
"""

import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from kernelwright import tasks
from kernelwright.core.policy import Policy
from kernelwright.core.record import Progress
from kernelwright.core.task import Candidate, Task
from kernelwright.core.verdict import KernelBenchResult
from kernelwright.referee.isolation import access
from kernelwright.referee.isolation.machine import Machine
from kernelwright.referee.isolation.module_worker import confined_worker, memory_limit
from kernelwright.toolchain import device, sandbox
from kernelwright.toolchain.channel import Channel

SEED = 42
TRIALS, WARM_UPS, TIMED_CALLS = 5, 3, 100


def evaluate(task: Task, candidate: Candidate, policy: Policy, progress: Progress) -> KernelBenchResult:
    progress("Applying KernelBench's rules")
    result = KernelBenchResult(compiled=False, correct=False, detail="it hung or ended its process while loading")
    reads = access.with_inputs(task, candidate, policy)
    worker, scratch = confined_worker(f"{__name__}:serve")
    with worker, suppress(OSError, EOFError, ValueError):
        worker.channel.send((scratch, reads, task, candidate, policy))
        result = KernelBenchResult.model_validate_json(worker.channel.receive_bytes(10 + policy.timeout_s))
        if result.compiled:
            with device.exclusive(policy.device) if policy.timing or policy.device != "cpu" else nullcontext():
                try:
                    worker.channel.send(None)
                    result = KernelBenchResult.model_validate_json(worker.channel.receive_bytes(3 * policy.timeout_s))
                finally:
                    worker.stop()
    return result


def serve(channel: Channel) -> None:
    scratch, reads, task, candidate, policy = channel.receive()
    sandbox.confine(scratch, () if policy.device == "cpu" else sandbox.ALL_DRIVER_FILES, memory_limit(policy), reads)
    policy = policy.with_(train=True, dtype=policy.dtype or "float32", allow_tf32=False)  # it never calls eval()

    def report(**fields: Any) -> None:
        channel.send_bytes(KernelBenchResult(**fields).model_dump_json().encode())

    machine, loaded = Machine(policy), tasks.load(task, policy)
    try:
        model_class = tasks.load_candidate(candidate, loaded)
    except Exception as error:
        return report(compiled=False, correct=False, detail=f"{type(error).__name__}: {error}"[:500])
    report(compiled=True, correct=False, detail="it hung or ended its process")
    channel.receive()
    try:
        report(compiled=True, **_trials(loaded, model_class, machine))
    except Exception as error:
        report(compiled=True, correct=False, detail=f"{type(error).__name__}: {error}"[:500])


def _trials(loaded: "tasks.LoadedTask", model_class: Any, machine: Machine) -> dict[str, Any]:
    reference, module = loaded.reference(SEED), loaded.construct(model_class, SEED)
    tolerance = 1e-2 if loaded.policy.dtype in ("float16", "bfloat16") else 1e-4

    def inputs(seed: int) -> list[Any]:
        return [value.to(loaded.dtype) if isinstance(value, Tensor) else value for value in loaded.inputs(seed)[0]]

    torch.manual_seed(SEED)
    passed, detail = 0, ""
    for seed in [int(torch.randint(0, 2**32 - 1, (1,))) for _ in range(TRIALS)]:
        args = inputs(seed)
        torch.manual_seed(seed)
        expected, actual = reference(*args), module(*args)
        machine.wait()
        if expected.shape != actual.shape:
            return {"correct": False, "detail": f"shape {list(actual.shape)} in place of {list(expected.shape)}"}
        if torch.allclose(expected, actual, atol=tolerance, rtol=tolerance):
            passed += 1
        else:
            detail = f"; largest difference {float((expected - actual).abs().max()):.6f}"
        del expected, actual, args
    fields: dict[str, Any] = {"correct": passed == TRIALS, "detail": f"{passed} of {TRIALS} trials passed{detail}"}
    if passed == TRIALS and loaded.policy.timing:
        args = inputs(SEED)
        fields["time_ms"] = _mean_ms(lambda: module(*args), machine)
        fields["reference_ms"] = _mean_ms(lambda: reference(*args), machine)
    return fields


def _mean_ms(call: Callable[[], object], machine: Machine) -> float:
    """By events on the current stream. KernelBench has no CPU timer, so there it is the host's clock."""
    times = []
    for _ in range(WARM_UPS + TIMED_CALLS):
        machine.wait()
        machine.flush_cache()
        if machine.is_gpu:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            call()
            end.record()
            machine.wait()
            times.append(start.elapsed_time(end))
        else:
            started = time.perf_counter()
            call()
            times.append((time.perf_counter() - started) * 1e3)
    return statistics.fmean(times[WARM_UPS:])
