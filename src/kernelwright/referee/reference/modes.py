"""Other ways to run the reference: with TF32's rounding, with other roundings, and with ties broken otherwise."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from kernelwright.referee.calls.inputs import REAL_TYPES

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
CONVOLUTIONS = {"convolution": (0, 1), "convolution_backward": (0, 1, 2)}
MATMULS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2), "addbmm": (1, 2)}
"""By op, the positions of the operands that tensor cores round."""
GATHERS = {"embedding", "_embedding_bag", "_embedding_bag_forward_only", "index", "index_select", "gather", "take"}
COPIES = GATHERS | {"_to_copy", "copy_", "cat", "stack", "flip", "roll", "constant_pad_nd", "_unsafe_view", "repeat"}
NEAR_ONE = {
    *("tanh", "sigmoid", "erf", "erfc", "expm1", "log1p", "log", "log2", "log10", "softplus", "elu", "celu"),
    *("sin", "cos", "sinh", "asinh", "atanh", "asin", "acos", "atan", "logit", "hardsigmoid", "log_sigmoid_forward"),
    *("_log_softmax", "logsumexp", "logaddexp"),
}
"""Ops whose usual formulas pass through numbers near 1, and so have an absolute error, as `exp(x) - 1` has."""
GATED = {"gelu", "silu", "mish", "hardswish", "gelu_backward", "silu_backward", "mish_backward", "softplus_backward"}
"""Ops that multiply their first operand by such a result."""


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


def rounds_to_fp8(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return name == "_to_copy" and kwargs.get("dtype") in FP8_TYPES and args[0].dtype in REAL_TYPES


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


class Perturb(OpMode):
    """Moves the result of each op by a few roundings, as another formula for it would."""

    def __init__(self, generator: torch.Generator, rounding: Callable[[torch.dtype], float]) -> None:
        super().__init__()
        self._generator, self._rounding = generator, rounding

    def on_op(self, name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_exact = op.is_view or name in COPIES or torch.Tag.inplace_view in op.tags
        if is_exact or not any(each.is_floating_point() for each in tensors_in(args)):
            return op(*args, **kwargs)
        plain = name.removesuffix("_")
        absolute = args[0].abs() if plain in GATED else float(plain in NEAR_ONE)
        result = op(*args, **kwargs)
        for each in tensors_in(result):
            is_plain = each.layout == torch.strided and not each.is_nested
            if is_plain and each.dtype in REAL_TYPES and each.device == self._generator.device:
                noise = torch.randn(each.shape, device=each.device, generator=self._generator)
                each.add_((noise * self._rounding(each.dtype) * (each.abs() + absolute)).nan_to_num_(0.0, 0.0, 0.0))
        return result


class NaNAsInfinity(OpMode):
    """Where an op makes NaN of infinities, it gives `infinity` instead, as another order of its terms might."""

    def __init__(self, infinity: float) -> None:
        super().__init__()
        self._infinity = infinity

    def on_op(self, name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        for each in () if op.is_view or name in COPIES else tensors_in(result):
            if each.dtype in REAL_TYPES and each.layout == torch.strided and not each.is_nested:
                each.masked_fill_(each.isnan(), self._infinity)
        return result


class SkipZeroTerms(OpMode):
    """A matmul leaves out each term with a factor of zero, as a kernel does that skips masked tiles."""

    def on_op(self, name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if name not in ("mm", "bmm") or kwargs or any(x.layout != torch.strided or x.is_nested for x in args[:2]):
            return result
        if result.dtype in REAL_TYPES and bool(result.isnan().any()):
            (a, is_odd_a), (b, is_odd_b) = ((x, ~x.isfinite()) for x in args[:2])
            is_reached = op((a != 0).float(), is_odd_b.float()) + op(is_odd_a.float(), (b != 0).float()) > 0
            return torch.where(
                is_reached, result, op(a.masked_fill(is_odd_a, 0), b.masked_fill(is_odd_b, 0), *args[2:])
            )
        return result


class FindSpoiltPadding(OpMode):
    """Whether a forward pass gives a whole row no weight, though that row has a NaN or an infinity."""

    found = has_softmax = False

    def on_op(self, name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = tensors_in(args, kwargs)
        self.has_softmax |= name in ("_softmax", "_safe_softmax")
        is_plain = all(x.layout == torch.strided and not x.is_nested and x.dtype not in FP8_TYPES for x in tensors)
        if is_plain and not self.found and torch._C._current_graph_task_id() == -1:
            given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
            self.found = any(bool(each.any()) for each in self._spoilt(name.removesuffix("_"), tensors, given))
        return op(*args, **kwargs)

    def _spoilt(self, name: str, tensors: list[Tensor], given: dict[str, Any]) -> Iterator[Tensor]:
        def hides(mask: Tensor) -> Tensor:
            """By key."""
            return (~mask if mask.dtype == torch.bool else mask.double() < -1e30).all(-2)

        if name in ("mm", "bmm") and (self.has_softmax or tensors[0].shape[-2] <= 4):  # attention, or a pool
            yield (tensors[0] == 0).all(-2) & ~tensors[1].isfinite().all(-1)
        elif name in ("mul", "add") and len(tensors) == 2:
            for rows, mask in (tensors, tensors[::-1]):
                if name == "mul" and mask.dim() and rows.dim():
                    yield (mask == 0).all(-1) & ~rows.isfinite().all(-1)
                elif name == "add" and mask.dim() > 1 and rows.dim() > 1 and mask.is_floating_point():
                    yield hides(mask) & rows.isnan().all(-2)
        elif name.startswith("_scaled_dot_product"):
            bias, heads = given.get("attn_mask", given.get("attn_bias")), tensors[0].shape[-3]
            for each in () if bias is None else tensors[1:3]:
                is_odd = ~each.isfinite().all(-1).repeat_interleave(heads // each.shape[-3], -2)
                yield hides(torch.atleast_2d(bias)) & is_odd


class SpreadNaN(OpMode):
    """Attention spreads a NaN or an infinity as far as any block size could: masked scores still meet the values."""

    def on_op(self, name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if name == "_safe_softmax":
            result.masked_fill_(~args[0].amax(args[1], keepdim=True).isfinite(), math.nan)
        elif name.startswith("_scaled_dot_product") and not name.endswith("backward"):
            query, key, value = args[:3]
            sound = query.isfinite().all(-1, keepdim=True)
            for operand in (key, value):
                heads = operand.isfinite().flatten(-2).all(-1)[..., None, None]
                sound = sound & heads.repeat_interleave(query.shape[-3] // heads.shape[-3], -3)
            for mask in tensors_in(args[3:], kwargs):
                sound = sound & mask.amax(-1, keepdim=True).isfinite()
            result[0].masked_fill_(~sound, math.nan)
        return result


class CheckRange(OpMode):
    """Whether a logarithm gives an infinity after an exponential has overflowed or underflowed."""

    EXPONENTIALS = ("exp", "exp2", "expm1", "sigmoid", "_softmax", "cosh", "sinh")
    LOGARITHMS = ("log", "log2", "log10", "log1p")
    has_left = is_lost = False

    def on_op(self, name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if name in self.EXPONENTIALS:
            self.has_left |= bool(((result.isinf() | (result == 0)) & args[0].isfinite() & (args[0] != 0)).any())
        elif name in self.LOGARITHMS and self.has_left:
            self.is_lost |= bool(result.isinf().any())
        return result


class CheckCasts(OpMode):
    """Notices a value that is converted to an integer type that cannot hold it. What that gives is undefined."""

    undefined = False

    def on_op(self, name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "_to_copy" and rounds_to_whole(name, args, kwargs):
            limits, given = torch.iinfo(kwargs["dtype"]), args[0].double()
            fits = (given > limits.min - 1.0) & (given < limits.max + 1.0)
            self.undefined |= not bool(fits.all())
            args = (torch.where(fits, args[0], 0), *args[1:])  # a wild index could crash the run
        return op(*args, **kwargs)


class CheckOverflow(OpMode):
    """Notices a sum's overflow that a cast to 8 bits hides. Its sign depends on the order of the terms."""

    SUMS = ("sum", "mean", "mm", "mv", "dot", "convolution", "index_add", "scatter_add")
    has_overflowed = is_hidden = False

    def on_op(self, name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "_to_copy" and kwargs.get("dtype") == torch.float8_e4m3fn and args[0].dtype in REAL_TYPES:
            self.is_hidden |= self.has_overflowed and bool(args[0].isinf().any())
        result = op(*args, **kwargs)
        if name.removesuffix("_").endswith(self.SUMS):
            self.has_overflowed |= any(x.dtype in REAL_TYPES and bool(x.isinf().any()) for x in tensors_in(result))
        return result


def ranked_dim(name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | Literal["all"] | None:
    """The dimension along which an op gives the indices of the largest or smallest values, if it does."""
    by_dimension = name in ("max", "min") and op._overloadname == "dim"
    ranks = by_dimension or name in ("argmax", "argmin", "topk", "sort")
    if not ranks or "values" in kwargs or "out" in kwargs or not args[0].dim():
        return None
    position = 2 if name == "topk" else 1
    dim = args[position] if len(args) > position else kwargs.get("dim", None if name.startswith("arg") else -1)
    return "all" if dim is None else dim


class BreakTies(OpMode):
    """Ranking ops choose among equal values: at random, or with `order` (1 or -1) by their position."""

    def __init__(self, generator: torch.Generator, order: int = 0) -> None:
        super().__init__()
        self._generator, self._order = generator, order

    def on_op(self, name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        dim = ranked_dim(name, op, args, kwargs)
        if dim is None or kwargs.get("stable") or args[0].device != self._generator.device:
            return op(*args, **kwargs)
        values = args[0]
        if self._order:
            shape = values.shape if dim == "all" else [-1, *[1] * (values.dim() - 1 - dim % values.dim())]
            count = values.numel() if dim == "all" else values.shape[dim]
            noise = torch.linspace(0, self._order, count, dtype=torch.float64, device=values.device).view(shape)
        else:
            noise = torch.rand(values.shape, dtype=torch.float64, device=values.device, generator=self._generator)
        keys = rank_keys(values, nan_first=name in ("min", "argmin"))
        spread = 1e-13 if values.dtype == torch.float64 or not values.is_floating_point() else 1e-9
        keys += keys.abs().clamp_(min=1e-200).mul_(noise).mul_(spread)
        result = op(keys, *args[1:], **kwargs)
        if isinstance(result, Tensor):
            return result
        indices = result[1]
        kept = indices if indices.dim() == values.dim() else indices.unsqueeze(dim)
        return values.gather(dim, kept).view(indices.shape), indices


def rank_keys(values: Tensor, nan_first: bool = False) -> Tensor:
    """Finite numbers in the same order. NaN is the largest, except to a search for the minimum."""
    return values.double().nan_to_num(-1e305 if nan_first else 1e305, 1e300, -1e300)
