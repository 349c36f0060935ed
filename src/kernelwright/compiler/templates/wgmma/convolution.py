"""Convolutions on the warp-specialised GEMM, which reads a channels-last input by TMA's im2col mode."""

import math
from typing import Self

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Contraction, Convolution, Read, Slide
from kernelwright.compiler.ir.graph import Assemble, Node, Reindex, changed, own_index
from kernelwright.compiler.ir.index import Expr, unravel
from kernelwright.compiler.ir.sizes import varies
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.base import Expansion, channels_last
from kernelwright.compiler.templates.gemm import formats
from kernelwright.compiler.templates.gemm.algorithm import Tiled
from kernelwright.compiler.templates.gemm.tiler import Tiler, view_of
from kernelwright.compiler.templates.wgmma.cuda_config import step_terms
from kernelwright.compiler.templates.wgmma.operands import WarpSpecialised

MOST_PIECES = 4


class WgmmaConvolution(Tiled):
    def __str__(self) -> str:
        return "warp-specialised implicit GEMM" + ", in TF32" * (self.format == "tf32")

    def with_symbolic_sizes(self, node: Convolution, target: Target) -> Self | None:
        return None if varies(*node.a.shape[1:], *node.b.shape) else self

    def writes_channels_last(self, feeds_convolution: bool) -> bool:
        return True

    def build(self, expansion: Expansion, old: Contraction, node: Contraction) -> Node:
        """Phases are stored as the image that they make, and the result is a view of that."""
        result = super().build(expansion, old, node)
        if result.shape == node.shape:
            return result
        expansion.graph.layouts[result] = channels_last(result)
        return build.reindex(result, node.shape, _in_image(own_index(node.shape), result.shape[1]))

    def sums(self, expansion: Expansion, tiler: Tiler, node: Convolution) -> Node:
        return self.product(expansion, node, _pieces(node.a))

    def product(self, expansion: Expansion, node: Convolution, pieces: list[Node], span: int = 1) -> Node:
        """TMA gives zeros past a pixel's last channel, so only the weights are padded to whole steps."""
        expansion.note("convolutions run channels-last")
        weight = _in_channels_last(expansion, formats.padded(node.b, 1, step_terms(node.dtype)))
        (images, columns, *sides), terms = node.shape, (*node.filter_shape, weight.shape[1])
        nest = self.nest(1, images * math.prod(sides), 1, columns, 1, math.prod(terms))
        (image, *pixel), (*tap, channel) = unravel(nest.row, (images, *sides)), unravel(nest.k, terms)
        read = [at * x.stride + by * x.dilation - x.padding for x, at, by in zip(node.slides, pixel, tap, strict=True)]
        stored, first = [], 0
        for piece in pieces:
            stored.append(Read("a", _in_channels_last(expansion, piece), (image, channel - first, *read)))
            first += piece.shape[1]
        stored.append(Read("b", weight, (nest.column, channel, *tap)))
        payload = WarpSpecialised(False, node.slides, node.filter_shape, tuple(sides), span)
        shape, at = node.shape, [image, nest.column, *pixel]
        if node.has_phases and columns % 32 == 0:
            shape, at = (images, columns // 4, *(2 * each - 2 for each in sides)), _in_image(at, columns // 4)
        total = nest.result(shape, at, payload, stored)
        expansion.graph.layouts[total] = channels_last(total)
        return total


class InPatches(WgmmaConvolution):
    """For few channels. Each patch becomes a pixel, and a line of taps is read as one run of those.

    The filter is whole patches, since a tap that was padded with 0 would turn a neighbour's infinity into NaN.
    """

    def __str__(self) -> str:
        return f"{super().__str__()}, on patches"

    def sums(self, expansion: Expansion, tiler: Tiler, node: Convolution) -> Node:
        sides, paddings = patch_of(node), [each.padding for each in node.slides]
        taps = [length // side for length, side in zip(node.filter_shape, sides, strict=True)]
        slides = tuple(Slide(each.stride // side) for each, side in zip(node.slides, sides, strict=True))
        reach = [(size - 1) * x.stride + count for size, x, count in zip(node.shape[2:], slides, taps, strict=True)]
        x, weight = _patches(node.a, paddings, reach, sides), _patches(node.b, [0] * len(taps), taps, sides)
        (columns, channels), last = weight.shape[:2], len(taps) + 1
        lines = build.permute(weight, [0, last, *range(1, last)])
        weight = build.reshape(lines, (columns, taps[-1] * channels, *taps[:-1], 1))
        return self.product(expansion, changed(node, b=weight, slides=slides), [x], taps[-1])


def patch_of(node: Convolution) -> list[int]:
    return [math.gcd(length, each.stride) for length, each in zip(node.filter_shape, node.slides, strict=True)]


def _in_image(at: list[Expr], channels: int) -> list[Expr]:
    image, column, *pixel = at
    phases = unravel(column // channels, (2, 2))
    return [image, column % channels, *(2 * each - phase for each, phase in zip(pixel, phases, strict=True))]


def _patches(x: Node, before: list[int], counts: list[int], sides: list[int]) -> Node:
    """With a pixel for each patch, whose channels are padded to 16 bytes."""
    lengths = zip(x.shape[2:], before, counts, sides, strict=True)
    x = build.pad(x, [0, 0, *before], [0, 0, *(count * side - first - size for size, first, count, side in lengths)], 0)
    cut = build.reshape(x, (*x.shape[:2], *(each for pair in zip(counts, sides, strict=True) for each in pair)))
    cut = build.permute(cut, [0, *range(1, len(cut.shape), 2), *range(2, len(cut.shape), 2)])
    cut = build.reshape(cut, (x.shape[0], x.shape[1] * math.prod(sides), *counts))
    return formats.padded(cut, 1, 16 // x.dtype.itemsize)


def _pieces(x: Node) -> list[Node]:
    """Tensors that are joined along their channels are read where they lie."""
    whole = build.uncopied(x)
    if not isinstance(whole, Assemble) or whole.background or len(whole.pieces) > MOST_PIECES:
        return [x]
    pieces = [each.node for each in sorted(whole.pieces, key=lambda each: each.start[1])]
    is_joined = all((each.shape[0], *each.shape[2:]) == (x.shape[0], *x.shape[2:]) for each in pieces)
    is_even = all(each.shape[1] % step_terms(x.dtype) == 0 for each in pieces[:-1]) and pieces[-1].shape[1] % 8 == 0
    return pieces if is_joined and is_even and {each.dtype for each in pieces} == {x.dtype} else [x]


def _in_channels_last(expansion: Expansion, operand: Node) -> Node:
    wanted = channels_last(operand)
    dims = zip(operand.shape, expansion.graph.strides(operand), wanted, strict=True)
    is_so = not isinstance(operand, Reindex) and all(size == 1 or ours == theirs for size, ours, theirs in dims)
    return operand if is_so else copied(expansion, operand, wanted)


def copied(expansion: Expansion, operand: Node, strides: tuple[int, ...]) -> Node:
    if (key := (view_of(operand), strides)) not in expansion.shared:
        expansion.shared[key] = expansion.laid_out(operand, strides)
    return expansion.shared[key]
