"""Attention within sequences as one op, which `passes/packed_attention.py` takes over. It is only ever traced."""

from typing import Any

import torch
from torch import Tensor

from kernelwright.compiler.frontend.capture.ragged.batched import Batched, needs_gradient, retiled
from kernelwright.compiler.frontend.capture.ragged.context import spread, tracer
from kernelwright.compiler.frontend.capture.ragged.dims import Dim
from kernelwright.compiler.frontend.capture.ragged.numbers import Number, kind_of
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.target import target_of

PACKED_OP = "torch.ops.kernelwright_packed.attention.default"
MAX_FEATURES = 1152
"""Of a key and its value together."""
_library = torch.library.Library("kernelwright_packed", "DEF")
_library.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? owner, Tensor first, Tensor seen, float scale,"
    " Tensor[] places, Tensor[] starts) -> Tensor"
)


@torch.library.register_fake("kernelwright_packed::attention", lib=_library)
def _result(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty(*query.shape[:-1], value.shape[-1])


def suits(q: Batched, k: Batched, v: Batched, scale: Any) -> bool:
    axis, sizes = q.ndim - 2, (q.shape[-1], v.shape[-1])
    if needs_gradient(q, k, v) or q.dtype not in (torch.float32, *HALVES) or torch.is_autocast_enabled(q.device.type):
        return False
    if not (q.ndim == k.ndim == v.ndim and k.ragged == v.ragged == [axis] and q.ragged in ([], [axis])):
        return False
    is_fixed = all(type(each) is int for each in (*sizes, *q.shape[:axis]))
    is_plain = scale is None or (type(scale) is kind_of(scale) and 0 < scale < float("inf"))
    has_kernels = q.device.type == "cpu" or bool(target_of(str(q.device)).mma)
    return is_fixed and is_plain and has_kernels and sum(sizes) <= MAX_FEATURES


def attend(q: Batched, k: Batched, v: Batched, is_causal: Any, scale: float | None) -> Batched:
    """Each query sees the first few keys of its sequence."""
    queries, keys, axis, trace = q.tiled, k.tiled, q.ndim - 2, tracer()
    assert keys
    keys = keys if keys.first is not None else Dim.dense(keys.length, keys.limit, keys.capacity)
    outer = torch.broadcast_shapes(*(each.shape[:axis] for each in (q, k, v)))
    tiles, rows = (queries.tiles, queries.rows) if queries else (keys.counts.shape[0], q.shape[axis])

    def by_tile(values: Tensor) -> Tensor:
        return spread(queries.by_tile(values) if queries else values, 2)

    seen = by_tile(keys.counts)
    if isinstance(is_causal, Number) or is_causal:
        causal = torch.minimum(seen, (queries.position if queries else trace.arange(rows)) + 1)
        seen = torch.where(by_tile(is_causal.to(bool).data), causal, seen) if isinstance(is_causal, Number) else causal
    seen = torch.where(queries.valid, seen, 0) if queries else seen
    query = q.data.movedim(axis + 1, 1).expand(tiles, rows, *outer, -1).reshape(tiles, rows, -1, q.shape[-1])
    key, value = (
        each.expand(-1, *outer, -1).reshape(each.shape[0], -1, each.shape[-1])
        for each in (retiled(x, axis, keys).rows() for x in (k, v))
    )
    starts = {start.form: start.data for _, start in keys.ranges}
    data = torch.ops.kernelwright_packed.attention(
        *(query, key, value, queries.owner if queries else None, keys.first, seen.expand(tiles, rows)),
        q.shape[-1] ** -0.5 if scale is None else float(scale),
        *([places for places, _ in keys.ranges], [starts[start.form] for _, start in keys.ranges]),
    )
    sizes = [*outer, q.sizes[axis], v.shape[-1]]
    return Batched(data.view(tiles, rows, *outer, -1).movedim(1, axis + 1), sizes)
