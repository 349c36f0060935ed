"""cuBLAS, cuDNN, MKL and oneDNN, through PyTorch."""

from collections.abc import Iterator
from typing import Any, Self

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Contraction, Convolution, Matmul
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.graph import Map, Node
from kernelwright.compiler.ir.index import dense_strides, memory_order
from kernelwright.compiler.ir.rebuild import widened_view
from kernelwright.compiler.ir.sizes import varies
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.base import Algorithm, Candidate, Expansion, channels_last, proposes, with_bias


@proposes(Matmul)
def for_matmul(node: Matmul, target: Target) -> Iterator[Candidate]:
    """Always."""
    yield Candidate("library", LibraryMatmul(), 0)
    is_plain = node.dtype == torch.float32 and node.a.shape[0] == 1 and not node.is_thin
    if target.is_cpu and is_plain and torch.backends.mkldnn.is_available():
        yield Candidate("onednn", OneDnn(), 32)
    if target.is_cpu and node.dtype in HALVES and not node.is_thin and not target.half_products:
        yield Candidate("widened", Widened(), -1)


@proposes(Convolution)
def for_convolution(node: Convolution, target: Target) -> Iterator[Candidate]:
    """Always."""
    yield Candidate("library", LibraryConvolution(), 0)
    if len(node.slides) > 1 and node.dtype != torch.float64:
        yield Candidate("channels_last", ChannelsLast(), 20)


class _Library(Algorithm):
    def __str__(self) -> str:
        return "library"

    def with_symbolic_sizes(self, node: Any, target: Target) -> Self | None:
        return self


class LibraryMatmul(_Library):
    def build(self, expansion: Expansion, old: Matmul, node: Matmul) -> Node:
        if node.flat_shape[0] != 1:
            operands = (node.a, build.permute(node.b, [0, 2, 1]))
            call: Node = expansion.call("aten.bmm.default", operands, node.flat_shape, node)
        else:
            call = self.linear(expansion, node, *(build.reshape(each, each.shape[1:]) for each in (node.a, node.b)))
        return build.reshape(call, node.shape)

    def linear(self, expansion: Expansion, node: Matmul, *operands: Node) -> Node:
        return expansion.call("aten.linear.default", (*operands, node.bias), node.flat_shape[1:], node)


class Widened(LibraryMatmul):
    def __str__(self) -> str:
        return "library, in fp32"

    def build(self, expansion: Expansion, old: Matmul, node: Matmul) -> Node:
        a, b = map(widened_view, (node.a, node.b))
        return with_bias(super().build(expansion, old, Matmul(node.shape, torch.float32, a, b, None)), node)


class OneDnn(LibraryMatmul):
    def __str__(self) -> str:
        return "onednn"

    def with_symbolic_sizes(self, node: Matmul, target: Target) -> Self | None:
        return None if varies(node.a.shape[2]) else self

    def linear(self, expansion: Expansion, node: Matmul, *operands: Node) -> Node:
        expansion.note("matmuls run in oneDNN")
        dense = [each and expansion.laid_out(each, dense_strides(each.shape)) for each in (*operands, node.bias)]
        function = "torch.ops.mkldnn._linear_pointwise.default"
        return expansion.call(function, (*dense, "none", [], ""), node.flat_shape[1:], node)


class LibraryConvolution(_Library):
    def build(self, expansion: Expansion, old: Convolution, node: Convolution) -> Node:
        strides, x = expansion.old.strides(old), node.a
        if old.a in expansion.channels_last_ranks:
            x = expansion.laid_out(x, expansion.old.strides(old.a))
        if old in expansion.pinned or any(isinstance(reader, Contraction) for reader in expansion.readers[old]):
            return _convolution(expansion, node, x, node.b, node.bias, strides)
        # cuDNN takes a pass for a bias, which the kernel that follows adds for nothing.
        return with_bias(_convolution(expansion, node, x, node.b, None, strides), node)


class ChannelsLast(_Library):
    def __str__(self) -> str:
        return "channels_last"

    def writes_channels_last(self, feeds_convolution: bool) -> bool:
        return True

    def build(self, expansion: Expansion, old: Convolution, node: Convolution) -> Node:
        expansion.note("convolutions run channels-last")
        x, weight = (_in_channels_last(expansion, each) for each in (node.a, node.b))
        return with_bias(_convolution(expansion, node, x, weight, None, channels_last(node)), node)


def _in_channels_last(expansion: Expansion, node: Node) -> Node:
    if isinstance(node, Map) and node.op == "copy" and expansion.graph.layouts.get(node) == channels_last(node):
        return node
    if (key := (node, "channels_last")) not in expansion.shared:
        expansion.shared[key] = expansion.laid_out(node, channels_last(node))
    return expansion.shared[key]


def _convolution(
    expansion: Expansion, node: Convolution, x: Node, weight: Node, bias: Node | None, strides: tuple[int, ...]
) -> Node:
    stride, padding, dilation = ([getattr(s, name) for s in node.slides] for name in ("stride", "padding", "dilation"))
    sizes = zip(node.slides, node.a.shape[2:], node.filter_shape, node.shape[2:], strict=True)
    extra = [
        (outputs - (inputs - 1) * s.stride + 2 * s.padding - s.dilation * (length - 1) - 1) * node.transposed
        for s, inputs, length, outputs in sizes
    ]
    if not node.transposed and not _is_padded_evenly(node):
        x, padding = node.padded(x), [0] * len(padding)
        x = expansion.laid_out(x, dense_strides(x.shape, memory_order(strides)))
    arguments = (x, weight, bias, stride, padding, dilation, node.transposed, extra, node.groups)
    return expansion.call("aten.convolution.default", arguments, node.shape, node, strides)


def _is_padded_evenly(node: Convolution) -> bool:
    pairs = zip(node.slides, node.padding_after, strict=True)
    return all(s.padding >= 0 and 0 <= s.padding - after < s.stride for s, after in pairs)
