"""Several scatters that combine into one tensor, as one.

The gradients of many lookups in one table then share their zeros. On a GPU the values for one point, such as its
charge at the corners of a cell, go to neighbouring threads, whose atomics share sectors.
"""

from collections.abc import Sequence

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.folding import number_in
from kernelwright.compiler.ir.graph import Graph, Map, Node, Scatter, changed, dim_axes, own_index
from kernelwright.compiler.ir.index import Expr
from kernelwright.compiler.ir.rebuild import Rebuilder
from kernelwright.compiler.passes.base import Context, graph_pass

MOST_JOINED = 8


@graph_pass("joined scatters", measured=True)
def join_scatters(graph: Graph, context: Context) -> Graph:
    if sum(isinstance(node, Scatter) and bool(node.combine) for node in graph.nodes()) < 2:
        return graph
    graph = _Chainer(graph).run()
    return graph if context.target.is_cpu else _Joiner(graph).run()


class _Scatters(Rebuilder):
    def __init__(self, old: Graph) -> None:
        super().__init__(old)
        self.readers = old.readers()

    def private(self, node: Node) -> Node | None:
        """What it is a copy of, unless something else reads that or one of the copies."""
        while len(self.readers[node]) == 1:
            if not isinstance(node, Map) or node.op not in ("copy", "stored") or node.arguments[0].dtype != node.dtype:
                return node
            node = node.arguments[0]
        return None


class _Chainer(_Scatters):
    """`x + scatter(zeros, ...)` becomes `scatter(x, ...)`, where `x` comes from a scatter too."""

    def replace(self, old: Node, copy: Node) -> Node:
        if isinstance(old, Map) and old.op == "add" and old.arguments[0] is not old.arguments[1]:
            first, second = (each and self.new[each] for each in map(self.private, old.arguments))
            if first and _adds_to_zeros(first) and first.dtype == old.dtype and isinstance(second, Scatter):
                return self.chained(first, second) or copy
        return copy

    def chained(self, first: Node, second: Scatter) -> Node | None:
        if not _adds_to_zeros(second) or number_in(second.base.operands[0]) != 0:
            return None
        self.note("scatters into zeros, which are then added, share one tensor")
        return changed(second, base=build.stored(first))


def _adds_to_zeros(node: Node) -> bool:
    """Perhaps after others that do."""
    while isinstance(node, Scatter) and node.combine == "add" and not node.view:
        if number_in(node := node.base.operands[0]) == 0:
            return True
    return False


class _Joiner(_Scatters):
    def __init__(self, old: Graph) -> None:
        super().__init__(old)
        self.runs: dict[Node, list[Scatter]] = {}

    def replace(self, old: Node, copy: Node) -> Node:
        if not isinstance(old, Scatter) or not isinstance(copy, Scatter) or not copy.combine or copy.mask or copy.view:
            return copy
        run = self.runs.get(before, []) if (before := self.private(old.base)) else []
        if not run or len(run) == MOST_JOINED or _form(run[0]) != _form(copy):
            self.runs[old] = [copy]
            return copy
        self.runs[old] = run = [*run, copy]
        self.note("scatters into one tensor share a kernel")
        return _joined(run)


def _form(node: Scatter) -> object:
    return node.combine, node.values.shape, [at if isinstance(at, Expr) else at.dtype for at in node.index]


def _joined(run: Sequence[Scatter]) -> Scatter:
    """The new dimension comes after all but those that run along the tensor's own."""
    old = dim_axes(run[0].values.shape)
    along = {axis for at in run[0].index if isinstance(at, Expr) for axis in at.axes}
    dim = max((at + 1 for at, axis in enumerate(old) if axis not in along), default=0)
    shape = (*run[0].values.shape[:dim], len(run), *run[0].values.shape[dim:])
    rest = own_index(shape)
    which = build.position(shape, rest.pop(dim))

    def stacked(nodes: Sequence[Node]) -> Node:
        chosen, *others = (build.reindex(each, shape, rest) for each in nodes)
        for at, other in enumerate(others, 1):
            chosen = build.where(build.apply("eq", which, at), other, chosen)
        return chosen

    columns = zip(*(each.index for each in run), strict=True)
    moved = dict(zip(old, rest, strict=True))
    index = tuple(each[0].substitute(moved) if isinstance(each[0], Expr) else stacked(each) for each in columns)
    return changed(run[0], values=stacked([each.values for each in run]), index=index)
