"""The element types that kernels handle."""

import torch

HALVES = (torch.float16, torch.bfloat16)
NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16)
SUPPORTED = (*HALVES, *NARROW_INTEGERS, torch.float32, torch.float64, torch.int32, torch.int64, torch.bool)

Number = bool | int | float


def compute_type(dtype: torch.dtype) -> torch.dtype:
    """The type that values of `dtype` have inside a kernel."""
    return torch.float32 if dtype in HALVES else torch.int32 if dtype in NARROW_INTEGERS else dtype


def coerce(number: Number, dtype: torch.dtype) -> Number:
    """`number` as the Python type that matches `dtype`; integers wrap as they do in PyTorch."""
    if dtype == torch.bool:
        return bool(number)
    if dtype.is_floating_point:
        return float(number)
    least = torch.iinfo(dtype).min
    return (int(number) - least) % 2 ** (8 * dtype.itemsize) + least


def extreme(dtype: torch.dtype, *, largest: bool) -> Number:
    if dtype == torch.bool:
        return largest
    if dtype.is_floating_point:
        return float("inf" if largest else "-inf")
    return torch.iinfo(dtype).max if largest else torch.iinfo(dtype).min


def short_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
