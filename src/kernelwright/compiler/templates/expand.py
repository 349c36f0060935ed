"""Puts each contraction's algorithm in its place, and keeps tensors channels-last between convolutions."""

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Contraction, Convolution, Matmul
from kernelwright.compiler.ir.graph import Call, Graph, Map, Node, Reindex, dim_axes, own_index, reachable
from kernelwright.compiler.ir.index import dense_strides
from kernelwright.compiler.ir.rebuild import keeps_rows
from kernelwright.compiler.ir.sizes import size_hint
from kernelwright.compiler.passes.operands import spared_operands
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.base import PREPARATIONS, AlgorithmOf, Expansion, channels_last


def expand(graph: Graph, algorithm_of: AlgorithmOf, target: Target) -> Graph:
    if not any(isinstance(node, Contraction) for node in graph.nodes()):
        return graph
    for prepare in PREPARATIONS:
        graph = prepare(graph, algorithm_of)
    return _Expander(graph, algorithm_of, target).run()


class _Expander(Expansion):
    def __init__(self, old: Graph, algorithm_of: AlgorithmOf, target: Target) -> None:
        super().__init__(old, target)
        self.algorithm_of = algorithm_of
        self.feeds_convolution = set(reachable(node.a for node in old.nodes() if isinstance(node, Convolution)))
        self.channels: dict[Node, int] = {}
        """For the nodes of `channels_last_ranks`, their dimension of channels, which a permutation moves."""
        self.by_rows: set[Node] = set()

    def replace(self, old: Node, copy: Node) -> Node:
        ranks = self.channels_last_ranks
        if isinstance(old, Contraction):
            self.owner, algorithm = old.signature, self.algorithm_of(old)
            for made in spared_operands(copy) if isinstance(copy, Matmul) else ():
                self.graph.owners |= dict.fromkeys([made, build.uncopied(made)], self.owner)
            copy = algorithm.build(self, old, copy)
            if algorithm.writes_channels_last(old in self.feeds_convolution):
                ranks[old], self.channels[old] = len(old.shape), 1
        elif not isinstance(old, Call) and (rank := max((ranks.get(x, 0) for x in old.operands), default=0)):
            ranks[old], self.channels[old] = rank, self.channel_dim(old)
        if ranks.get(old) == len(old.shape) > 0 and old not in self.pinned and not isinstance(copy, Reindex):
            self.graph.layouts[copy] = channels_last(copy, self.channels[old])
        elif self.is_by_rows(old) and isinstance(old, Map) and old not in self.pinned and old not in ranks:
            self.graph.layouts[copy] = dense_strides(old.shape)
        return copy

    def is_by_rows(self, node: Node) -> bool:
        """Whether it follows element by element from a linear layer.

        PyTorch keeps the layout of a sum's first term, so one transposed input would leave every residual transposed.
        """
        if isinstance(node, Matmul):
            found = node.a.shape[0] == 1 and self.old.strides(node) == dense_strides(node.shape)
        elif isinstance(node, Reindex):
            found = node.source in self.by_rows and keeps_rows(node)
        else:
            found = isinstance(node, Map) and any(x in self.by_rows and x.shape == node.shape for x in node.operands)
        self.by_rows.update([node] * found)
        return found

    def channel_dim(self, node: Node) -> int:
        dim = self.channels[
            max((each for each in node.operands if each in self.channels), key=lambda x: size_hint(x.numel))
        ]
        if isinstance(node, Reindex) and dim < len(node.index):
            moving = [at for at, x in enumerate(own_index(node.shape)) if x.axes & node.index[dim].axes]
            axes = dim_axes(node.shape)
            return max(moving, key=lambda at: (node.index[dim].stride(axes[at]) == 1, at), default=1)
        return dim
