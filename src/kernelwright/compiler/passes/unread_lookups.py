"""In text generation, an index is checked only where a kernel uses it. The other checks cost launches in each layer."""

from dataclasses import replace

from kernelwright.compiler.frontend.aten.checks import OUT_OF_RANGE
from kernelwright.compiler.ir.graph import Graph
from kernelwright.compiler.passes.base import Context, graph_pass


@graph_pass("unread lookups", exact=True)
def drop_unread_lookups(graph: Graph, context: Context) -> Graph:
    if not context.generates:
        return graph
    return replace(graph, effects=[each for each in graph.effects if each.args[1:] != (OUT_OF_RANGE,)])
