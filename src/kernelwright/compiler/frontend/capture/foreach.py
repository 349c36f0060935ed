"""`torch._foreach_*`, which optimisers are written in, as one plain op for each tensor, so that they fuse."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

SAME_NAME = """abs add addcdiv addcmul ceil clamp_max clamp_min cos div erf exp expm1 floor lerp log log1p mul neg pow
reciprocal round rsqrt sigmoid sign sin sqrt sub tanh trunc"""
PLAIN_NAMES = {name: name for name in SAME_NAME.split()} | {"maximum": "clamp_min", "minimum": "clamp_max"}


def _rows(args: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    count = next(len(each) for each in args if isinstance(each, list | tuple))
    return zip(*(each if isinstance(each, list | tuple) else [each] * count for each in args), strict=True)


def _for_each(plain: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
    if plain.__name__.startswith("addc") and len(args) == 4:  # here alone, a tensor holds a number for each row
        values = args[3].tolist() if isinstance(args[3], torch.Tensor) else args[3]
        return tuple(plain(*row, value=value) for *row, value in _rows((*args[:3], values)))
    return tuple(plain(*row, **kwargs) for row in _rows(args))


_PLAIN_OPS = {
    **{name: getattr(torch, plain) for name, plain in PLAIN_NAMES.items()},
    **{f"{name}_": getattr(torch.Tensor, f"{plain}_") for name, plain in PLAIN_NAMES.items()},
    "copy_": torch.Tensor.copy_,
    "norm": torch.linalg.vector_norm,
    "zero_": torch.Tensor.zero_,
}
STAND_INS = {getattr(torch, f"_foreach_{name}"): functools.partial(_for_each, op) for name, op in _PLAIN_OPS.items()}
