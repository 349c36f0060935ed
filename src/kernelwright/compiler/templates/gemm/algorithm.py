"""The plain tiled GEMM."""

from dataclasses import dataclass, replace
from typing import Any, Self

from kernelwright.compiler.ir.contractions import Contraction, Matmul, Read
from kernelwright.compiler.ir.graph import Node
from kernelwright.compiler.ir.index import dense_strides, ravel, unravel
from kernelwright.compiler.ir.sizes import varies
from kernelwright.compiler.ir.tiling import OperandFormat
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.base import Algorithm, Expansion, with_bias
from kernelwright.compiler.templates.gemm import formats, prepacking
from kernelwright.compiler.templates.gemm.dead_rows import dead_rows
from kernelwright.compiler.templates.gemm.payloads import Gemm, Prepacked
from kernelwright.compiler.templates.gemm.tiler import Nest, Tiler, padded_k, read_through_view, view_of


@dataclass(frozen=True)
class Tiled(Algorithm):
    """Any algorithm on the GEMM loop nest."""

    format: OperandFormat = "plain"
    split_k: int = 1

    def __str__(self) -> str:
        return ", ".join(
            [f"{self.format} GEMM", *self.details(), *([f"split-K {self.split_k}"] if self.split_k > 1 else [])]
        )

    def details(self) -> list[str]:
        return []

    def build(self, expansion: Expansion, old: Contraction, node: Contraction) -> Node:
        formats.declare(self.format, node, expansion)
        return with_bias(self.sums(expansion, Tiler(expansion, self.format), node), node)

    def sums(self, expansion: Expansion, tiler: Tiler, node: Any) -> Node:
        raise NotImplementedError

    def nest(self, *extents: int) -> Nest:
        return Nest(*extents, format=self.format, split_k=self.split_k)


@dataclass(frozen=True)
class TiledMatmul(Tiled):
    streams: bool = False
    """The larger operand is split in registers as it is read, and never packed."""
    panel: int = 0
    """B is prepacked, in panels of this many columns."""

    def details(self) -> list[str]:
        return ["split in registers"] if self.streams else ["prepacked"] if self.panel else []

    def with_symbolic_sizes(self, node: Matmul, target: Target) -> Self | None:
        return None if varies(node.a.shape[2]) else replace(self, split_k=1)

    def sums(self, expansion: Expansion, tiler: Tiler, node: Matmul) -> Node:
        order = node.larger_first if self.streams else 1  # only A is in registers
        a, b = (node.a, node.b)[::order]
        nest = self.nest(*a.shape[:2], 1, b.shape[1], 1, padded_k(a.shape[2], tiler.target))
        row, column = ((nest.batch, free, nest.k) for free in (nest.row, nest.column))
        stored = [read_through_view("a", a, row)] if self.streams else tiler.reads("a", "a_scale", a, row)
        if self.panel:
            expansion.note(prepacking.NOTE)
            stored.append(tiler.panels(b, column, self.panel, view_of(b)))
        else:
            stored += tiler.reads("b", "b_scale", b, column)
        stored += dead_rows(expansion, node, nest) if order == 1 else ()
        flat = (nest.batch, *(nest.row, nest.column)[::order])
        inlined = tiler.exact(a, row, b, column)
        inlined += [Read("hidden", each, flat) for each in node.hidden if self.split_k == 1]
        at = unravel(ravel(flat, dense_strides(node.flat_shape)), node.shape)
        payload = Prepacked(self.panel) if self.panel else Gemm()
        column_dim = None if tiler.target.is_cpu else nest.column_dim(at)
        return nest.result(node.shape, at, payload, stored, inlined, column_dim=column_dim)
