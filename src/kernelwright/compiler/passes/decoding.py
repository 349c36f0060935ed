"""Attention from a single query, as in decoding: three small reductions that read the cache where it lies."""

import math
from typing import Any

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.build import add, apply, div, mul, reduce, sub, where
from kernelwright.compiler.ir.folding import past_copies
from kernelwright.compiler.ir.graph import Node, Reduce, changed, own_index
from kernelwright.compiler.ir.sizes import varies


def one_query(
    out: Node,
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Node | None = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Node | None:
    """The arguments are those of scaled_dot_product_attention. Heads that share keys never get copies of them."""
    if out.shape[-2] != 1 or dropout_p != 0 or is_causal is not False or isinstance(scale, Node):
        return None
    if varies(scale, query.shape[-1]) or key.shape[-2] == 1:
        return None
    *outer, _, _ = out.shape
    last = len(outer) + 1

    def by_head(node: Node) -> Node:
        node = past_copies(node)
        if enable_gqa:
            index = own_index(shape := (*node.shape[:-3], outer[-1], *node.shape[-2:]))
            index[-3] //= outer[-1] // node.shape[-3]
            node = build.reindex(node, shape, index)
        return build.expand(node, (*outer, *node.shape[-2:]))

    scores = reduce("sum", mul(query, by_head(key)), [last], window=True)
    scores = changed(scores, swept=True) if isinstance(scores, Reduce) else scores  # so that all keys run at once
    scores = mul(scores, query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask:
        mask = build.reshape(build.expand(attn_mask, (*outer, 1, key.shape[-2])), scores.shape)
        if mask.dtype == torch.bool:  # PyTorch adds it, so a hidden key's NaN stays
            mask = where(mask, build.full(mask.shape, 0, scores.dtype), -math.inf)
        scores = add(scores, mask)
    peak = reduce("max", scores, [last - 1])
    weights = apply("exp", sub(scores, where(apply("eq", peak, -math.inf), 0, peak)))
    mass = reduce("sum", weights, [last - 1])
    weights = div(weights, where(apply("eq", mass, 0), 1, mass))  # a query that sees no key gives zeros
    return reduce("sum", mul(weights, by_head(value)), [last - 1], window=True)
