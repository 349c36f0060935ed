"""A module's kernels, as PyTorch's profiler sees them."""

import re
from collections import Counter
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from kernelwright.referee.isolation.machine import Machine

OUTSIDE_OPS = "(outside PyTorch's ops: own kernels and Python)"
_LIBRARY = re.compile(
    r"^aten::|^mkldnn::|^Mem(cpy|set)|\bat::|at_cuda_detail|\bc10::|cublas|cudnn|cufft|cusparse|cusolver|magma"
    r"|^nvjet|^sm\d+_|xmma|^(ampere|volta|turing|hopper)_|cutlass::Kernel|pytorch_flash|^fmha_cutlass|\bgemv"
    r"|\(anonymous namespace\)::(softmax_warp|elementwise_kernel)|implicit_convolve|^triton_(poi|red|per|tem|spl)_"
)


def is_own(name: str) -> bool:
    """Whether a kernel's name is none of those that PyTorch and its libraries use."""
    return not _LIBRARY.search(name)


def record_events(run: Callable[[], object], count: int, machine: Machine) -> list[dict[str, Any]]:
    """Fields of an Event for each kernel, averaged over `count` calls."""
    run()
    machine.wait()
    seconds: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    profiler = torch.autograd.profiler.profile(use_device="cuda" if machine.is_gpu else None, use_kineto=machine.is_gpu)
    with profiler:
        started = perf_counter()
        for _ in range(count):
            run()
        machine.wait()
        elapsed = perf_counter() - started
    for event in profiler.function_events:
        if machine.is_gpu:
            counts = event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
        else:
            counts = not is_own(event.name) and not _inside_an_op(event)
        if counts:
            seconds[event.name] += event.time_range.elapsed_us() / 1e6
            calls[event.name] += 1
    if not machine.is_gpu:
        seconds[OUTSIDE_OPS], calls[OUTSIDE_OPS] = max(0, elapsed - seconds.total()), count  # type: ignore[assignment]
    return [
        {"name": name[:300], "calls": calls[name] / count, "seconds": total / count}
        for name, total in seconds.most_common(1000)
    ]


def _inside_an_op(event: Any) -> bool:
    while (event := event.cpu_parent) is not None:
        if not is_own(event.name):
            return True
    return False
