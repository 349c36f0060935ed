"""Rules for matmuls and attention. An operand that differs by iteration is looked up once for each tile."""

import math
import string
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelwright.compiler.frontend.capture.ragged import packed
from kernelwright.compiler.frontend.capture.ragged.batched import (
    Batched,
    Scores,
    Size,
    assume_equal,
    dim_of,
    is_ragged,
    lifted,
    needs_gradient,
    positions,
    retiled,
    rule,
    windows,
)
from kernelwright.compiler.frontend.capture.ragged.context import Unsupported, spread, tracer
from kernelwright.compiler.frontend.capture.ragged.dims import Dim, Padded
from kernelwright.compiler.frontend.capture.ragged.numbers import Number, Symbolic
from kernelwright.compiler.frontend.capture.ragged.pointwise import pointwise
from kernelwright.compiler.frontend.capture.ragged.reductions import reduce, softmax, to, widened
from kernelwright.compiler.frontend.capture.ragged.shapes import repeat_evenly, replaced, transpose, unsqueeze

BATCH = "Z"


def _without_repeats(x: Batched, labels: str, other: Batched, theirs: str, out: str) -> tuple[Batched, str]:
    """Drops dimensions that are only broadcast, so that the other operand's become more rows of one matmul."""
    for at in reversed(range(x.ndim)):
        label, size = labels[at], x.sizes[at]
        if label in theirs and not is_ragged(size) and label in out:
            is_expanded = x.data.stride(at + 1) == 0 and other.sizes[theirs.index(label)] == size
            if size == 1 or is_expanded:
                was_zero_padded = x.is_zero_padded
                x, labels = Batched(x.data.select(at + 1, 0), replaced(x.sizes, at)), labels.replace(label, "")
                x.is_zero_padded = was_zero_padded
    return x, labels


def contract(a: Batched, left: str, b: Batched, right: str, out: str) -> Batched:
    """An einsum of two operands."""
    if (attended := packed.weighted_sum(a, left, b, right, out)) is not None:
        return attended
    result = _contract(a, left, b, right, out)
    if result.ragged and len(a.ragged) < 2 > len(b.ragged):
        result.scores = Scores(((packed.snapshot(a), left), (packed.snapshot(b), right)), out, result.data)
    return result


def _contract(a: Batched, left: str, b: Batched, right: str, out: str) -> Batched:
    b, right = _without_repeats(b, right, a, left, out)
    a, left = _without_repeats(a, left, b, right, out)
    operands, has_gradient = [(a, left), (b, right)], needs_gradient(a, b)
    ragged = {
        label: size
        for x, labels in operands[::-1]
        for label, size in zip(labels, x.sizes, strict=True)
        if is_ragged(size)
    }
    both = [labels[x.axis or 0] for x, labels in operands if len(x.ragged) > 1]
    tiled_label = next(iter([*both, *(each for each in out if each in ragged), *ragged]), "")
    is_paired = len(ragged) < 2 or (tiled_label in out and (both or set(ragged) <= set(out)))
    if both[1:] or len(ragged) > 2 or not is_paired:
        raise Unsupported("a product has too many ragged dimensions")
    ragged |= {
        label: size
        for x, labels in operands
        if x.ragged[1:]
        for label, size in zip(labels, x.sizes, strict=True)
        if is_ragged(size)
    }
    tiled = dim_of(ragged[tiled_label]) if ragged else None

    def laid_out(x: Batched, labels: str) -> tuple[Tensor, str]:
        own = [at for at, label in enumerate(labels) if label in ragged]
        is_summed = any(labels[at] not in out for at in own)
        if len(own) == 1:
            x = retiled(x, own[0], dim_of(ragged[labels[own[0]]]))
        elif len(own) != len(x.ragged):
            raise Unsupported("a fixed size meets a ragged one")
        if tiled and len(own) == 1 and labels[own[0]] != tiled_label:
            return windows(x, tiled, is_summed), BATCH + labels
        data = x.filled(0) if has_gradient or (is_summed and not x.is_zero_padded) else x.data
        if not own and data.shape[0] == 1:
            return data[0], labels
        return tiled.by_tile(data) if tiled and not own else data, BATCH + labels

    (first, left), (second, right) = (laid_out(*each) for each in operands)
    is_split = tiled is not None and tiled.owner is not None and tiled_label not in out
    dtype, batch = first.dtype, BATCH * (BATCH in left + right)
    if is_split and first.dtype == second.dtype and dtype.is_floating_point:
        first, second = (each.to(torch.promote_types(dtype, torch.float32)) for each in (first, second))
    has_own_matrix = BATCH in right and b.ndim == 2 and not b.ragged
    is_used = tiled.valid.any(1) if tiled and tiled.owner is not None and has_own_matrix and not is_split else None
    data = torch.einsum(f"{left},{right}->{batch}{out}", first, second)
    if is_used is not None:  # so that a grouped GEMM skips the empty tiles
        data = torch.where(spread(is_used, data.dim()), data, 0)
    data = tiled.total(data, "sum").to(dtype) if tiled and is_split else data if batch else data[None]
    sizes: list[Size] = [1] * len(out)
    for label in (each for each in out if each in ragged):
        sizes[out.index(label)] = dim_of(ragged[label]) if label == tiled_label else Padded(dim_of(ragged[label]))
    return Batched(data, sizes)


@rule("matmul __matmul__ mm bmm mv dot")
def matmul(func: Any, first: Any, second: Any) -> Batched:
    a, b = lifted(first), lifted(second)
    batch = string.ascii_uppercase[: max(a.ndim - 2, b.ndim - 2, 0)]
    left, right = (batch[len(batch) - max(x.ndim - 2, 0) :] for x in (a, b))
    rows, columns = "m" * (a.ndim > 1), "n" * (b.ndim > 1)
    return contract(a, f"{left}{rows}k", b, f"{right}k{columns}", batch + rows + columns)


