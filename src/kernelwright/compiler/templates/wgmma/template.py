"""When the warp-specialised GEMM applies."""

from collections.abc import Iterator
from typing import Self

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Matmul
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.graph import Node, dim_axes
from kernelwright.compiler.ir.index import dense_strides, expr, ravel, unravel
from kernelwright.compiler.ir.rebuild import viewed
from kernelwright.compiler.ir.sizes import divides, size_hint, varies
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.base import Candidate, Expansion, proposes
from kernelwright.compiler.templates.gemm.algorithm import Tiled
from kernelwright.compiler.templates.gemm.tiler import Tiler, read_through_view, view_of
from kernelwright.compiler.templates.wgmma import cuda_kernel  # noqa: F401
from kernelwright.compiler.templates.wgmma.operands import WarpSpecialised

LEAST_SIDE = 64


@proposes(Matmul)
def candidates(node: Matmul, target: Target) -> Iterator[Candidate]:
    """For 16 bits with wgmma, TMA and CUDA C++, if K and the columns are multiples of 8, from 64 on."""
    (_, rows, k), columns = node.a.shape, node.b.shape[1]
    has_hardware = target.cuda_cpp and target.mma == "wgmma" and target.tma and target.clusters
    is_even = k % 8 == columns % 8 == 0 and min(k, columns) >= LEAST_SIDE and rows > 16
    if has_hardware and node.dtype in HALVES and is_even and not node.hidden and not node.decodes:
        yield Candidate("wgmma", WgmmaMatmul(), 70)


class WgmmaMatmul(Tiled):
    def __str__(self) -> str:
        return "warp-specialised GEMM"

    def with_symbolic_sizes(self, node: Matmul, target: Target) -> Self | None:
        return None if varies(*node.b.shape[1:]) else self

    def sums(self, expansion: Expansion, tiler: Tiler, node: Matmul) -> Node:
        nest = self.nest(*node.a.shape[:2], 1, node.b.shape[1], 1, node.a.shape[2])
        operands = (("a", node.a, nest.row), ("b", node.b, nest.column))
        stored = [read_through_view(role, _for_tma(expansion, x), (nest.batch, at, nest.k)) for role, x, at in operands]
        along_k = ravel(stored[1].index, expansion.graph.strides(stored[1].node)).stride(nest.axes[-1])
        at = unravel(ravel((nest.batch, nest.row, nest.column), dense_strides(node.flat_shape)), node.shape)
        return nest.result(node.shape, at, WarpSpecialised(along_k != 1), stored)


def _for_tma(expansion: Expansion, operand: Node) -> Node:
    """Itself, if it has plain strides and its lines start at multiples of 16 bytes; else a copy."""
    (source, index), axes = viewed(operand), dim_axes(operand.shape)
    offset = ravel(index, expansion.graph.strides(source))
    batch, *steps = strides = [offset.stride(axis) or 0 for axis in axes]
    is_plain = offset == ravel(list(map(expr, axes)), strides) + offset.constant and not varies(*steps)
    is_aligned = all(divides(8, x) and size_hint(x) >= 0 for x in (max(map(size_hint, steps)), batch, offset.constant))
    if is_plain and is_aligned and min(steps) == 1:
        return operand
    if (key := (view_of(operand), "tma")) not in expansion.shared:
        expansion.shared[key] = expansion.laid_out(build.copy(operand), dense_strides(operand.shape))
    return expansion.shared[key]
