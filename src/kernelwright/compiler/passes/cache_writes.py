"""A write of new positions into a static cache, done in place."""

from collections.abc import Mapping

from kernelwright.compiler.ir.build import along, expand, uncopied
from kernelwright.compiler.ir.folding import index_of, operands_of
from kernelwright.compiler.ir.graph import Call, Graph, Input, Node, Scatter, own_index
from kernelwright.compiler.ir.index import Expr, is_dense
from kernelwright.compiler.ir.rebuild import Rebuilder, viewed
from kernelwright.compiler.passes.base import Context, graph_pass

INDEX_COPY = "aten.index_copy.default"


@graph_pass("cache writes", exact=True)
def write_caches_in_place(graph: Graph, context: Context) -> Graph:
    if not context.generates:
        return graph
    readers = graph.readers()
    writes = {
        call
        for base, call in ((base, uncopied(value)) for base, value in graph.updates.items())
        if isinstance(call, Call) and call.function == INDEX_COPY and uncopied(call.args[0]) is base
        if _only_feeds(base, call, readers) and is_dense(base.shape, base.strides or ()) and _are_distinct(call.args[2])
    }
    return _Writer(graph, writes).run() if writes else graph


def _only_feeds(node: Node, call: Call, readers: Mapping[Node, set[Node | None]]) -> bool:
    """Perhaps through copies."""
    reader, *others = readers[node]
    is_copy = reader is not None and uncopied(reader) is uncopied(node)
    return not others and (reader is call or (reader is not None and is_copy and _only_feeds(reader, call, readers)))


def _are_distinct(positions: Node) -> bool:
    """Whether they are consecutive, from a start that may come from data."""
    if positions.shape == (1,) or index_of(positions) == own_index(positions.shape)[0]:
        return True
    terms = operands_of(positions, "add")[1]
    pairs = (terms, terms[::-1]) if terms else ()
    return any(_are_distinct(steps) and not any(at.axes for at in viewed(start)[1]) for steps, start in pairs)


class _Writer(Rebuilder):
    def __init__(self, old: Graph, writes: set[Call]) -> None:
        super().__init__(old)
        self.writes = writes

    def replace(self, old: Node, copy: Node) -> Node:
        if old in self.writes and isinstance(copy, Call):
            base, (dim, positions, values) = uncopied(copy.args[0]), copy.args[1:]
            assert isinstance(base, Input)
            index: list[Expr | Node] = [*own_index(values.shape)]
            index[dim] = expand(along(positions, dim % len(base.shape), len(base.shape)), values.shape)
            return Scatter(base.shape, base.dtype, base, values, tuple(index), is_distinct=True)
        return self.new[uncopied(old)] if uncopied(old) in self.writes else copy
