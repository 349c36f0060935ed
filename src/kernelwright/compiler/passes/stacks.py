"""A reduction across a stack of tensors, as arithmetic on those tensors. The stack is then never stored."""

from kernelwright.compiler.frontend.aten.views import past_assembly
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.graph import Assemble, Graph, Node, Reduce
from kernelwright.compiler.ir.ops import REDUCTIONS
from kernelwright.compiler.ir.rebuild import Rebuilder, viewed
from kernelwright.compiler.passes.base import Context, graph_pass

FEWEST, MOST = 4, 64
"""Fusion sees through a lower stack by itself."""


@graph_pass("stacks")
def reduce_stacks(graph: Graph, context: Context) -> Graph:
    return _Unstacker(graph).run() if any(map(_layers, graph.nodes())) else graph


def _stack(node: Node) -> Node:
    return build.uncopied(viewed(node)[0])


def _layers(node: Node) -> list[Node]:
    """What it reduces, if each term is a whole piece."""
    if not isinstance(node, Reduce) or node.positions or len(node.dims) != 1:
        return []
    if not isinstance(stack := _stack(node.source), Assemble) or len(stack.pieces) != node.extent:
        return []
    layers = [past_assembly(build.narrow(node.source, node.dims[0], at, 1)) for at in range(len(stack.pieces))]
    return layers if FEWEST <= len(layers) <= MOST and all(_stack(each) is not stack for each in layers) else []


class _Unstacker(Rebuilder):
    def replace(self, old: Node, copy: Node) -> Node:
        if not isinstance(copy, Reduce) or not (terms := list(map(build.widen, _layers(copy)))):
            return copy
        combine = REDUCTIONS[copy.kind].combine
        while len(terms) > 1:
            terms = [*terms[2:], build.apply(combine, *terms[:2])]
        return build.add(terms[0], 0) if combine == "add" else terms[0]  # no sum is -0 in PyTorch
