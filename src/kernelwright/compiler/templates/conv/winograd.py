"""Winograd's 3x3 convolutions: a block of 2x2 outputs from 16 products, not 36, or one of 4x4 from 36, not 144."""

import functools
from collections.abc import Sequence

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Convolution, Slide
from kernelwright.compiler.ir.graph import Node, Piece
from kernelwright.compiler.ir.index import Expr, unravel
from kernelwright.compiler.templates.gemm import formats

PANEL = 64
"""Output channels whose weights lie together."""
MAX_CHANNELS = 512
NEAR, FAR = 0.625, 1.5
"""F(4, 3) interpolates at 0, at infinity, and at plus and minus these, which lose fewer digits than 1 and 2."""


def _pair(at: float, other: float) -> list[tuple[float, ...]]:
    return [tuple(point**power / (2 * at**2 * (at**2 - other**2)) for power in range(3)) for point in (at, -at)]


FILTER_TRANSFORMS: dict[int, list[tuple[float, ...]]] = {
    2: [(1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)],
    4: [((NEAR * FAR) ** -2, 0, 0), *_pair(NEAR, FAR), *_pair(FAR, NEAR), (0, 0, 1)],
}


def points_for(block: int) -> int:
    return (block + 2) ** 2


def place_in_block(block: int, window: Sequence[int], which: Expr, within: Expr) -> list[Expr]:
    """The row and column of a position `within` one of the windows of a pool that a block is made of."""
    corners, places = unravel(which, [block // each for each in window]), unravel(within, window)
    return [corner * size + at for corner, size, at in zip(corners, window, places, strict=True)]


def suits(node: Convolution, block: int = 2) -> bool:
    is_plain = all(each == Slide(padding=each.padding) for each in node.slides) and not node.transposed
    channels = node.inputs_per_group
    has_work = channels % 16 == 0 and channels <= MAX_CHANNELS and node.outputs_per_group >= 8
    fills_blocks = min(node.shape[2:]) > (1 if block == 2 else 2 * block)
    return is_plain and has_work and node.filter_shape == (3, 3) and node.groups == 1 and fills_blocks


def transformed_weights(node: Convolution, block: int) -> Node:
    """As (panel, point, input channel, output channel in the panel)."""
    weights = node.b
    for dim in (2, 3):
        taps, pieces = [build.narrow(weights, dim, tap, 1) for tap in range(3)], []
        for at, factors in enumerate(FILTER_TRANSFORMS[block]):
            terms = (build.mul(tap, factor) for tap, factor in zip(taps, factors, strict=True) if factor)
            pieces.append(Piece(functools.reduce(build.add, terms), tuple(at * (axis == dim) for axis in range(4))))
        shape = [len(pieces) if axis == dim else size for axis, size in enumerate(weights.shape)]
        weights = build.assemble(shape, pieces)
    weights = formats.padded(weights, 0, PANEL)
    weights = build.reshape(weights, (weights.shape[0] // PANEL, PANEL, weights.shape[1], points_for(block)))
    return build.copy(build.permute(weights, [0, 3, 2, 1]))
