"""How a kernel is cut into Triton programs."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from kernelwright.compiler.codegen.base import Generator, next_power_of_two
from kernelwright.compiler.codegen.row_split import PART, split
from kernelwright.compiler.ir import axes
from kernelwright.compiler.ir.index import Axis, Within
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.ops import OPS
from kernelwright.compiler.ir.sizes import divides, size_hint
from kernelwright.compiler.ir.values import Op

MAX_TILE = 32768
MAX_PER_THREAD = 128
MAX_PARTS = 4096
MAX_TILED_AXES = 3
PROGRAM_BYTES = 4096
"""An H200 starts a program every 0.6 ns at best, so those that move much less cannot use its bandwidth."""
HEAVY_WORK = 200
TINY_BYTES = 16 << 10
HOPELESS_BYTES = 4 << 20
"""For one program, while most SMs are idle."""


@dataclass(frozen=True)
class Schedule:
    block: int = 1
    """Outer positions in each program."""
    sweep: int = 1
    """Inner positions at a time. A row that fits stays in registers."""
    warps: int = 4
    width: int = 0
    """The most positions along the fastest outer axis; 0 takes the outer axes as one flat range."""
    chunk: int = 0
    """The length of each part of a split row; 0 leaves rows whole."""
    lag: int | None = None
    """Runs both phases of a split row in one launch, the second this many programs behind (see `chained`)."""
    unroll: int = 1
    """Neighbouring rows of a window or stencil that one thread computes, sharing their loads."""
    evict: bool = False
    """Tells the cache which loads are the last."""
    narrow: bool = False
    """Gives each thread single elements. Shifted loads cannot be 16 bytes wide, and then this keeps them adjacent."""


@dataclass(frozen=True)
class Layout:
    """A kernel in the axes that a schedule gives it."""

    phases: list[Kernel]
    blocks: dict[Axis, int]
    """The outer axes that are tiled, slowest first."""
    by_columns: bool
    """Memory is contiguous along the outer axes rather than along the sweep."""
    strided: bool
    """No load is plainly contiguous. Triton then runs its threads along a tile's first dimension."""


@functools.lru_cache(maxsize=64)
def shaped(kernel: Kernel, flat: bool) -> Kernel:
    kernel = axes.unflatten(kernel, outer=not flat)
    return axes.reshaped(kernel, kernel.inner, [Axis("r", kernel.row_length)]) if len(kernel.inner) > 1 else kernel


def _by_columns(kernel: Kernel) -> bool:
    best = [max((axes.contiguity(kernel, axis) for axis in group), default=0) for group in (kernel.outer, kernel.inner)]
    return bool(kernel.inner) and (best[0] > best[1] or _is_all_pairs(kernel))


def _is_all_pairs(kernel: Kernel) -> bool:
    """Whether each of a batch of sequences meets another at every pair of positions."""
    if len(kernel.outer) < 2 or kernel.scans or size_hint(kernel.outer[-1].extent) < 64:
        return False
    kinds = {(kernel.outer[-1] in each.axes, not each.axes.isdisjoint(kernel.inner)) for each in kernel.loads}
    return kinds - {(False, False)} == {(True, False), (False, True)} and not any(map(kernel.is_inner, kernel.stores))


def fastest_first(kernel: Kernel) -> list[Axis]:
    backwards = kernel.outer[::-1]
    contiguous = sorted(backwards, key=lambda axis: -axes.contiguity(kernel, axis))
    return list(dict.fromkeys([*contiguous[:2], *backwards]))


def _overlap_axis(kernel: Kernel) -> Axis | None:
    """An outer axis, not the fastest, along which neighbours read some of the same elements."""
    if len(kernel.outer) < 2 or kernel.symbols:
        return None
    fastest, *others = fastest_first(kernel)

    def loads(kernel: Kernel) -> int:
        return sum(fastest in load.axes for load in kernel.loads)

    shares = (axis for axis in others[:2] if loads(axes.unroll(kernel, axis, 2)) < 1.8 * loads(kernel))
    return next(shares, None) if loads(kernel) > 2 else None


