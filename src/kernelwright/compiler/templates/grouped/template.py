"""An operand that is `source[table[batch]]` is read where it lies, and the lookup is never stored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Contraction, Matmul, Read
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.folding import past_copies
from kernelwright.compiler.ir.graph import Gather, Map, Node, Reindex, changed, dim_axes, own_index
from kernelwright.compiler.ir.index import Axis, Expr, dense_strides, expr, ravel, unravel
from kernelwright.compiler.ir.rebuild import viewed, widened_view
from kernelwright.compiler.ir.sizes import size_hint, varies
from kernelwright.compiler.ir.tiling import Role
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.base import FOR_ANY_SIZES, Candidate, Expansion, proposes, with_bias
from kernelwright.compiler.templates.direct.template import Direct
from kernelwright.compiler.templates.gemm import formats
from kernelwright.compiler.templates.gemm.algorithm import TiledMatmul
from kernelwright.compiler.templates.gemm.tiler import K_MULTIPLE, Nest, Tiler, read_through_view
from kernelwright.compiler.templates.grouped import kernels  # noqa: F401
from kernelwright.compiler.templates.grouped.payloads import GroupedGemm
from kernelwright.compiler.templates.grouped.rows import checked, gathered

NOTE = "a grouped GEMM reads each tile's weights where they lie"
GATHER_NOTE = "a grouped GEMM gathers its rows as it loads them"


@dataclass(frozen=True)
class Grouped:
    """`source[index]`, in the operand's own axes and `group`, which is `table[batch]`."""

    operand: Node
    source: Node
    index: tuple[Expr, ...]
    group: Axis
    table: Node
    is_larger: bool
    """Than its source, if it were stored."""

    @classmethod
    def of(cls, operand: Node) -> "Grouped | None":
        lookup, at = viewed(past_copies(operand))
        if not isinstance(lookup, Gather) or varies(*lookup.source.shape, *operand.shape[1:]):
            return None
        places = [dim for dim, each in enumerate(lookup.index) if isinstance(each, Node)]
        table, table_at = viewed(build.reindex(lookup.operands[1], operand.shape, at))
        if len(places) > 1 or not all(each.axes <= {dim_axes(operand.shape)[0]} for each in table_at):
            return None
        group, own = Axis("group", lookup.source.shape[places[0]]), dict(zip(dim_axes(lookup.shape), at, strict=True))
        index = [expr(group) if isinstance(each, Node) else each.substitute(own) for each in lookup.index]
        read = read_through_view("", past_copies(lookup.source), index)
        table = build.reindex(table, operand.shape[:1], table_at)
        return cls(operand, read.node, read.index, group, table, size_hint(lookup.numel) > size_hint(read.node.numel))

    def at(self, index: Sequence[Expr]) -> tuple[Expr, ...]:
        places = dict(zip(dim_axes(self.operand.shape), index, strict=True))
        return tuple(each.substitute(places) for each in self.index)

    def table_read(self, batch: Expr) -> Read:
        return Read("group", checked(self.table, self.group.extent), (batch,))

    def reads(self, tiler: Tiler, role: Role, scale_role: Role, index: Sequence[Expr]) -> list[Read]:
        source, at = build.widen(self.source) if tiler.target.is_cpu else self.source, self.at(index)
        if tiler.format == "plain":
            return [Read(role, source, at)]
        summed = [dim for dim, each in enumerate(self.index) if dim_axes(self.operand.shape)[2] in each.axes]
        if (key := (source, *summed, tiler.format)) not in tiler.shared:
            tiler.shared[key] = tiler.pack(source, source, summed)
        parts, scale = tiler.shared[key]
        by_line = tuple(expr(0) if dim in summed else each for dim, each in enumerate(at))
        return [Read(role, part, at) for part in parts] + ([Read(scale_role, scale, by_line)] if scale else [])


def grouped_sides(node: Matmul) -> tuple[Node, Grouped, int] | None:
    """The plain operand, the grouped one, and the step that puts (A, B) in that order."""
    if found := Grouped.of(node.b):
        return node.a, found, 1
    return (node.b, found, -1) if (found := Grouped.of(node.a)) else None


def _is_looked_up(node: Node, depth: int = 6) -> bool:
    source = viewed(node)[0]
    parts = source.arguments if isinstance(source, Map) and depth else ()
    is_large = isinstance(source, Gather) and source.numel == node.numel
    return is_large or any(_is_looked_up(each, depth - 1) for each in parts)


