"""The part of a graph that reads only weights, and runs when they change."""

from kernelwright.compiler.ir.graph import Graph, Input, reachable


def prepacking_of(graph: Graph) -> Graph:
    """Its outputs are the values of `graph.prepared`, in order."""
    made = list(graph.prepared.values())
    weights = [node for node in reachable(made) if isinstance(node, Input)]
    return Graph(graph.device, weights, made, layouts=graph.layouts, origins=dict.fromkeys(made, "pack"))