def _is_stencil(kernel: Kernel, axis: Axis) -> bool:
    """Whether neighbours along the axis share more than a few loads that do not move along it."""
    doubled = axes.unroll(kernel, axis, 2)
    once, twice = ([x for x in each.loads if axis.name in {y.name for y in x.axes}] for each in (kernel, doubled))
    steady = sum(axis not in each.axes and _fastest(kernel) in each.axes for each in kernel.loads)
    return len(twice) < 1.8 * len(once) or steady > 4


def _fastest(kernel: Kernel) -> Axis | None:
    return kernel.inner[0] if kernel.inner and not _by_columns(kernel) else next(iter(fastest_first(kernel)), None)


def _stores_records(kernel: Kernel) -> bool:
    places = {(store.buffer, store.offset) for store in kernel.stores}
    return any((buffer, at + 1) in places and all(divides(2, step) for _, step in at.terms) for buffer, at in places)


def _is_shifted(kernel: Kernel) -> bool:
    """Whether some large load is cut off or misaligned along the fastest axis."""
    fastest = _fastest(kernel)
    if _stores_records(kernel):
        return False  # they are stored as vectors
    large = (load for load in kernel.loads if 8 * load.buffer.nbytes > kernel.bytes_moved and fastest in load.axes)

    def cuts_a_vector(edge: Within) -> bool:
        steps = [factor for atom, factor in edge.index.terms if (atom, factor) != (fastest, 1)]
        return fastest in edge.index.axes and not all(divides(16, x) for x in (edge.size, edge.index.constant, *steps))

    return any(load.offset.constant % 4 or any(map(cuts_a_vector, load.conditions)) for load in large)


def lay_out(kernel: Kernel, schedule: Schedule) -> Layout:
    kernel = shaped(kernel, schedule.width == 0)
    order, by_columns, fastest = fastest_first(kernel), _by_columns(kernel), _fastest(kernel)
    plain = [load for load in kernel.loads if fastest and load.offset.stride(fastest) == 1]
    loads = [
        x for x in kernel.loads if not (plain and fastest and x.operands and axes.known_step(x.offset, fastest) == 1)
    ]
    largest = max(loads or plain, key=lambda load: load.buffer.nbytes, default=None)
    strided = bool(largest and fastest and largest.offset.stride(fastest) != 1)
    if schedule.unroll > 1 and (axis := _overlap_axis(kernel)):
        kernel = axes.unroll(kernel, axis, schedule.unroll)
        order = [new for old in order for new in kernel.outer if new.name == old.name]
    blocks, left = {}, schedule.block
    for at, axis in enumerate(order[:MAX_TILED_AXES]):
        size = min(next_power_of_two(axis.extent), left, schedule.width if schedule.width and not at else left)
        if size > 1:
            blocks[axis], left = size, left // size
    phases = split(kernel, schedule.chunk) if schedule.chunk else [kernel]
    if schedule.chunk and schedule.lag is None:
        phases = list(map(_sharing_weights, phases))
    return Layout(phases, dict(reversed(blocks.items())), by_columns, strided)


def _sharing_weights(phase: Kernel) -> Kernel:
    """If all rows read the same weights, run the same part of each row together, so that the cache serves them."""
    if any({axis.name for axis in load.axes} == {PART, "r"} for load in phase.loads):
        return replace(phase, outer=phase.outer[-1:] + phase.outer[:-1])
    return phase


def can_chain(phases: list[Kernel]) -> bool:
    return len(phases) == 2 and any(axis.name == PART for axis in phases[1].outer)


