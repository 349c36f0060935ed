"""A convolution whose inputs lie in shared memory as tensor cores read them, so that a tap is only an offset.

Inputs are stored in units of 16 bytes: some channels of one position. Where blocks step over several positions, each
remainder gets its own copy of the grid, and along the last dimension those neighbours count as further channels.
"""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

from kernelwright.compiler.ir.blocking import Blocking
from kernelwright.compiler.ir.index import Axis, Expr, Within, expr, unravel

ROWS = 64
"""Of one tensor-core instruction."""
UNIT_BYTES = 16
MAX_COLUMNS, MAX_FILTER_BYTES, MAX_INPUT_BYTES = 128, 148 << 10, 40 << 10
"""Together they fit in one block's shared memory."""


@dataclass(frozen=True)
class SmemLayout:
    dims: tuple[Blocking, ...]
    input_shape: tuple[int, ...]
    """With the channels of one group."""
    outputs: int
    """Channels in each group."""
    vector: int
    """Elements in a unit."""

    @property
    def input_axes(self) -> list[Axis]:
        names = ["s", "c", *(f"x{dim}" for dim in range(len(self.dims)))]
        return [Axis(name, size) for name, size in zip(names, self.input_shape, strict=True)]

    @property
    def phases(self) -> int:
        return self.dims[-1].size

    @property
    def neighbours(self) -> int:
        last = self.dims[-1]
        return min(last.step, last.taps) if last.gap % last.step else 1

    @property
    def width(self) -> int:
        """Elements at each position, with the zeros that fill the last unit."""
        return -(-self.neighbours * self.input_shape[1] // self.vector) * self.vector

    @cached_property
    def shifts(self) -> list[int]:
        """How many positions along the last dimension each run of taps lies."""
        last = self.dims[-1]
        return [tap * last.gap // last.step for tap in range(0, last.taps, self.neighbours)]

    @cached_property
    def margins(self) -> list[int]:
        """How many more positions than blocks a tile needs along each dimension."""
        return [(each.taps - 1) * each.gap // each.step for each in self.dims]

    @cached_property
    def remainders(self) -> list[range]:
        """For each dimension but the last."""
        ends = (min(each.step, (each.taps - 1) * each.gap + 1) for each in self.dims)
        return [range(0, end, math.gcd(each.step, each.gap)) for each, end in zip(self.dims[:-1], ends, strict=False)]

    @property
    def units_at_a_position(self) -> int:
        return math.prod(map(len, self.remainders)) * self.width // self.vector

    @cached_property
    def taps(self) -> list[tuple[int, ...]]:
        """Along all dimensions but the last."""
        return list(itertools.product(*(range(each.taps) for each in self.dims[:-1])))

    @cached_property
    def taps_by_plane(self) -> list[list[tuple[int, ...]]]:
        """Those in which a plane has weights; or the first, if it has none."""
        planes = itertools.product(*([each.taps_of(phase) for phase in range(each.size)] for each in self.dims[:-1]))
        return [list(itertools.product(*taps)) or self.taps[:1] for taps in planes]

    @property
    def depth(self) -> int:
        return len(self.taps) * len(self.shifts) * self.width

    def split(self, depth: Expr) -> tuple[list[Expr], Expr, list[Within]]:
        """The taps and the channel of a term, and where that is a real one."""
        sizes = [*(each.taps for each in self.dims[:-1]), len(self.shifts), self.width]
        *taps, run, element = unravel(depth, sizes)
        neighbour, channel = element // self.input_shape[1], element % self.input_shape[1]
        taps.append(run * self.neighbours + neighbour)
        return taps, channel, [Within(neighbour, self.neighbours), Within(taps[-1], self.dims[-1].taps)]

    @cached_property
    def steps(self) -> dict[bool, list[int]]:
        """Tensor-core instructions for each plane; or, jointly, for all planes at once."""
        units = len(self.shifts) * self.width // self.vector
        groups = {True: [self.taps], False: self.taps_by_plane}
        return {joint: [-(-len(taps) * units // 2) for taps in each] for joint, each in groups.items()}

    def columns(self, joint: bool, channels: int) -> int:
        """Of one instruction, before they are rounded up to a multiple of 8."""
        return channels * self.phases * (len(self.taps_by_plane) if joint else 1)

    def filter_bytes(self, joint: bool, channels: int) -> int:
        return sum(self.steps[joint]) * 2 * UNIT_BYTES * -(-self.columns(joint, channels) // 8) * 8

    def fits(self, joint: bool, channels: int) -> bool:
        """Whether a block can work on this many output channels at once."""
        last = self.dims[-1]
        positions = math.prod(margin + 1 for margin in self.margins[:-1]) * (min(last.blocks, 8) + self.margins[-1])
        return (
            (last.gap == 1 or last.gap % last.step == 0)
            and self.phases in (1, 2, 4, 8)
            and self.columns(joint, channels) <= MAX_COLUMNS
            and self.filter_bytes(joint, channels) <= MAX_FILTER_BYTES
            and 2 * positions * self.units_at_a_position * UNIT_BYTES <= MAX_INPUT_BYTES
        )

    def cycles(self, joint: bool, channels: int) -> float:
        """For all of one sample's outputs. An instruction is bound by its arithmetic or by reading its operands."""
        columns = -(-self.columns(joint, channels) // 8) * 8
        passes = -(-self.outputs // channels) * math.prod(each.blocks for each in self.dims) / ROWS
        return passes * sum(self.steps[joint]) * max(columns / 2, 16 + columns / 4)

    def source(self, dim: int, position: Expr, remainder: Expr) -> Expr:
        return self.dims[dim].source(position, expr(0)) + remainder
