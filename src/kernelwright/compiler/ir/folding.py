"""What a node is known to equal: a number, or an index expression."""

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.graph import Constant, Map, Node, Position, dim_axes
from kernelwright.compiler.ir.index import Expr, Within, expr
from kernelwright.compiler.ir.rebuild import viewed
from kernelwright.compiler.ir.sizes import Undecided

MAX_POSITION, MAX_DEPTH = 1 << 30, 8


def operands_of(node: Node, *ops: str) -> tuple[str, list[Node]]:
    """If `node` is a view of one of these ops, that op and the same view of its operands."""
    source, index = viewed(node)
    if isinstance(source, Map) and source.op in ops:
        return source.op, [build.reindex(each, node.shape, index) for each in source.arguments]
    return "", []


def index_of(node: Node) -> Expr | None:
    """The index expression that an integer node equals."""
    source, index = viewed(node)
    if source.dtype not in (torch.int32, torch.int64):
        return None
    if isinstance(source, Constant):
        return expr(int(source.number))
    if isinstance(source, Position):
        return source.index.substitute(dict(zip(dim_axes(source.shape), index, strict=True)))
    return next(map(index_of, operands_of(node, "cast", "copy")[1]), None)


def past_copies(node: Node, casts: bool = False) -> Node:
    """The same values as a view of the earliest node that has them, so that repeated heads are never stored."""
    source, index = viewed(node)
    if isinstance(source, Map) and source.op in ("copy", "cast"):
        (inner,) = source.arguments
        if inner.dtype == source.dtype or (casts and inner.dtype.is_floating_point):
            return past_copies(build.reindex(inner, node.shape, index), casts)
    return node


def number_in(node: Node) -> float | None:
    """Its value, if that is a constant."""
    source = past_copies(node, casts=True)
    return source.number if isinstance(source, Constant) else None


def small_index(node: Node) -> Expr | None:
    index = index_of(node)
    return index if index is not None and index.low > -MAX_POSITION and index.high < MAX_POSITION else None


def is_within(positions: Node, size: int) -> bool:
    """Whether arithmetic on `arange` proves them all to be in [0, size)."""

    def settled(node: Node, depth: int) -> Node:
        op, operands = operands_of(node, "add", "sub", "lt", "where", "cast", "copy")
        if not op or not depth:
            return node
        made = Map(node.shape, node.dtype, op, tuple(settled(each, depth - 1) for each in operands))
        return folded(made) or made

    try:
        return (index := index_of(settled(positions, MAX_DEPTH))) is not None and Within(index, size).always
    except Undecided:
        return False


def folded(node: Map) -> Node | None:
    first, *rest = node.arguments
    if node.op == "where" and (chosen := number_in(first)) is not None:
        return rest[not chosen]
    if node.op == "and" and node.dtype == torch.bool:
        pairs = (node.arguments, node.arguments[::-1])
        return next((other for one, other in pairs if number_in(one) == 1), None)
    if node.op not in ("add", "sub", "le", "lt"):
        return None
    if (left := small_index(first)) is None or (right := small_index(rest[0])) is None:
        return None
    if node.op in ("add", "sub"):
        return build.cast(build.position(node.shape, left + right if node.op == "add" else left - right), node.dtype)
    gap = left - right + (node.op == "lt")
    if gap.high <= 0 or gap.low > 0:
        return Constant(node.shape, torch.bool, gap.high <= 0)
    return build.apply("le", build.position(node.shape, gap), 0) if first.dtype == torch.int64 else None
