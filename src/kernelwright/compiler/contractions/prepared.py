"""Weights that are packed once, ahead of the calls that use them."""

from kernelwright.compiler import build
from kernelwright.compiler.contractions import packing
from kernelwright.compiler.graph import Graph, Input, Node
from kernelwright.compiler.index import dense_strides

LINE = 16
"""Floats in a cache line."""


def panel_for(columns: int, lanes: int) -> int:
    """The columns that lie together: as many as a block of sums in registers has, with little padding."""
    widths = range(LINE, (4 if lanes == LINE else 1) * LINE + 1, LINE)
    return min(widths, key=lambda each: -(-columns // each) * (each + LINE / 4))


def in_panels(weights: Node, panel: int) -> Node:
    """(..., columns, depth) as (..., panels, depth, columns of a panel)."""
    *outer, _, depth = weights.shape
    wide = packing.padded(weights, at := len(outer), panel)
    cut = build.reshape(wide, (*outer, wide.shape[at] // panel, panel, depth))
    return build.permute(cut, [*range(at + 1), at + 2, at + 1])


def ahead_of_time(graph: Graph, node: Node) -> Input:
    """An input of `graph` that stands for `node`."""
    made, strides = build.copy(node), dense_strides(node.shape)
    graph.layouts[made], graph.origins[made] = strides, "packed"
    stand_in = Input(node.shape, node.dtype, "packed", strides)
    graph.inputs, graph.prepared[stand_in] = [*graph.inputs, stand_in], made
    return stand_in
