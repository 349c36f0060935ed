"""Attention within sequences, fused or written out, as one op."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kernelwright.compiler.frontend.capture.ragged.batched import Batched, needs_gradient, retiled
from kernelwright.compiler.frontend.capture.ragged.context import spread, tracer
from kernelwright.compiler.frontend.capture.ragged.dims import Dim, Padded
from kernelwright.compiler.frontend.capture.ragged.numbers import Number
from kernelwright.compiler.frontend.capture.ragged.packed_ops import Differentiable, Ranges, ops
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.target import target_of

MAX_FEATURES, MAX_TRAINED_FEATURES = 1152, 512
"""Of a key and its value together."""
DTYPES, FEATURE, ONE = {torch.float32, *HALVES}, "0", "1"


def suits(q: Batched, k: Batched, v: Batched) -> bool:
    axis, sizes = q.ndim - 2, (q.shape[-1], v.shape[-1])
    if torch.is_autocast_enabled(q.device.type):
        return False
    if not (q.ndim == k.ndim == v.ndim and k.ragged == v.ragged == [axis] and q.ragged in ([], [axis])):
        return False
    is_fixed = all(type(size) is int for size in (*sizes, *q.shape[:axis], *k.shape[:axis], *v.shape[:axis]))
    if needs_gradient(q, k, v) and ((q.tiled and q.tiled.first is None) or sum(sizes) > MAX_TRAINED_FEATURES):
        return False
    has_kernels = q.device.type == "cpu" or bool(target_of(str(q.device)).mma)
    return is_fixed and has_kernels and {x.dtype for x in (q, k, v)} <= DTYPES and sum(sizes) <= MAX_FEATURES


def _is_by_query(logits: Batched, q: Batched, k: Batched) -> bool:
    """Whether each tile of queries has all of its keys, in order."""
    keys = k.tiled
    assert keys
    return keys.first is not None and (
        logits.tiled is q.tiled if q.tiled else logits.tiled is keys and keys.owner is None
    )


def is_laid_out(logits: Batched, q: Batched, k: Batched, v: Batched) -> bool:
    """Whether the op can take them."""
    assert logits.scores
    is_plain = logits.dtype in DTYPES and not needs_gradient(logits, q, k, v) and not logits.scores.softmax
    return is_plain and (logits.scores.is_uniform or _is_by_query(logits, q, k))


def snapshot(x: Batched) -> Batched:
    copy = Batched(x.data, x.sizes)
    copy.memory, copy.version = x.memory, x.version
    return copy


def weighted_sum(a: Batched, left: str, b: Batched, right: str, out: str) -> Batched | None:
    """An einsum, if it is the second product of an attention that is written out."""
    (weights, labels), (v, theirs) = sorted([(a, left), (b, right)], key=lambda each: not _is_softmax(each[0]))
    if not (scores := weights.scores) or not scores.softmax or weights.dtype != v.dtype:
        return None
    logits, axis = scores.softmax
    key, names = labels[axis], dict(zip(scores.labels, labels, strict=True))
    features = {each for _, own in scores.operands for each in own} - names.keys()
    names |= dict.fromkeys(features, FEATURE)
    operands = [(x, "".join(names[each] for each in own)) for x, own in scores.operands]
    (q, own), (k, other) = sorted(operands, key=lambda each: key in each[1])
    columns, rows = set(theirs) - set(labels), [labels[at] for at in weights.ragged if at != axis]
    is_attention = len(features) == len(columns) == 1 and set(out) == {*labels, *columns} - {key}
    is_attention &= FEATURE in own and FEATURE in other and key in theirs and key not in own
    if not is_attention or {*rows} & {*other, *theirs} or any(x.version != x.memory.version for x in (q, k)):
        return None
    heads = sorted((each for each in labels if each not in (key, *rows)), key=lambda each: each not in other)
    row, (column,) = next(iter(rows), ONE), columns
    q, k = _arranged(q, own, [*heads, row, FEATURE]), _arranged(k, other, [*heads, key, FEATURE])
    v, logits = _arranged(v, theirs, [*heads, key, column]), _arranged(logits, labels, [*heads, row, key])
    product = _arranged(Batched(scores.product, weights.sizes), labels, [*heads, row, key])
    logits.scores = replace(scores, product=product.data, softmax=None)
    if not suits(q, k, v) or not is_laid_out(logits, q, k, v):
        return None
    found = attend(q, k, v, logits=logits, is_safe=False)
    assert k.tiled
    if not rows:  # a sum of no terms
        found = Batched(torch.where(spread(k.tiled.counts > 0, found.data.dim() - 1), found.data[..., 0, :], 0))
    return _arranged(found, [*heads, *rows, column], out)


def _is_softmax(x: Batched) -> bool:
    return bool(x.scores and x.scores.softmax)


def _arranged(x: Batched, labels: Sequence[str], wanted: Sequence[str]) -> Batched:
    """With dimensions of size 1 for the labels that it lacks."""
    known = [*labels, *(each for each in wanted if each not in labels)]
    sizes, order = [*x.sizes, *[1] * len(wanted)], [known.index(each) for each in wanted]
    data = spread(x.data, len(known) + 1).permute(0, *(at + 1 for at in order))
    return Batched(data, [sizes[at] for at in order])


def attend(
    q: Batched,
    k: Batched,
    v: Batched,
    is_causal: Any = False,
    scale: float = 1.0,
    logits: Batched | None = None,
    is_safe: bool = True,
) -> Batched:
    """Each query sees the first few keys of its sequence. If it `is_safe`, one that sees none gives zeros."""
    queries, keys, axis, trace = q.tiled, k.tiled, q.ndim - 2, tracer()
    assert keys
    keys = keys if keys.first is not None else Dim.dense(keys.length, keys.limit, keys.capacity)
    assert keys.first is not None
    outer = torch.broadcast_shapes(*(each.shape[:axis] for each in (q, k, v)))
    tiles, rows = (queries.tiles, queries.rows) if queries else (keys.counts.shape[0], q.shape[axis])

    def by_tile(values: Tensor) -> Tensor:
        return spread(queries.by_tile(values) if queries else values, 2)

    def by_row(data: Tensor) -> Tensor:
        return data.movedim(axis + 1, 1).expand(tiles, rows, *outer, -1).reshape(tiles, rows, -1, data.shape[-1])

    seen = by_tile(keys.counts)
    if isinstance(is_causal, Number) or is_causal:
        causal = torch.minimum(seen, (queries.position if queries else trace.arange(rows)) + 1)
        seen = torch.where(by_tile(is_causal.to(bool).data), causal, seen) if isinstance(is_causal, Number) else causal
    seen = torch.where(queries.valid, seen, 0) if queries else seen
    key, value = (
        each.expand(-1, *outer, -1).reshape(each.shape[0], -1, each.shape[-1])
        for each in (retiled(x, axis, keys).rows() for x in (k, v))
    )
    modified: list[Tensor] = []
    if logits is not None and logits.scores:
        first = slice(1 if logits.scores.is_uniform else None)
        parts = (
            each[first, ..., first if queries else slice(None), first] for each in (logits.data, logits.scores.product)
        )
        modified = [by_row(each).expand(-1, -1, -1, Padded(keys).width) for each in parts]
    ranges = Ranges(queries.owner if queries else None, keys.first, _if_active(seen, queries).expand(tiles, rows))
    if needs_gradient(q, k, v):
        data = Differentiable.apply(
            by_row(q.data), key, value, scale, *ranges, *_swapped(queries, rows, keys, is_causal)
        )
    else:
        starts = {start.form: start.data for _, start in keys.ranges}
        known = [places for places, _ in keys.ranges], [starts[start.form] for _, start in keys.ranges]
        data = ops.attention(by_row(q.data), key, value, *ranges, scale, is_safe, modified, *known)
    sizes = [*outer, q.sizes[axis], v.shape[-1]]
    return Batched(data.view(tiles, rows, *outer, -1).movedim(1, axis + 1), sizes)


def _if_active(seen: Tensor, dim: Dim | None) -> Tensor:
    """An iteration that is skipped has nothing to do."""
    active = tracer().scope.active
    if active is None or (dim and dim.scope is tracer().scope):
        return seen
    return torch.where(spread(dim.by_tile(active) if dim else active, 2), seen, 0)


def _swapped(queries: Dim | None, rows: int, keys: Dim, is_causal: Any) -> Ranges:
    """The queries that see each key."""
    count = keys.counts.shape[0]
    first = queries.first if queries else tracer().arange(count) * rows
    assert first is not None
    seen = torch.where(keys.valid, spread(keys.by_tile(queries.counts), 2) if queries else rows, 0)
    skipped = keys.position if isinstance(is_causal, Number) or is_causal else None
    if isinstance(is_causal, Number):
        skipped = torch.where(spread(keys.by_tile(is_causal.to(bool).data), 2), keys.position, 0)
    return Ranges(keys.owner, first, _if_active(seen, keys), skipped)