@proposes(Matmul)
def for_matmul(node: Matmul, target: Target) -> Iterator[Candidate]:
    """For an operand that each batch looks up, as tiles of tokens look up their experts' weights."""
    if varies(*node.a.shape[1:], node.b.shape[1]):
        return
    larger = (node.a, node.b)[:: node.larger_first][0]
    if node.is_thin and not node.decodes and _is_looked_up(larger):  # a library would need a copy
        yield Candidate("direct", Direct(), -4)
    if node.decodes or node.hidden or not (sides := grouped_sides(node)):
        return
    is_only = sides[1].is_larger
    if node.is_thin:
        yield from [Candidate("grouped", Direct(), -5, is_only=True)] * is_only
    elif target.is_cpu and node.dtype in (torch.float32, *HALVES):
        yield Candidate("grouped", GroupedMatmul(), -5, is_only=is_only)
    elif target.mma and node.a.shape[2] % K_MULTIPLE == 0:
        for format in formats.tensor_core_formats(node)[-1:]:
            yield Candidate("grouped", GroupedMatmul(format), -5, is_only=is_only)


FOR_ANY_SIZES.append((Matmul, for_matmul))


def unwanted(expansion: Expansion, old: Node, nest: Nest) -> list[Read]:
    """No term counts in a batch whose product is only read through a `where` that passes it over."""
    view = old
    while len(readers := expansion.readers[view]) == 1 and isinstance(reader := next(iter(readers)), Node):
        if not isinstance(reader, Reindex) and not (isinstance(reader, Map) and reader.op in ("copy", "cast")):
            break
        view = reader
    else:
        return []
    if (
        not isinstance(reader, Map)
        or reader.op != "where"
        or reader.arguments[0] is view
        or reader.arguments[2] is view
    ):
        return []
    (product, index), (flags, place) = viewed(past_copies(view, casts=True)), viewed(reader.arguments[0])
    batch = own_index(view.shape)[0]
    is_by_batch = product is old and old.shape[0] == nest.axes[0].extent and index[0] == batch
    if not is_by_batch or any(each.axes - batch.axes for each in place) or flags not in expansion.new:
        return []
    is_wanted = build.reindex(expansion.new[flags], view.shape[:1], place)
    skipped = build.where(is_wanted, build.full((), 0, torch.int32), nest.axes[-1].extent)
    return [Read("hidden", build.full((), 0, torch.int32), ()), Read("hidden", skipped, (nest.batch,))]


class GroupedMatmul(TiledMatmul):
    def details(self) -> list[str]:
        return ["grouped"]

    def build(self, expansion: Expansion, old: Contraction, node: Contraction) -> Node:
        formats.declare(self.format, node, expansion)
        return with_bias(self.sums(expansion, Tiler(expansion, self.format), node, old), node)

    def sums(self, expansion: Expansion, tiler: Tiler, node: Any, old: Node | None = None) -> Node:
        if tiler.target.is_cpu and not grouped_sides(node):  # another matmul of the same sizes
            node = changed(node, a=widened_view(node.a), b=widened_view(node.b))
        if not (sides := grouped_sides(node)):
            return super().sums(expansion, tiler, node)
        expansion.note(NOTE)
        plain, grouped, order = sides
        plain, strides = widened_view(plain) if tiler.target.is_cpu else plain, expansion.graph.strides(grouped.source)
        # A CPU packs B for each tile but reads A in place, so weights that run along K are better as A.
        is_first = tiler.target.is_cpu and ravel(grouped.index, strides).stride(dim_axes(plain.shape)[2]) == 1
        a, b = (grouped.operand, plain) if is_first else (plain, grouped.operand)
        nest = self.nest(*a.shape[:2], 1, b.shape[1], 1, a.shape[2])
        row, column = ((nest.batch, free, nest.k) for free in (nest.row, nest.column))
        if is_first:
            stored = grouped.reads(tiler, "a", "a_scale", row) + tiler.reads("b", "b_scale", plain, column)
        elif not tiler.target.is_cpu and tiler.format == "plain" and (rows := gathered("a", plain, row)):
            expansion.note(GATHER_NOTE)
            stored = [rows[0], *rows[1], *grouped.reads(tiler, "b", "b_scale", column)]
        else:
            stored = tiler.reads("a", "a_scale", plain, row) + grouped.reads(tiler, "b", "b_scale", column)
        flat = (nest.batch, *(nest.row, nest.column)[:: -order if is_first else order])
        at = unravel(ravel(flat, dense_strides(node.flat_shape)), node.shape)
        inlined = tiler.exact(plain, row, grouped.source, grouped.at(column))
        inlined += unwanted(expansion, old, nest) if old else ()
        return nest.result(node.shape, at, GroupedGemm(), [*stored, grouped.table_read(nest.batch)], inlined)
