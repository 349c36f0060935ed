"""An operand whose rows are looked up, as an expert's tokens are, is gathered by the GEMM's loads."""

from collections.abc import Sequence

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Read
from kernelwright.compiler.ir.folding import past_copies
from kernelwright.compiler.ir.graph import Gather, Node, dim_axes
from kernelwright.compiler.ir.index import Axis, Expr, expr
from kernelwright.compiler.ir.rebuild import viewed
from kernelwright.compiler.ir.sizes import varies
from kernelwright.compiler.templates.gemm.tiler import read_through_view
from kernelwright.compiler.templates.grouped.payloads import LINES


def checked(positions: Node, size: int) -> Node:
    """Through a lookup of their own, which fails on one that does not exist."""
    every = build.arange(size)
    return Gather(positions.shape, every.dtype, every, (positions,))


def gathered(role: str, operand: Node, at: Sequence[Expr]) -> tuple[Read, list[Read]] | None:
    """`operand[at]` as a read of what its rows come from, and the tables that give that read's axes `LINES`."""
    lookup, index = viewed(past_copies(operand))
    if not isinstance(lookup, Gather) or varies(*lookup.source.shape[1:]) or len(lookup.operands) > 1 + len(LINES):
        return None
    axes, inner = dim_axes(operand.shape), dict(zip(dim_axes(lookup.shape), index, strict=True))
    outer, places, tables = dict(zip(axes, at, strict=True)), [], list[Read]()
    for each, size in zip(lookup.index, lookup.source.shape, strict=True):
        if not isinstance(each, Node):
            places.append(each.substitute(inner).substitute(outer))
            continue
        table, table_at = viewed(build.reindex(each, operand.shape, index))
        if any(axes[2] in place.axes for place in table_at):
            return None
        places.append(expr(Axis(LINES[len(tables)], size)))
        tables.append(Read("line", checked(build.reindex(table, operand.shape[:2], table_at), size), tuple(at[:2])))
    return read_through_view(role, past_copies(lookup.source), places), tables
