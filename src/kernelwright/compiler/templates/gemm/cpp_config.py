"""How a GEMM is cut into panels that stay in the cache, and blocks that stay in registers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kernelwright.compiler.codegen.base import Generator
from kernelwright.compiler.ir.index import Axis
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.tiling import Tiling
from kernelwright.compiler.target import Target

PARALLEL_MULTIPLICATIONS = 400_000
MAX_STACK_FLOATS = 200_000


@dataclass(frozen=True)
class Panel:
    rows: int
    vectors: int
    """These two give the block of sums that is held in registers."""
    depth: int
    """How much of B is packed at a time."""
    height: int
    """Rows in each task. They share the packing."""
    count: int = 1
    """Panels side by side in each task. A block of rows stays in the first cache while it meets them all."""
    serial: bool = False

    @property
    def width(self) -> int:
        return self.count * self.vectors


def lanes_axis(tiling: Tiling) -> Axis:
    return tiling.rows if tiling.chained_k else tiling.columns


class PanelSpace(Generator):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.lanes, self.threads = target.vector_lanes, target.threads
        self.accumulators = 12 if self.lanes == 8 else 24  # AVX2 has half as many registers

    def is_serial(self, tiling: Tiling) -> bool:
        work = tiling.batch.extent * tiling.rows.extent * tiling.width * tiling.k.extent
        return work < PARALLEL_MULTIPLICATIONS or self.threads == 1

    def rows_for(self, vectors: int) -> int:
        return min(self.accumulators // vectors, 12)

    def vectors_for(self, tiling: Tiling) -> int:
        needed = -(-lanes_axis(tiling).extent // self.lanes)
        return min(range(1, self.accumulators // 6 + 1), key=lambda each: -(-needed // each) * (each + 0.5))

    def shaped(self, tiling: Tiling, vectors: int, depth: int, height: int, count: int) -> Panel:
        """Evens out the blocks, and makes enough tasks for all threads."""
        total, rows, serial = tiling.rows.extent, self.rows_for(vectors), self.is_serial(tiling)
        rows, panels = min(rows, total), -(-tiling.columns.extent // (vectors * self.lanes))
        down, across, others = -(-total // height), -(-panels // count), tiling.batch.extent * tiling.planes.extent
        while not serial and (tasks := down * across * others) % self.threads and tasks < 8 * self.threads:
            if across < panels and panels * vectors * self.lanes / across > total / down / 4:
                across += 1
            elif total > 24 * down:
                down += 1
            else:
                break
        steps = -(-tiling.k.extent // depth)
        depth = -(-tiling.k.extent // (steps * self.lanes)) * self.lanes
        return Panel(rows, vectors, depth, -(-total // (down * rows)) * rows, -(-panels // across), serial)

    def seeds(self, kernel: Kernel) -> list[Panel]:
        vectors = self.vectors_for(tiling := kernel.tiling.in_example())
        return [self.shaped(tiling, vectors, 768, 512, -(-64 // (vectors * self.lanes)))]

    def adapted(self, kernel: Kernel, other: Panel) -> Panel | None:
        return self.shaped(kernel.tiling.in_example(), other.vectors, other.depth, other.height, other.count)

    def neighbours(self, kernel: Kernel, now: Panel) -> Iterator[Panel]:
        tiling, knobs = kernel.tiling.in_example(), (now.vectors, now.depth, now.height, now.count)
        scaled = (1,) if tiling.chained_k else (1, 2, 3)
        moves = [(*knobs[:at], knobs[at] * by // 2, *knobs[at + 1 :]) for at in scaled for by in (1, 4)]
        moves += [(now.vectors + step, *knobs[1:]) for step in (-1, -2, 1)]
        shaped = [
            self.shaped(tiling, vectors, depth, height, count)
            for vectors, depth, height, count in moves
            if 1 <= vectors <= self.accumulators // 6 and depth >= 32 and height >= 24
            if 0 < count * vectors * self.lanes * (depth + height) <= MAX_STACK_FLOATS
        ]
        shaped += [replace(now, serial=False)] * (self.threads > 1)
        yield from (each for each in dict.fromkeys(shaped) if each != now)
