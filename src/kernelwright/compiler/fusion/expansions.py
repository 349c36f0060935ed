"""Tensors that are far larger than what they are made from, and are only summed up again: those are never stored.

All the pairs of two sets of points are one such; weights that have been unpacked are another.
"""

from collections.abc import Iterable

from kernelwright.compiler.ir.contractions import TiledContraction
from kernelwright.compiler.ir.graph import Assemble, Gather, Graph, Map, Node, Reduce, Reindex
from kernelwright.compiler.ir.sizes import varies

GROWTH, SHRINKAGE, SHORT = 3, 16, 8
LEAST_BYTES = 1 << 16
MAX_REPEATS = 12
"""How often each element may be computed."""


class Expansions:
    def __init__(self, graph: Graph) -> None:
        readers = graph.readers()
        self.sums: dict[Node | None, dict[Node, int]] = {}
        """For each node that nothing else needs, the long sums that do, with the number of terms in each."""
        for node in reversed(graph.nodes()):
            if node.nbytes >= LEAST_BYTES and _is_local(node):
                ends = [_as_sum(each, node) or self.sums.get(each, {}) for each in readers[node]]
                if ends and all(ends):
                    self.sums[node] = {end: terms for each in ends for end, terms in each.items()}

    def streams(self, node: Node, leaves: Iterable[Node]) -> bool:
        """`leaves` are the stored nodes that it is computed from."""
        if node not in self.sums or node.nbytes < GROWTH * sum(leaf.nbytes for leaf in leaves):
            return False
        return sum(self.sums[node].values()) <= MAX_REPEATS * node.numel


def _as_sum(reader: Node | None, node: Node) -> dict[Node, int]:
    if isinstance(reader, TiledContraction):
        return {reader: node.numel} if ("computed", node) in ((x.role, x.node) for x in reader.inlined) else {}
    return {reader: node.numel} if isinstance(reader, Reduce) and reader.extent >= SHRINKAGE else {}


def _is_local(node: Node) -> bool:
    """Whether a kernel can compute one element of it without a loop."""
    if isinstance(node, Reduce):
        return not varies(node.extent) and node.extent <= SHORT and node.positions is None
    return isinstance(node, Map | Reindex | Gather) or (isinstance(node, Assemble) and len(node.pieces) <= SHORT)
