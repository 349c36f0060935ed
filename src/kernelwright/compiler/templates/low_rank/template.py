"""A sum of matmuls as one GEMM."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from kernelwright.compiler.ir.graph import Node, dim_axes
from kernelwright.compiler.ir.index import dense_strides, ravel, unravel
from kernelwright.compiler.ir.rebuild import viewed
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.base import Candidate, Expansion, proposes
from kernelwright.compiler.templates.gemm.algorithm import Tiled
from kernelwright.compiler.templates.gemm.tiler import Tiler, read_through_view
from kernelwright.compiler.templates.low_rank.cuda_kernel import Summed
from kernelwright.compiler.templates.low_rank.folding import MatmulSum
from kernelwright.compiler.templates.wgmma.template import for_tma


@proposes(MatmulSum)
def sums(node: MatmulSum, target: Target) -> Iterator[Candidate]:
    """Always: the pass makes one only where this applies."""
    yield Candidate("wgmma", SummedMatmuls(), 0)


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
