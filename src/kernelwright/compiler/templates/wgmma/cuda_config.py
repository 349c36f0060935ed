"""How a warp-specialised GEMM is cut into tiles."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.sizes import size_hint
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.wgmma.operands import WarpSpecialised, operands_of

BLOCK_K, MOST_STAGES, BARRIER_BYTES = 64, 12, 1280
"""The last includes the room for aligning the stages."""
PROMOTED_COLUMNS = 128
ROW_BANDS = (0, 256, 1024, 4096)
MOST_SUMS, REGISTERS_FOR_DATA = 192, 192
"""For each thread. The second is for sums and early loads together."""


@dataclass(frozen=True)
class WgmmaConfig:
    rows: int
    """For each of the two consumer warpgroups."""
    columns: int
    """Of each product."""
    cluster: int = 1
    """Blocks with tiles one above the other. Each loads a part of B for all."""
    pingpong: bool = False
    """The consumers take whole tiles in turns, so that one's epilogue runs under the other's products."""
    group_m: int = 8
    """Rows of tiles that run together, so that the L2 cache serves both operands."""
    loads_early: bool = True
    """What the epilogue reads for each element is fetched before the products."""

    @property
    def block_m(self) -> int:
        return self.rows * (1 if self.pingpong else 2)

    def stage_bytes(self, kernel: Kernel) -> int:
        return 2 * BLOCK_K * (self.block_m + self.columns * len(kernel.dots))

    def stages(self, kernel: Kernel, target: Target) -> int:
        return min((target.shared_bytes - BARRIER_BYTES) // self.stage_bytes(kernel), MOST_STAGES)

    def sums(self, kernel: Kernel) -> int:
        return self.rows * self.columns * len(kernel.dots) // 128

    def tiles(self, kernel: Kernel) -> tuple[int, int, int]:
        """A cluster's, along the batch, the rows and the columns."""
        tiling = kernel.tiling
        down = -(-tiling.rows.extent // (self.block_m * self.cluster))
        return tiling.batch.extent, down, -(-tiling.columns.extent // self.columns)


def step_terms(dtype: torch.dtype) -> int:
    """The elements that TMA moves to fill a line of 128 bytes."""
    return BLOCK_K // 2 if dtype == torch.float32 else BLOCK_K


def is_permuted(kernel: Kernel) -> bool:
    """Whether TMA reorders B's rows, so that a thread's sums are neighbouring columns. Else shuffles must."""
    is_plain = not any(each.is_transposed or each.batch_stride for each in operands_of(kernel)[1])
    return is_plain and kernel.tiling.columns.extent % 32 == 0


def is_valid(kernel: Kernel, config: WgmmaConfig) -> bool:
    box = config.cluster * (64 if operands_of(kernel)[1][0].is_transposed else 32 if is_permuted(kernel) else 8)
    is_even = config.rows in (64, 128) and config.cluster in (1, 2) and config.columns % box == config.columns % 32 == 0
    fits = 0 < config.columns * len(kernel.dots) <= 256 and config.sums(kernel) <= MOST_SUMS
    if kernel.tiling.payload_as(WarpSpecialised).promotes:  # one consumer adds while the other multiplies
        fits &= config.rows == 64 and PROMOTED_COLUMNS % config.columns == 0 and not config.pingpong
    return is_even and fits and config.columns % kernel.run == 0 and config.group_m > 0


@functools.lru_cache(maxsize=256)
def _ops(kernel: Kernel) -> int:
    """Of the epilogue, for each element. What a row or a column shares is found once."""
    return sum(each.axes == kernel.dots[0].axes for each in kernel.values)


def cost(kernel: Kernel, config: WgmmaConfig, target: Target, rows: int) -> float:
    """In cycles, as fitted on an H200. A step is bound by the tensor cores, by its loads, or by their latency."""
    batch, _, across = map(size_hint, config.tiles(kernel))
    down = -(-rows // (config.block_m * config.cluster))
    waves = -(-batch * down * across // (target.sm_count // config.cluster))
    width, height, sums = config.columns * len(kernel.dots), config.block_m, config.sums(kernel)
    step = max(height * width / 32 * (1.06 if height == 64 else 1), 1.75 * (height + width), 170)
    loop = -(-kernel.tiling.k.extent // step_terms(operands_of(kernel)[0][0].buffer.dtype)) * step
    epilogue = 550 + sums * (15 + 0.3 * _ops(kernel)) * (1.7 if sums > 128 else 1) / (1.4 if config.pingpong else 1)
    each = max(loop, (loop + epilogue) / 2) + 0.2 * epilogue if config.pingpong else loop + epilogue
    return loop + epilogue + (waves - 1) * each + 4000 + (700 - 0.01 * loop * waves) * config.cluster


def ranked(kernel: Kernel, target: Target, rows: int = 0) -> list[WgmmaConfig]:
    shapes = itertools.product((64, 128), range(256, 0, -32), (2, 1), (False, True))
    valid = (x for each in shapes if is_valid(kernel, x := WgmmaConfig(*each)))
    return sorted(valid, key=lambda each: cost(kernel, each, target, rows or size_hint(kernel.tiling.rows.extent)))


def by_rows(kernel: Kernel, tuned: WgmmaConfig, target: Target) -> list[tuple[int, WgmmaConfig]]:
    """Each with its fewest rows. The tuned one serves at its own size, and where it is nearly the best."""
    hint, found = size_hint(kernel.tiling.rows.extent), list[tuple[int, WgmmaConfig]]()
    for least in ROW_BANDS:
        counts = [round(max(least, 64) * 4 ** (at / 4)) for at in range(4)]
        costs = {x: sum(cost(kernel, x, target, n) / n for n in counts) for x in [tuned, *ranked(kernel, target)]}
        best = min(costs, key=costs.__getitem__)
        kept = (x for x in (tuned, *(x for _, x in found[-1:])) if costs[x] < 1.1 * costs[best])
        chosen = tuned if least <= hint < 4 * max(least, 64) else next(kept, best)
        found += [(least, chosen)] * (not found or chosen != found[-1][1])
    return found


def neighbours(kernel: Kernel, now: WgmmaConfig, target: Target) -> Iterator[WgmmaConfig]:
    moves = [replace(now, cluster=3 - now.cluster), *(replace(now, group_m=now.group_m * by // 2) for by in (1, 4))]
    if any(each.axes == kernel.dots[0].axes for each in kernel.loads):
        moves.append(replace(now, loads_early=not now.loads_early))
    moves += [replace(each, group_m=now.group_m) for each in ranked(kernel, target)[:8]]
    return (each for each in dict.fromkeys(moves) if each != now and is_valid(kernel, each))
