"""Arithmetic on positions, done ahead of time: a mask built from `arange` then needs no gather and no wide integers."""

import torch

from kernelwright.compiler import build
from kernelwright.compiler.graph import Call, Constant, Gather, Graph, Map, Node, Position, changed, nodes_in
from kernelwright.compiler.index import Expr, Within
from kernelwright.compiler.rewrites.masks import number_in
from kernelwright.compiler.rewrites.rebuild import Rebuilder, viewed
from kernelwright.compiler.rewrites.structure import index_of, operands_of
from kernelwright.compiler.sizes import Undecided

MAX_POSITION, MAX_DEPTH = 1 << 30, 8


def fold_positions(graph: Graph) -> Graph:
    nodes = graph.nodes()
    return _Folder(graph, nodes).run() if any(isinstance(node, Position) for node in nodes) else graph


def _small_index(node: Node) -> Expr | None:
    index = index_of(node)
    return index if index is not None and index.low > -MAX_POSITION and index.high < MAX_POSITION else None


def is_within(positions: Node, size: int) -> bool:
    """Whether arithmetic on `arange` proves them all to be in [0, size)."""

    def settled(node: Node, depth: int) -> Node:
        op, operands = operands_of(node, "add", "sub", "lt", "where", "cast", "copy")
        if not op or not depth:
            return node
        made = Map(node.shape, node.dtype, op, tuple(settled(each, depth - 1) for each in operands))
        return _folded(made) or made

    try:
        return (index := index_of(settled(positions, MAX_DEPTH))) is not None and Within(index, size).always
    except Undecided:
        return False


class _Folder(Rebuilder):
    def __init__(self, old: Graph, nodes: list[Node]) -> None:
        super().__init__(old)
        seen_outside = [*nodes_in([old.outputs, old.updates])]
        seen_outside += [operand for node in nodes if isinstance(node, Call) for operand in node.operands]
        self.pinned = {viewed(node)[0] for node in seen_outside}
        """Nodes that must stay tensors of their own."""

    def replace(self, old: Node, copy: Node) -> Node:
        folded = _gathered(copy) if isinstance(copy, Gather) else _folded(copy) if isinstance(copy, Map) else None
        if folded is None or folded.dtype != copy.dtype:
            return copy
        return build.copy(folded) if old in self.pinned else folded


def _gathered(node: Gather) -> Node | None:
    def resolved(position: Expr | Node, size: int) -> Expr | Node:
        index = _small_index(position) if isinstance(position, Node) else None
        return index if index is not None and index.low >= 0 and index.high < size else position

    index = tuple(map(resolved, node.index, node.source.shape))
    if len(plain := [each for each in index if isinstance(each, Expr)]) == len(index):
        return build.reindex(node.source, node.shape, plain)
    return changed(node, index=index)


def _folded(node: Map) -> Node | None:
    first, *rest = node.arguments
    if node.op == "where" and (chosen := number_in(first)) is not None:
        return rest[not chosen]
    if node.op == "and" and node.dtype == torch.bool:
        pairs = (node.arguments, node.arguments[::-1])
        return next((other for one, other in pairs if number_in(one) == 1), None)
    if node.op not in ("add", "sub", "le", "lt"):
        return None
    if (left := _small_index(first)) is None or (right := _small_index(rest[0])) is None:
        return None
    if node.op in ("add", "sub"):
        return build.cast(build.position(node.shape, left + right if node.op == "add" else left - right), node.dtype)
    gap = left - right + (node.op == "lt")
    if gap.high <= 0 or gap.low > 0:
        return Constant(node.shape, torch.bool, gap.high <= 0)
    return build.apply("le", build.position(node.shape, gap), 0) if first.dtype == torch.int64 else None
