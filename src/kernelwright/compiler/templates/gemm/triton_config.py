"""How a GEMM is cut into tiles for tensor cores."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from kernelwright.compiler.codegen.base import Generator, next_power_of_two
from kernelwright.compiler.ir.index import Axis
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.sizes import size_hint, varies
from kernelwright.compiler.ir.tiling import Role
from kernelwright.compiler.ir.values import Dot, Load, ReduceOp

LEAST_SIDE = 16
MAX_ACCUMULATORS = 128
"""For each thread."""
TMA_PAYS = 1e10
"""Multiplications from which a kernel hides the host's time for describing its operands."""
MAX_TMA_SIDE = 256


@dataclass(frozen=True)
class Tile:
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    """Steps of the sum whose loads are in flight at once."""
    tma: bool = False
    """Operands come by TMA."""
    persistent: int = 0
    """So many programs loop over all the tiles, and fetch the next while they finish one. 0 gives each its own."""


def _dot(kernel: Kernel) -> Dot:
    assert kernel.dot
    return kernel.dot


def blocks_of(kernel: Kernel, tile: Tile) -> dict[Axis, int]:
    """A tile's extent along the rows, planes, columns and phases. A fused reduction needs all of the columns."""
    tiling = _dot(kernel).tiling
    phases, columns = tiling.phases.extent, next_power_of_two(tiling.columns.extent)
    if not tiling.chained_k and not any(isinstance(value, ReduceOp) for value in kernel.values):
        columns = min(columns, max(tile.block_n // phases, 1))
    planes = min(next_power_of_two(tiling.planes.extent), max(tile.block_n // (phases * columns), 1))
    columns = max(columns, LEAST_SIDE // (planes * phases))
    return {tiling.rows: tile.block_m, tiling.planes: planes, tiling.columns: columns, tiling.phases: phases}


def count_tiles(kernel: Kernel, tile: Tile) -> int:
    counts = (-(-axis.extent // block) for axis, block in blocks_of(kernel, tile).items())
    return _dot(kernel).tiling.batch.extent * math.prod(counts)


def _stage_bytes(kernel: Kernel, rows: int, columns: int, depth: int) -> int:
    dot = _dot(kernel)
    lines: dict[Role, int] = {"a": rows, "computed": rows, "b": columns, "keys": _chained_k(kernel)}
    loads = ((each, count) for role, count in lines.items() for each in dot[role])
    return depth * sum(count * (each.buffer.dtype.itemsize if isinstance(each, Load) else 4) for each, count in loads)


def _chained_k(kernel: Kernel) -> int:
    chained_k = _dot(kernel).tiling.chained_k
    return max(next_power_of_two(chained_k.extent), LEAST_SIDE) if chained_k else 0


def _splits_in_registers(kernel: Kernel) -> bool:
    return _dot(kernel).tiling.is_scaled and not _dot(kernel)["a_scale"]


def _steps(kernel: Kernel, depth: int) -> int:
    return -(-size_hint(_dot(kernel).tiling.k.extent) // depth)


def _tensor_memory(kernel: Kernel, rows: int, columns: int, depth: int) -> int:
    """Its columns: the sums of each product, and A operands that were computed. A tile under 64 rows uses none."""
    parts, chained_k = _dot(kernel).tiling.parts, _chained_k(kernel)
    sums = (parts * parts if chained_k else 2 * parts - 1) * columns * rows // 128
    operands = parts * chained_k // 2 + (3 * depth // 2 if chained_k else depth * _splits_in_registers(kernel))
    return sums + operands if rows >= 64 else 0


def fits_twice(kernel: Kernel, tile: Tile) -> bool:
    """Whether two programs of eight warps can share an SM, given 128 registers for each thread."""
    sums = tile.block_m * tile.block_n * _dot(kernel).tiling.parts
    shared = tile.stages * _stage_bytes(kernel, tile.block_m, tile.block_n, tile.block_k)
    is_lean = not _chained_k(kernel) and not _splits_in_registers(kernel)
    return is_lean and tile.warps == 8 and sums <= 64 * 256 and shared <= 112 << 10


def axes_in_memory(load: Load, batch: Axis, free: Axis, depth: Axis) -> dict[Axis, int]:
    """Their strides, with the batch first and a 1 last. Empty if no descriptor can say where the operand lies."""
    steps = {axis: load.offset.stride(axis) or 0 for axis in (batch, free, depth)}
    order = [batch] * (batch in load.axes) + sorted((free, depth), key=lambda axis: steps[axis] == 1)
    is_plain = not load.conditions and not load.offset.constant and load.axes <= steps.keys()
    is_aligned = all(steps[axis] > 0 == steps[axis] * load.buffer.dtype.itemsize % 16 for axis in order[:-1])
    return {axis: steps[axis] for axis in order} if is_plain and is_aligned and steps[order[-1]] == 1 else {}


class TileSpace(Generator):
    def suits_tma(self, kernel: Kernel) -> bool:
        dot = _dot(kernel)
        tiling = dot.tiling
        if not self.target.tma or kernel.symbols or varies(tiling.multiplications) or tiling.multiplications < TMA_PAYS:
            return False
        if tiling.chained_k or dot["computed"] or tiling.planes.extent * tiling.phases.extent > 1:
            return False
        parts = [(each, tiling.rows) for each in dot["a"]] + [(each, tiling.columns) for each in dot["b"]]
        return all(isinstance(x, Load) and axes_in_memory(x, tiling.batch, free, tiling.k) for x, free in parts)

    def fitted(self, kernel: Kernel, tile: Tile, spare: int = 0) -> Tile | None:
        """The tile as it would really be, with at most `spare` stages more than are sure to fit."""
        tiling = _dot(kernel).tiling
        rows = min(tile.block_m, max(next_power_of_two(tiling.rows.extent), LEAST_SIDE))
        depth = min(tile.block_k, max(next_power_of_two(tiling.k.extent), LEAST_SIDE))
        columns = math.prod(blocks_of(kernel, tile).values()) // tile.block_m
        stages = min(tile.stages, _steps(kernel, depth), self.most_stages(kernel, rows, columns, depth) + spare)
        per_thread = rows * columns * tiling.parts // (32 * max(tile.warps, 1))
        fits = min(rows, depth) >= LEAST_SIDE and 2 <= tile.warps <= 8 and 2 <= per_thread <= MAX_ACCUMULATORS
        tma = tile.tma and max(rows, columns) <= MAX_TMA_SIDE and self.suits_tma(kernel)
        if not fits or stages < 1 or depth > 256:
            return None
        found = Tile(rows, columns, depth, tile.warps, stages, tma)
        return replace(found, persistent=self.persistent(kernel, found)) if tile.persistent else found

    def most_stages(self, kernel: Kernel, rows: int, columns: int, depth: int) -> int:
        """That are sure to fit. A default needs this, since it is chosen with nothing compiled."""
        parts, chained_k, in_registers = _dot(kernel).tiling.parts, _chained_k(kernel), _splits_in_registers(kernel)
        stage_bytes = _stage_bytes(kernel, rows, columns, depth)
        held_bytes = 4 * rows * (chained_k or depth * in_registers)
        if self.target.mma == "wgmma":
            return (self.target.shared_bytes - held_bytes) // stage_bytes
        if self.target.tensor_memory_columns:
            if _tensor_memory(kernel, rows, columns, depth) > self.target.tensor_memory_columns:
                return 0
            is_chained = parts > 1 and not chained_k and not in_registers  # its three products take one more buffer
            return (self.target.shared_bytes - held_bytes - 4096) // stage_bytes - is_chained
        held_bytes = 2 * parts * rows * (chained_k + depth) if chained_k else held_bytes
        buffers = (self.target.shared_bytes - held_bytes - 1024) // stage_bytes
        return buffers and buffers + 1  # the stage in use is in registers

    def persistent(self, kernel: Kernel, tile: Tile) -> int:
        """The programs that a persistent grid would have; 0 if it does not suit."""
        dot = _dot(kernel)
        is_small = (
            tile.warps == 4 and tile.stages * _stage_bytes(kernel, tile.block_m, tile.block_n, tile.block_k) <= 96 << 10
        )
        programs = self.target.sm_count * (1 + (is_small or fits_twice(kernel, tile)))
        is_plain = not (kernel.symbols or dot.tiling.chained_k or dot["computed"] or dot["hidden"] or dot["dead"])
        return programs if is_plain and tile.stages > 1 and count_tiles(kernel, tile) >= 2 * programs else 0

    def cost(self, kernel: Kernel, tile: Tile) -> float:
        """A tile is bound by its loads or by its arithmetic, and the last wave of tiles may leave SMs idle."""
        tiling = _dot(kernel).tiling
        tiles = size_hint(count_tiles(kernel, tile))
        depth = -(-size_hint(tiling.k.extent) // tile.block_k) * tile.block_k
        step = max(tile.block_m + tile.block_n, tile.block_m * tile.block_n / (60 if tiling.parts > 1 else 85))
        if self.target.mma != "wgmma" and tile.stages < min(3, _steps(kernel, tile.block_k)):
            step *= 1.25  # too few buffers to hide its loads
        return math.ceil(tiles / self.target.sm_count) * (
            step * depth * (1 + 8 / tile.block_k) + 2 * tile.block_m * tile.block_n
        )

    def seeds(self, kernel: Kernel) -> list[Tile]:
        first, *others = self.shapes(kernel)
        by_tma = self.suits_tma(kernel) and self.fitted(kernel, replace(first, tma=True))
        return list(dict.fromkeys([first, by_tma or first, *others]))

    def shapes(self, kernel: Kernel) -> list[Tile]:
        """The cheapest by the model, then others of another shape. Short sums want tiles that overlap their stores."""
        tiling = _dot(kernel).tiling
        if tiling.chained_k or _splits_in_registers(kernel):  # their A operands take registers too
            shapes = [(128, 128, 64, 8, 3), (64, 128, 64, 4, 2), (64, 128, 32, 4, 4), (64, 64, 32, 8, 2)]
            if tiling.chained_k and tiling.format == "plain" and self.target.mma == "wgmma":
                shapes.insert(0, (64, 128, 64, 4, 3))  # several to an SM, so one's softmax runs under another's GEMMs
            fitted = dict.fromkeys(filter(None, (self.fitted(kernel, Tile(*each)) for each in shapes)))
            return list(fitted)[:3] or [Tile(16, 16, 16, 4, 1)]
        short = tiling.k.extent * tiling.parts <= 1024
        best: dict[tuple[int, int], Tile] = {}
        for rows, columns in ((128, 128), (128, 256), (256, 128), (256, 64), (128, 64), (64, 128), (64, 64), (32, 64)):
            for depth in (32, 16) if tiling.format == "tf32" else (64, 32):
                for warps in (4, 8):
                    tile = self.fitted(kernel, Tile(rows, columns, depth, warps, 3 if short else 4))
                    most = (64 if short or warps == 4 else 128) * 32 * warps
                    if tile and tile.block_m * tile.block_n * tiling.parts <= most * (
                        1 + (tiling.parts > 1 and warps > 4)
                    ):
                        rival = best.setdefault((tile.block_m, tile.block_n), tile)
                        if self.cost(kernel, tile) < self.cost(kernel, rival):
                            best[tile.block_m, tile.block_n] = tile
        return sorted(best.values(), key=lambda tile: self.cost(kernel, tile))[:3] or [Tile(16, 16, 16, 4, 1)]

    def adapted(self, kernel: Kernel, schedule: Any) -> Tile | None:
        return self.fitted(kernel, schedule) if isinstance(schedule, Tile) else None

    def neighbours(self, kernel: Kernel, now: Tile) -> Iterator[Tile]:
        moves = [replace(now, stages=now.stages + step) for step in (1, -1)]
        for knobs in (["warps"], ["block_k"], ["block_m"], ["block_n"], ["block_m", "warps"]):
            moves += [replace(now, **{knob: getattr(now, knob) * by // 2 for knob in knobs}) for by in (4, 1)]
        moves.append(replace(now, block_k=now.block_k // 2, stages=now.stages + 2))
        moves += [replace(now, tma=not now.tma), replace(now, persistent=int(not now.persistent))]
        deeper = self.fitted(kernel, moves[0], spare=1)  # the compiled kernel says whether it fits
        fitted = (deeper, *(self.fitted(kernel, move) for move in moves[1:]))
        limit = 1.6 * self.cost(kernel, now)
        yield from (each for each in dict.fromkeys(fitted) if each and each != now and self.cost(kernel, each) < limit)
