"""When a GEMV applies, and how it reads its operands."""

from collections.abc import Iterator

import torch

from kernelwright.compiler.ir.contractions import Matmul
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.graph import Input, Node, dim_axes
from kernelwright.compiler.ir.index import dense_strides, ravel, unravel
from kernelwright.compiler.ir.rebuild import viewed
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.base import Candidate, Expansion, proposes
from kernelwright.compiler.templates.gemm.algorithm import Tiled
from kernelwright.compiler.templates.gemm.tiler import Tiler, read_through_view
from kernelwright.compiler.templates.gemv.cpp_kernel import Gemv

MAX_ROWS, LEAST_K = 8, 64


@proposes(Matmul)
def on_cpu(node: Matmul, target: Target) -> Iterator[Candidate]:
    """For up to eight rows on a CPU, by an argument or a weight that is contiguous along a K of 64 or more."""
    (_, rows, k), (matrix, index) = node.a.shape, viewed(node.b)
    fits = target.is_cpu and node.dtype in (torch.float32, *HALVES) and rows <= MAX_ROWS and k >= LEAST_K
    if fits and isinstance(matrix, Input) and ravel(index, matrix.strides or ()).stride(dim_axes(node.b.shape)[2]) == 1:
        yield Candidate("gemv", ByRows(), -5, replaces=("direct",))


class ByRows(Tiled):
    def __str__(self) -> str:
        return "GEMV"

    def sums(self, expansion: Expansion, tiler: Tiler, node: Matmul) -> Node:
        batch, rows, columns = node.flat_shape
        nest = self.nest(batch, rows, 1, columns, 1, node.a.shape[2])
        a = read_through_view("a", node.a, (nest.batch, nest.row, nest.k))
        b = read_through_view("b", node.b, (nest.batch, nest.column, nest.k))
        at = unravel(ravel((nest.batch, nest.row, nest.column), dense_strides(node.flat_shape)), node.shape)
        return nest.result(node.shape, at, Gemv(), [a, b])
