"""Rules for reductions, for ops along a row, and for losses."""

import math
import operator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelwright.compiler.frontend.capture.ragged.batched import (
    Batched,
    aligned,
    along,
    dim_of,
    lifted,
    needs_gradient,
    positions,
    rule,
    shielded,
    with_rank,
)
from kernelwright.compiler.frontend.capture.ragged.context import Unsupported, tracer
from kernelwright.compiler.frontend.capture.ragged.dims import Dim, Padded, identity
from kernelwright.compiler.frontend.capture.ragged.indexing import checked, gather
from kernelwright.compiler.frontend.capture.ragged.numbers import Symbolic
from kernelwright.compiler.frontend.capture.ragged.pointwise import cast, pointwise
from kernelwright.compiler.frontend.capture.ragged.shapes import (
    axis_of,
    fixed_axis,
    movedim,
    permute,
    squeeze,
    unsqueeze,
)


def to(x: Any, dtype: torch.dtype) -> Any:
    return x if x.dtype == dtype else cast(Tensor.to, x, dtype)


def widened(x: Any) -> Any:
    return to(x, torch.promote_types(x.dtype, torch.float32))


def _axes(x: Batched, dim: Any) -> list[int]:
    return sorted(axis_of(x, each) for each in ([dim] if isinstance(dim, int) else dim or range(x.ndim)))


def reduce(kind: str, x: Batched, axes: list[int], keepdim: bool = True) -> Batched:
    """`kind` is sum, amax or amin."""
    ragged = [at for at in axes if at in x.ragged]
    if x.axis in axes and len(ragged) < len(x.ragged):
        raise Unsupported("it reduces the first of two ragged dimensions")
    for at in ragged if kind != "sum" else ():
        tracer().assume(dim_of(x.sizes[at]).length.data > 0)
    data = x.filled(identity(kind, x.dtype)) if ragged else shielded(x.data, x.sizes)
    data = getattr(data, kind)([at + 1 for at in axes], keepdim=True) if axes else data.clone()
    sizes = [1 if at in axes else size for at, size in enumerate(x.sizes)]
    if x.tiled and x.axis in axes and x.tiled.owner is not None:
        data = x.tiled.total(data, kind)
        data = _shared_by_ties(x, Batched(data.detach(), sizes), axes) if kind != "sum" and needs_gradient(x) else data
    return Batched(data, sizes) if keepdim else _without(Batched(data, sizes), axes)


def _shared_by_ties(x: Batched, best: Batched, axes: list[int]) -> Tensor:
    """The extreme, with a gradient that equal values share evenly, whichever tiles they lie in."""
    wins = pointwise(torch.eq, x, best)
    nothing = Batched(torch.where(wins.data & x.data.isfinite(), x.data - x.data.detach(), 0), x.sizes)
    return best.data + reduce("sum", nothing, axes).data / reduce("sum", wins, axes).data.clamp(min=1)


def _without(x: Batched, axes: list[int]) -> Batched:
    for at in reversed(axes):
        x = squeeze(None, x, at)
    return x


def _count(x: Batched, axes: list[int]) -> Any:
    return math.prod(x.shape[at] for at in axes)


