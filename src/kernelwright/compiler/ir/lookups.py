"""A tensor whose rows are looked up in another, as one table of rows and the place where they lie."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.graph import Gather, Map, Node, Reindex, dim_axes, own_index
from kernelwright.compiler.ir.index import Axis, Digit, Expr, dense_strides, expr, ravel, unravel
from kernelwright.compiler.ir.sizes import Undecided

At = tuple[Expr, ...]


def moved(index: Sequence[Expr], shape: Sequence[int], at: Sequence[Expr]) -> At:
    """An index in the axes of `shape`, at a position."""
    return tuple(each.substitute(dict(zip(dim_axes(shape), at, strict=True))) for each in index)


def origin_of(node: Node, at: Sequence[Expr]) -> tuple[Node, At]:
    """The earliest node that holds `node[at]`, perhaps in 16 bits, and the position there."""
    while True:
        if isinstance(node, Reindex):
            at, node = moved(node.index, node.shape, at), node.source
        elif isinstance(node, Map) and node.op in ("copy", "cast") and _holds(node.dtype, node.arguments[0].dtype):
            node = node.arguments[0]
        else:
            return node, tuple(at)


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return wide == narrow or (wide == torch.float32 and narrow in HALVES)


def narrowest(node: Node) -> Node:
    source, at = origin_of(node, own_index(node.shape))
    return build.reindex(source, node.shape, at)


@dataclass(frozen=True)
class Rows:
    """Row i of a tensor is row `table[i]` of `view`. With no table, it is row i."""

    view: Node
    table: Node | None = None

    @classmethod
    def of(cls, node: Node) -> "Rows":
        try:
            return _looked_up(node) or cls(narrowest(node))
        except Undecided:
            return cls(node)

    def gathered(self) -> Node:
        return rows_at(self.view, self.table) if self.table else self.view


def rows_at(source: Node, table: Node) -> Node:
    shape = (*table.shape, *source.shape[1:])
    positions = build.expand(build.along(table, 0, len(shape)), shape)
    return Gather(shape, source.dtype, source, (positions, *own_index(shape)[1:]))


def _looked_up(node: Node) -> Rows | None:
    """Each lookup on the way gets an axis that stands for its result. Those that are left become one."""
    row = dim_axes(node.shape)[0]
    tables: dict[Axis, Node] = {row: build.position([row.extent], expr(row))}
    source, at = origin_of(node, own_index(node.shape))
    while isinstance(source, Gather):
        index: list[Expr] = []
        for each, size in zip(source.index, source.source.shape, strict=True):
            if isinstance(each, Expr):
                index += moved([each], source.shape, at)
                continue
            positions, place = origin_of(each, at)
            if not all(x.axes <= tables.keys() for x in place):
                return None
            tables[axis := Axis(f"lookup{len(tables)}", size)] = _read(positions, place, row, tables)
            index.append(expr(axis))
        source, at = origin_of(source.source, index)
    dims = [dim for dim, each in enumerate(at) if each.axes & tables.keys()]
    if len(tables) == 1 or not dims or any(at[dim].axes - tables.keys() for dim in dims):
        return None
    sizes = [source.shape[dim] for dim in dims]
    flat, shape = ravel([at[dim] for dim in dims], dense_strides(sizes)), (math.prod(sizes), *node.shape[1:])
    places = dict(zip(dims, unravel(own_index(shape)[0], sizes), strict=True))
    view = build.reindex(source, shape, [places.get(dim, each) for dim, each in enumerate(at)])
    return Rows(view, build.cast(build.clamp(_value(flat, row, tables), 0, shape[0] - 1), torch.int32))


def _read(positions: Node, at: At, row: Axis, tables: Mapping[Axis, Node]) -> Node:
    if all(each.axes <= {row} for each in at):
        return build.reindex(positions, [row.extent], at)
    index = tuple(each if each.axes <= {row} else _value(each, row, tables) for each in at)
    return Gather((row.extent,), positions.dtype, positions, index)


def _value(index: Expr, row: Axis, tables: Mapping[Axis, Node]) -> Node:
    """For each row."""
    total = build.full([row.extent], index.constant, torch.int64)
    for atom, factor in index.terms:
        if expr(atom).axes <= {row}:
            term = build.position([row.extent], expr(atom))
        elif isinstance(atom, Axis):
            term = tables[atom]
        elif isinstance(atom, Digit):
            term = build.apply("quotient", _value(atom.inner, row, tables), atom.divisor)
            term = build.apply("remainder", term, atom.modulus) if atom.modulus else term
        else:
            raise Undecided("a lookup is capped")
        total = build.add(total, build.mul(build.cast(term, torch.int64), factor))
    return total