@rule("linear")
def linear(func: Any, x: Any, weight: Any, bias: Any = None) -> Any:
    if not any(isinstance(each, Symbolic) for each in (weight, bias)) and x.ndim - 1 not in x.ragged:
        return Batched(F.linear(x.filled(0) if needs_gradient(x, weight, bias) else x.data, weight, bias), x.sizes)
    product = matmul(None, x, transpose(None, lifted(weight)))
    return product if bias is None else to(pointwise(torch.add, product, bias), product.dtype)


@rule("einsum")
def einsum(func: Any, equation: str, *operands: Any) -> Batched:
    given, arrow, out = equation.replace(" ", "").partition("->")
    labels = given.split(",")
    if not arrow or len(labels) != 2 or "." in given or BATCH in given or any(len(set(x)) < len(x) for x in labels):
        raise Unsupported("it is an einsum of other than two plain operands")
    return contract(lifted(operands[0]), labels[0], lifted(operands[1]), labels[1], out)


rule("outer")(lambda func, a, b: pointwise(torch.mul, unsqueeze(None, lifted(a), 1), b))


@rule("scaled_dot_product_attention")
def attention(
    func: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: Any = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    q, k, v = lifted(query), lifted(key), lifted(value)
    may_be_causal = isinstance(is_causal, Number) or is_causal
    if dropout_p or (may_be_causal and attn_mask is not None) or any(x.ndim - 1 in x.ragged for x in (q, k, v)):
        raise Unsupported("it is attention with dropout")
    if len({x.dtype for x in (q, k, v)}) > 1 and not torch.is_autocast_enabled(q.device.type):
        raise Unsupported("its operands differ in type")
    if enable_gqa:
        k, v = (repeat_evenly(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    if attn_mask is None and packed.suits(q, k, v) and (scale is None or (type(scale) is float and scale > 0)):
        return packed.attend(q, k, v, is_causal, q.shape[-1] ** -0.5 if scale is None else scale)
    if all(x.ragged == [q.ndim - 2] for x in (q, k, v)) and attn_mask is None and not isinstance(scale, Symbolic):
        return _between_segments(q, k, v, is_causal, scale)
    if torch.is_autocast_enabled(q.device.type):
        raise Unsupported("it is attention under autocast")
    scores = matmul(None, widened(q), transpose(None, widened(k), -2, -1))
    scores = pointwise(torch.mul, scores, q.shape[-1] ** -0.5 if scale is None else scale)
    if may_be_causal:
        attn_mask = pointwise(torch.le, positions(k.sizes[-2]), unsqueeze(None, positions(q.sizes[-2]), 1))
        attn_mask = pointwise(torch.where, Number.of(is_causal), attn_mask, True)
    if attn_mask is not None:
        is_flag = attn_mask.dtype == torch.bool
        scores = (
            pointwise(torch.where, attn_mask, scores, -math.inf) if is_flag else pointwise(torch.add, scores, attn_mask)
        )
    if scores.scores and packed.suits(q, k, v) and packed.is_laid_out(scores, q, k, v):
        return packed.attend(q, k, v, logits=scores)
    shown = reduce("sum", to(pointwise(torch.ne, scores, -math.inf), torch.int32), [scores.ndim - 1])
    weights = pointwise(torch.where, pointwise(torch.gt, shown, 0), softmax(torch.softmax, scores, -1), 0.0)
    return to(matmul(None, weights, widened(v)), q.dtype)


def _between_segments(q: Batched, k: Batched, v: Batched, is_causal: Any, scale: Any) -> Any:
    """Each tile of queries has a window on the keys, of which each row sees the first few."""
    queries, keys, axis = q.tiled, k.tiled, q.ndim - 2
    assert isinstance(queries, Dim) and isinstance(keys, Dim)
    assume_equal(keys, v.sizes[axis])
    dtype, padded = q.dtype, Padded(keys)
    if q.device.type == "cpu":  # which has no kernels in half precision
        q, k, v = map(widened, (q, k, v))
    seen = queries.by_tile(keys.counts)[:, None]
    if isinstance(is_causal, Number) or is_causal:
        causal = spread(queries.by_tile(Number.of(is_causal).to(bool).data), 2)
        seen = torch.where(causal, torch.minimum(seen, queries.position + 1), seen)
    seen = torch.where(queries.valid, seen, 0).int()
    mask = padded.position(queries).int()[:, None] < seen[:, :, None]
    mask = mask if keys.first is not None else mask & padded.valid(queries)[:, None]
    tensors = [q.filled(0) if needs_gradient(q, k, v) else q.data, windows(k, queries, True)]
    tensors.append(windows(retiled(v, axis, keys), queries, True))
    outer: Sequence[int] = torch.broadcast_shapes(*(each.shape[1:-2] for each in tensors))
    tensors = [
        each.expand(queries.tiles, *outer, -1, -1).reshape(queries.tiles, -1, *each.shape[-2:]) for each in tensors
    ]
    if (loop := tracer().scope.loop) and loop.is_dry:  # no tracer drops attention, since it may draw numbers
        data = tensors[0].new_zeros(*tensors[0].shape[:-1], v.shape[-1])
    else:
        data = F.scaled_dot_product_attention(tensors[0], tensors[1], tensors[2], attn_mask=mask[:, None], scale=scale)
    result = Batched(data.reshape(queries.tiles, *outer, *data.shape[-2:]), q.sizes)
    return result if torch.is_autocast_enabled(q.device.type) else to(result, dtype)
