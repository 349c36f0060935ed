"""Arithmetic on positions, done ahead of time: a mask built from `arange` then needs no gather and no wide integers."""

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.folding import folded, small_index
from kernelwright.compiler.ir.graph import Call, Gather, Graph, Map, Node, Position, changed, nodes_in
from kernelwright.compiler.ir.index import Expr
from kernelwright.compiler.ir.rebuild import Rebuilder, viewed
from kernelwright.compiler.passes.base import Context, graph_pass


@graph_pass("positions", algebraic=True)
def fold_positions(graph: Graph, context: Context) -> Graph:
    nodes = graph.nodes()
    return _Folder(graph, nodes).run() if any(isinstance(node, Position) for node in nodes) else graph


class _Folder(Rebuilder):
    def __init__(self, old: Graph, nodes: list[Node]) -> None:
        super().__init__(old)
        seen_outside = [*nodes_in([old.outputs, old.updates])]
        seen_outside += [operand for node in nodes if isinstance(node, Call) for operand in node.operands]
        self.pinned = {viewed(node)[0] for node in seen_outside}
        """Nodes that must stay tensors of their own."""

    def replace(self, old: Node, copy: Node) -> Node:
        known = _gathered(copy) if isinstance(copy, Gather) else folded(copy) if isinstance(copy, Map) else None
        if known is None or known.dtype != copy.dtype:
            return copy
        return build.copy(known) if old in self.pinned else known


def _gathered(node: Gather) -> Node | None:
    def resolved(position: Expr | Node, size: int) -> Expr | Node:
        index = small_index(position) if isinstance(position, Node) else None
        return index if index is not None and index.low >= 0 and index.high < size else position

    index = tuple(map(resolved, node.index, node.source.shape))
    if len(plain := [each for each in index if isinstance(each, Expr)]) == len(index):
        return build.reindex(node.source, node.shape, plain)
    return changed(node, index=index)
