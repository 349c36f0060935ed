"""Merging kernels: vertically, where one reads what the other stores, and horizontally, where they are alike."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from kernelwright.compiler.fusion.align import alignments
from kernelwright.compiler.fusion.choices import Choices
from kernelwright.compiler.fusion.runs import column_of, from_neighbours, in_epilogue, packings, patch_columns
from kernelwright.compiler.fusion.short_axes import row_by_row, write_out_short_axes
from kernelwright.compiler.ir.axes import unflatten
from kernelwright.compiler.ir.index import Axis, Expr, expr, is_dense
from kernelwright.compiler.ir.kernel import Kernel, Store
from kernelwright.compiler.ir.loops import LoopKernel
from kernelwright.compiler.ir.program import Library, Program, Step
from kernelwright.compiler.ir.sizes import Undecided, size_hint
from kernelwright.compiler.ir.values import Buffer, Checked, Convert, Load, ReduceOp, Rewriter, Value, convert

MAX_VALUES = 800
MAX_BUFFERS = 40
MAX_SWEEPS = 8
MAX_EPILOGUE = 200
LONG_ROW, UNCACHED_ROW = 8192, 1 << 24
PARTNERS = 6
"""How many partners of each kind a kernel tries, which keeps the whole pass linear."""
LAUNCH_BOUND_BYTES = 1 << 20
"""Kernels that share nothing are merged only below this, where the launch is the cost."""
STAYS: dict[Axis, Expr] = {}


class Refused(Exception):
    """Holds why two kernels stay apart."""


def _check_epilogue(first: Kernel, second: Kernel) -> None:
    if first.dot and second.dot:
        if len(first.dots) + len(second.dots) > first.tiling.payload.most_dots:
            raise Refused("a kernel has no room for another GEMM")
        if (first.tiling, first.dot["a"]) != (second.tiling, second.dot["a"]):
            raise Refused("only GEMMs of one shape and one input share a kernel")
        return
    if set(first.writes).isdisjoint(second.reads):
        raise Refused("only what uses a GEMM joins it")
    guest = second if first.dot else first
    if len(guest.values) > MAX_EPILOGUE or any(isinstance(value, Checked) for value in guest.values):
        raise Refused("it is too much for an epilogue")


def _transposes_its_rows(kernel: Kernel) -> bool:
    """Whether a large tensor is contiguous somewhere in each row, but not in the order of the sweep."""
    if not kernel.inner or kernel.bytes_moved < LAUNCH_BOUND_BYTES or size_hint(kernel.row_length) < LONG_ROW:
        return False
    (column,) = kernel.inner
    origin = dict.fromkeys(kernel.outer, expr(0))
    for access in kernel.accesses:
        along = access.offset.substitute(origin)
        first, second = (along.substitute({column: expr(at)}).constant for at in (0, 1))
        if (
            8 * access.buffer.nbytes > kernel.bytes_moved
            and size_hint(second - first) > 2
            and any(f == 1 for _, f in along.terms)
        ):
            return True
    return False


def _reads_both_ways(kernel: Kernel) -> bool:
    """Whether a large tensor is read along its rows and down its columns, as by the sums of each in a square."""
    if len(kernel.outer) != 1 or len(kernel.inner) != 1 or kernel.bytes_moved < LAUNCH_BOUND_BYTES:
        return False
    large = [each for each in kernel.loads if 8 * each.buffer.nbytes > kernel.bytes_moved]
    down, along = ({x.buffer for x in large if x.offset.stride(axis) == 1} for axis in (*kernel.outer, *kernel.inner))
    return not down.isdisjoint(along)


def _stored_elsewhere(loop: LoopKernel, copy: Kernel) -> tuple[Store, ...]:
    """If `copy` only converts and rearranges one of the loop's results: stores that do so at once."""
    if copy.payload or copy.inner or len(copy.loads) != 1 or copy.loads[0].conditions:
        return ()
    copy = unflatten(copy)
    (load,), stores = copy.loads, {store.buffer: store for store in loop.stores}
    steps = [load.offset.stride(axis) or 0 for axis in copy.outer]
    is_whole = copy.rows == load.buffer.numel and is_dense([axis.extent for axis in copy.outer], steps)
    is_plain = all(each is load or isinstance(each, Convert) for each in copy.values)
    if not (is_whole and is_plain and load.buffer in stores) or any(each.conditions for each in copy.stores):
        return ()
    own = stores[load.buffer]
    rewriter = Rewriter({axis: own.offset // step % axis.extent for axis, step in zip(copy.outer, steps, strict=True)})
    rewriter.done[load] = convert(own.value, load.buffer.dtype)
    return tuple(each.rewritten(rewriter) for each in copy.stores)


def _picks(kernel: Kernel) -> int:
    """How many of its sweeps take the least key of a row, as those of a `topk` do."""
    folds = (each for each in kernel.values if isinstance(each, ReduceOp) and not each.dtype.is_floating_point)
    return len({kernel.depths[each] for each in folds if each.kind == "min"})


def combine(first: Kernel, second: Kernel) -> Kernel:
    """One kernel that does the work of both. `second` may read what `first` stores."""
    if len(first.values) + len(second.values) > MAX_VALUES:
        raise Refused("together they would be too large")
    if isinstance(first, LoopKernel) and (moved_stores := _stored_elsewhere(first, second)):
        return replace(first, stores=first.stores + moved_stores)
    if isinstance(first, LoopKernel) or isinstance(second, LoopKernel):
        raise Refused("only a copy of its results joins a loop over time")
    if first.scatter or second.scatter:
        raise Refused("a scatter's result is known only when all of it has run")
    if first.dot_products or second.dot_products:
        raise Refused("a GEMV has taken all that it can")
    if first.inner and second.inner and (first.is_segmented or second.is_segmented):
        raise Refused("segments of uneven length share their loop with nothing")
    if first.dot or second.dot:
        _check_epilogue(first, second)
    if _picks(first) > 1 and any(not first.is_inner(x) and x.buffer in second.reads for x in first.stores):
        second = row_by_row(second, first.rows) or second
    stored = {store.buffer: store.offset for store in first.stores}
    pairs = [(stored[load.buffer], load.offset) for load in second.loads if load.buffer in stored]
    if not pairs:
        shared = {load.buffer: load.offset for load in first.loads}
        loads = sorted(
            (load for load in second.loads if load.buffer in shared), key=lambda load: -size_hint(load.buffer.numel)
        )
        pairs = [(shared[load.buffer], load.offset) for load in loads]
    has_runs = bool(column_of(first))
    pairs = pairs[: 4 if has_runs else 2]
    if has_runs and len(second.outer) == 1:  # each of two neighbours may read both, as in interleaved RoPE
        pairs += [(ours, theirs + expr(second.outer[0]) % 2) for ours, theirs in pairs[:2]]
    second_moves = ((first, STAYS, move) for move in alignments(second, first, [pair[::-1] for pair in pairs]))
    first_moves = ((second, move, STAYS) for move in alignments(first, second, pairs))
    first_moves = (each for each in first_moves if not (first.inner and column_of(second)))
    packed = ((first, STAYS, move) for move in packings(second, first))
    side_by_side = [(first, STAYS, STAYS)] * bool(first.dot and second.dot)
    for host, first_axes, second_axes in itertools.chain(side_by_side, second_moves, first_moves, packed):
        moved = first.rewritten(Rewriter(first_axes), host.outer, host.inner) if first_axes else first
        in_hand = {(store.buffer, store.offset): store.value for store in moved.stores}
        patch = patch_columns(second, first, second_axes)

        def forward(old: Value, new: Value, in_hand: dict = in_hand, patch: int = patch) -> Value:
            if has_runs and isinstance(old, ReduceOp):
                return in_epilogue(old, new.arguments[0], patch)
            return in_hand.get((new.buffer, new.offset), new) if isinstance(new, Load) and not new.conditions else new

        rest = second.rewritten(Rewriter(second_axes, forward), host.outer, host.inner)
        if has_runs and not second.dot and (neighbours := from_neighbours(rest, first)):
            (rewriter := Rewriter()).done.update(neighbours)
            rest = rest.rewritten(rewriter, host.outer, host.inner)
        if stored.keys().isdisjoint(rest.reads):
            ops, sources = tuple(dict.fromkeys(first.ops + second.ops)), dict.fromkeys(first.sources + second.sources)
            merged = Kernel(
                host.outer, host.inner, moved.stores + rest.stores, ops, owner=host.owner, sources=tuple(sources)
            )
            if merged.run > 1 and merged.run * len(merged.dots) > merged.tiling.payload.tile_columns:
                raise Refused("a tile has no room for the columns that they combine")
            if len(merged.sweeps) > MAX_SWEEPS + max(_picks(first), _picks(second), 1) - 1:
                raise Refused("together they would sweep each row too often")
            if not (first.inner and second.inner) and _transposes_its_rows(merged):
                raise Refused("a transpose is faster in tiles than along a row")
            if _reads_both_ways(merged) and not (_reads_both_ways(first) or _reads_both_ways(second)):
                raise Refused("one reads along rows and the other down columns")
            if (
                size_hint(merged.row_length) > UNCACHED_ROW
                and not second.inner
                and len(merged.sweeps) > len(first.sweeps) > 0
            ):
                raise Refused("a row this long is read again anyway, and faster by a kernel without a loop")
            return merged
    raise Refused("the second reads positions that another row of the first computes")


class _Merger:
    """Steps keep their slots. A merged kernel takes the slot of one of its halves."""

    def __init__(self, program: Program, choices: Choices) -> None:
        self.program, self.choices = program, choices
        self.slots: dict[int, Step] = {}
        self.writers: dict[Buffer, set[int]] = defaultdict(set)
        self.readers: dict[Buffer, set[int]] = defaultdict(set)
        self.alike: dict[object, list[int]] = defaultdict(list)
        self.results, self.inputs = program.results, set(program.inputs.values())
        for slot, step in enumerate(program.steps):
            self.put(slot, step)
        self.calls_before = list(
            itertools.accumulate(isinstance(step, Library) or bool(step.dot) for step in program.steps)
        )

    def put(self, slot: int, step: Step) -> None:
        self.slots[slot] = step
        for buffer in step.writes:
            self.writers[buffer].add(slot)
        for buffer in step.reads:
            self.readers[buffer].add(slot)

    def take(self, slot: int) -> None:
        step = self.slots.pop(slot)
        for buffer in step.writes:
            self.writers[buffer].discard(slot)
        for buffer in step.reads:
            self.readers[buffer].discard(slot)

    def run(self) -> list[Step]:
        for slot in range(len(self.program.steps)):
            if isinstance(self.slots[slot], Kernel):
                while (merged := self.merge_once(slot)) is not None:
                    slot = merged
                kernel = self.kernel(slot)
                self.alike[kernel.outer, kernel.inner].append(slot)
                for buffer in kernel.reads:
                    self.alike[buffer].append(slot)
        return [self.slots[slot] for slot in sorted(self.slots)]

    def kernel(self, slot: int) -> Kernel:
        kernel = self.slots[slot]
        assert isinstance(kernel, Kernel)
        return kernel

    def partners(self, slot: int) -> Iterator[tuple[int, bool]]:
        """Earlier kernels, each with whether it feeds this one."""
        kernel = self.kernel(slot)
        feeders = {
            writer for buffer in kernel.reads if len(self.writers[buffer]) == 1 for writer in self.writers[buffer]
        }
        siblings: set[int] = set()
        if self.choices.horizontal:
            shared: list[object] = [buffer for buffer in kernel.reads if 8 * buffer.nbytes >= kernel.bytes_moved]
            shared += [(kernel.outer, kernel.inner)] * (kernel.bytes_moved < LAUNCH_BOUND_BYTES)
            if kernel.dot and kernel.tiling.payload.most_dots > 1:
                shared += [each.buffer for each in kernel.dot["a"] if isinstance(each, Load)]
            siblings = {other for key in shared for other in self.alike[key][-PARTNERS:]} - feeders
        for group in (feeders, siblings):
            earlier = [other for other in group if other < slot and isinstance(self.slots.get(other), Kernel)]
            yield from ((other, group is feeders) for other in sorted(earlier, reverse=True)[:PARTNERS])

    def merge_once(self, slot: int) -> int | None:
        for other, feeds in self.partners(slot):
            first, second = self.kernel(other), self.kernel(slot)
            try:
                target = self.common_slot(other, slot, feeds)
                merged = self.without_dead_stores(combine(first, second), {other, slot})
                if len(merged.reads) + len(merged.writes) > MAX_BUFFERS:
                    raise Refused("together they would take too many tensors")
            except (Refused, Undecided) as reason:
                if feeds:
                    self.program.refusals.append(f"{'+'.join(first.ops)} | {'+'.join(second.ops)}: {reason}")
                continue
            self.take(other)
            self.take(slot)
            self.put(target, merged)
            return target
        return None

    def covers(self, slot: int, buffer: Buffer) -> bool:
        """Whether the step writes a background that other steps' pieces then lie over."""
        step = self.slots[slot]
        return isinstance(step, Kernel) and any(
            store.buffer is buffer and (store.offset.low, store.offset.high) == (0, buffer.numel - 1)
            for store in step.stores
        )

    def common_slot(self, early: int, late: int, feeds: bool) -> int:
        first, second = self.kernel(early), self.kernel(late)
        needs = {writer for buffer in second.reads for writer in self.writers[buffer]}
        users = {reader for buffer in first.writes for reader in self.readers[buffer]}
        for buffer in {*first.writes, *second.writes}:
            if len(self.writers[buffer]) > 1 and self.covers(background := min(self.writers[buffer]), buffer):
                if buffer in first.writes and buffer in second.writes and background == early:
                    raise Refused("the second overwrites part of the first")
                needs |= {background} if buffer in second.writes else set()
                users |= self.writers[buffer] if background == early else set()
        crosses_call = self.calls_before[early] != self.calls_before[late]
        small = first.bytes_moved + second.bytes_moved < LAUNCH_BOUND_BYTES
        freed = (x.nbytes for x in second.reads if x not in self.inputs and self.readers[x] <= {early, late})
        is_free = feeds or small or not crosses_call or sum(freed) >= sum(x.nbytes for x in second.writes)
        if all(writer <= early for writer in needs - {late}) and is_free:
            return early
        if any(user < late for user in users - {early}):
            raise Refused("other work must run between them")
        alive = second.reads if first.dot and second.dot else ()
        held = sum(buffer.nbytes for buffer in first.reads if buffer not in self.inputs and buffer not in alive)
        if crosses_call and not small and held > 1.25 * sum(buffer.nbytes for buffer in first.writes):
            raise Refused("it would keep more memory alive across a library call")
        return late

    def without_dead_stores(self, kernel: Kernel, slots: set[int]) -> Kernel:
        live = (store for store in kernel.stores if store.buffer in self.results or self.readers[store.buffer] - slots)
        return replace(kernel, stores=tuple(live))


def merge_kernels(program: Program, choices: Choices, on_gpu: bool) -> None:
    program.steps = _needed(program, program.steps)
    program.steps = _needed(program, _Merger(program, choices).run())
    if choices.short_axes:
        program.steps = _needed(program, write_out_short_axes(program, on_gpu))


def _needed(program: Program, steps: list[Step]) -> list[Step]:
    """Without the stores that nothing reads."""
    live, kept = program.results, []
    for step in reversed(steps):
        if isinstance(step, Kernel):
            stores = tuple(store for store in step.stores if store.buffer in live)
            if not stores:
                continue
            step = step if len(stores) == len(step.stores) else replace(step, stores=stores)
        live.update(step.reads)
        kept.append(step)
    return kept[::-1]
