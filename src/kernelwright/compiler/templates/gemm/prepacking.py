"""Weights that are packed once, ahead of the calls that use them."""

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Convolution, Matmul
from kernelwright.compiler.ir.graph import Assemble, Constant, Graph, Input, Map, Node, Reduce, Reindex, reachable
from kernelwright.compiler.ir.rebuild import marked
from kernelwright.compiler.passes.base import Context, graph_pass
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.base import Algorithm, Candidate
from kernelwright.compiler.templates.gemm import formats

LINE = 16
"""Floats in a cache line."""
MAX_GROWTH = 1.5
NOTE = "weights are packed once, and again when they change"
REPLACED = ("library", "packed", "winograd", "onednn", "channels_last")
"""The families that do the same, but pack on each call."""


def panel_for(columns: int, lanes: int) -> int:
    """The columns that lie together: as many as a block of sums in registers has, with little padding."""
    widths = range(LINE, (4 if lanes == LINE else 1) * LINE + 1, LINE)
    return min(widths, key=lambda each: -(-columns // each) * (each + LINE / 4))


def in_panels(weights: Node, panel: int) -> Node:
    """(..., columns, k) as (..., panels, k, columns of a panel)."""
    *outer, _, k = weights.shape
    wide = formats.padded(weights, at := len(outer), panel)
    cut = build.reshape(wide, (*outer, wide.shape[at] // panel, panel, k))
    return build.permute(cut, [*range(at + 1), at + 2, at + 1])


def prepacked(graph: Graph, node: Node) -> Input:
    """An input of `graph` that stands for `node`."""
    return graph.prepare(build.copy(node))


@graph_pass("mark constant", exact=True, needs=lambda target: target.is_cpu)
def mark_constant(graph: Graph, context: Context) -> Graph:
    """Marks each fp32 contraction whose B follows from weights alone, and is not much larger."""
    steady: set[Node] = {each for each in context.weights if each not in graph.updates}
    found: set[Node] = set()
    for node in graph.nodes():
        if isinstance(node, Map | Reindex | Assemble | Reduce | Constant) and steady.issuperset(node.operands):
            steady.add(node)
        elif isinstance(node, Matmul | Convolution) and node.b in steady and node.dtype == torch.float32:
            stored = sum(each.nbytes for each in reachable([node.b]) if isinstance(each, Input))
            found |= {node} if node.b.nbytes < MAX_GROWTH * stored else set()
    return marked(graph, {node: {"has_constant_b": True} for node in found})


def candidate(algorithm: Algorithm, columns: int, target: Target, variant: str = "", fallback: str = "") -> Candidate:
    """It is the default if its columns fill a vector."""
    family, is_default = f"prepacked {variant}".strip(), columns >= target.vector_lanes
    return Candidate(
        family, algorithm, -20 if is_default else 40, fallback=fallback, replaces=REPLACED if is_default else ()
    )
