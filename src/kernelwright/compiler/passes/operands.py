"""Finds the operands of matmuls that could be computed where they are used, such as dequantised weights."""

from kernelwright.compiler.ir.contractions import Matmul
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.graph import (
    Assemble,
    Constant,
    Gather,
    Graph,
    Input,
    Map,
    Node,
    Position,
    Reduce,
    Reindex,
    Scalar,
)
from kernelwright.compiler.ir.rebuild import marked
from kernelwright.compiler.ir.sizes import at_most, size_hint, varies
from kernelwright.compiler.passes.base import Context, graph_pass

GROWTH = 1.5
MAX_PARTNER = 128
"""Rows on the other side. With more, the operand would be computed for several tiles, and storing it costs little."""
MAX_NODES, SHORT = 100, 8
LEAST_STRETCH, MAX_STRETCH = 32, 2048


def stretches(depth: int) -> list[int]:
    """The lengths in which a CPU can compute a row."""
    return [size for size in range(min(depth, LEAST_STRETCH), min(depth, MAX_STRETCH) + 1) if depth % size == 0]


def _sources(operand: Node) -> list[Node]:
    """The tensors from which it follows by views and arithmetic."""
    seen, stack, found = {operand}, [operand], []
    while stack:
        node = stack.pop()
        is_short_sum = isinstance(node, Reduce) and at_most(node.extent, SHORT) and not node.positions
        if (is_short_sum or isinstance(node, Map | Reindex | Assemble)) and len(seen) < MAX_NODES:
            stack += (fresh := set(node.operands) - seen)
            seen |= fresh
        elif not isinstance(node, Constant | Position | Scalar):
            found.append(node)
    return found


def sides(node: Matmul) -> tuple[Node, Node, int]:
    """The larger operand, the other, and -1 if that turns the matmul round."""
    large, small = (node.a, node.b)[:: node.larger_first]
    return large, small, node.larger_first


def _made(operand: Node) -> Node:
    return operand.source if isinstance(operand, Reindex) else operand


def is_expanded(operand: Node) -> bool:
    """Whether it is computed from tensors that are much smaller."""
    made = _made(operand)
    return isinstance(made, Map | Assemble) and made.nbytes >= GROWTH * sum(each.nbytes for each in _sources(made))


def _is_rescaled(operand: Node) -> bool:
    """Whether it is 16-bit arithmetic on one argument of its own size and some small tensors, as in `x * gate`."""
    made = _made(operand)
    if made.dtype not in HALVES or not isinstance(made, Map) or varies(*made.shape):
        return False
    sources = sorted(_sources(made), key=lambda each: size_hint(each.nbytes))
    is_main = bool(sources) and isinstance(sources[-1], Input) and sources[-1].nbytes == made.nbytes
    return is_main and sum(size_hint(each.nbytes) for each in sources) < GROWTH * made.nbytes


def _needs_one_pass(node: Matmul) -> bool:
    """Over its larger operand."""
    large, small, _ = sides(node)
    return size_hint(small.shape[1]) <= MAX_PARTNER and bool(stretches(large.shape[2])) and not node.hidden


def can_compute_operand(node: Matmul) -> bool:
    return is_expanded(sides(node)[0]) and _needs_one_pass(node)


@graph_pass("mark rescaled", exact=True)
def mark_rescaled(graph: Graph, context: Context) -> Graph:
    matmuls = (node for node in graph.nodes() if isinstance(node, Matmul))
    found = (node for node in matmuls if _is_rescaled(sides(node)[0]) and _needs_one_pass(node))
    return marked(graph, {node: {"rescaled": True} for node in found})


def spared_operands(node: Matmul) -> list[Node]:
    """Those whose kernel some algorithm may spare, and which therefore count towards the matmul's time."""
    large, small = map(_made, sides(node)[:2])
    return [x for x in (large, small) if isinstance(x, Gather) or is_expanded(x) or (node.rescaled and x is large)]
