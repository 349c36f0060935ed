"""Times the variants of one step against each other, for the tuner. Only the referee's times are reported as wins."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

import torch

from kernelwright.compiler.api import Buffer, Symbol, evaluate
from kernelwright.toolchain import processes

FLUSH_BYTES = 128 << 20
"""More than any GPU's L2 cache."""
SAMPLE_MS = 12.0
"""Roughly how long each variant is run for."""
MIN_SAMPLES, MIN_CPU_SAMPLES, MAX_SAMPLES = 3, 8, 40
HOPELESS = 2.0
"""A variant that is this many times slower than the best gets no more samples."""
STALL_MS = (1.0, 50.0)
"""On a GPU, and on a CPU."""


def precisions() -> tuple[str, str]:
    """PyTorch's flags, on which the time of a library call depends."""
    return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]


def trial_sizes(symbols: Sequence[Symbol]) -> list[dict[Symbol, int]]:
    """The values at which a step with dynamic sizes is timed: the example's, smaller ones and larger ones."""
    halves = (2, 1, 3) if symbols else (2,)
    return [{each: min(max(each.hint * count // 2, each.low), each.high) for each in symbols} for count in halves]


def in_turn(function: Callable[..., object], calls: Sequence[Sequence[object]]) -> Callable[[], object]:
    if len(calls) == 1:
        return functools.partial(function, *calls[0])
    return lambda: [function(*each) for each in calls]


def example(buffer: Buffer, device: str, filled: bool, sizes: Mapping[Symbol, int] | None = None) -> object:
    """Data that keeps common functions finite and away from denormals, with indices in range."""
    if buffer.strides is None:
        return {torch.float64: 0.5, torch.int64: 1}.get(buffer.dtype, True)
    shape, strides = ([evaluate(each, sizes or {}) for each in group] for group in (buffer.shape, buffer.strides))
    reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = torch.empty(reach, dtype=buffer.dtype, device=device)
    if filled and buffer.indices:
        bound = evaluate(buffer.indices.bound, sizes or {})
        memory.random_(0, bound, generator=torch.Generator(device).manual_seed(0))
        if buffer.indices.are_starts:
            memory = memory.sort().values
            memory[-1], memory[0] = bound, 0
    elif filled:
        is_whole = not (buffer.dtype.is_floating_point or buffer.dtype.is_complex)
        memory.random_(0, 2 if buffer.dtype == torch.bool else 1) if is_whole else memory.uniform_(0.5, 1.5)
    return memory.as_strided(shape, strides)


def race(variants: Sequence[Callable[[], object]], device: str, are_rivals: bool = True) -> list[float]:
    """Milliseconds of each, taking turns: the lower quartile, as interference only adds. They must have run once.

    Among rivals, one that is far behind drops out.
    """
    is_crowded = device == "cpu" and processes.is_crowded(torch.get_num_threads())
    with processes.threads_pinned() if is_crowded else nullcontext():
        return _take_turns(variants, device, are_rivals)


def _take_turns(variants: Sequence[Callable[[], object]], device: str, are_rivals: bool) -> list[float]:
    flush = None if device == "cpu" else torch.empty(FLUSH_BYTES, dtype=torch.uint8, device=device)

    def once(variant: Callable[[], object]) -> float:
        if flush is None:
            started = time.perf_counter()
            variant()
            return (time.perf_counter() - started) * 1e3
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush.zero_()
        flush.zero_()  # twice, so that the GPU is still busy when the launch arrives
        start.record()
        variant()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    samples = [[once(variant)] for variant in variants]
    best = min(each[0] for each in samples)
    fewest = MIN_SAMPLES if flush is not None else MIN_CPU_SAMPLES
    for done in range(1, MAX_SAMPLES):
        if done >= fewest and done * (best if are_rivals else max(map(min, samples))) > SAMPLE_MS:
            break
        for variant, taken in zip(variants, samples, strict=True):
            # A first sample may have met a stall, unless it is too long for that to matter.
            if not are_rivals or min(taken) < HOPELESS * best + STALL_MS[flush is None] * (len(taken) <= fewest // 2):
                taken.append(once(variant))
        best = min(map(min, samples))
    return [sorted(each)[len(each) // 4] for each in samples]
