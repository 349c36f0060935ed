"""Attention within sequences and its gradients, as ops that `passes/packed_attention.py` takes over.

They are only ever traced. Queries are (tiles, rows, heads, features), and keys and values (slots, heads, features).
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

NAMESPACE = "kernelwright_packed"
_RANGES = "Tensor? owner, Tensor first, Tensor seen, Tensor? skipped, float scale"
_SCHEMAS = {
    "attention": "Tensor value, {}, bool is_safe, Tensor[] logits, Tensor[] places, Tensor[] starts",
    "logsumexp": "{}",
    "gradient": "Tensor value, {}, Tensor[] statistics, Tensor[] second, bool are_by_key",
}
_library = torch.library.Library(NAMESPACE, "DEF")


def _sums(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return value.new_empty(*query.shape[:-1], value.shape[-1])


def _statistics(query: Tensor, *_: Any) -> Tensor:
    return query.new_empty(*query.shape[:-1], 1, dtype=torch.float32)


for _name, _rest in _SCHEMAS.items():
    _library.define(f"{_name}(Tensor query, Tensor key, {_rest.format(_RANGES)}) -> Tensor")
    torch.library.register_fake(f"{NAMESPACE}::{_name}", _statistics if _name == "logsumexp" else _sums, lib=_library)
ops = getattr(torch.ops, NAMESPACE)


class Ranges(NamedTuple):
    """The slots of the other side that each row meets: `seen` from its sequence's `first`, less those `skipped`."""

    owner: Tensor | None
    """Of each tile. None if each sequence has one."""
    first: Tensor
    seen: Tensor
    skipped: Tensor | None = None


class Differentiable(torch.autograd.Function):
    """Each gradient works the weights out again. Those of keys and values are attention with the sides swapped."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, *ranges: Any) -> Tensor:
        """`ranges` are the queries', and then the keys'."""
        out = ops.attention(query, key, value, *ranges[:4], scale, True, [], [], [])
        ctx.save_for_backward(query, key, value, out, *ranges)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        query, key, value, out, *ranges = ctx.saved_tensors
        own, swapped = (*ranges[:4], ctx.scale), (*ranges[4:], ctx.scale)
        statistics = [ops.logsumexp(query, key, *own), (upstream.float() * out.float()).sum(-1, keepdim=True)]
        by_query, by_upstream = query.flatten(0, 1), upstream.flatten(0, 1)
        keys, values = (each.unflatten(0, Ranges(*ranges[4:]).seen.shape) for each in (key, value))
        of_query = ops.gradient(query, key, key, *own, statistics, [upstream, value], False)
        of_key = ops.gradient(keys, by_query, by_query, *swapped, statistics, [values, by_upstream], True)
        of_value = ops.gradient(keys, by_query, by_upstream, *swapped, statistics[:1], [], True)
        return of_query, of_key.flatten(0, 1), of_value.flatten(0, 1), None, *[None] * len(ranges)
