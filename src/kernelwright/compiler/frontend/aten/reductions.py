"""Reductions, scans, softmax and the norms."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelwright.compiler.frontend.aten.pointwise import is_infinite, power
from kernelwright.compiler.frontend.aten.registry import Result, Unsupported, known, lowers, optional, wrap_dims
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.build import add, apply, cast, div, mean, mul, reduce, reshape, sub, where
from kernelwright.compiler.ir.dtypes import compute_type
from kernelwright.compiler.ir.graph import Node, Scan, own_index
from kernelwright.compiler.ir.sizes import varies


def _from_zero(x: Node, dims: Sequence[int]) -> Node:
    """PyTorch's sums start from 0, so not even a lone -0 stays negative."""
    return add(x, 0) if x.dtype.is_floating_point and all(x.shape[dim] == 1 for dim in dims) else x


def _plain(kind: str) -> Callable[..., Node]:
    def lower(out: Result, x: Node, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Node:
        x = x if kind.startswith("arg") else cast(x, out.dtype)
        dims = wrap_dims(dim, len(x.shape))
        return reshape(reduce(kind, _from_zero(x, dims) if kind == "sum" else x, dims), out.shape)

    return lower


def _logical(kind: str) -> Callable[..., Node]:
    def lower(out: Result, x: Node, dim: Any = None, keepdim: bool = False) -> Node:
        dims = [] if dim == [] else wrap_dims(dim, len(x.shape))
        return reshape(reduce(kind, cast(x, torch.bool), dims), out.shape)

    return lower


def _with_position(kind: str) -> Callable[..., tuple[Node, Node]]:
    return lambda out, *args: (_plain(kind)(out, *args), _plain(f"arg{kind}")(out, *args))


for _kind in ("sum", "prod", "argmax", "argmin"):
    lowers(_kind)(_plain(_kind))
for _kind, _quantifier in (("max", "any"), ("min", "all")):
    lowers(f"a{_kind} {_kind}.default")(_plain(_kind))
    lowers(f"{_kind}.dim")(_with_position(_kind))
    lowers(_quantifier)(_logical(_kind))

lowers("aminmax")(lambda out, x, dim=None, keepdim=False: (_plain("min")(out, x, dim), _plain("max")(out, x, dim)))


@lowers("mean")
def average(out: Result, x: Node, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Node:
    dims = wrap_dims(dim, len(x.shape))
    return reshape(mean(_from_zero(cast(x, out.dtype), dims), dims), out.shape)


def moments(x: Node, dims: Sequence[int]) -> tuple[Node, Node, Node]:
    """(mean, x - mean, sum of squared deviations), in two passes so that nothing cancels."""
    centre = mean(x, dims)
    deviation = sub(x, centre)
    return centre, deviation, reduce("sum", mul(deviation, deviation), dims)


@lowers("var_mean.correction")
def var_mean(out: Result, x: Node, dim: Any = None, correction: Any = None, keepdim: bool = False) -> tuple[Node, Node]:
    known(correction)
    centre, _, squares = moments(x, wrap_dims(dim, len(x.shape)))
    freedom = max(x.numel // centre.numel - (1 if correction is None else correction), 0)
    return reshape(div(squares, freedom), out.shape), reshape(centre, out.shape)


@lowers("std_mean.correction")
def std_mean(*args: Any, **kwargs: Any) -> tuple[Node, Node]:
    variance, centre = var_mean(*args, **kwargs)
    return apply("sqrt", variance), centre


lowers("var.correction")(lambda *args, **kwargs: var_mean(*args, **kwargs)[0])
lowers("std.correction")(lambda *args, **kwargs: std_mean(*args, **kwargs)[0])


@lowers("linalg_vector_norm norm.Scalar norm.ScalarOpt_dim")
def norm(out: Result, x: Node, order: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Node:
    known(order)
    order = 2 if order is None else order
    x, dims = cast(x, compute_type(out.dtype)), wrap_dims(dim, len(x.shape))
    if order == 0:
        total = reduce("sum", cast(apply("ne", x, 0), x.dtype), dims)
    elif math.isinf(order):
        total = reduce("max" if order > 0 else "min", apply("abs", x), dims)
    else:
        total = reduce("sum", power(x if order == 2 else apply("abs", x), cast(order, x.dtype)), dims)
        total = power(total, cast(1 / order, x.dtype))
    return reshape(total, out.shape)


def _shifted_exp(x: Node, dim: int) -> tuple[Node, Node, Node]:
    dims = wrap_dims(dim, len(x.shape))
    shifted = sub(x, reduce("max", x, dims))
    weights = apply("exp", shifted)
    return shifted, weights, reduce("sum", weights, dims)


@lowers("_softmax")
def softmax(out: Result, x: Node, dim: int, half_to_float: bool = False) -> Node:
    _, weights, total = _shifted_exp(x, dim)
    return mul(weights, div(1, total))


@lowers("_log_softmax")
def log_softmax(out: Result, x: Node, dim: int, half_to_float: bool = False) -> Node:
    shifted, _, total = _shifted_exp(x, dim)
    return sub(shifted, apply("log", total))


@lowers("logsumexp")
def logsumexp(out: Result, x: Node, dim: Any, keepdim: bool = False) -> Node:
    x, dims = cast(x, compute_type(out.dtype)), wrap_dims(dim, len(x.shape))
    peak = reduce("max", x, dims)
    peak = where(is_infinite(peak), 0, peak)
    return reshape(add(apply("log", reduce("sum", apply("exp", sub(x, peak)), dims)), peak), out.shape)


def _scan(kind: str) -> Callable[..., Node]:
    def lower(out: Result, x: Node, dim: int, dtype: Any = None) -> Node:
        if out.dtype == torch.bool:
            raise Unsupported("it accumulates in booleans")
        x = cast(x, out.dtype)
        if not x.shape or x.shape[dim] == 1:
            return _from_zero(x, ()) if kind == "sum" and x.shape else x
        return Scan(x.shape, compute_type(x.dtype), kind, x, dim % len(x.shape))

    return lower


lowers("cumsum")(_scan("sum"))
lowers("cumprod")(_scan("prod"))


def _running_best(kind: str) -> Callable[..., tuple[Node, Node]]:
    """The last of equal values wins, and so does the last NaN."""

    def lower(out: Result, x: Node, dim: int) -> tuple[Node, Node]:
        if not x.shape or x.shape[dim] == 1:
            return x, build.full(x.shape, 0, torch.int64)
        x, dim = cast(x, torch.int32) if x.dtype == torch.bool else build.widen(x), dim % len(x.shape)
        best, place = Scan(x.shape, x.dtype, kind, x, dim), build.position(x.shape, own_index(x.shape)[dim])
        wins = apply("or", apply("eq", x, best), apply("ne", x, x))
        return best, Scan(x.shape, place.dtype, "max", where(wins, place, 0), dim)

    return lower


lowers("cummax")(_running_best("max"))
lowers("cummin")(_running_best("min"))
lowers("sort median nanmedian kthvalue topk")(optional)


def _affine(x: Node, weight: Node | None, bias: Node | None, dim: int | None = None) -> Node:
    for op, parameter in (("mul", weight), ("add", bias)):
        if parameter is not None:
            parameter = parameter if dim is None else build.along(parameter, dim, len(x.shape))
            x = apply(op, x, cast(parameter, x.dtype))
    return x


def _normalise(x: Node, dims: Sequence[int], eps: float) -> tuple[Node, Node, Node, Node]:
    """(normalised x, mean, 1 / deviation, variance)."""
    centre, deviation, squares = moments(x, dims)
    variance = div(squares, x.numel // centre.numel)
    scale = apply("rsqrt", add(variance, eps))
    return mul(deviation, scale), centre, scale, variance


@lowers("native_layer_norm")
def layer_norm(out: Result, x: Node, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> tuple[Node, ...]:
    normalised, centre, scale, _ = _normalise(x, range(len(x.shape) - len(shape), len(x.shape)), eps)
    return _affine(normalised, weight, bias), centre, scale


@lowers("rms_norm")
def rms_norm(out: Result, x: Node, shape: Sequence[int], weight: Any = None, eps: Any = None) -> Node:
    eps = torch.finfo(compute_type(x.dtype)).eps if eps is None else eps
    square = mean(mul(x, x), range(len(x.shape) - len(shape), len(x.shape)))
    return _affine(mul(x, apply("rsqrt", add(square, eps))), weight, None)


@lowers("native_group_norm")
def group_norm(out: Result, x: Node, weight: Any, bias: Any, *settings: Any) -> tuple[Node, ...]:
    batch, _, _, groups, eps = settings
    normalised, centre, scale, _ = _normalise(reshape(x, (batch, groups, x.numel // batch // groups)), [2], eps)
    statistics = [reshape(each, (batch, groups)) for each in (centre, scale)]
    return _affine(reshape(normalised, x.shape), weight, bias, 1), *statistics


@lowers("_native_batch_norm_legit_no_training")
def batch_norm_inference(out: Result, x: Node, weight: Any, bias: Any, *settings: Any) -> tuple[Node | None, ...]:
    running_mean, running_variance, _, eps = settings
    x = build.widen(x)
    scale = _affine(invstd := apply("rsqrt", add(cast(running_variance, x.dtype), eps)), weight, None)
    centred = sub(x, build.along(centre := cast(running_mean, x.dtype), 1, len(x.shape)))
    return _affine(centred, scale, bias, 1), centre, invstd


def _unbiased(variance: Node, count: int) -> Node:
    return div(mul(variance, count), count - 1) if varies(count) else mul(variance, count / max(count - 1, 1))


@lowers("_native_batch_norm_legit.no_stats _native_batch_norm_legit_functional")
def batch_norm(out: Result, x: Node, weight: Any, bias: Any, *settings: Any) -> tuple[Node | None, ...]:
    *running, training, momentum, eps = settings
    if not training:
        return *batch_norm_inference(out, x, weight, bias, *running, momentum, eps), *running
    normalised, centre, scale, variance = _normalise(x, [0, *range(2, len(x.shape))], eps)
    count = x.numel // centre.numel
    fresh = [reshape(each, [centre.numel]) for each in (centre, _unbiased(variance, count), scale)]
    updated = [
        add(mul(cast(old, new.dtype), 1 - momentum), mul(new, momentum))
        for old, new in zip(running, fresh, strict=False)
    ]
    return _affine(normalised, weight, bias, 1), fresh[0], fresh[2], *updated
