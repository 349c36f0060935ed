"""How a convolution is cut into tiles of outputs, each made by one warpgroup of four warps."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from kernelwright.compiler.codegen.cuda.generator import CudaGenerator
from kernelwright.compiler.ir.index import dense_strides
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.ops import OPS
from kernelwright.compiler.ir.values import Op
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.conv.cuda_sectors import Line, Rows, line_of, outputs_of, rows_of
from kernelwright.compiler.templates.conv.payloads import SmemConv
from kernelwright.compiler.templates.conv.smem_layout import MAX_COLUMNS, ROWS, UNIT_BYTES, SmemLayout

WARPGROUP = 128
"""Threads."""
MAX_CHANNEL_VALUES = 8
"""That a block keeps for each output channel, for its epilogue."""
L2_BYTES_A_CYCLE, MEMORY_BYTES_A_CYCLE, LOAD_LATENCY, PASS_LATENCY = 48, 15, 1000, 500


@dataclass(frozen=True)
class ConvTile:
    extent: tuple[int, ...]
    """In blocks of outputs."""
    warpgroups: int
    """They share a processor and its weights. One's loads overlap another's arithmetic."""
    channels: int
    """Output channels in one pass over the tile."""
    passes: int
    """Over channels. Any further channels go to other SMs."""
    joint: bool = False
    """A pass does all planes, and multiplies by the zeros of the taps that one lacks."""
    aligned: bool = False
    """Runs overlap a little, so that their stores fill whole sectors."""
    consecutive: bool = False
    """Each warpgroup takes neighbouring tiles, so that a sector that two share is whole before it leaves L2."""


@dataclass(frozen=True)
class Storage:
    """A tile in shared memory. Sizes are in units of 16 bytes."""

    smem: SmemLayout
    rows: Rows | None
    conv_tile: ConvTile

    @cached_property
    def grid(self) -> list[int]:
        return [size + margin for size, margin in zip(self.conv_tile.extent, self.smem.margins, strict=True)]

    @cached_property
    def positions(self) -> int:
        return math.prod(self.grid)

    @cached_property
    def counts(self) -> list[int]:
        """Of tiles, along each dimension."""
        return [-(-each.blocks // size) for each, size in zip(self.smem.dims, self.conv_tile.extent, strict=True)]

    @cached_property
    def layers(self) -> int:
        return math.prod(self.conv_tile.extent[:-2])

    @cached_property
    def height(self) -> int:
        return math.prod(self.conv_tile.extent[-2:-1])

    @cached_property
    def line(self) -> Line | None:
        if not (self.rows and self.conv_tile.aligned):
            return None
        return line_of(self.rows, self.height, self.conv_tile.extent[-1], self.smem.phases, self.grid[-1])

    @cached_property
    def runs(self) -> int:
        """In each layer. A run is 64 successive positions, of which those in the margin give nothing."""
        return len(self.line.runs) if self.line else -(-(self.height * self.grid[-1] - self.smem.margins[-1]) // ROWS)

    @cached_property
    def columns(self) -> int:
        return -(-self.smem.columns(self.conv_tile.joint, self.conv_tile.channels) // 8) * 8

    @cached_property
    def teams(self) -> int:
        """Processors that share out one group's channels."""
        return -(-self.smem.outputs // (self.conv_tile.channels * self.conv_tile.passes))

    @cached_property
    def filter_units(self) -> int:
        return (
            self.conv_tile.passes * self.smem.filter_bytes(self.conv_tile.joint, self.conv_tile.channels) // UNIT_BYTES
        )

    @property
    def channel_units(self) -> int:
        """The epilogue deals channels into hands, and pads each to a multiple of 4."""
        hands = max(self.rows.classes, 2) if self.rows and self.line else 2
        return -(-self.conv_tile.passes * (self.conv_tile.channels + 4 * hands) // 32) * 8 * MAX_CHANNEL_VALUES

    @cached_property
    def input_units(self) -> int:
        return -(-self.positions * self.smem.units_at_a_position // 8) * 8

    @property
    def warpgroup_units(self) -> int:
        """The sums follow the inputs, so a last run that reads past those stays in bounds."""
        return self.input_units + self.columns * (ROWS + 4) // 4

    @property
    def nbytes(self) -> int:
        return UNIT_BYTES * (self.filter_units + self.channel_units + self.conv_tile.warpgroups * self.warpgroup_units)

    @cached_property
    def fetch(self) -> int:
        """Elements of one position that a thread loads together."""
        width, vector = self.smem.width, self.smem.vector
        return max(count for count in range(vector, 25, vector) if width % count == 0)

    @cached_property
    def fetches(self) -> int:
        return self.positions * self.smem.units_at_a_position * self.smem.vector // self.fetch

    @cached_property
    def trips(self) -> int:
        """To global memory. Each brings as much as a thread has registers for."""
        most = max((48 if self.conv_tile.warpgroups <= 4 else 24) // self.fetch, 1)
        return -(-self.fetches // (WARPGROUP * most))

    def unit_offsets(self, tap: tuple[int, ...]) -> list[int]:
        """Where the inputs of each of a tap's units lie, from those of the first."""
        smem, chunks = self.smem, self.smem.width // self.smem.vector
        copy = shift = 0
        for each, remainders, at, stride in zip(
            smem.dims, smem.remainders, tap, dense_strides(self.grid), strict=False
        ):
            copy = copy * len(remainders) + remainders.index(at * each.gap % each.step)
            shift += at * each.gap // each.step * stride
        starts = (shift + along for along in smem.shifts)
        return [(copy * chunks + chunk) * self.positions + start for start in starts for chunk in range(chunks)]


def storage_for(kernel: Kernel, conv_tile: ConvTile) -> Storage:
    return Storage(_smem(kernel), rows_of(kernel), conv_tile)


def _smem(kernel: Kernel) -> SmemLayout:
    return kernel.tiling.payload_as(SmemConv).layout


class ConvTileSpace(CudaGenerator):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.sm_count, self.shared_bytes = target.sm_count, target.shared_bytes
        self.ranked = functools.lru_cache(maxsize=64)(self._ranked)

    def seeds(self, kernel: Kernel) -> list[ConvTile]:
        return self.ranked(kernel)[:3]

    def neighbours(self, kernel: Kernel, now: ConvTile) -> Iterator[ConvTile]:
        """The next by the model, then changes of one thing."""
        moves = [*self.ranked(kernel)[3:6], replace(now, consecutive=not now.consecutive)]
        moves += [replace(now, aligned=not now.aligned)] * bool(rows_of(kernel))
        moves += [
            replace(now, warpgroups=min(warpgroups, 4))
            for warpgroups in (now.warpgroups - 1, now.warpgroups + 1)
            if warpgroups
        ]
        for dim, scale in itertools.product(range(len(now.extent)), (0.5, 2)):
            size = min(math.ceil(now.extent[dim] * scale), _smem(kernel).dims[dim].blocks)
            moves.append(replace(now, extent=(*now.extent[:dim], size, *now.extent[dim + 1 :])))
        fitting = (each for each in dict.fromkeys(moves) if storage_for(kernel, each).nbytes <= self.shared_bytes)
        yield from (each for each in fitting if each != now)

    def _ranked(self, kernel: Kernel) -> list[ConvTile]:
        """The best shape for each kind of tile, cheapest first."""
        smem, rows, cost = _smem(kernel), rows_of(kernel), self.cost_model(kernel)
        folded = {axis.name for axis in outputs_of(kernel).kernel.inner}
        costs: dict[ConvTile, float] = {}
        for kind in _kinds(smem, pooled=bool(folded - {"n"}), all_channels="n" in folded):
            found: dict[ConvTile, float] = {}
            for extent in _extents(smem):
                if (plain := Storage(smem, rows, ConvTile(extent, *kind))).nbytes <= self.shared_bytes:
                    is_ragged = bool(rows and rows.granule < rows.sector and plain.counts[-1] == 1)
                    both = [plain] + [Storage(smem, rows, ConvTile(extent, *kind, True, is_ragged))] * bool(rows)
                    found |= {each.conv_tile: cost(each) for each in both if each.nbytes <= self.shared_bytes}
            costs |= {best: found[best] for best in sorted(found, key=found.__getitem__)[:1]}
        return sorted(costs, key=costs.__getitem__)

    def cost_model(self, kernel: Kernel) -> Callable[[Storage], float]:
        """Cycles. The warpgroups of a processor share its units, and hide one another's waits."""
        assert kernel.dot
        smem, groups = _smem(kernel), kernel.dot.tiling.batch.extent
        work = 6 + sum(2 * OPS[op.op].cost - 1 for op in outputs_of(kernel).kernel.values if isinstance(op, Op))
        written = sum(buffer.nbytes for buffer in kernel.writes)

        def cost(storage: Storage) -> float:
            conv_tile, columns = storage.conv_tile, storage.columns
            steps, passes = smem.steps[conv_tile.joint], storage.layers * storage.runs * conv_tile.passes
            sums, loaded = passes * len(steps) * columns * ROWS, storage.fetches * storage.fetch
            conv_tiles, teams = smem.input_shape[0] * math.prod(storage.counts), groups * storage.teams
            classes = storage.rows.classes if storage.rows and storage.line else 1
            row_bytes = storage.grid[-1] * smem.dims[-1].step * 4
            busy = [
                passes * sum(steps) * max(columns / 2, 16 + columns / 4),
                passes * sum(steps) * (16 + columns / 4) + (3.5 * sums + 2 * loaded) / 32,
                (sums * (work + 40 * classes / conv_tile.channels) + 4 * loaded + 30 * storage.fetches) / WARPGROUP,
                4 * loaded * (1 + 32 / row_bytes) / L2_BYTES_A_CYCLE,
                (kernel.bytes_moved + written * _straddling(storage)) / (conv_tiles * teams * MEMORY_BYTES_A_CYCLE),
            ]
            alone = sum(busy[1:4]) + storage.trips * LOAD_LATENCY + passes * len(steps) * PASS_LATENCY
            rounds = -(-conv_tiles // (max(self.sm_count // teams, 1) * conv_tile.warpgroups))
            return -(-teams // self.sm_count) * (
                rounds * math.hypot(conv_tile.warpgroups * max(busy), alone) + storage.filter_units
            )

        return cost


def _straddling(storage: Storage) -> float:
    """The extra time of stores, as a share of their least. Each end inside a sector costs as much as four sectors."""
    line, rows, unbroken = storage.line, storage.rows, min(storage.conv_tile.extent[-1] * storage.smem.phases, 40)
    if line and rows:
        unbroken = line.width * (storage.height if line.width == rows.step else 1)
    return 0 if line and not line.is_ragged else 48 / unbroken


def _kinds(smem: SmemLayout, pooled: bool, all_channels: bool) -> Iterator[tuple[int, int, int, bool]]:
    """Warpgroups, channels, passes and jointness."""
    has_planes = len(smem.taps_by_plane) > 1
    sizes = dict.fromkeys(
        -(-smem.outputs // parts) for parts in ((1,) if all_channels else (1, 2, 3, 4, 8, 16, 32, 64))
    )
    for joint in [has_planes] if pooled or not has_planes else (False, True):
        fitting = [size for size in sizes if smem.columns(joint, size) <= MAX_COLUMNS and smem.fits(joint, size)]
        for channels in fitting[:2]:
            every = -(-smem.outputs // channels)
            for passes, warpgroups in itertools.product(
                {-(-every // teams) for teams in (1, 2, 4, 8)}, (1, 2, 3, 4, 6)
            ):
                if warpgroups <= 4 or smem.columns(joint, channels) <= 64:
                    yield warpgroups, channels, passes, joint


@functools.lru_cache(maxsize=16)
def _extents(smem: SmemLayout) -> list[tuple[int, ...]]:
    """Sizes that divide each dimension evenly. Rows are long, for the sake of global memory."""
    rank, margin = len(smem.dims), smem.margins[-1]
    rows = [max(size - margin, 8) for size in (8, 16, 32, 64, 128, 192, 256)] + [32, 64, 128] + [512] * (rank == 1)
    wanted = [(1, 2, 4), (1, 2, 3, 4, 6, 8, 12, 16), rows][-rank:]
    even = (
        {-(-each.blocks // -(-each.blocks // size)) for size in sizes}
        for each, sizes in zip(smem.dims, wanted, strict=True)
    )
    return list(itertools.product(*map(sorted, even)))
