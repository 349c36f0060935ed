"""GEMMs that compute A as they go, such as weights that are unpacked and scaled, and never store it."""

from dataclasses import dataclass

from kernelwright.compiler.ir.contractions import Matmul, Read
from kernelwright.compiler.ir.graph import Node
from kernelwright.compiler.ir.index import dense_strides, ravel, unravel
from kernelwright.compiler.passes.operands import sides
from kernelwright.compiler.templates.base import Expansion
from kernelwright.compiler.templates.gemm import formats
from kernelwright.compiler.templates.gemm.algorithm import Tiled
from kernelwright.compiler.templates.gemm.payloads import Dequantise, Prologue
from kernelwright.compiler.templates.gemm.tiler import Tiler, padded_k, read_through_view


@dataclass(frozen=True)
class WithPrologue(Tiled):
    dequantises: bool = False
    """A is computed in CUDA C++, straight into the tensor cores' registers."""

    def details(self) -> list[str]:
        return ["dequantising" if self.dequantises else "fused prologue"]

    def sums(self, expansion: Expansion, tiler: Tiler, node: Matmul) -> Node:
        expansion.note("a matmul computes its larger operand as it goes, and never stores it")
        a, b, order = sides(node)
        a = formats.padded(a, 2, padded_k(1, tiler.target))
        nest = self.nest(*a.shape[:2], 1, b.shape[1], 1, a.shape[2])
        row, column = ((nest.batch, free, nest.k) for free in (nest.row, nest.column))
        inlined = [Read("computed", a, row), *tiler.exact(a, row, b, column)]
        at = unravel(ravel((nest.batch, *(nest.row, nest.column)[::order]), dense_strides(node.flat_shape)), node.shape)
        if self.dequantises:
            return nest.result(node.shape, at, Dequantise(), [read_through_view("b", b, column)], inlined)
        stored, column_dim = (
            tiler.reads("b", "b_scale", b, column),
            None if tiler.target.is_cpu else nest.column_dim(at),
        )
        return nest.result(node.shape, at, Prologue(), stored, inlined, column_dim=column_dim)
