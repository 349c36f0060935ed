"""Linear layers that read the same input, as one matmul with their weights side by side."""

import itertools
from collections import defaultdict

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Matmul
from kernelwright.compiler.ir.graph import Graph, Input, Node, Piece
from kernelwright.compiler.ir.rebuild import Rebuilder, viewed
from kernelwright.compiler.passes.base import Context, graph_pass

NOTE = "matmuls that share an input run as one"


@graph_pass("siblings", by_default=False)
def merge_siblings(graph: Graph, context: Context) -> Graph:
    by_input = defaultdict(list)
    for node in graph.nodes():
        # The weights must exist before the first of them runs.
        if (
            isinstance(node, Matmul)
            and not node.hidden
            and all(isinstance(viewed(each)[0], Input) for each in node.operands[1:])
        ):
            source, index = viewed(node.a)
            by_input[source, node.a.shape, *index].append(node)
    families = {node: family for family in by_input.values() if len(family) > 1 for node in family}
    return _Merger(graph, families).run() if families else graph


class _Merger(Rebuilder):
    def __init__(self, old: Graph, families: dict[Matmul, list[Matmul]]) -> None:
        super().__init__(old)
        self.families = families
        self.parts: dict[Node, Node] = {}

    def replace(self, old: Node, copy: Node) -> Node:
        if not (isinstance(old, Matmul) and isinstance(copy, Matmul) and old in self.families):
            return copy
        if old not in self.parts:
            self.note(NOTE)
            family, (batch, rows, depth) = self.families[old], old.a.shape
            *starts, columns = itertools.accumulate((each.b.shape[1] for each in family), initial=0)
            pairs = list(zip(family, starts, strict=True))
            weights = build.assemble((batch, columns, depth), [Piece(each.b, (0, at, 0)) for each, at in pairs])
            whole = Matmul((batch, rows, columns), old.dtype, copy.a, weights, None)
            self.parts |= {each: build.narrow(whole, 2, at, each.b.shape[1]) for each, at in pairs}
        total = build.add(self.parts[old], copy.bias) if copy.bias else self.parts[old]
        return build.copy(build.reshape(total, old.shape), old.dtype)
