"""How a product is cut into panels that stay in the cache, and blocks that stay in registers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kernelwright.compiler.contractions.winograd import PANEL, points_for
from kernelwright.compiler.index import Axis
from kernelwright.compiler.tiling import Tiling

PARALLEL_MULTIPLICATIONS = 400_000
MAX_STACK_FLOATS, STRIP_FLOATS, POINT_FLOATS = 200_000, 16_000, 320_000
RESIDENT_FLOATS = 160_000


@dataclass(frozen=True)
class Panel:
    rows: int
    vectors: int
    """These two give the block of sums that is held in registers."""
    depth: int
    """How much of the right operand is packed at a time."""
    height: int
    """Rows in each task. They share the packing."""
    count: int = 1
    """Panels side by side in each task. A block of rows stays in the first cache while it meets them all."""
    serial: bool = False

    @property
    def width(self) -> int:
        return self.count * self.vectors


def lanes_axis(tiling: Tiling) -> Axis:
    return tiling.rows if tiling.features else tiling.columns


def is_resident(tiling: Tiling) -> bool:
    """Whether all the weights can stay in a core's own cache."""
    return tiling.depth.extent * tiling.columns.extent <= RESIDENT_FLOATS


class PanelSpace:
    def __init__(self, lanes: int, threads: int) -> None:
        self.lanes, self.threads = lanes, threads
        self.accumulators = 12 if lanes == 8 else 24  # AVX2 has half as many registers

    def shaped(self, tiling: Tiling, vectors: int, depth: int, height: int, count: int) -> Panel:
        """Evens out the blocks, and makes enough tasks for all threads."""
        total, rows = tiling.rows.extent, min(self.accumulators // vectors, 12)
        work = tiling.batch.extent * total * tiling.width * tiling.depth.extent
        serial = work < PARALLEL_MULTIPLICATIONS or self.threads == 1
        if tiling.is_across:
            return self.for_across(tiling, vectors, count, serial)
        if tiling.plane:  # `vectors` counts the rows in registers, by fours, and a task is a strip of the image
            rows, line = min(4 * vectors, total), tiling.plane.axes[1].extent * tiling.plane.slides[0].stride
            strips = -(-total // max(min(height, STRIP_FLOATS // line), rows))
            return Panel(rows, 1, depth, -(-total // (strips * rows)) * rows, 1, serial)
        if tiling.winograd:
            return self.for_winograd(tiling, height, serial)
        if tiling.panel:  # a block of sums spans a panel, or an even part of one
            vectors = max(
                each for each in range(1, self.accumulators // 6 + 1) if tiling.panel // self.lanes % each == 0
            )
            rows = min(self.accumulators // vectors, 12)
        if tiling.features:
            return Panel(rows, vectors, -(-min(depth, tiling.depth.extent) // rows) * rows, height, 1, serial)
        rows, panels = min(rows, total), -(-tiling.columns.extent // (vectors * self.lanes))
        down, across, others = -(-total // height), -(-panels // count), tiling.batch.extent * tiling.planes.extent
        while not serial and (tasks := down * across * others) % self.threads and tasks < 8 * self.threads:
            if across < panels and panels * vectors * self.lanes / across > total / down / 4:
                across += 1
            elif total > 24 * down:
                down += 1
            else:
                break
        steps = -(-tiling.depth.extent // depth)
        depth = -(-tiling.depth.extent // (steps * self.lanes)) * self.lanes
        return Panel(rows, vectors, depth, -(-total // (down * rows)) * rows, -(-panels // across), serial)

    def for_winograd(self, tiling: Tiling, height: int, serial: bool) -> Panel:
        """A task has few enough blocks for their points to stay in the cache. Its `depth` counts output channels."""
        total, panels, vectors = tiling.rows.extent, -(-tiling.columns.extent // PANEL), self.accumulators // 6
        floats = tiling.depth.extent + points_for(tiling.winograd) * PANEL
        down, across = -(-total // max(min(height, POINT_FLOATS // floats // 6 * 6), 6)), 1
        while not serial and (tasks := down * across) % self.threads and tasks < 8 * self.threads:
            if panels % (2 * across) == 0:  # each thread then reads only its own weights
                across *= 2
            elif total > 6 * down:
                down += 1
            else:
                break
        count = PANEL // (vectors * self.lanes)
        return Panel(6, vectors, panels // across * PANEL, -(-total // (down * 6)) * 6, count, serial)

    def for_across(self, tiling: Tiling, most_rows: int, most_vectors: int, serial: bool) -> Panel:
        """A task is `height` lines of `count` vectors of channels."""
        total, lines, vectors = tiling.rows.extent, tiling.planes.extent, -(-tiling.columns.extent // self.lanes)
        across = -(-vectors // most_vectors)
        down = next(
            (n for n in range(1, self.threads) if tiling.batch.extent * across * n % self.threads == 0), self.threads
        )
        return Panel(-(-total // -(-total // most_rows)), 1, 0, -(-lines // down), -(-vectors // across), serial)

    def starts(self, tiling: Tiling) -> list[Panel]:
        needed = -(-lanes_axis(tiling).extent // self.lanes)
        widths = range(1, self.accumulators // 6 + 1)
        vectors = min(widths, key=lambda each: -(-needed // each) * (each + 0.5))
        if tiling.is_across:
            shapes = ((8, 16), (4, 16), (self.accumulators * 2 // 3, 4))
            return list(dict.fromkeys(self.shaped(tiling, rows, 0, 0, count) for rows, count in shapes))
        if tiling.plane:
            return list(dict.fromkeys(self.shaped(tiling, each, 0, 64, 1) for each in (2, 1, 3)))
        if tiling.winograd:
            heights = (12, 24, 54) if is_resident(tiling) else (54, 24, 12)
            return list(dict.fromkeys(self.shaped(tiling, self.accumulators // 6, 0, each, 1) for each in heights))
        if tiling.features:
            return [self.shaped(tiling, vectors, 96, 24, 1)]
        return [self.shaped(tiling, vectors, 768, 512, -(-64 // (vectors * self.lanes)))]

    def neighbours(self, tiling: Tiling, now: Panel) -> Iterator[Panel]:
        if tiling.plane or tiling.winograd:
            return
        knobs = (now.vectors, now.depth, now.height, now.count)
        moves = [
            (*knobs[:at], knobs[at] * by // 2, *knobs[at + 1 :])
            for at in (1, 2, 3)[: 1 if tiling.features else 3]
            for by in (1, 4)
        ]
        moves += [(now.vectors + step, *knobs[1:]) for step in (-1, -2, 1)]
        shaped = [
            self.shaped(tiling, vectors, depth, height, count)
            for vectors, depth, height, count in moves
            if 1 <= vectors <= self.accumulators // 6 and depth >= 32 and height >= 24
            if 0 < count * vectors * self.lanes * (depth + height) <= MAX_STACK_FLOATS
        ]
        shaped += [replace(now, serial=False)] * (self.threads > 1)
        yield from (each for each in dict.fromkeys(shaped) if each != now)
