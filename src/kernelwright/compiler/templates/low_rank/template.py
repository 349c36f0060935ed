"""A sum of matmuls as one GEMM; and a thin float32 matmul of a widened bfloat16 tensor, which is read as it is."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Matmul
from kernelwright.compiler.ir.folding import number_in, operands_of, past_copies
from kernelwright.compiler.ir.graph import Node, dim_axes
from kernelwright.compiler.ir.index import dense_strides, ravel, unravel
from kernelwright.compiler.ir.rebuild import viewed
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.base import Algorithm, Candidate, Expansion, proposes, with_bias
from kernelwright.compiler.templates.gemm.algorithm import Tiled, TiledMatmul
from kernelwright.compiler.templates.gemm.tiler import Tiler, padded_k, read_through_view, split_k_for
from kernelwright.compiler.templates.library.template import LibraryMatmul
from kernelwright.compiler.templates.low_rank.cuda_kernel import Summed
from kernelwright.compiler.templates.low_rank.folding import LEAST_ROWS, MOST_RANK, MatmulSum, in_parts, joined
from kernelwright.compiler.templates.wgmma.template import for_tma

PARTS = 3


@proposes(MatmulSum)
def sums(node: MatmulSum, target: Target) -> Iterator[Candidate]:
    """Always: the pass makes one only where this applies."""
    yield Candidate("wgmma", SummedMatmuls(), 0)


@proposes(Matmul)
def widened(node: Matmul, target: Target) -> Iterator[Candidate]:
    """For fp32 on tensor cores, with one thin operand, if the other is a bf16 tensor that has been widened."""
    small, large = (node.a, node.b)[:: -node.larger_first]
    is_thin = small.shape[1] <= MOST_RANK and min(large.shape[1:]) >= LEAST_ROWS and large.shape[0] == 1
    if target.mma and node.dtype == torch.float32 and is_thin and not node.hidden and _narrow(large):
        split_k = split_k_for(1, large.shape[1], PARTS * small.shape[1], padded_k(large.shape[2], target), target)
        yield Candidate("bf16x3", InParts(split_k), -1, fallback="library")


@dataclass(frozen=True)
class SummedMatmuls(Tiled):
    def __str__(self) -> str:
        return "warp-specialised GEMM of several products"

    def with_symbolic_sizes(self, node: MatmulSum, target: Target) -> Self | None:
        return self

    def sums(self, expansion: Expansion, tiler: Tiler, node: MatmulSum) -> Node:
        flat = (*node.a.shape[:2], node.b.shape[1])
        nest, stored, flags = self.nest(*flat[:2], 1, flat[2], 1, node.a.shape[2]), [], []
        for role, free, operands in zip("ab", (nest.row, nest.column), zip(*node.pairs, strict=True), strict=True):
            first, *others = (for_tma(expansion, each) for each in operands)
            flags.append(is_transposed := _is_transposed(expansion, first))
            for each in (first, *others):
                if _is_transposed(expansion, each) != is_transposed:
                    each = expansion.laid_out(each, _strides(each, is_transposed))
                stored.append(read_through_view(role, each, (nest.batch, free, nest.k)))
        at = unravel(ravel((nest.batch, nest.row, nest.column), dense_strides(flat)), node.shape)
        return nest.result(node.shape, at, Summed(flags[1], depths=tuple(a.shape[2] for a, _ in node.pairs)), stored)


def _is_transposed(expansion: Expansion, operand: Node) -> bool:
    source, index = viewed(operand)
    return ravel(index, expansion.graph.strides(source)).stride(dim_axes(operand.shape)[2]) != 1


def _strides(operand: Node, is_transposed: bool) -> tuple[int, ...]:
    return dense_strides(operand.shape, (0, 2, 1) if is_transposed else None)


def _narrow(operand: Node) -> tuple[Node, float] | None:
    """The bfloat16 tensor and the number whose product it is."""
    op, parts = operands_of(past_copies(operand), "cast", "mul")
    if op == "cast":
        return (parts[0], 1) if parts[0].dtype == torch.bfloat16 else None
    for part, other in (parts, parts[::-1]) if op else ():
        if (scale := number_in(other)) is not None and (found := _narrow(part)):
            return found[0], found[1] * scale
    return None


@dataclass(frozen=True)
class InParts(Algorithm):
    """The thin operand is cut into three of bfloat16, which hold all its bits. Their products are exact."""

    split_k: int = 1

    def __str__(self) -> str:
        return "bf16x3 GEMM"

    def build(self, expansion: Expansion, old: Matmul, node: Matmul) -> Node:
        large, small = (node.a, node.b)[:: node.larger_first]
        if not (found := _narrow(large)):  # it only has the signature of one that is
            return LibraryMatmul().build(expansion, old, node)
        expansion.note("a widened bf16 operand is read as it is, by three parts of the other")
        (narrow, scale), rank = found, small.shape[1]
        parts = joined(in_parts(small, PARTS), 1)
        product = Matmul((*narrow.shape[:2], PARTS * rank), narrow.dtype, narrow, parts, None)
        sums = TiledMatmul("plain", self.split_k).sums(expansion, Tiler(expansion, "plain"), product)
        high, middle, low = (build.narrow(sums, 2, at * rank, rank) for at in range(PARTS))
        total = build.mul(build.add(high, build.add(middle, low)), scale)
        total = total if node.larger_first == 1 else build.permute(total, [0, 2, 1])
        return with_bias(build.reshape(total, node.shape), node)
