"""A linear layer that is read in slices, as a matmul for each: a gate and its input, or queries, keys and values.

Each slice can then have an epilogue of its own, and slices of one width can meet in one.
"""

import itertools

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Matmul
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.graph import Graph, Map, Node, Reindex, changed
from kernelwright.compiler.ir.index import Expr, dense_strides, ravel, unravel
from kernelwright.compiler.ir.rebuild import Rebuilder
from kernelwright.compiler.ir.sizes import size_hint, varies
from kernelwright.compiler.passes.base import Context, graph_pass

NOTE = "a matmul is cut into the slices that are read of it"
MOST_SLICES, MULTIPLE, LEAST_ROWS = 3, 64, 128


def _place(view: Reindex, columns: int) -> tuple[Expr, Expr]:
    flat = ravel(view.index, dense_strides(view.source.shape))
    return flat // columns, flat % columns


def _edges(node: Node, readers: dict[Node, set[Node | None]]) -> list[int]:
    """Of the slices, if there are several and arithmetic follows one."""
    if not isinstance(node, Matmul) or node.dtype not in HALVES or node.hidden or varies(columns := node.b.shape[1]):
        return []
    views = [each for each in readers[node] if isinstance(each, Reindex)]
    if node.a.shape[0] != 1 or size_hint(node.a.shape[1]) < LEAST_ROWS or len(views) < len(readers[node]):
        return []
    spans = [(at.low, at.high) for at in (_place(each, columns)[1] for each in views)]
    if varies(*itertools.chain(*spans)):
        return []
    starts = {low for low, _ in spans if low and not any(first < low <= last for first, last in spans)}
    is_used = any(isinstance(x, Map) and x.op != "copy" for each in views for x in readers[each])
    suits = is_used and 0 < len(starts) < MOST_SLICES and all(each % MULTIPLE == 0 for each in (*starts, columns))
    return [0, *sorted(starts), columns] if suits else []


@graph_pass("slices", measured=True, needs=lambda target: target.cuda_cpp)
def split_sliced_matmuls(graph: Graph, context: Context) -> Graph:
    readers = graph.readers()
    found = {node: edges for node in graph.nodes() if not context.generates and (edges := _edges(node, readers))}
    return _Splitter(graph, found).run() if found else graph


class _Splitter(Rebuilder):
    def __init__(self, old: Graph, edges: dict[Node, list[int]]) -> None:
        super().__init__(old)
        self.edges, self.slices = edges, dict[Node, dict[int, Node]]()
        self.note(NOTE)

    def replace(self, old: Node, copy: Node) -> Node:
        if isinstance(copy, Matmul) and old in self.edges:
            self.slices[old] = {
                start: self.slice(old, copy, start, end - start) for start, end in itertools.pairwise(self.edges[old])
            }
        elif isinstance(old, Reindex) and old.source in self.edges:
            row, column = _place(old, self.edges[old.source][-1])
            start = max(each for each in self.slices[old.source] if each <= column.low)
            part = self.slices[old.source][start]
            return build.reindex(part, old.shape, [*unravel(row, part.shape[:-1]), column - start])
        return copy

    def slice(self, old: Node, whole: Matmul, start: int, width: int) -> Node:
        bias = whole.bias and build.narrow(whole.bias, len(whole.bias.shape) - 1, start, width)
        part = changed(whole, shape=(*whole.a.shape[:2], width), b=build.narrow(whole.b, 1, start, width), bias=bias)
        self.graph.origins[part] = self.old.origins.get(old, "matmul")
        return part
