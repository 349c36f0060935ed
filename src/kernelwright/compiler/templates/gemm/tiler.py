"""The GEMM loop nest, and operands in the form that it reads them."""

from collections.abc import Sequence
from typing import Any

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Read, TiledContraction
from kernelwright.compiler.ir.graph import Node, Reindex, Shape, dim_axes, own_index
from kernelwright.compiler.ir.index import Axis, Digit, Expr, Within, atom_axes, dense_strides, expr, ravel
from kernelwright.compiler.ir.sizes import size_hint, varies
from kernelwright.compiler.ir.tiling import OperandFormat, Payload, Role, Tiling, is_scaled
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.base import Expansion
from kernelwright.compiler.templates.gemm import formats, prepacking

MAX_REDUCED_COLUMNS = 256
K_MULTIPLE, TILE, LEAST_K = 16, 128, 256
NAMES = ("packed", "packed_low")
Packed = tuple[list[Node], Node | None]
"""An operand's parts, and its scale."""


def padded_k(k: int, target: Target) -> int:
    return k if target.is_cpu or varies(k) else k + -k % K_MULTIPLE


def split_k_for(batch: int, rows: int, columns: int, k: int, target: Target) -> int:
    """The parts into which a long sum with few outputs is cut, to keep every SM busy."""
    tiles = batch * -(-rows // TILE) * -(-columns // TILE)
    most = min(target.sm_count // tiles, k // LEAST_K)
    parts = max((count for count in range(2, most + 1) if k % (K_MULTIPLE * count) == 0), default=1)
    return parts if parts > 3 or k > 2048 else 1


class Nest:
    """The axes of a tiling. Split-K adds its parts to the batch, and a sum afterwards."""

    def __init__(self, *extents: int, format: OperandFormat = "plain", split_k: int = 1) -> None:
        """`extents` are those of the batch, rows, planes, columns, phases and K."""
        batch, *middle, k = extents
        self.format, self.split_k = format, split_k
        self.axes = [
            Axis(name, size) for name, size in zip("gmhnpk", (batch * split_k, *middle, k // split_k), strict=True)
        ]
        outer, self.row, self.plane, self.column, self.phase, inner = map(expr, self.axes)
        self.batch, self.part = outer % batch, outer // batch
        self.k = self.part * (k // split_k) + inner

    def column_dim(self, at: Sequence[Expr]) -> int | None:
        """For a kernel whose tiles can hold all the columns, so that its epilogue can reduce them."""
        columns = self.axes[3].extent
        fits = self.split_k == 1 and not varies(columns) and 1 < columns <= MAX_REDUCED_COLUMNS
        return at.index(self.column) if fits and self.column in at else None

    def result(
        self,
        shape: Shape,
        at: Sequence[Expr],
        payload: Payload,
        stored: Sequence[Read],
        inlined: Sequence[Read] = (),
        conditions: Sequence[Within] = (),
        **more: Any,
    ) -> Node:
        """`more` are fields of the Tiling."""
        assert {read.role for read in (*stored, *inlined)} <= set(payload.roles)
        whole, at = ((self.split_k, *shape), (self.part, *at)) if self.split_k > 1 else (shape, at)
        g, m, h, n, p, k = self.axes
        tiling = Tiling(g, m, h, n, p, k, whole, tuple(at), self.format, payload, **more)
        total = TiledContraction(whole, torch.float32, tiling, tuple(stored), tuple(inlined), tuple(conditions))
        return build.reshape(build.reduce("sum", total, [0]), shape) if self.split_k > 1 else total


class Tiler:
    """Packs operands into one format."""

    def __init__(self, expansion: Expansion, format: OperandFormat) -> None:
        self.graph, self.target, self.shared, self.format = expansion.graph, expansion.target, expansion.shared, format

    def pack(self, operand: Node, source: Node, dims: Sequence[int], order: Sequence[int] | None = None) -> Packed:
        """`source` has the same values as `operand`, with one scale along `dims`."""
        scale = formats.scale_of(source, dims) if is_scaled(self.format) else None
        spread = scale and (scale if source is operand else build.along(scale, 0, len(operand.shape)))
        parts = formats.parts_of(operand, self.format, spread)
        self.graph.layouts |= dict.fromkeys(parts, dense_strides(operand.shape, order))
        self.graph.origins |= dict(zip(parts, NAMES, strict=False)) | ({scale: "scale"} if scale else {})
        return parts, scale

    def matrix(self, operand: Node) -> Packed:
        if (key := (view_of(operand), self.format)) not in self.shared:
            k, steps = operand.shape[2], (self.steps if self.target.is_cpu else self.steps_within_runs)(operand)
            aligned = padded_k(k, self.target) == k and all(step in (0, 1) or step % 8 == 0 for step in steps)
            # Tensor cores read 16-bit operands either way round, so those need no transposing.
            narrow = formats.item_size(operand.dtype, self.format) == 2
            by_columns = narrow and steps[1] == 1 and operand.shape[1] % 16 == 0
            if self.target.is_cpu:
                is_usable = min(map(size_hint, steps[1:])) >= 0
            else:
                is_usable = self.format == "plain" and aligned and (steps[2] == 1 or by_columns)
            if is_usable:
                self.shared[key] = [operand], None
            else:
                wide = formats.padded(operand, 2, padded_k(1, self.target))
                self.shared[key] = self.pack(wide, wide, [2], [0, 2, 1] if by_columns else None)
        return self.shared[key]

    def steps(self, operand: Node) -> list[int]:
        """Its strides if it is a view of a tensor; -1 where they vary."""
        if not isinstance(operand, Reindex):
            return list(self.graph.strides(operand))
        offset = ravel(operand.index, self.graph.strides(operand.source))
        return [-1 if (step := offset.stride(axis)) is None else step for axis in dim_axes(operand.shape)]

    def steps_within_runs(self, operand: Node) -> list[int]:
        """Likewise, but a dimension that is made of long aligned runs has the step within those."""
        source, index = (
            (operand.source, operand.index) if isinstance(operand, Reindex) else (operand, own_index(operand.shape))
        )
        offset, found = ravel(index, self.graph.strides(source)), self.steps(operand)
        for dim, axis in enumerate(dim_axes(operand.shape)):
            terms = [(atom, factor) for atom, factor in offset.terms if axis in atom_axes(atom)]
            if found[dim] < 0 and all(isinstance(a, Digit) and a.inner == expr(axis) and f > 0 for a, f in terms):
                odd = [(atom, factor) for atom, factor in terms if factor % 8]
                is_run = [(getattr(a, "divisor", 0), (getattr(a, "modulus", 0) or 1) % 32, f) for a, f in odd] == [
                    (1, 0, 1)
                ]
                found[dim] = 1 if is_run else -1 if odd else 8
        return found

    def reads(self, role: Role, scale_role: Role, operand: Node, at: Sequence[Expr]) -> list[Read]:
        parts, scale = self.matrix(operand)
        scales = [Read(scale_role, scale, (*at[:2], expr(0)))] if scale else []
        return [read_through_view(role, part, at) for part in parts] + scales

    def exact(self, a: Node, row: Sequence[Expr], b: Node, column: Sequence[Expr]) -> list[Read]:
        """The original operands, if the format can lose something."""
        return [Read("exact_a", a, tuple(row)), Read("exact_b", b, tuple(column))] if is_scaled(self.format) else []

    def panels(self, weights: Node, at: Sequence[Expr], panel: int, identity: object) -> Read:
        """`weights[..., column, k]`, from a prepacked copy."""
        if (key := (identity, panel)) not in self.shared:
            self.shared[key] = prepacking.prepacked(self.graph, prepacking.in_panels(weights, panel))
        *outer, column, k = at
        return Read("b", self.shared[key], (*outer, column // panel, k, column % panel))


def view_of(node: Node) -> object:
    """Equal for equal views of one tensor."""
    return (node.source, node.shape, node.index) if isinstance(node, Reindex) else node


def read_through_view(role: Role, node: Node, index: Sequence[Expr]) -> Read:
    """Through a view, so that the view itself is never stored."""
    if not isinstance(node, Reindex):
        return Read(role, node, tuple(index))
    mapping = dict(zip(dim_axes(node.shape), index, strict=True))
    return Read(role, node.source, tuple(position.substitute(mapping) for position in node.index))
