"""When each layout of a depthwise kernel applies, and how it reads its operands."""

import math
from collections.abc import Iterator
from typing import Self

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Convolution, Read, Slide
from kernelwright.compiler.ir.graph import Input, Node
from kernelwright.compiler.ir.index import Axis, expr, unravel
from kernelwright.compiler.ir.sizes import size_hint, varies
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.base import Candidate, Expansion, channels_last, proposes
from kernelwright.compiler.templates.depthwise import cpp_nchw, cpp_nhwc, cuda_nchw, cuda_nhwc  # noqa: F401
from kernelwright.compiler.templates.depthwise.payloads import Nchw, Nhwc, Plane
from kernelwright.compiler.templates.gemm import prepacking
from kernelwright.compiler.templates.gemm.algorithm import Tiled
from kernelwright.compiler.templates.gemm.tiler import Tiler, read_through_view

MAX_STRIP_FLOATS, MAX_SPAN, GPU_LANES = 100_000, 80, 16


@proposes(Convolution)
def on_cpu(node: Convolution, target: Target) -> Iterator[Candidate]:
    """For one input channel in each group, in fp32 and up to two dimensions, on a CPU."""
    if target.is_cpu and node.dtype == torch.float32 and _suits_strips(node):
        prefers_gemm = node.has_constant_b and node.outputs_per_group >= 2 * target.vector_lanes
        yield Candidate("nchw", InNchw(), 50 if prefers_gemm else -30)
    if target.is_cpu and node.has_constant_b and _suits_lanes(node, target.vector_lanes):
        lies_in_planes = isinstance(node.a, Input) and (node.a.strides or ())[1] != 1
        yield Candidate("nhwc", InNhwc(), 60 if lies_in_planes else -40)


@proposes(Convolution)
def in_cuda(node: Convolution, target: Target) -> Iterator[Candidate]:
    """For one input channel in each group and a small filter, in CUDA C++."""
    if not target.cuda_cpp or node.dtype not in target.tiled_dtypes:
        return
    # A line of a thread's inputs must fit in its registers.
    if has_nchw := _suits_strips(node) and max(_spans(node)) <= MAX_SPAN and max(s.stride for s in node.slides) <= 2:
        yield Candidate("nchw", InNchw(), 50)
    if _suits_lanes(node, GPU_LANES) and node.numel < 2**31:
        # It suits a large model's channels-last tensors. `direct` would build slowly, inside what follows it.
        yield Candidate("nhwc", InNhwc(), 60, replaces=("direct",) if has_nchw else (), leads=has_nchw)


def _spans(node: Convolution) -> list[int]:
    """The inputs that eight neighbouring outputs read."""
    return [7 * s.stride + (size - 1) * s.dilation + 1 for s, size in zip(node.slides, node.filter_shape, strict=True)]


def _suits_strips(node: Convolution) -> bool:
    padded_row = node.a.shape[-1] + 2 * abs(node.slides[-1].padding)
    height = math.prod(s.dilation * n + 8 * s.stride for s, n in zip(node.slides[:-1], node.filter_shape, strict=False))
    is_simple = node.inputs_per_group == 1 and not node.transposed and len(node.slides) <= 2
    return is_simple and node.shape[-1] >= 4 and height <= MAX_SPAN and height * padded_row <= MAX_STRIP_FLOATS


def _suits_lanes(node: Convolution, lanes: int) -> bool:
    is_depthwise = node.inputs_per_group == node.outputs_per_group == 1 and not node.transposed
    fits = len(node.slides) <= 2 and node.filter_shape[-1] <= lanes and _spans(node)[-1] <= MAX_SPAN
    return is_depthwise and node.groups >= lanes and fits


def _geometry(node: Convolution, kind: type[Plane]) -> tuple[Plane, tuple[int, ...], int]:
    """The payload, the outputs' height and width, and how many of those two the node lacks. A 1-D image is one row."""
    inputs, outputs, taps = ((1, *each.shape[2:])[-2:] for each in (node.a, node, node.b))
    plane = kind((Axis("y", inputs[0]), Axis("x", inputs[1])), (Slide(), *node.slides)[-2:], taps)
    return plane, outputs, 4 - len(node.shape)


class InNchw(Tiled):
    def __str__(self) -> str:
        return "depthwise NCHW"

    def sums(self, expansion: Expansion, tiler: Tiler, node: Convolution) -> Node:
        plane, (height, width), absent = _geometry(node, Nchw)
        nest = self.nest(math.prod(node.shape[:2]), height, 1, width, 1, math.prod(plane.filter_shape))
        sample, channel = unravel(nest.batch, node.shape[:2])
        stored = [
            Read("a", node.a, (sample, channel // node.outputs_per_group, *map(expr, plane.axes[absent:]))),
            Read("b", node.b, (channel, expr(0), *unravel(nest.k, plane.filter_shape)[absent:])),
        ]
        return nest.result(node.shape, (sample, channel, *[nest.row, nest.column][absent:]), plane, stored)


class InNhwc(Tiled):
    def __str__(self) -> str:
        return "depthwise NHWC"

    def with_symbolic_sizes(self, node: Convolution, target: Target) -> Self | None:
        return self if target.is_cpu and not varies(*node.a.shape[1:]) else None

    def writes_channels_last(self, feeds_convolution: bool) -> bool:
        return True

    def sums(self, expansion: Expansion, tiler: Tiler, node: Convolution) -> Node:
        x, (plane, (height, width), absent) = node.a, _geometry(node, Nhwc)
        nest = self.nest(node.shape[0], width, height, node.groups, 1, taps := math.prod(plane.filter_shape))
        if (steps := tiler.steps(x))[1] != 1 or min(map(size_hint, steps)) < 0:
            x = expansion.laid_out(x, channels_last(x))
        weights = build.permute(build.reshape(node.b, (node.groups, taps)), [1, 0])
        if node.has_constant_b:
            expansion.note(prepacking.NOTE)
            weights = prepacking.prepacked(expansion.graph, weights)
        else:
            (weights,), _ = tiler.pack(build.widen(weights), weights, [])
        stored = [
            read_through_view("a", x, (nest.batch, nest.column, *map(expr, plane.axes[absent:]))),
            Read("b", weights, (nest.k, nest.column)),
        ]
        total = nest.result(node.shape, (nest.batch, nest.column, *[nest.plane, nest.row][absent:]), plane, stored)
        expansion.graph.layouts[total] = channels_last(total)  # in case it is stored before what follows it
        return total
