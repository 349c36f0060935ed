"""Stores that fill whole 32-byte sectors. Memory takes about three times as long over ones that straddle them."""

import functools
import math
from dataclasses import dataclass

from kernelwright.compiler.codegen.epilogue import epilogue
from kernelwright.compiler.ir.index import Axis, dense_strides, expr, ravel
from kernelwright.compiler.ir.kernel import Kernel, Store
from kernelwright.compiler.ir.values import ReduceOp, Rewriter, Value
from kernelwright.compiler.templates.conv.payloads import SmemConv
from kernelwright.compiler.templates.conv.smem_layout import ROWS

SECTOR_BYTES = 32


@dataclass(frozen=True)
class Outputs:
    """A convolution's epilogue, with an axis for each dimension's blocks in place of the rows."""

    kernel: Kernel
    total: Value
    blocks: list[Axis]
    by_block: Rewriter

    @property
    def main(self) -> Store:
        return max(self.kernel.stores, key=lambda store: store.buffer.nbytes)


@functools.lru_cache(maxsize=64)
def outputs_of(kernel: Kernel) -> Outputs:
    tiling, smem = kernel.tiling, kernel.tiling.payload_as(SmemConv).layout
    blocks = [Axis(f"b{dim}", each.blocks) for dim, each in enumerate(smem.dims)]
    places = [smem.input_axes[0], *blocks]
    by_block = Rewriter({tiling.rows: ravel(list(map(expr, places)), dense_strides([a.extent for a in places]))})
    after, total = epilogue(kernel)
    folded = {axis for value in after.values if isinstance(value, ReduceOp) for axis in value.over}
    outer, inner = ([axis for axis in after.outer if (axis in folded) == wanted] for wanted in (False, True))
    return Outputs(after.rewritten(by_block, outer, inner), by_block(total), blocks, by_block)


@dataclass(frozen=True)
class Rows:
    """How the rows of the largest result lie in memory, in elements."""

    sector: int
    width: int
    step: int
    channel_step: int
    granule: int
    """Every row starts at a multiple of this."""

    @property
    def classes(self) -> int:
        """Channels this far apart are aligned alike."""
        return self.sector // math.gcd(self.sector, self.channel_step)


def rows_of(kernel: Kernel) -> Rows | None:
    """If it is written along its last dimension, with no reduction."""
    assert kernel.dot
    tiling, outputs = kernel.dot.tiling, outputs_of(kernel)
    offset, (*others, last), phases = outputs.main.offset, outputs.blocks, tiling.phases
    step, channel_step = offset.stride(others[-1]) if others else 0, offset.stride(tiling.columns)
    along = expr(last) * phases.extent + expr(phases)
    if outputs.kernel.inner or step is None or channel_step is None or {last, phases} & (rest := offset - along).axes:
        return None
    sector = SECTOR_BYTES // outputs.main.buffer.dtype.itemsize
    granule = math.gcd(sector, rest.constant, *(factor for _, factor in rest.terms))
    return Rows(sector, tiling.shape[-1], step, channel_step, granule)


@dataclass(frozen=True)
class Line:
    """A tile's rows end to end, with gaps that give each position the alignment of its address."""

    width: int
    pitch: int
    runs: list[tuple[int, int, int]]
    """The first position in the input tile that is multiplied, and the first and the number that are written."""
    is_ragged: bool
    """A sector may straddle the end of a row."""


@functools.lru_cache(maxsize=4096)
def line_of(rows: Rows, count: int, blocks: int, phases: int, smem_pitch: int) -> Line | None:
    """For `count` rows of `blocks`. Runs overlap, since each channel moves their ends back to a sector's."""
    width = min(blocks * phases, rows.width)
    slack = rows.sector - math.gcd(rows.granule, 0 if width == rows.width else width)
    pitch = width + (rows.step - width) % rows.sector
    length = (count - 1) * pitch + width

    def in_smem(at: int) -> int:
        row, along = divmod(min(max(at, 0), length - 1), pitch)
        return row * smem_pitch + min(along, width - 1) // phases

    runs, first = [], 0
    while first < length + slack:
        start, end = in_smem(first - slack), first
        while end < length + slack and end - first < ROWS * phases and in_smem(end + rows.sector - 1) < start + ROWS:
            end += rows.sector
        if end == first:
            return None
        runs.append((start, first, end - first))
        first = end
    return Line(width, pitch, runs, slack > 0)
