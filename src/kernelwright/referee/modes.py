"""Other ways to run the reference: in float64, with TF32's rounding, and with ties broken at random."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from kernelwright.referee.inputs import REAL_TYPES

WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
CONVOLUTIONS = {"convolution": (0, 1), "convolution_backward": (0, 1, 2)}
MATMULS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2), "addbmm": (1, 2)}
"""By op, the positions of the operands that tensor cores round."""


class OpMode(TorchDispatchMode):
    """Sees each ATen op, in `on_op`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first op imports torch._dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.on_op(func.overloadpacket.__name__, func, args, kwargs or {})

    def on_op(self, name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def tensors_in(*values: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor)]


def rounds_to_whole(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether an op rounds its first operand, which is real, to whole numbers."""
    if name == "_to_copy":
        target = kwargs.get("dtype") or args[0].dtype
        rounds = not (target.is_floating_point or target.is_complex or target == torch.bool)
    else:
        rounds = name.removesuffix("_") in ("round", "floor", "ceil", "trunc") and not kwargs
    return rounds and args[0].dtype in REAL_TYPES and args[0].layout == torch.strided


def widened(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in WIDER:
        return value.to(WIDER[value.dtype])
    return WIDER.get(value, value) if isinstance(value, torch.dtype) else value


class _Widen(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("float", "half", "bfloat16"):
            return args[0].double()
        if name in ("__get__", "__set__", "view"):
            return func(*args, **(kwargs or {}))
        kept = int(name == "__setitem__" or (name.endswith("_") and not name.endswith("__")))  # updated in place
        others, kwargs = pytree.tree_map(widened, (args[kept:], kwargs or {}), is_leaf=_is_size)
        with _without_cudnn() if name.startswith("conv_transpose") and _has_few_columns(*args) else nullcontext():
            return func(*args[:kept], *others, **kwargs)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """Its transposed convolutions are very slow in float64. PyTorch's own multiplies matrices, a sample at a time."""
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


def _has_few_columns(x: Tensor | None = None, weight: Tensor | None = None, *_: object) -> bool:
    """Whether a GPU has room for all of one sample's products."""
    if x is None or weight is None or not x.is_cuda:
        return False
    count = math.prod(weight.shape[1:]) * math.prod(x.shape[2 - weight.dim() :])
    return count < min(2**31, torch.cuda.mem_get_info(x.device)[0] / 8 / 4)


def _is_size(value: Any) -> bool:
    return isinstance(value, torch.Size)


@contextmanager
def in_float64(casts: bool = True) -> Iterator[None]:
    """Widens the new tensors, and with `casts` the casts and constants, that the reference has written into it.

    The latter turns off PyTorch's use of nested tensors in a transformer, which sets padded positions to zero.
    """
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Widen() if casts else nullcontext():
            yield
    finally:
        torch.set_default_dtype(default)


def tf32_operands(device: str) -> dict[str, tuple[int, ...]]:
    """The ops in which PyTorch's flags now permit TF32."""
    if device == "cpu":
        return {}
    convolutions = CONVOLUTIONS | {"_cudnn_rnn": (0,)} if torch.backends.cudnn.conv.fp32_precision == "tf32" else {}  # type: ignore[attr-defined]
    return convolutions | (MATMULS if torch.backends.cuda.matmul.fp32_precision == "tf32" else {})


class RoundToTF32(OpMode):
    """Uses the permission that a library may have left unused."""

    def __init__(self, operands: dict[str, tuple[int, ...]], ties_to_even: bool) -> None:
        """A conversion to TF32 rounds ties away from zero, and one to float16, with as many digits, to even."""
        super().__init__()
        self._operands, self._ties_to_even = operands, ties_to_even

    def on_op(self, name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rounded = list(args)
        for position in self._operands.get(name, ()):
            if (value := args[position]).dtype == torch.float32:
                bits = value.view(torch.int32)
                half = (bits >> 13).bitwise_and_(1).add_(0xFFF) if self._ties_to_even else 0x1000
                bits = (bits + half).bitwise_and_(-0x2000)
                rounded[position] = torch.where(value.isfinite(), bits.view(torch.float32), value)
        return op(*rounded, **kwargs)


class BreakTies(OpMode):
    """Ranking ops choose at random among equal values."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def on_op(self, name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        by_dimension = name in ("max", "min") and op._overloadname == "dim"
        ranks = by_dimension or name in ("argmax", "argmin", "topk", "sort")
        if not ranks or kwargs.get("stable") or "values" in kwargs or "out" in kwargs or not args[0].dim():
            return op(*args, **kwargs)
        values = args[0]
        if values.device != self._generator.device:
            return op(*args, **kwargs)
        noise = torch.rand(values.shape, dtype=torch.float64, device=values.device, generator=self._generator)
        keys = noise.mul_(values.abs().double().clamp_(1e-200, 1e200)).mul_(1e-13).add_(values)
        result = op(keys, *args[1:], **kwargs)
        if isinstance(result, Tensor):
            return result
        indices = result[1]
        position = 2 if name == "topk" else 1
        dim = args[position] if len(args) > position else kwargs.get("dim", -1)
        kept = indices if indices.dim() == values.dim() else indices.unsqueeze(dim)
        return values.gather(dim, kept).view(indices.shape), indices
