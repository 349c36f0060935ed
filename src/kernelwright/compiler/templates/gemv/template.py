"""When a GEMV applies. `fusion/gemv.py` gives it its epilogue, and `fusion/launches.py` its prologue."""

from collections.abc import Iterator
from typing import Self

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Matmul
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.folding import past_copies
from kernelwright.compiler.ir.graph import (
    Assemble,
    Constant,
    Dots,
    Gather,
    Graph,
    Input,
    Map,
    Node,
    Position,
    Reindex,
    changed,
    dim_axes,
)
from kernelwright.compiler.ir.index import ravel
from kernelwright.compiler.ir.rebuild import Rebuilder, viewed
from kernelwright.compiler.ir.sizes import size_hint, varies
from kernelwright.compiler.passes.base import Context, graph_pass
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.base import Algorithm, Candidate, Expansion, proposes, with_bias
from kernelwright.compiler.templates.gemv import cpp_kernel, cuda_kernel  # noqa: F401

MAX_ROWS, MAX_DECODING_ROWS, LEAST_K = 8, 16, 64


@proposes(Matmul)
def on_cpu(node: Matmul, target: Target) -> Iterator[Candidate]:
    """For up to eight rows on a CPU, by an argument or a weight that is contiguous along a K of 64 or more."""
    (_, rows, k), (matrix, index) = node.a.shape, viewed(node.b)
    fits = target.is_cpu and node.dtype in (torch.float32, *HALVES) and rows <= MAX_ROWS and k >= LEAST_K
    is_stored = isinstance(matrix, Input) and not node.decodes
    if fits and is_stored and ravel(index, matrix.strides or ()).stride(dim_axes(node.b.shape)[2]) == 1:  # type: ignore[attr-defined]
        yield Candidate("gemv", ByRows(), -5, replaces=("direct",))


@proposes(Matmul)
def in_decoding(node: Matmul, target: Target) -> Iterator[Candidate]:
    """For a step of text generation: on a CPU, or in 16 bits where there is CUDA C++."""
    on_gpu = target.cuda_cpp and node.dtype in HALVES and node.a.shape[2] % 8 == 0
    if node.decodes and (on_gpu or (target.is_cpu and node.dtype in (torch.float32, *HALVES))):
        yield Candidate("gemv", ByRows(), -20, replaces=("direct",))


class ByRows(Algorithm):
    def __str__(self) -> str:
        return "GEMV"

    def with_symbolic_sizes(self, node: Matmul, target: Target) -> Self | None:
        return None if varies(*node.b.shape[1:]) else self

    def build(self, expansion: Expansion, old: Matmul, node: Matmul) -> Node:
        sums = Dots(node.flat_shape, torch.float32, past_copies(node.a), node.b)
        return with_bias(build.reshape(sums, node.shape), node)


@graph_pass("mark decoding", exact=True)
def mark_decoding(graph: Graph, context: Context) -> Graph:
    return _Marker(graph, context).run() if context.generates else graph


class _Marker(Rebuilder):
    def __init__(self, old: Graph, context: Context) -> None:
        super().__init__(old)
        self.of_weights: set[Node] = set(context.weights)
        """Old nodes that are weights, perhaps unpacked, or picked by data as an expert's are."""

    def replace(self, old: Node, copy: Node) -> Node:
        needed = (old.source,) if isinstance(old, Gather) else old.operands
        is_plain = isinstance(old, Map | Reindex | Assemble | Gather | Constant | Position)
        if is_plain and self.of_weights.issuperset(needed):
            self.of_weights.add(old)
        if isinstance(old, Matmul) and isinstance(copy, Matmul) and not old.hidden:
            if old.b in self.of_weights and size_hint(old.a.shape[1]) <= MAX_DECODING_ROWS:
                return changed(copy, decodes=True)
            if old.a in self.of_weights and old.b.shape[1] == 1 and not old.bias:
                return changed(copy, a=copy.b, b=copy.a, decodes=True)
        return copy
