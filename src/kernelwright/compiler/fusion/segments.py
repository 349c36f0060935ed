"""Sums over segments of uneven length, such as the rows of a CSR matrix.

Such a kernel's inner axis has a typical segment's length, which guides its schedule. Its loop goes on to the end of the
longest segment in hand, and each term is zero past the end of its own.
"""

from collections.abc import Callable, Iterable

import torch

from kernelwright.compiler.frontend.aten.registry import OPTIONAL
from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.graph import Call, Gather, Input, Node, Scatter, Segments, reachable
from kernelwright.compiler.ir.index import Axis, Expr, Lookup, expr
from kernelwright.compiler.ir.sizes import size_hint
from kernelwright.compiler.ir.values import Indices, Value

LEAST_STEP, MAX_STEP = 8, 64
BAG = "aten.embedding_bag.padding_idx"
At = tuple[Expr, ...]


def segment_sum(node: Segments, at: At, value: Callable[[Node, At], Value]) -> tuple[Value, Axis]:
    """A fold whose inputs are the length and the term, and the axis that it runs over."""
    (row, *rest), count = at, node.terms.shape[0]
    entry = Axis(
        "entry", min(MAX_STEP, 2 ** (max(size_hint(count) // size_hint(node.shape[0]), LEAST_STEP).bit_length() - 1))
    )
    first, end = (values.checked(value(node.starts, (row + step,)), count + 1) for step in (0, 1))
    length = values.convert(values.apply("sub", end, first), torch.int32)
    # The loop outruns its axis, so the start's range is widened by as much, and no mask is proved away.
    term = value(node.terms, (expr(Lookup(first, 2 * count + MAX_STEP)) + expr(entry), *rest))
    is_inside = values.apply("lt", values.index(expr(entry), torch.int32), length)
    term = values.apply("where", is_inside, term, values.literal(0, term.dtype))
    return values.fold("segment_sum", [length, term], [entry]), entry


def index_inputs(nodes: Iterable[Node]) -> dict[Node, Indices]:
    """What the inputs that steer such sums and scatters hold, in our kernel or in the library's."""
    found: list[tuple[Node, Indices]] = []
    for node in nodes:
        if isinstance(node, Segments):
            found.append((node.starts, Indices(node.terms.shape[0], are_starts=True)))
            gathers = (each for each in (node.terms, *node.terms.operands) if isinstance(each, Gather))
            found += [(each.operands[1], Indices(each.source.shape[0])) for each in gathers]
        elif isinstance(node, Call) and node.function == BAG and all(each.shape for each in node.args[:3]):
            table, ids, starts = node.args[:3]
            found += [(ids, Indices(table.shape[0])), (starts, Indices(ids.numel, are_starts=True))]
        elif isinstance(node, Scatter) and not node.is_distinct:
            pairs = zip(node.index, node.view[0] if node.view else node.shape, strict=True)
            found += [(at, Indices(size)) for at, size in pairs if isinstance(at, Node)]
        elif isinstance(node, Call) and node.reason == OPTIONAL:
            found += [(at, Indices(size)) for at, size in _scattered_by(node)]
    found.sort(key=lambda pair: -size_hint(pair[1].bound))  # the least bound of an input stays
    sources = ((each, kind) for node, kind in found for each in reachable([node]) if isinstance(each, Input))
    return {each: kind for each, kind in sources if each.dtype in (torch.int32, torch.int64)}


def _scattered_by(call: Call) -> list[tuple[Node, int]]:
    """Each tensor of positions, with the size that it indexes."""
    match call.args:
        case (Node() as base, int(dim), Node() as positions, *_) if base.shape:
            return [(positions, base.shape[dim])]
        case (Node() as base, [*indices], Node(), *_):
            return [(at, size) for at, size in zip(indices, base.shape, strict=False) if isinstance(at, Node)]
        case (Node(), Node() as ids, int(rows), *_) if "embedding" in call.function:
            return [(ids, rows)]
    return []
