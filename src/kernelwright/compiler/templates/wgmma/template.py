"""When the warp-specialised GEMM applies."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch

from kernelwright.compiler.ir.contractions import Contraction, Convolution, Matmul
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.graph import Graph, Node, dim_axes
from kernelwright.compiler.ir.index import dense_strides, expr, ravel, unravel
from kernelwright.compiler.ir.rebuild import viewed
from kernelwright.compiler.ir.sizes import divides, size_hint, varies
from kernelwright.compiler.ir.tiling import OperandFormat
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.base import (
    AlgorithmOf,
    Candidate,
    Expansion,
    before_expansion,
    proposes,
)
from kernelwright.compiler.templates.gemm.algorithm import Tiled
from kernelwright.compiler.templates.gemm.dead_rows import dead_rows
from kernelwright.compiler.templates.gemm.formats import tensor_core_formats
from kernelwright.compiler.templates.gemm.tiler import Tiler, read_through_view
from kernelwright.compiler.templates.wgmma import cuda_kernel  # noqa: F401
from kernelwright.compiler.templates.wgmma.convolution import InPatches, WgmmaConvolution, copied, patch_of
from kernelwright.compiler.templates.wgmma.norms import fold_norms
from kernelwright.compiler.templates.wgmma.operands import WarpSpecialised

LEAST_SIDE = 64
MOST_REACH, MOST_STRIDE = 63, 8
"""Within what a tensor map can say."""
FULL_GPU = 1 << 19
"""Outputs from which a linear layer ties with cuBLAS, and so is the default. cuBLAS can split a smaller one's sums."""


@proposes(Matmul)
def candidates(node: Matmul, target: Target) -> Iterator[Candidate]:
    """For 16 bits or TF32 with wgmma, TMA and CUDA C++, if K and the columns are multiples of 8, from 64 on."""
    if not (suits(node, target) and (format := _format(node))) or node.hidden or node.decodes:
        return
    if format == "tf32":
        yield Candidate("wgmma", WgmmaMatmul(format), 70)
    else:
        is_linear = node.a.shape[0] == 1 and not node.has_transposed_a
        leads = is_linear and min(node.flat_shape[1:]) >= 256 and node.numel >= FULL_GPU
        yield Candidate("wgmma", WgmmaMatmul(), -10 if leads else 70, replaces=("plain",))
        if node.dtype == torch.bfloat16 and node.a.shape[0] == 1:
            yield Candidate("wgmma norms", WgmmaMatmul(takes_norms=True), 71, fallback="wgmma")


@proposes(Convolution)
def convolutions(node: Convolution, target: Target) -> Iterator[Candidate]:
    """For the same, in one or two dimensions and one group, with a multiple of 8 output channels from 32 on."""
    if not _has_hardware(target) or not (format := _format(node)) or len(node.slides) > 2 or node.transposed:
        return
    if node.groups > 1 or node.shape[1] % 8 or node.shape[1] < LEAST_SIDE // 2:
        return
    reaches = [each for x, after in zip(node.slides, node.padding_after, strict=True) for each in (x.padding, after)]
    reaches += [x.dilation * (taps - 1) for x, taps in zip(node.slides, node.filter_shape, strict=True)]
    if max(map(abs, reaches)) > MOST_REACH:
        return
    steps = zip(node.slides, patch_of(node), strict=True)
    if node.a.shape[1] < LEAST_SIDE // 2 and all(
        x.dilation == 1 and x.stride <= MOST_STRIDE * side for x, side in steps
    ):
        yield Candidate("wgmma", InPatches(format), 70, replaces=("plain",))
    elif node.a.shape[1] % 8 == 0 and max(each.stride for each in node.slides) <= MOST_STRIDE:
        yield Candidate("wgmma", WgmmaConvolution(format), 70, replaces=("plain",))


def _format(node: Contraction) -> OperandFormat | None:
    return next((each for each in tensor_core_formats(node) if each in ("plain", "tf32")), None)


def suits(node: Contraction, target: Target) -> bool:
    (_, rows, k), columns = node.a.shape, node.b.shape[1]
    is_even = k % 8 == columns % 8 == 0 and min(k, columns) >= LEAST_SIDE and size_hint(rows) > 16
    return is_even and _has_hardware(target)


def _has_hardware(target: Target) -> bool:
    return target.cuda_cpp and target.mma == "wgmma" and target.tma and target.clusters


@before_expansion
def take_norms(graph: Graph, algorithm_of: AlgorithmOf) -> Graph:
    return fold_norms(graph, lambda node: algorithm_of(node) == WgmmaMatmul(takes_norms=True))


@dataclass(frozen=True)
class WgmmaMatmul(Tiled):
    takes_norms: bool = False
    """It does its part of a norm between it and another such GEMM."""

    def __str__(self) -> str:
        return "warp-specialised GEMM" + ", with norms" * self.takes_norms + ", in TF32" * (self.format == "tf32")

    def with_symbolic_sizes(self, node: Matmul, target: Target) -> Self | None:
        return None if varies(*node.b.shape[1:]) else self

    def sums(self, expansion: Expansion, tiler: Tiler, node: Matmul) -> Node:
        nest = self.nest(*node.a.shape[:2], 1, node.b.shape[1], 1, node.a.shape[2])
        operands = (("a", node.a, nest.row), ("b", node.b, nest.column))
        stored = [read_through_view(role, for_tma(expansion, x), (nest.batch, at, nest.k)) for role, x, at in operands]
        stored += dead_rows(expansion, node, nest)
        along_k = ravel(stored[1].index, expansion.graph.strides(stored[1].node)).stride(nest.axes[-1])
        at = unravel(ravel((nest.batch, nest.row, nest.column), dense_strides(node.flat_shape)), node.shape)
        return nest.result(node.shape, at, WarpSpecialised(along_k != 1), stored)


def for_tma(expansion: Expansion, operand: Node) -> Node:
    """Itself, if it has plain strides and its lines start at multiples of 16 bytes; else a copy."""
    (source, index), axes = viewed(operand), dim_axes(operand.shape)
    offset = ravel(index, expansion.graph.strides(source))
    batch, *steps = strides = [offset.stride(axis) or 0 for axis in axes]
    is_plain = offset == ravel(list(map(expr, axes)), strides) + offset.constant and not varies(*steps)
    unit, starts = 16 // operand.dtype.itemsize, (max(map(size_hint, steps)), batch, offset.constant)
    is_aligned = all(divides(unit, x) and size_hint(x) >= 0 for x in starts)
    if (
        is_plain and is_aligned and (min(steps) if operand.dtype in HALVES else steps[1]) == 1
    ):  # other types run along K
        return operand
    return copied(expansion, operand, dense_strides(operand.shape))