@rule("sum")
def total(func: Any, x: Batched, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    x = to(x, dtype or (x.dtype if x.dtype.is_floating_point else torch.int64))
    return to(reduce("sum", widened(x) if x.dtype.is_floating_point else x, _axes(x, dim), keepdim), x.dtype)


@rule("mean")
def mean(func: Any, x: Batched, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    x, axes = to(x, dtype or x.dtype), _axes(x, dim)
    if not x.dtype.is_floating_point:
        raise Unsupported("it is a mean of integers")
    return to(pointwise(torch.div, reduce("sum", widened(x), axes, keepdim), _count(x, axes)), x.dtype)


@rule("amax amin")
def extreme(func: Any, x: Batched, dim: Any = None, keepdim: bool = False) -> Batched:
    return reduce(func.__name__, x, _axes(x, dim), keepdim)


@rule("any all")
def logical(func: Any, x: Batched, dim: Any = None, keepdim: bool = False) -> Batched:
    is_any = func.__name__ == "any"
    hits = total(None, pointwise(torch.ne if is_any else torch.eq, x, 0), dim, keepdim, dtype=torch.int32)
    result = pointwise(torch.gt if is_any else torch.eq, hits, 0)
    if is_any and x.is_exclusive and not x.ragged:
        tracer().routes = math.prod(x.shape)
    return to(result, torch.uint8) if x.dtype == torch.uint8 else result


@rule("argmax argmin")
def place_of_extreme(func: Any, x: Batched, dim: Any = None, keepdim: bool = False) -> Batched:
    if dim is None and x.ndim != 1:
        raise Unsupported("it numbers the elements of a ragged tensor")
    axis = axis_of(x, dim or 0)
    if axis not in x.ragged:
        result = Batched(func(x.data, axis + 1, keepdim=True), x.sizes)
        return result if keepdim else squeeze(None, result, axis)
    best = reduce(f"a{func.__name__[3:]}", x, [axis])
    wins = pointwise(operator.or_, pointwise(torch.eq, x, best), pointwise(torch.ne, x, x))
    places = movedim(None, with_rank(positions(x.sizes[axis]), x.ndim), -1, axis)
    return reduce("amin", pointwise(torch.where, wins, places, 2**62), [axis], keepdim)


@rule("max min")
def extreme_and_place(func: Any, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    name = func.__name__
    if isinstance(dim, Tensor | Symbolic):
        return pointwise(getattr(torch, f"{name}imum"), x, dim)
    if dim is None:
        return reduce(f"a{name}", x, _axes(x, None), False)
    places = place_of_extreme(getattr(torch, f"arg{name}"), x, dim, True)
    # All of a gradient goes to one of equal values.
    values = gather(None, x, dim, places) if x.data.requires_grad else reduce(f"a{name}", x, [axis_of(x, dim)])
    pair = (values, places) if keepdim else (squeeze(None, values, dim), squeeze(None, places, dim))
    return getattr(torch.return_types, name)(pair)


@rule("var std")
def spread_about_mean(
    func: Any, x: Batched, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> Any:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    axes, wide = _axes(x, dim), widened(x)
    squares = pointwise(torch.square, pointwise(torch.sub, wide, mean(None, wide, axes, True)))
    freedom = pointwise(torch.clamp, lifted(_count(x, axes) - (unbiased if correction is None else correction)), min=0)
    variance = pointwise(torch.div, reduce("sum", squares, axes, keepdim), freedom)
    return to(pointwise(torch.sqrt, variance) if func.__name__ == "std" else variance, x.dtype)


@rule("norm linalg_vector_norm")
def norm(func: Any, x: Batched, p: Any = 2, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    order, axes = options.pop("ord", 2 if p == "fro" else p), _axes(x, dim)
    if order not in (1, 2) or any(each is not None for each in options.values()):
        raise Unsupported("it is a norm of another order")
    data = widened(x).filled(0)
    partial = Batched(
        torch.linalg.vector_norm(data, order, [at + 1 for at in axes], True),
        [1 if at in axes else size for at, size in enumerate(x.sizes)],
    )
    if x.tiled and x.axis in axes and x.tiled.owner is not None:
        partial = Batched(x.tiled.total(partial.data**order, "sum") ** (1 / order))
    return to(partial if keepdim else _without(partial, axes), x.dtype)


def _shifted(x: Batched, axes: list[int]) -> tuple[Batched, Batched]:
    """Less its finite maximum, and that."""
    data = x.filled(-math.inf).detach().amax([at + 1 for at in axes], keepdim=True)
    data = x.tiled.total(data, "amax") if x.tiled and x.axis in axes else data
    peak = Batched(torch.where(data.isinf(), 0, data), [1 if at in axes else n for at, n in enumerate(x.sizes)])
    return pointwise(torch.sub, x, peak), peak


@rule("logsumexp")
def logsumexp(func: Any, x: Batched, dim: Any, keepdim: bool = False) -> Any:
    shifted, peak = _shifted(widened(x), axes := _axes(x, dim))
    result = pointwise(torch.add, pointwise(torch.log, reduce("sum", pointwise(torch.exp, shifted), axes)), peak)
    return to(result if keepdim else _without(result, axes), x.dtype if x.dtype.is_floating_point else result.dtype)


@rule("softmax log_softmax")
def softmax(func: Any, x: Batched, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Any:
    x, axis = to(x, dtype or x.dtype), axis_of(x, dim)
    result = _softmax(x, axis, func.__name__)
    is_first = func.__name__ == "softmax" and x.scores and not x.scores.softmax and axis in x.ragged
    result.scores = replace(x.scores, softmax=(Batched(x.data, x.sizes), axis)) if is_first and x.scores else None
    return result


def _softmax(x: Batched, axis: int, name: str) -> Any:
    size = x.sizes[axis]
    if isinstance(size, Dim):
        shifted = _shifted(widened(x), [axis])[0]
        mass = reduce("sum", weights := pointwise(torch.exp, shifted), [axis])
        mass = pointwise(torch.where, pointwise(torch.isinf, mass), math.nan, mass)
        if name == "softmax":
            return to(pointwise(torch.div, weights, mass), x.dtype)
        return to(pointwise(torch.sub, shifted, pointwise(torch.log, mass)), x.dtype)
    data = shielded(x.data, x.sizes)
    if isinstance(size, Padded) and x.tiled:
        tracer().assume((size.dim.length.data > 0) | (x.tiled.length.data == 0))
        data = torch.where(along(size.valid(x.tiled), axis, x.ndim), data, -math.inf)
    result = Batched(getattr(torch, name)(data, axis + 1), x.sizes)
    result.is_zero_padded = name == "softmax" and isinstance(size, Padded)
    return result


@rule("cumsum")
def cumsum(func: Any, x: Batched, dim: int, *, dtype: Any = None) -> Any:
    x, axis = to(x, dtype or (x.dtype if x.dtype.is_floating_point else torch.int64)), axis_of(x, dim)
    wide, size = widened(x) if x.dtype.is_floating_point else x, x.sizes[axis]
    data = wide.filled(0).cumsum(axis + 1, dtype=wide.dtype)
    if isinstance(size, Dim) and size.owner is not None:
        tiles, ends = tracer().arange(size.tiles), data.narrow(axis + 1, size.rows - 1, 1)
        precedes = (size.owner == size.owner[:, None]) & (tiles < tiles[:, None])
        data = data + torch.where(precedes.view(*precedes.shape, *[1] * x.ndim), ends, 0).sum(1, dtype=wide.dtype)
    return to(Batched(data, x.sizes), x.dtype)


@rule("prod cumprod")
def product(func: Any, x: Batched, dim: Any = None, keepdim: bool = False, **options: Any) -> Batched:
    data, axis = shielded(x.data, x.sizes), fixed_axis(x, dim)
    if func.__name__ == "cumprod":
        return Batched(func(data, axis + 1, **options), x.sizes)
    result = Batched(func(data, axis + 1, True, **options), x.sizes)
    return result if keepdim else squeeze(None, result, axis)


@rule("cosine_similarity")
def cosine_similarity(func: Any, first: Any, second: Any, dim: int = 1, eps: float = 1e-8) -> Any:
    (a, b), sizes = aligned([lifted(first), lifted(second)])
    axis = fixed_axis(pointwise(torch.add, first, second), dim)
    return Batched(func(shielded(a, sizes), shielded(b, sizes), axis + 1, eps), [*sizes[:axis], *sizes[axis + 1 :]])


@rule("normalize")
def normalize(func: Any, x: Batched, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: None = None) -> Batched:
    return pointwise(torch.div, x, pointwise(torch.clamp, norm(None, x, p, dim, True), min=eps))


@rule("layer_norm rms_norm")
def row_norm(func: Any, x: Any, shape: Any, weight: Any = None, *rest: Any, **kwargs: Any) -> Any:
    options = dict(zip(("bias", "eps")[func.__name__ == "rms_norm" :], rest, strict=False)) | kwargs
    x, bias = lifted(x), options.pop("bias", None)
    if any(at >= x.ndim - len(shape) for at in x.ragged):
        raise Unsupported("it normalises along a ragged dimension")
    if not any(isinstance(each, Batched) for each in (weight, bias)):
        options |= {} if bias is None else {"bias": bias}
        return Batched(getattr(F, func.__name__)(x.filled(0), shape, weight, **options), x.sizes)
    if func.__name__ == "rms_norm" and options.get("eps") is None:
        options["eps"] = torch.finfo(widened(x).dtype).eps
    result = Batched(getattr(F, func.__name__)(widened(x).filled(0), shape, **options), x.sizes)
    result = result if weight is None else pointwise(torch.mul, result, weight)
    return to(result if bias is None else pointwise(torch.add, result, bias), x.dtype)


def _reduced(losses: Batched, reduction: str, options: dict[str, Any]) -> Any:
    if any(each is not None for each in options.values()) or reduction not in ("none", "mean", "sum"):
        raise Unsupported("it is a loss with weights")
    return losses if reduction == "none" else (mean if reduction == "mean" else total)(None, losses)


@rule("mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits")
def loss_of_pairs(func: Any, x: Any, target: Any, *, reduction: str = "mean", **options: Any) -> Any:
    settings = {name: options.pop(name) for name in ("beta", "delta") if name in options}

    def each(first: Tensor, second: Tensor) -> Any:
        return func(*torch.broadcast_tensors(first, second), reduction="none", **settings)

    return _reduced(pointwise(each, x, target), reduction, options)


@rule("cross_entropy nll_loss")
def loss_of_classes(
    func: Any, x: Any, target: Any, *, ignore_index: int = -100, reduction: str = "mean", **options: Any
) -> Any:
    smoothing, x, target = options.pop("label_smoothing", 0.0), lifted(x), lifted(target)
    if target.dtype != torch.int64 or x.ndim != target.ndim + 1:
        raise Unsupported("it is a loss over probabilities")
    scores = widened(x if x.ndim < 3 else permute(None, x, 0, *range(2, x.ndim), 1))
    scores = softmax(torch.log_softmax, scores, -1) if func.__name__ == "cross_entropy" else scores
    counts = pointwise(torch.ne, target, ignore_index)
    picked = squeeze(None, gather(None, scores, -1, unsqueeze(None, pointwise(torch.where, counts, target, 0), -1)), -1)
    if smoothing:
        picked = pointwise(torch.lerp, picked, mean(None, scores, -1), smoothing)
    losses = pointwise(torch.where, counts, pointwise(torch.neg, picked), 0.0)
    result = _reduced(losses, "sum" if reduction == "mean" else reduction, options)
    return to(pointwise(torch.div, result, total(None, counts)) if reduction == "mean" else result, x.dtype)


@rule("one_hot")
def one_hot(func: Any, x: Any, num_classes: int = -1) -> Any:
    if type(num_classes) is not int or num_classes < 1:
        raise Unsupported("the number of classes depends on data")
    classes = unsqueeze(None, checked(lifted(x), num_classes, wraps=False), -1)
    return to(pointwise(torch.eq, classes, tracer().arange(num_classes)), torch.int64)
