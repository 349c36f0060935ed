"""Short measurements of a device's copy bandwidth and matrix-multiply rates."""

import time
from collections.abc import Callable
from functools import partial

import torch

VERSION = 2
LEAST_CPU_S = 0.15
"""A processor takes a while to reach its full rate, and other work disturbs single calls."""


def _best_seconds(work: Callable[[], object], device: str, repeats: int = 4) -> float:
    work()
    times: list[float] = []
    while len(times) < repeats or (device == "cpu" and sum(times) < LEAST_CPU_S):
        if device == "cpu":
            started = time.perf_counter()
            work()
            times.append(time.perf_counter() - started)
        else:
            with torch.cuda.device(device):
                start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                work()  # keeps the GPU busy while the timed call is queued
                start.record()
                work()
                end.record()
                end.synchronize()
                times.append(start.elapsed_time(end) / 1e3)
    return min(times)


def bandwidth_gb_s(device: str) -> float:
    """Bytes read plus bytes written by a copy that is too large for the caches."""
    size = 128 << 20 if device == "cpu" else min(2 << 30, torch.cuda.mem_get_info(device)[0] // 4)
    source = torch.ones(size // 4, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / _best_seconds(partial(target.copy_, source), device) / 1e9


def flops_tf_s(device: str) -> dict[str, float]:
    """By dtype name, with "tf32" for float32 on a GPU's tensor cores."""
    if device == "cpu":
        rates = {name: _matmul_rate(getattr(torch, name), 512, device) for name in ("float32", "float64")}
        # A convolution goes through oneDNN, which on some processors is twice as fast as the matmul library.
        image, weight = torch.randn(4, 128, 32, 32).to(memory_format=torch.channels_last), torch.randn(128, 128, 3, 3)
        seconds = _best_seconds(partial(torch.conv2d, image, weight, padding=1), device)
        rates["float32"] = max(rates["float32"], 2 * image.numel() * 128 * 9 / seconds / 1e12)
        return rates
    permitted = torch.backends.cuda.matmul.allow_tf32
    try:
        torch.backends.cuda.matmul.allow_tf32 = False
        names = ("float32", "float64", "float16", "bfloat16")
        rates = {name: _matmul_rate(getattr(torch, name), 4096, device) for name in names}
        torch.backends.cuda.matmul.allow_tf32 = True
        return {**rates, "tf32": _matmul_rate(torch.float32, 4096, device)}
    finally:
        torch.backends.cuda.matmul.allow_tf32 = permitted


def _matmul_rate(dtype: torch.dtype, size: int, device: str) -> float:
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    return 2 * size**3 / _best_seconds(partial(torch.mm, matrix, matrix), device) / 1e12
