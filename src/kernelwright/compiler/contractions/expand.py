"""Puts each product's method in its place, and keeps tensors channels-last between the convolutions that want that."""

from collections.abc import Callable

from kernelwright.compiler import build
from kernelwright.compiler.contractions.computed import (
    LEAST_STRETCH,
    can_compute_operand,
    spared_operands,
    with_computed_operand,
)
from kernelwright.compiler.contractions.methods import TILED, Method
from kernelwright.compiler.contractions.nodes import Attention, Contract, Convolution, Matmul, Product
from kernelwright.compiler.contractions.pools import find_pools
from kernelwright.compiler.contractions.reduced import in_tiles, reduce_by_tiles
from kernelwright.compiler.contractions.tiled import Tiler
from kernelwright.compiler.graph import (
    Call,
    Graph,
    Map,
    Node,
    Reduce,
    Reindex,
    changed,
    nodes_in,
    own_index,
    reachable,
)
from kernelwright.compiler.index import dense_strides, memory_order
from kernelwright.compiler.rewrites.rebuild import Rebuilder
from kernelwright.compiler.sizes import usual

CHANNELS_LAST = ("packed", "across", "winograd")
NOTES = {
    "split": "fp32 matmuls run on tensor cores as three fp16 products, at fp32 accuracy",
    "half": "where TF32 is allowed, operands are scaled into fp16, which has the same precision",
    "channels_last": "convolutions run channels-last",
    "winograd": "3x3 convolutions use Winograd's transforms",
    "onednn": "matmuls run in oneDNN",
}


def expand(graph: Graph, method_of: Callable[[Product], Method]) -> Graph:
    has_products = any(isinstance(node, Product) for node in graph.nodes())
    return _Expander(reduce_by_tiles(graph, method_of), method_of).run() if has_products else graph


def _channels_last(node: Node, channels: int = 1) -> tuple[int, ...]:
    return dense_strides(node.shape, sorted(range(len(node.shape)), key=lambda dim: dim == channels))


class _Expander(Rebuilder):
    def __init__(self, old: Graph, method_of: Callable[[Product], Method]) -> None:
        super().__init__(old)
        self.method_of, self.tiler = method_of, Tiler(self.graph)
        nodes = old.nodes()
        seen_outside = [*nodes_in([old.outputs, old.updates])]
        seen_outside += [operand for node in nodes if isinstance(node, Call) for operand in node.operands]
        self.pinned = {node.source if isinstance(node, Reindex) else node for node in seen_outside}
        """Nodes that must keep PyTorch's strides."""
        self.feeds_convolution = set(reachable(node.left for node in nodes if isinstance(node, Convolution)))
        self.turns: dict[Node, Node] = {}
        self.readers = old.readers()
        self.pools = {pool: node for node, pool in find_pools(old).items()}
        self.ranks: dict[Node, int] = {}
        """For nodes that follow a channels-last convolution, its rank."""
        self.channels: dict[Node, int] = {}
        """And their dimension of channels, which a permutation moves."""

    def replace(self, old: Node, copy: Node) -> Node:
        if isinstance(old, Reduce) and old in self.pools and self.method_of(self.pools[old]).pools:
            copy = changed(copy, swept=True)
        if isinstance(old, Product) and isinstance(copy, Product):
            self.owner, method = old.signature, self.method_of(old)
            for made in spared_operands(copy) if isinstance(copy, Matmul) else ():
                self.graph.owners |= dict.fromkeys([made, build.uncopied(made)], self.owner)
            copy = self.product(old, copy, method)
            keeps_planes = method.halo or method.name == "sliding"
            prefers = method.name == "channels_last" or (
                method.name in TILED and not keeps_planes and old in self.feeds_convolution
            )
            if isinstance(old, Convolution) and (prefers or method.name in CHANNELS_LAST):
                self.ranks[old], self.channels[old] = len(old.shape), 1
        elif not isinstance(old, Call) and (rank := max((self.ranks.get(x, 0) for x in old.operands), default=0)):
            self.ranks[old], self.channels[old] = rank, self.channel_dim(old)
        if self.ranks.get(old) == len(old.shape) > 0 and old not in self.pinned and not isinstance(copy, Reindex):
            self.graph.layouts[copy] = _channels_last(copy, self.channels[old])
        return copy

    def channel_dim(self, node: Node) -> int:
        dim = self.channels[max((each for each in node.operands if each in self.ranks), key=_size)]
        if isinstance(node, Reindex) and dim < len(node.index):
            return max((at for at, x in enumerate(own_index(node.shape)) if x.axes & node.index[dim].axes), default=1)
        return dim

    def product(self, old: Product, node: Product, method: Method) -> Node:
        if method.name in NOTES:
            self.note(NOTES[method.name])
        if method.panel or (method.name == "across" and node.fixed):
            self.note("weights are packed once, and again when they change")
        if method.computes:
            self.note("a matmul computes its larger operand as it goes, and never stores it")
        if method.name in ("half", "tf32"):
            self.graph.flags.add("cudnn" if isinstance(node, Convolution) else "matmul")
        if isinstance(node, Attention):
            total, bias = self.tiler.attention(node, method), None
        elif isinstance(node, Matmul):
            if method.name in ("library", "onednn"):
                return self.library_matmul(node, method)
            tiled = in_tiles if method.tile else with_computed_operand if method.computes else Tiler.matmul
            total = tiled(self.tiler, node, method) if method.name in TILED else _direct_matmul(node)
            bias = node.bias and build.reshape(build.expand(node.bias, node.flat_shape), node.shape)
        else:
            assert isinstance(node, Convolution)
            if method.name == "library":
                strides = self.old.strides(old)
                x = self.laid_out(node.left, self.old.strides(old.left)) if old.left in self.ranks else node.left
                if old in self.pinned or not self.is_followed(old):
                    return self.library_convolution(node, (x, node.right, node.bias), strides)
                total = self.library_convolution(node, (x, node.right, None), strides)  # cuDNN takes a pass for a bias
            elif method.name == "channels_last":
                x, weight = map(self.turned, (node.left, node.right))
                total = self.library_convolution(node, (x, weight, None), _channels_last(node))
            else:
                total = self.tiler.convolution(node, method) if method.name in TILED else _direct_convolution(node)
                if method.name in CHANNELS_LAST and isinstance(total, Contract):
                    self.graph.layouts[total] = _channels_last(total)  # in case it is stored before what follows it
            bias = node.bias and build.along(node.bias, 1, len(node.shape))
        return build.copy(build.add(total, bias) if bias else total, node.dtype)

    def turned(self, node: Node) -> Node:
        """Channels-last, once for all the convolutions that read it."""
        if isinstance(node, Map) and node.op == "copy" and self.graph.layouts.get(node) == _channels_last(node):
            return node
        if node not in self.turns:
            self.turns[node] = self.laid_out(node, _channels_last(node))
        return self.turns[node]

    def is_followed(self, node: Node) -> bool:
        """By kernels of ours, and by no other product."""
        return not any(isinstance(reader, Product) for reader in self.readers[node])

    def library_matmul(self, node: Matmul, method: Method) -> Node:
        left, right, shape = node.left, node.right, node.flat_shape
        if shape[0] != 1:
            function, args = "aten.bmm.default", [left, build.permute(right, [0, 2, 1])]
        else:
            left, right, shape = build.reshape(left, left.shape[1:]), build.reshape(right, right.shape[1:]), shape[1:]
            function, args = "aten.linear.default", [left, right]
        extra = [node.bias] * (shape == node.flat_shape[1:])
        if method.name == "onednn":
            operands = [self.laid_out(each, dense_strides(each.shape)) for each in args]
            bias = node.bias and self.laid_out(node.bias, (1,))
            call = self.call(
                "torch.ops.mkldnn._linear_pointwise.default", (*operands, bias, "none", [], ""), shape, node
            )
        else:
            call = self.call(function, (*args, *extra), shape, node)
        return build.reshape(call, node.shape)

    def library_convolution(
        self, node: Convolution, tensors: tuple[Node, Node, Node | None], strides: tuple[int, ...]
    ) -> Node:
        stride, padding, dilation = (
            [getattr(s, name) for s in node.slides] for name in ("stride", "padding", "dilation")
        )
        sizes = zip(node.slides, node.left.shape[2:], node.filter_shape, node.shape[2:], strict=True)
        extra = [
            (outputs - (inputs - 1) * s.stride + 2 * s.padding - s.dilation * (length - 1) - 1) * node.transposed
            for s, inputs, length, outputs in sizes
        ]
        if not node.transposed and not _is_padded_evenly(node):
            x = _padded_input(node, tensors[0])
            tensors, padding = (
                (self.laid_out(x, dense_strides(x.shape, memory_order(strides))), *tensors[1:]),
                [0] * len(padding),
            )
        settings = (stride, padding, dilation, node.transposed, extra, node.groups)
        return self.call("aten.convolution.default", (*tensors, *settings), node.shape, node, strides)


