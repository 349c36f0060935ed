"""`passes/attention.py` finds attention only where these kernels can do it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import torch

from kernelwright.compiler.ir.contractions import Attention, Read
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.graph import Node, changed
from kernelwright.compiler.ir.index import Axis, dense_strides, expr, ravel, unravel
from kernelwright.compiler.ir.rebuild import widened_view
from kernelwright.compiler.ir.sizes import size_hint
from kernelwright.compiler.ir.tiling import is_scaled
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.attention import (  # noqa: F401
    cpp_block_sparse,
    cpp_decoding,
    cuda_decoding,
    triton_block_sparse,
)
from kernelwright.compiler.templates.attention.block_sparse import ON_CPU, ON_GPU, skipping_reads
from kernelwright.compiler.templates.attention.payloads import BlockSparse, Decoding, Flash
from kernelwright.compiler.templates.base import Algorithm, Candidate, Expansion, proposes
from kernelwright.compiler.templates.gemm import formats
from kernelwright.compiler.templates.gemm.algorithm import Tiled
from kernelwright.compiler.templates.gemm.tiler import Tiler, read_through_view, view_of

WEIGHT_PARTS = {torch.float16: 2, torch.bfloat16: 3}
LEAST_KEYS_FOR_TWO_LOOPS = 256
"""From here, the blocks of keys that a mask leaves whole get a loop that does not apply it."""


@proposes(Attention)
def candidates(node: Attention, target: Target) -> Iterator[Candidate]:
    """Always."""
    if node.a.dtype != node.dtype and node.a.dtype in HALVES and target.mma:
        yield from narrow_candidates(FlashAttention, node.a.dtype, node.is_rounded)
        return
    format = "plain" if target.is_cpu else formats.tensor_core_formats(node)[0]
    is_aligned = node.dtype in HALVES and node.a.shape[2] % 8 == node.values.shape[1] % 8 == 0
    if node.heads_per_key and node.softmax != "none" and (target.is_cpu or (target.cuda_cpp and is_aligned)):
        yield Candidate("decoding", DecodingAttention(), -1, replaces=("packed", format))
    yield Candidate("packed" if target.is_cpu else format, FlashAttention(format), 0)


def narrow_candidates(algorithm: Callable[..., Algorithm], dtype: torch.dtype, is_rounded: bool) -> Iterator[Candidate]:
    """For fp32 attention on 16-bit operands. Weights that are rounded once add as much error as rounding the result."""
    if is_rounded:
        yield Candidate("plain", algorithm(), 0, fallback="split weights")
    yield Candidate("split weights", algorithm(weight_parts=WEIGHT_PARTS[dtype]), 1)


def _has_aligned_rows(tiler: Tiler, node: Attention) -> bool:
    """Whether each key and each value is whole vectors of 16 bytes. The kernel then needs no padding."""
    (*keys, feature), (batch, column, key) = map(tiler.steps_within_runs, (node.b, node.values))
    sizes = (*keys, batch, key, node.b.shape[2], node.values.shape[1])
    return feature == column == 1 and all(size_hint(each) >= 0 and each % 8 == 0 for each in sizes)


class DecodingAttention(Tiled):
    def __str__(self) -> str:
        return "decoding attention"

    def with_symbolic_sizes(self, node: Attention, target: Target) -> Self | None:
        return self

    def sums(self, expansion: Expansion, tiler: Tiler, node: Attention) -> Node:
        (batch, _, keys), columns, heads = node.logits.shape, node.values.shape[1], node.heads_per_key
        nest, features = self.nest(batch // heads, heads, 1, columns, 1, keys), Axis("d", node.a.shape[2])
        head, zero = nest.batch * heads + nest.row, expr(0)
        stored = [
            read_through_view("query", node.a, (head, zero, expr(features))),
            read_through_view("keys", node.b, (head, nest.k, expr(features))),
            read_through_view("b", node.values, (head, nest.column, nest.k)),
        ]
        inlined = [Read("logit", node.logits, (head, zero, nest.k))]
        inlined += [Read("hidden", each, (head, zero, zero)) for each in node.hidden]
        inlined += [Read("sink", node.sink, (head, zero, zero))] if node.sink else []
        at = unravel(head * columns + nest.column, node.shape)
        total = nest.result(node.shape, at, Decoding(node.softmax), stored, inlined, chained_k=features)
        expansion.graph.origins[total] = "attention"
        return total


@dataclass(frozen=True)
class FlashAttention(Tiled):
    weight_parts: int = 1

    def __str__(self) -> str:
        return f"{self.format} attention" + f", weights in {self.weight_parts} parts" * (self.weight_parts > 1)

    def with_symbolic_sizes(self, node: Attention, target: Target) -> Self | None:
        return self

    def sums(self, expansion: Expansion, tiler: Tiler, node: Attention) -> Node:
        (batch, rows, keys), columns = node.logits.shape, node.values.shape[1]
        if tiler.target.is_cpu:
            node = changed(node, a=widened_view(node.a), b=widened_view(node.b), values=widened_view(node.values))
        nest, features = self.nest(batch, rows, 1, columns, 1, keys), Axis("d", node.a.shape[2])
        key, value = (nest.batch, nest.k, expr(features)), (nest.batch, nest.column, nest.k)
        stored = [read_through_view("query", node.a, (nest.batch, nest.row, expr(features)))]
        if not tiler.target.is_cpu and self.format == "plain" and _has_aligned_rows(tiler, node):
            stored += [read_through_view("keys", node.b, key), read_through_view("b", node.values, value)]
        else:
            stored += tiler.reads("keys", "key_scale", node.b, key) + tiler.reads("b", "b_scale", node.values, value)
        if node.shown:
            if (mask := (view_of(node.shown), nest.batch)) not in expansion.shared:
                blocks = ON_CPU if tiler.target.is_cpu else ON_GPU
                expansion.shared[mask] = skipping_reads(expansion.graph, node.shown, nest.batch, blocks)
            stored += expansion.shared[mask]
        inlined = [Read("logit", node.logits, (nest.batch, nest.row, nest.k))]
        inlined += [Read("hidden", each, (nest.batch, nest.row, expr(0))) for each in node.hidden]
        inlined += [Read("sink", node.sink, (nest.batch, nest.row, expr(0)))] if node.sink else []
        if (
            node.unmasked
            and node.a.dtype in HALVES
            and not tiler.target.is_cpu
            and size_hint(keys) >= LEAST_KEYS_FOR_TWO_LOOPS
        ):
            inlined += [Read("logit_unmasked", node.unmasked[0], (nest.batch, nest.row, nest.k))]
            inlined += [Read("holes", node.unmasked[1], (nest.batch, nest.row, expr(0)))]
        if is_scaled(self.format):
            inlined += [Read("exact_keys", node.b, key), Read("exact_b", node.values, value)]
        at = unravel(ravel([nest.batch, nest.row, nest.column], dense_strides((batch, rows, columns))), node.shape)
        payload, column_dim = (
            (BlockSparse if node.shown else Flash)(node.softmax, self.weight_parts),
            None if tiler.target.is_cpu else nest.column_dim(at),
        )
        total = nest.result(node.shape, at, payload, stored, inlined, column_dim=column_dim, chained_k=features)
        expansion.graph.origins[total] = "attention"
        return total
