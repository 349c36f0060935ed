"""Finds the products whose right operand stays the same from call to call."""

from collections.abc import Collection

import torch

from kernelwright.compiler.contractions.nodes import Convolution, Matmul
from kernelwright.compiler.graph import Assemble, Constant, Graph, Input, Map, Node, Reduce, Reindex, reachable
from kernelwright.compiler.rewrites.rebuild import marked

MAX_GROWTH = 1.5


def mark_fixed(graph: Graph, weights: Collection[Input]) -> Graph:
    """Marks each fp32 product whose right operand follows from `weights` alone, and is not much larger."""
    steady: set[Node] = {each for each in weights if each not in graph.updates}
    found: set[Node] = set()
    for node in graph.nodes():
        if isinstance(node, Map | Reindex | Assemble | Reduce | Constant) and steady.issuperset(node.operands):
            steady.add(node)
        elif isinstance(node, Matmul | Convolution) and node.right in steady and node.dtype == torch.float32:
            stored = sum(each.nbytes for each in reachable([node.right]) if isinstance(each, Input))
            found |= {node} if node.right.nbytes < MAX_GROWTH * stored else set()
    return marked(graph, {node: {"fixed": True} for node in found})
