"""Plain and transposed convolutions as one sum: a block of outputs reads a window of inputs.

Along each dimension, output `block * size + phase` reads the inputs `block * step + first + tap * gap`. A transposed
convolution takes its stride as the block size, so it never reads the zeros between its inputs. Larger blocks read
each input less often, which pays when there are too few channels to fill a tensor core.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from kernelwright.compiler.ir.contractions import Convolution, Slide
from kernelwright.compiler.ir.index import Expr

Number = TypeVar("Number", Expr, int)
TILE = 128
MAX_WIDENED = 256


@dataclass(frozen=True)
class Blocking:
    """One spatial dimension."""

    slide: Slide
    transposed: bool
    length: int
    """Of the filter."""
    size: int
    blocks: int
    step: int
    first: int
    gap: int
    taps: int
    is_full: bool
    """Every phase uses every tap."""
    has_holes: bool
    """No phase uses some tap."""

    def source(self, block: Expr, tap: Expr) -> Expr:
        return block * self.step + tap * self.gap + self.first

    def weight(self, phase: Number, tap: Number) -> tuple[Number, Number]:
        """The position in the filter, which is real if it is in range and the second value is 0."""
        slide, offset = self.slide, tap * self.gap + self.first
        distance = (phase - offset * slide.stride if self.transposed else offset - phase * slide.stride) + slide.padding
        return distance // slide.dilation, distance % slide.dilation

    def taps_of(self, phase: int) -> list[int]:
        """Those that have a weight."""
        spots = (self.weight(phase, tap) for tap in range(self.taps))
        return [tap for tap, (spot, rest) in enumerate(spots) if 0 <= spot < self.length and not rest]


@functools.lru_cache(maxsize=1024)
def block_dimension(slide: Slide, transposed: bool, length: int, outputs: int, size: int) -> Blocking:
    """For a transposed convolution, the stride must divide `size`."""
    pairs = list(itertools.product(range(size), range(length)))
    if transposed:
        spots = [phase + slide.padding - tap * slide.dilation for phase, tap in pairs]
        offsets = [spot // slide.stride for spot in spots if spot % slide.stride == 0]
    else:
        offsets = [phase * slide.stride + tap * slide.dilation - slide.padding for phase, tap in pairs]
    first = min(offsets)
    gap = math.gcd(*(offset - first for offset in offsets)) or 1
    taps = (max(offsets) - first) // gap + 1
    step = size // slide.stride if transposed else size * slide.stride
    is_full, has_holes = len(offsets) == size * taps, len(set(offsets)) < taps
    return Blocking(slide, transposed, length, size, -(-outputs // size), step, first, gap, taps, is_full, has_holes)


def block(node: Convolution, widening: Sequence[int] = ()) -> list[Blocking]:
    """`widening` multiplies the least block size of each dimension."""
    dims = zip(node.slides, node.filter_shape, node.shape[2:], widening or [1] * len(node.slides), strict=True)
    return [
        block_dimension(slide, node.transposed, length, outputs, factor * (slide.stride if node.transposed else 1))
        for slide, length, outputs, factor in dims
    ]


def traffic(node: Convolution, widening: Sequence[int]) -> float:
    """What the tiles load, in arbitrary units: each row once for each tile of columns, and the weights."""
    dims = block(node, widening)
    width = node.outputs_per_group * math.prod(each.size for each in dims)
    if width > MAX_WIDENED and max(widening) > 1:
        return math.inf
    return math.prod(each.blocks * each.taps for each in dims) * (-(-width // TILE) + max(width, 16) / TILE)


def widenings(rank: int) -> list[tuple[int, ...]]:
    return list(itertools.product(*[(1, 2, 4)] * (rank - 1), (1, 2, 4, 8)))


def least_widening(costs: Mapping[tuple[int, ...], float]) -> tuple[int, ...]:
    """The smallest that is nearly the cheapest."""
    return min(
        (each for each in costs if costs[each] <= 1.12 * min(costs.values())),
        key=lambda each: (math.prod(each), costs[each]),
    )
