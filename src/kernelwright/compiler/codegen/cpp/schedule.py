"""How a kernel is cut into loops, vectors and threads."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import torch

from kernelwright.compiler.codegen.base import Generator
from kernelwright.compiler.codegen.row_split import split
from kernelwright.compiler.ir import axes
from kernelwright.compiler.ir.dtypes import NARROW_INTEGERS
from kernelwright.compiler.ir.index import Axis
from kernelwright.compiler.ir.kernel import Kernel, Store
from kernelwright.compiler.ir.ops import HEAVY, OPS
from kernelwright.compiler.ir.sizes import guessing, size_hint, varies
from kernelwright.compiler.ir.values import Checked, Op
from kernelwright.compiler.target import Target

PARALLEL_WORK = 60_000
"""Scalar operations below which waking other threads costs more than it saves."""
MAX_UNROLLED_VALUES = 2500
MAX_KEPT_ROW = 16384
WOVEN_TYPES = (torch.float32, torch.float64, torch.int32, torch.int64, *NARROW_INTEGERS)


@dataclass(frozen=True)
class Schedule:
    vector: int = 0
    """Which axis the lanes run along, counting from the most contiguous."""
    serial: bool = False
    chunk: int = 0
    """The length of each part of a split row; 0 leaves rows whole."""
    vectors: int = 1
    """Neighbouring vectors of an outer axis that are done together."""
    rows: int = 1
    """Neighbouring rows that are done together, sharing their loads."""
    keep: bool = False
    """Keeps costly values in a row buffer for the next sweep."""
    stream: bool = False
    """Stores round the cache."""
    prefetch: bool = False
    """While a later sweep works on a row in the cache, the next row is fetched."""


@functools.lru_cache(maxsize=64)
def _phases(kernel: Kernel, chunk: int) -> list[Kernel]:
    return [axes.unflatten(phase) for phase in (split(kernel, chunk) if chunk else [kernel])]


def is_strand(store: Store, vector: Axis | None) -> bool:
    """Whether it writes every second, third or fourth element along the lanes."""
    is_plain = vector and not store.conditions and store.buffer.dtype in WOVEN_TYPES
    return bool(vector and is_plain and not varies(step := store.offset.stride(vector) or 0) and step in (2, 3, 4))


def _with_whole_records(kernel: Kernel, vector: Axis | None) -> Kernel:
    """A short last axis between the lanes is written out, so that its stores can be woven into whole vectors."""
    for store in (each for each in kernel.stores if vector and is_strand(each, vector)):
        for axis in kernel.outer:
            assert vector
            fills_gaps = (store.offset.stride(axis), store.offset.stride(vector)) == (1, axis.extent)
            if fills_gaps and axis.extent * len(kernel.values) <= MAX_UNROLLED_VALUES // 2:
                return axes.unroll(kernel, axis, axis.extent)
    return kernel


def _may_prefetch(kernel: Kernel) -> bool:
    return (
        len(kernel.sweeps) > 1
        and kernel.rows > 1
        and kernel.row_length <= MAX_KEPT_ROW
        and kernel.bytes_moved > 1 << 21
    )


class Space(Generator):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.lanes, self.threads = target.vector_lanes, target.threads

    def lanes_for(self, kernel: Kernel, vector: Axis | None) -> int:
        """Fewer for 64-bit arithmetic: g++ compares vectors that are wider than a register lane by lane."""
        wide = (value for value in kernel.values if isinstance(value, Op | Checked) and value.dtype.itemsize == 8)
        is_wide = any(value.dtype.is_floating_point or vector in value.axes for value in wide)
        return max(self.lanes // 2, 4) if is_wide else self.lanes

    @guessing()
    def vector_choices(self, kernel: Kernel) -> list[Axis]:
        """Best first. Lanes along an inner axis need that axis in every sweep that matters."""

        def merit(axis: Axis) -> float:
            lanes = self.lanes_for(kernel, axis)
            filled = axis.extent / (math.ceil(axis.extent / lanes) * lanes)
            irregular = sum(access.offset.stride(axis) is None for access in kernel.accesses)
            return (axes.contiguity(kernel, axis) + 1e-9) * filled / (1 + 4 * irregular / len(kernel.accesses))

        swept = {axis for sweep in kernel.sweeps for axis in sweep.axes}
        # In a long sweep, one strided access costs more than all that is hoisted out of it.
        repeated = [each.offset for each in kernel.accesses if not swept.isdisjoint(each.offset.axes)]
        plain = {axis for axis in (*kernel.outer, *swept) if all(each.stride(axis) in (0, 1) for each in repeated)}
        plain = {axis for axis in plain if axis.extent >= 8 and kernel.row_length >= 256}
        return sorted(
            (axis for axis in (*kernel.inner[::-1], *kernel.outer[::-1]) if axis in (*swept, *kernel.outer)),
            key=lambda axis: (axis not in plain, -merit(axis)),
        )

    def lay_out(self, kernel: Kernel, schedule: Schedule) -> list[tuple[Kernel, Axis | None]]:
        """Each phase, with the axis of its lanes."""
        laid = []
        for phase in _phases(kernel, schedule.chunk):
            choices = self.vector_choices(phase)
            vector = choices[min(schedule.vector, len(choices) - 1)] if choices else None
            phase = _with_whole_records(phase, vector)
            others = [axis for axis in phase.outer if axis != vector]
            if schedule.rows > 1 and others and axes.can_unroll(phase, others[-1], schedule.rows):
                phase = axes.unroll(phase, others[-1], schedule.rows)
            lanes = self.lanes_for(phase, vector)
            if (
                schedule.vectors > 1
                and vector in phase.outer
                and axes.can_unroll(phase, vector, schedule.vectors * lanes)
            ):
                phase, vector = axes.unroll(phase, vector, schedule.vectors, lanes), Axis(f"{vector.name}_lane", lanes)
            laid.append((phase, vector))
        return laid

    @guessing()
    def seeds(self, kernel: Kernel) -> list[Schedule]:
        (shaped,) = _phases(kernel, 0)
        work = kernel.rows * kernel.row_length * len(kernel.values)
        vector = next(iter(self.vector_choices(shaped)), None)
        by_columns = bool(kernel.inner) and vector in shaped.outer
        default = Schedule(
            serial=(work < PARALLEL_WORK and not kernel.symbols) or self.threads == 1, vectors=4 if by_columns else 1
        )
        costly = any(isinstance(value, Op) and OPS[value.op].cost >= HEAVY for value in kernel.values)
        default = replace(default, keep=costly and len(kernel.sweeps) > 1 and kernel.row_length <= MAX_KEPT_ROW)
        default = replace(default, prefetch=_may_prefetch(kernel) and not by_columns)
        if len(kernel.values) > MAX_UNROLLED_VALUES // 8:
            default = replace(default, vectors=1)
        tasks = size_hint(kernel.rows) // (self.lanes * default.vectors if by_columns else 1)
        starts = [default]
        if not default.serial and tasks < 4 * self.threads and kernel.row_length >= 1024 and not kernel.symbols:
            parted = replace(default, chunk=self._chunk(kernel, shaped), keep=False)
            starts.insert(int(tasks >= self.threads and tasks % self.threads == 0), parted)
        if not kernel.inner and len(kernel.loads) > 8 and len(kernel.values) * 4 <= MAX_UNROLLED_VALUES:
            starts.append(replace(default, rows=4))
        return starts

    def adapted(self, kernel: Kernel, wanted: Schedule) -> Schedule:
        """The default, moved toward `wanted` by the steps that are open to this kernel."""
        now = self.seeds(kernel)[0]
        for knob in fields(Schedule):
            if (move := replace(now, **{knob.name: getattr(wanted, knob.name)})) in self.neighbours(kernel, now):
                now = move
        return now

    def _chunk(self, kernel: Kernel, shaped: Kernel) -> int:
        """About four parts for each thread, cut where the row's own dimensions are."""
        length, wanted = kernel.row_length, min(4 * self.threads, kernel.row_length // 256)
        if len(shaped.inner) == 1:
            return math.ceil(length / wanted / self.lanes) * self.lanes
        even = [parts for parts in range(2, 8 * wanted) if length % parts == 0]
        regular = (p for p in sorted(even, key=lambda p: abs(p - wanted))[:4] if self._is_regular(kernel, length // p))
        return length // next(regular, wanted)

    @staticmethod
    def _is_regular(kernel: Kernel, chunk: int) -> bool:
        first = _phases(kernel, chunk)[0]
        return all(load.offset.stride(first.inner[-1]) is not None for load in first.loads)

    @guessing()
    def neighbours(self, kernel: Kernel, now: Schedule) -> list[Schedule]:
        return list(self._moves(kernel, now))

    def _moves(self, kernel: Kernel, now: Schedule) -> Iterator[Schedule]:
        phase, vector = self.lay_out(kernel, replace(now, rows=1, vectors=1))[0]
        moves = [replace(now, vector=at) for at in range(min(len(self.vector_choices(phase)), 2))]
        if kernel.rows * kernel.row_length * len(kernel.values) < 100 * PARALLEL_WORK and self.threads > 1:
            moves.append(replace(now, serial=not now.serial))
        if sum(buffer.nbytes for buffer in kernel.writes) > 1 << 21 and not kernel.overwrites:
            moves.append(replace(now, stream=not now.stream))
        if len(kernel.sweeps) > 1 and kernel.row_length <= MAX_KEPT_ROW and vector in phase.inner:
            moves.append(replace(now, keep=not now.keep))
        moves += [replace(now, prefetch=not now.prefetch)] * _may_prefetch(kernel)
        for factor in (2, 0.5):
            moves += [replace(now, vectors=int(now.vectors * factor))] * (vector in phase.outer)
            moves += [replace(now, rows=int(now.rows * factor))] * any(axis != vector for axis in phase.outer)
        for move in moves:
            copies = move.rows * move.vectors
            if (
                move != now
                and 1 <= copies <= 16
                and (copies == 1 or copies * len(kernel.values) <= MAX_UNROLLED_VALUES)
            ):
                yield move