class Space(Generator):
    def is_valid(self, kernel: Kernel, schedule: Schedule) -> bool:
        length = schedule.chunk or size_hint(kernel.row_length)
        parts = -(-size_hint(kernel.row_length) // length)
        tile = schedule.block * max(schedule.sweep, next_power_of_two(parts) * bool(schedule.chunk))
        threads = 32 * schedule.warps
        sized = (
            1 <= schedule.warps <= 32
            and 1 <= schedule.block <= next_power_of_two(kernel.rows) * (2 if schedule.width else 1)
            and 1 <= schedule.sweep <= next_power_of_two(length)
            and tile <= MAX_TILE
            and tile * schedule.unroll <= MAX_PER_THREAD * threads
            and (tile >= threads or schedule.warps == 1)
            and schedule.width <= schedule.block
            and (not schedule.chunk or (2 <= parts <= MAX_PARTS and not kernel.symbols))
            and (schedule.sweep > 1 or not kernel.inner)
        )
        if not sized:
            return False
        if schedule.unroll > 1:
            axis = _overlap_axis(shaped(kernel, False)) if schedule.width else None
            return not kernel.inner and axis is not None and axes.can_unroll(kernel, axis, schedule.unroll)
        if schedule.lag is None:
            return True
        # With no lag, programs wait for later ones, so a whole row's programs must fit on the GPU at once.
        fits = schedule.lag >= parts or (schedule.lag == 0 and parts <= self.target.sm_count)
        return fits and schedule.sweep >= schedule.chunk > 0 and can_chain(lay_out(kernel, schedule).phases)

    def seeds(self, kernel: Kernel) -> list[Schedule]:
        proposed = self.proposals(kernel)
        narrow = _is_shifted(shaped(kernel, False))
        valid = [replace(each, narrow=narrow) for each in dict.fromkeys(proposed) if self.is_valid(kernel, each)]
        return valid or [Schedule(sweep=min(next_power_of_two(kernel.row_length), 64), warps=1)]

    def proposals(self, kernel: Kernel) -> Iterator[Schedule]:
        return self._reductions(kernel) if kernel.inner else self._pointwise(kernel)

    def _pointwise(self, kernel: Kernel) -> Iterator[Schedule]:
        narrowest = min(access.buffer.dtype.itemsize for access in kernel.accesses)
        large = sum(bool(x.operands) or 256 * x.buffer.nbytes > kernel.bytes_moved for x in kernel.loads)
        is_heavy = large > 8 or sum(OPS[x.op].cost for x in kernel.values if isinstance(x, Op)) > HEAVY_WORK
        per_thread = (2 if is_heavy else 8 if narrowest < 4 else 4) if len(kernel.values) < 300 else 1
        block = min(128 * per_thread, next_power_of_two(kernel.rows))
        while block > 128 and kernel.rows < block * 2 * self.target.sm_count:
            block //= 2
        flat = Schedule(block, warps=max(1, min(4, block // 32)))
        tiled = shaped(kernel, False)
        if len(tiled.outer) < 2:
            yield from (flat, replace(flat, block=block * 8, warps=8))
            return
        first, second, *_ = fastest_first(tiled)
        width = min(next_power_of_two(first.extent), block)
        if axes.contiguity(tiled, second) > axes.contiguity(tiled, first) / 4 and len(kernel.values) < 150:
            # A transpose.
            across = min(next_power_of_two(second.extent), 64)
            for size in (4096, 2048, 512):
                side = min(across, size // 16)
                yield Schedule(size, warps=_warps(size), width=min(size // side, next_power_of_two(first.extent)))
        overlap = _overlap_axis(tiled) if first.extent >= 64 else None
        unrolled = [Schedule(256, width=min(width, 128), unroll=copies) for copies in (4, 2, 8) if overlap]
        aligned = first.extent % width == 0 or first.extent > 4 * width
        plain = [replace(flat, width=width), flat][:: 1 if aligned and width >= 64 else -1]
        fills_gpu = size_hint(kernel.rows) >= 256 * self.target.sm_count
        yield from unrolled + plain if overlap and fills_gpu and _is_stencil(tiled, overlap) else plain + unrolled

    def _reductions(self, kernel: Kernel) -> Iterator[Schedule]:
        tiled = shaped(kernel, False)
        rows, length = next_power_of_two(kernel.rows), next_power_of_two(kernel.row_length)
        rereads = len(kernel.sweeps) > 1
        resident = 16384 if len(kernel.loads) < 4 else 8192
        width = 0
        if _by_columns(tiled):
            fastest = next_power_of_two(fastest_first(tiled)[0].extent)
            sweep = length if length <= 128 else 16 if kernel.rows >= 256 * self.target.sm_count else 64
            block = min(rows, max(2048 // sweep, 32))
            width = min(block, fastest) if len(tiled.outer) > 1 and fastest >= 64 else 0
            sweep = min(length, max(sweep, 2048 // block))
            if _is_all_pairs(tiled) and sum(len(each.folds) for each in kernel.sweeps) > 2:  # each takes a tile
                block = width = min(fastest, 128)
                sweep = min(length, 1024 // block)
            if kernel.bytes_moved < TINY_BYTES and size_hint(kernel.rows) < 4 * self.target.sm_count and length <= 1024:
                block, sweep, width = 1, length, 0  # all is latency, so no loop
        else:
            sweep = length if length <= (resident if rereads else 2048) else 2048
            block = max(
                1, min(1024 // sweep, next_power_of_two(size_hint(kernel.rows) // (2 * self.target.sm_count) + 1), rows)
            )
        whole = Schedule(block, sweep, _warps(block * sweep), width)
        programs = -(-size_hint(kernel.rows) // block)
        is_thin = programs > 64 * self.target.sm_count and kernel.bytes_moved < PROGRAM_BYTES * programs
        if is_thin and block * sweep == 1024 and sweep == length and not _by_columns(tiled):
            whole = replace(whole, block=(block := 2 * block))
        programs = -(-size_hint(kernel.rows) // block)
        splits = []
        if programs < 2 * self.target.sm_count and block * kernel.row_length > 16384 and not kernel.symbols:
            chunk = next_power_of_two(kernel.row_length * programs // (8 * self.target.sm_count))
            splits.append(replace(whole, chunk=max(chunk, 2 * min(sweep, 2048)), sweep=min(sweep, 2048)))
        if rereads and sweep < length and not kernel.symbols:
            for chunk in (8192, 4096, 16384, 32768):
                chunk = max(chunk // block, 2)
                held = replace(whole, chunk=chunk, sweep=chunk, warps=_warps(block * chunk))
                lag = math.ceil(kernel.row_length / chunk) + 2 * self.target.sm_count
                splits += [replace(held, lag=lag, evict=True), replace(held, lag=0)]
            splits.append(replace(whole, chunk=max(next_power_of_two(kernel.row_length // 1024), 2 * sweep)))
        yield from splits
        if splits and 16 * programs < self.target.sm_count and kernel.bytes_moved > HOPELESS_BYTES * programs:
            return
        yield whole
        yield replace(whole, sweep=min(length, MAX_TILE // block), warps=_warps(min(block * length, MAX_TILE)))
        yield replace(whole, sweep=min(length, 4 * sweep), warps=min(16, 2 * whole.warps), evict=rereads)

    def neighbours(self, kernel: Kernel, now: Schedule) -> Iterator[Schedule]:
        def scaled(numerator: int, denominator: int, *knobs: str) -> Schedule:
            changes: dict[str, Any] = {knob: getattr(now, knob) * numerator // denominator for knob in knobs}
            return replace(now, **changes)

        held = bool(now.chunk) and now.sweep >= now.chunk
        inner = ("sweep", "chunk") if held else ("sweep",)
        outer = ("block", "width") if now.width else ("block",)
        moves = [("warps",), outer, (*outer, "warps")] + [("block",), ("width",)] * bool(now.width)
        moves += [inner, (*inner, "warps")] * bool(kernel.inner) + [("chunk",)] * (bool(now.chunk) and not held)
        moves += [("lag",)] * bool(now.lag) + [("unroll",)] * (now.unroll > 1)
        proposed = [scaled(*ratio, *knobs) for knobs in moves for ratio in ((2, 1), (1, 2))]
        proposed += [replace(now, evict=not now.evict), replace(now, narrow=not now.narrow)]
        yield from (each for each in dict.fromkeys(proposed) if each != now and self.is_valid(kernel, each))


def _warps(tile: int) -> int:
    return max(1, min(tile // 128, 4), min(tile // 1024, 16))
