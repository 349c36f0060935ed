"""How a product is cut into tiles for tensor cores."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kernelwright.compiler.backends.base import next_power_of_two
from kernelwright.compiler.contractions.skipping import ON_GPU
from kernelwright.compiler.index import Axis
from kernelwright.compiler.kernel import Kernel
from kernelwright.compiler.sizes import usual, varies
from kernelwright.compiler.tiling import Role
from kernelwright.compiler.values import Dot, Fold, Load

LEAST_SIDE = 16
MAX_ACCUMULATORS = 128
"""For each thread."""
BULK_PAYS = 1e10
"""Multiplications from which a kernel hides the host's time for describing its operands."""
MAX_BULK_SIDE = 256
HOPPER, BLACKWELL = 9, (10, 11)
"""Major compute capabilities. The others have `mma.sync` alone; those of BLACKWELL have tensor memory."""
TENSOR_MEMORY_COLUMNS = 512


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    """Steps of the sum whose loads are in flight at once."""
    bulk: bool = False
    """Operands come by bulk copies."""
    resident: int = 0
    """So many programs loop over all the tiles, and fetch the next while they finish one. 0 gives each its own."""


def _dot(kernel: Kernel) -> Dot:
    assert kernel.dot
    return kernel.dot


def blocks_of(kernel: Kernel, tile: Tile) -> dict[Axis, int]:
    """A tile's extent along the rows, planes, columns and phases. A fused reduction needs all of the columns."""
    tiling = _dot(kernel).tiling
    phases, columns = tiling.phases.extent, next_power_of_two(tiling.columns.extent)
    if not tiling.features and not any(isinstance(value, Fold) for value in kernel.values):
        columns = min(columns, max(tile.columns // phases, 1))
    planes = min(next_power_of_two(tiling.planes.extent), max(tile.columns // (phases * columns), 1))
    columns = max(columns, LEAST_SIDE // (planes * phases))
    return {tiling.rows: tile.rows, tiling.planes: planes, tiling.columns: columns, tiling.phases: phases}


def count_tiles(kernel: Kernel, tile: Tile) -> int:
    counts = (-(-axis.extent // block) for axis, block in blocks_of(kernel, tile).items())
    return _dot(kernel).tiling.batch.extent * math.prod(counts)


def _stage_bytes(kernel: Kernel, rows: int, columns: int, depth: int) -> int:
    dot = _dot(kernel)
    lines: dict[Role, int] = {"left": rows, "computed": rows, "right": columns, "keys": _features(kernel)}
    loads = ((each, count) for role, count in lines.items() for each in dot[role])
    return depth * sum(count * (each.buffer.dtype.itemsize if isinstance(each, Load) else 4) for each, count in loads)


def _features(kernel: Kernel) -> int:
    features = _dot(kernel).tiling.features
    return max(next_power_of_two(features.extent), LEAST_SIDE) if features else 0


def _splits_in_registers(kernel: Kernel) -> bool:
    return _dot(kernel).tiling.is_scaled and not _dot(kernel)["left_unit"]


def _steps(kernel: Kernel, depth: int) -> int:
    return -(-usual(_dot(kernel).tiling.depth.extent) // depth)


def _tensor_memory(kernel: Kernel, rows: int, columns: int, depth: int) -> int:
    """Its columns: the sums of each product, and left operands that were computed. A tile under 64 rows uses none."""
    parts, features = _dot(kernel).tiling.parts, _features(kernel)
    sums = (parts * parts if features else 2 * parts - 1) * columns * rows // 128
    operands = parts * features // 2 + (3 * depth // 2 if features else depth * _splits_in_registers(kernel))
    return sums + operands if rows >= 64 else 0


def fits_twice(kernel: Kernel, tile: Tile) -> bool:
    """Whether two programs of eight warps can share a processor, given 128 registers for each thread."""
    sums = tile.rows * tile.columns * _dot(kernel).tiling.parts
    shared = tile.stages * _stage_bytes(kernel, tile.rows, tile.columns, tile.depth)
    is_lean = not _features(kernel) and not _splits_in_registers(kernel)
    return is_lean and tile.warps == 8 and sums <= 64 * 256 and shared <= 112 << 10


def axes_in_memory(load: Load, batch: Axis, free: Axis, depth: Axis) -> dict[Axis, int]:
    """Their strides, with the batch first and a 1 last. Empty if no descriptor can say where the operand lies."""
    steps = {axis: load.offset.stride(axis) or 0 for axis in (batch, free, depth)}
    order = [batch] * (batch in load.axes) + sorted((free, depth), key=lambda axis: steps[axis] == 1)
    is_plain = not load.conditions and not load.offset.constant and load.axes <= steps.keys()
    is_aligned = all(steps[axis] > 0 == steps[axis] * load.buffer.dtype.itemsize % 16 for axis in order[:-1])
    return {axis: steps[axis] for axis in order} if is_plain and is_aligned and steps[order[-1]] == 1 else {}


class TileSpace:
    def __init__(self, processors: int, shared_bytes: int) -> None:
        self.processors, self.shared_bytes = processors, shared_bytes
        self.bulk_from = math.inf
        """In multiplications."""
        self.major = HOPPER
        """Of the GPU's compute capability."""

    def suits_bulk(self, kernel: Kernel) -> bool:
        dot = _dot(kernel)
        tiling = dot.tiling
        if kernel.symbols or varies(tiling.multiplications) or tiling.multiplications < self.bulk_from:
            return False
        if tiling.features or dot["computed"] or tiling.planes.extent * tiling.phases.extent > 1:
            return False
        parts = [(each, tiling.rows) for each in dot["left"]] + [(each, tiling.columns) for each in dot["right"]]
        return all(isinstance(x, Load) and axes_in_memory(x, tiling.batch, free, tiling.depth) for x, free in parts)

    def fitted(self, kernel: Kernel, tile: Tile) -> Tile | None:
        """The tile as it would really be, if it fits in registers and shared memory."""
        tiling = _dot(kernel).tiling
        rows = min(tile.rows, max(next_power_of_two(tiling.rows.extent), LEAST_SIDE))
        depth = min(tile.depth, max(next_power_of_two(tiling.depth.extent), LEAST_SIDE))
        if _dot(kernel)["gap"]:
            rows, depth = min(rows, ON_GPU.rows), min(depth, ON_GPU.keys)
        columns = math.prod(blocks_of(kernel, tile).values()) // tile.rows
        stages = min(tile.stages, _steps(kernel, depth), self.most_stages(kernel, rows, columns, depth))
        per_thread = rows * columns * tiling.parts // (32 * max(tile.warps, 1))
        fits = min(rows, depth) >= LEAST_SIDE and 2 <= tile.warps <= 8 and 2 <= per_thread <= MAX_ACCUMULATORS
        bulk = tile.bulk and max(rows, columns) <= MAX_BULK_SIDE and self.suits_bulk(kernel)
        if not fits or stages < 1 or depth > 256:
            return None
        found = Tile(rows, columns, depth, tile.warps, stages, bulk)
        return replace(found, resident=self.resident(kernel, found)) if tile.resident else found

    def most_stages(self, kernel: Kernel, rows: int, columns: int, depth: int) -> int:
        """That Triton's allocators have room for."""
        parts, features, in_registers = _dot(kernel).tiling.parts, _features(kernel), _splits_in_registers(kernel)
        stage_bytes = _stage_bytes(kernel, rows, columns, depth)
        held_bytes = 4 * rows * (features or depth * in_registers)
        if self.major == HOPPER:
            return (self.shared_bytes - held_bytes) // stage_bytes
        if self.major in BLACKWELL:
            if _tensor_memory(kernel, rows, columns, depth) > TENSOR_MEMORY_COLUMNS:
                return 0
            is_chained = parts > 1 and not features and not in_registers  # its three products take one more buffer
            return (self.shared_bytes - held_bytes - 4096) // stage_bytes - is_chained
        held_bytes = 2 * parts * rows * (features + depth) if features else held_bytes
        buffers = (self.shared_bytes - held_bytes - 1024) // stage_bytes
        return buffers and buffers + 1  # the stage in use is in registers

    def resident(self, kernel: Kernel, tile: Tile) -> int:
        """The programs that a persistent grid would have; 0 if it does not suit."""
        dot = _dot(kernel)
        is_small = (
            tile.warps == 4 and tile.stages * _stage_bytes(kernel, tile.rows, tile.columns, tile.depth) <= 96 << 10
        )
        programs = self.processors * (1 + (is_small or fits_twice(kernel, tile)))
        is_plain = not (kernel.symbols or dot.tiling.features or dot["computed"] or dot["hidden"])
        return programs if is_plain and tile.stages > 1 and count_tiles(kernel, tile) >= 2 * programs else 0

    def cost(self, kernel: Kernel, tile: Tile) -> float:
        """A tile is bound by its loads or by its arithmetic, and the last wave of tiles may leave processors idle."""
        tiling = _dot(kernel).tiling
        tiles = usual(count_tiles(kernel, tile))
        depth = -(-usual(tiling.depth.extent) // tile.depth) * tile.depth
        step = max(tile.rows + tile.columns, tile.rows * tile.columns / (60 if tiling.parts > 1 else 85))
        if self.major != HOPPER and tile.stages < min(3, _steps(kernel, tile.depth)):
            step *= 1.25  # too few buffers to hide its loads
        return math.ceil(tiles / self.processors) * (step * depth * (1 + 8 / tile.depth) + 2 * tile.rows * tile.columns)

    def starts(self, kernel: Kernel) -> list[Tile]:
        first, *others = self.shapes(kernel)
        in_bulk = self.suits_bulk(kernel) and self.fitted(kernel, replace(first, bulk=True))
        return list(dict.fromkeys([first, in_bulk or first, *others]))

    def shapes(self, kernel: Kernel) -> list[Tile]:
        """The cheapest by the model, then others of another shape. Short sums want tiles that overlap their stores."""
        tiling = _dot(kernel).tiling
        if tiling.features or _splits_in_registers(kernel):  # their left operands take registers too
            shapes = [(128, 128, 64, 8, 3), (64, 128, 64, 4, 2), (64, 128, 32, 4, 4), (64, 64, 32, 8, 2)]
            fitted = dict.fromkeys(filter(None, (self.fitted(kernel, Tile(*each)) for each in shapes)))
            return list(fitted)[:3] or [Tile(16, 16, 16, 4, 1)]
        short = tiling.depth.extent * tiling.parts <= 1024
        best: dict[tuple[int, int], Tile] = {}
        for rows, columns in ((128, 128), (128, 256), (256, 128), (256, 64), (128, 64), (64, 128), (64, 64), (32, 64)):
            for depth in (32, 16) if tiling.arithmetic == "tf32" else (64, 32):
                for warps in (4, 8):
                    tile = self.fitted(kernel, Tile(rows, columns, depth, warps, 3 if short else 4))
                    most = (64 if short or warps == 4 else 128) * 32 * warps
                    if tile and tile.rows * tile.columns * tiling.parts <= most * (
                        1 + (tiling.parts > 1 and warps > 4)
                    ):
                        rival = best.setdefault((tile.rows, tile.columns), tile)
                        if self.cost(kernel, tile) < self.cost(kernel, rival):
                            best[tile.rows, tile.columns] = tile
        return sorted(best.values(), key=lambda tile: self.cost(kernel, tile))[:3] or [Tile(16, 16, 16, 4, 1)]

    def neighbours(self, kernel: Kernel, now: Tile) -> Iterator[Tile]:
        moves = [replace(now, stages=now.stages + step) for step in (1, -1)]
        for knobs in (["warps"], ["depth"], ["rows"], ["columns"], ["rows", "warps"]):
            moves += [replace(now, **{knob: getattr(now, knob) * by // 2 for knob in knobs}) for by in (4, 1)]
        moves.append(replace(now, depth=now.depth // 2, stages=now.stages + 2))
        moves += [replace(now, bulk=not now.bulk), replace(now, resident=int(not now.resident))]
        fitted = (self.fitted(kernel, move) for move in moves)
        limit = 1.6 * self.cost(kernel, now)
        yield from (each for each in dict.fromkeys(fitted) if each and each != now and self.cost(kernel, each) < limit)