def _size(node: Node) -> int:
    return usual(node.numel)


def _padding_after(node: Convolution) -> list[int]:
    """As far as the last output reads. Rewrites make convolutions in which that differs from the padding before."""
    sizes = zip(node.slides, node.left.shape[2:], node.filter_shape, node.shape[2:], strict=True)
    return [
        (outputs - 1) * s.stride + (length - 1) * s.dilation + 1 - s.padding - inputs
        for s, inputs, length, outputs in sizes
    ]


def _is_padded_evenly(node: Convolution) -> bool:
    return all(
        s.padding >= 0 and 0 <= s.padding - after < s.stride
        for s, after in zip(node.slides, _padding_after(node), strict=True)
    )


def _padded_input(node: Convolution, x: Node) -> Node:
    return build.pad(x, [0, 0, *(slide.padding for slide in node.slides)], [0, 0, *_padding_after(node)], 0)


def _direct_matmul(node: Matmul) -> Node:
    space = (*node.flat_shape, node.left.shape[2])
    batch, row, column, depth = own_index(space)
    left, right = (
        build.reindex(node.left, space, [batch, row, depth]),
        build.reindex(node.right, space, [batch, column, depth]),
    )
    total = build.reduce("sum", build.mul(left, right), [3], window=True)
    if isinstance(total, Reduce) and total.extent >= LEAST_STRETCH and can_compute_operand(node):
        total = changed(total, swept=True)  # packed values are neighbours along the depth
    return build.reshape(total, node.shape)


def _direct_convolution(node: Convolution) -> Node:
    rank = len(node.shape)
    space = (*node.shape, *node.right.shape[1:])
    index = own_index(space)
    sample, output, *positions = index[:rank]
    channel, *taps = index[rank:]
    spots = [at * s.stride + tap * s.dilation for s, at, tap in zip(node.slides, positions, taps, strict=True)]
    source = [sample, output // node.outputs_per_group * node.inputs_per_group + channel, *spots]
    x = build.reindex(_padded_input(node, node.left), space, source)
    terms = build.mul(x, build.reindex(node.right, space, [output, channel, *taps]))
    return build.reshape(build.reduce("sum", terms, range(rank, len(space)), window=True), node.shape)
