"""When the warp-specialised GEMM applies."""

import math
from collections.abc import Iterator
from typing import Self

from kernelwright.compiler.ir.contractions import Convolution, Matmul, Read
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.graph import Node, Reindex, dim_axes
from kernelwright.compiler.ir.index import dense_strides, expr, ravel, unravel
from kernelwright.compiler.ir.rebuild import viewed
from kernelwright.compiler.ir.sizes import divides, size_hint, varies
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.base import Candidate, Expansion, channels_last, proposes
from kernelwright.compiler.templates.gemm.algorithm import Tiled
from kernelwright.compiler.templates.gemm.tiler import Tiler, read_through_view, view_of
from kernelwright.compiler.templates.wgmma import cuda_kernel  # noqa: F401
from kernelwright.compiler.templates.wgmma.cuda_config import BLOCK_K
from kernelwright.compiler.templates.wgmma.operands import WarpSpecialised

LEAST_SIDE = 64
MOST_REACH, MOST_STRIDE = 63, 8
"""Within what a tensor map can say."""


@proposes(Matmul)
def candidates(node: Matmul, target: Target) -> Iterator[Candidate]:
    """For 16 bits with wgmma, TMA and CUDA C++, if K and the columns are multiples of 8, from 64 on."""
    (_, rows, k), columns = node.a.shape, node.b.shape[1]
    is_even = k % 8 == columns % 8 == 0 and min(k, columns) >= LEAST_SIDE and rows > 16
    if _has_hardware(target) and node.dtype in HALVES and is_even and not node.hidden and not node.decodes:
        yield Candidate("wgmma", WgmmaMatmul(), 70, replaces=("plain",))


@proposes(Convolution)
def convolutions(node: Convolution, target: Target) -> Iterator[Candidate]:
    """For the same, in two dimensions and one group, with a multiple of 64 input channels."""
    if not _has_hardware(target) or node.dtype not in HALVES or len(node.slides) != 2:
        return
    reaches = [each for x, after in zip(node.slides, node.padding_after, strict=True) for each in (x.padding, after)]
    reaches += [x.dilation * (taps - 1) for x, taps in zip(node.slides, node.filter_shape, strict=True)]
    is_near = max(map(abs, reaches)) <= MOST_REACH and max(each.stride for each in node.slides) <= MOST_STRIDE
    is_even = node.a.shape[1] % BLOCK_K == node.shape[1] % 8 == 0 and node.shape[1] >= LEAST_SIDE // 2
    if is_near and is_even and node.groups == 1 and not node.transposed:
        yield Candidate("wgmma", WgmmaConvolution(), 70)


def _has_hardware(target: Target) -> bool:
    return target.cuda_cpp and target.mma == "wgmma" and target.tma and target.clusters


class WgmmaMatmul(Tiled):
    def __str__(self) -> str:
        return "warp-specialised GEMM"

    def with_symbolic_sizes(self, node: Matmul, target: Target) -> Self | None:
        return None if varies(*node.b.shape[1:]) else self

    def sums(self, expansion: Expansion, tiler: Tiler, node: Matmul) -> Node:
        nest = self.nest(*node.a.shape[:2], 1, node.b.shape[1], 1, node.a.shape[2])
        operands = (("a", node.a, nest.row), ("b", node.b, nest.column))
        stored = [read_through_view(role, _for_tma(expansion, x), (nest.batch, at, nest.k)) for role, x, at in operands]
        along_k = ravel(stored[1].index, expansion.graph.strides(stored[1].node)).stride(nest.axes[-1])
        at = unravel(ravel((nest.batch, nest.row, nest.column), dense_strides(node.flat_shape)), node.shape)
        return nest.result(node.shape, at, WarpSpecialised(along_k != 1), stored)


class WgmmaConvolution(Tiled):
    def __str__(self) -> str:
        return "warp-specialised implicit GEMM"

    def with_symbolic_sizes(self, node: Convolution, target: Target) -> Self | None:
        return None if varies(*node.a.shape[1:], *node.b.shape) else self

    def writes_channels_last(self, feeds_convolution: bool) -> bool:
        return True

    def sums(self, expansion: Expansion, tiler: Tiler, node: Convolution) -> Node:
        expansion.note("convolutions run channels-last")
        (images, columns, *sides), terms = node.shape, (*node.filter_shape, node.a.shape[1])
        nest = self.nest(1, images * math.prod(sides), 1, columns, 1, math.prod(terms))
        (image, *pixel), (*tap, channel) = unravel(nest.row, (images, *sides)), unravel(nest.k, terms)
        read = (at * x.stride + by * x.dilation - x.padding for x, at, by in zip(node.slides, pixel, tap, strict=True))
        x, weight = (_in_channels_last(expansion, each) for each in (node.a, node.b))
        stored = [Read("a", x, (image, channel, *read)), Read("b", weight, (nest.column, channel, *tap))]
        payload = WarpSpecialised(False, node.slides, node.filter_shape)
        total = nest.result(node.shape, (image, nest.column, *pixel), payload, stored)
        expansion.graph.layouts[total] = channels_last(total)
        return total


def _for_tma(expansion: Expansion, operand: Node) -> Node:
    """Itself, if it has plain strides and its lines start at multiples of 16 bytes; else a copy."""
    (source, index), axes = viewed(operand), dim_axes(operand.shape)
    offset = ravel(index, expansion.graph.strides(source))
    batch, *steps = strides = [offset.stride(axis) or 0 for axis in axes]
    is_plain = offset == ravel(list(map(expr, axes)), strides) + offset.constant and not varies(*steps)
    is_aligned = all(divides(8, x) and size_hint(x) >= 0 for x in (max(map(size_hint, steps)), batch, offset.constant))
    if is_plain and is_aligned and min(steps) == 1:
        return operand
    return _copied(expansion, operand, dense_strides(operand.shape))


def _in_channels_last(expansion: Expansion, operand: Node) -> Node:
    wanted = channels_last(operand)
    dims = zip(operand.shape, expansion.graph.strides(operand), wanted, strict=True)
    is_so = not isinstance(operand, Reindex) and all(size == 1 or ours == theirs for size, ours, theirs in dims)
    return operand if is_so else _copied(expansion, operand, wanted)


def _copied(expansion: Expansion, operand: Node, strides: tuple[int, ...]) -> Node:
    if (key := (view_of(operand), strides)) not in expansion.shared:
        expansion.shared[key] = expansion.laid_out(operand, strides)
    return expansion.shared[key]
