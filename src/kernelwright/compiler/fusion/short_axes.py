"""Short axes, written out, so that everything along them is in registers at once.

That lets kernels merge which normalise small matrices in turn or mix the populations of a lattice cell. In a long
sweep it lets a few sums share their terms, and it takes the masks off a concatenation.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

from kernelwright.compiler.fusion.inline import COLUMN, ROW
from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.axes import reshaped, unflatten
from kernelwright.compiler.ir.dtypes import NARROW_INTEGERS
from kernelwright.compiler.ir.index import Axis, Expr, expr
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.ops import OPS, REDUCTIONS
from kernelwright.compiler.ir.program import Program, Step, buffers_in
from kernelwright.compiler.ir.sizes import varies
from kernelwright.compiler.ir.values import Buffer, Inside, Load, Op, ReduceOp, Rewriter, Value

SHORT, MAX_COPIES, MAX_SUMS = 16, 36, 8
LEAST_ROWS, LEAST_SWEEP, LEAST_RUN, LEAST_WIDE_RUN = 256, 64, 8, 32
MAX_VALUES, MAX_SWEPT_VALUES = 3000, 400
FEW_ROWS = 4096
SHARING = 0.7
"""Sums are done together if that leaves less than this share of their work."""


def write_out_short_axes(program: Program, on_gpu: bool) -> list[Step]:
    updated = set(buffers_in(program.updates))  # with one store, such a kernel may work in place

    def shaped(step: Step) -> Step:
        if not isinstance(step, Kernel) or not is_plain(step):
            return step
        return _sharing_terms(step, on_gpu and step.rows > FEW_ROWS and updated.isdisjoint(step.writes))

    return _Chains(list(map(shaped, program.steps))).run()


def is_plain(kernel: Kernel) -> bool:
    is_positional = any(isinstance(value, ReduceOp) and REDUCTIONS[value.kind].positional for value in kernel.values)
    return not (kernel.payload or kernel.scans or is_positional or kernel.symbols)


def written_out(kernel: Kernel, axis: Axis) -> Kernel:
    """With a copy of the work for each position of one axis."""
    copies = [Rewriter({axis: expr(at)}) for at in range(axis.extent)]
    for fold in (value for value in kernel.values if isinstance(value, ReduceOp) and axis in value.over):
        terms, combine = [copy(fold.inputs[0]) for copy in copies], REDUCTIONS[fold.kind].combine
        total = reduce(lambda first, second: values.apply(combine, first, second), terms)
        if rest := set(fold.over) - {axis}:
            total = values.fold(fold.kind, [total], rest)
        for copy in copies:
            copy.done[fold] = total
    stores = tuple(dict.fromkeys(store.rewritten(copy) for store in kernel.stores for copy in copies))
    outer, inner = (tuple(each for each in axes if each != axis) for axes in (kernel.outer, kernel.inner))
    return replace(kernel, outer=outer, inner=inner, stores=stores)


def flattened(kernel: Kernel) -> Kernel:
    kernel = reshaped(kernel, kernel.outer, [Axis(ROW, kernel.rows)]) if kernel.outer else kernel
    return reshaped(kernel, kernel.inner, [Axis(COLUMN, kernel.row_length)]) if kernel.inner else kernel


def _seams(kernel: Kernel, least: int) -> Iterator[tuple[Axis, int]]:
    """Axes along which a few pieces are joined, each with a length that divides every piece."""
    runs: dict[Axis, int] = {}
    for condition in (each for v in kernel.values if isinstance(v, Inside | Load) for each in v.conditions):
        (axis, unit), *finer = condition.index.terms
        rest, edges = Expr(tuple(finer)), math.gcd(condition.index.constant, condition.size)
        is_digit = 0 <= rest.low <= rest.high < unit and edges % unit == 0 and edges >= least
        if is_digit and isinstance(axis, Axis) and axis in (*kernel.outer, *kernel.inner):
            runs[axis] = math.gcd(runs.get(axis, axis.extent), edges // unit)
    yield from ((axis, run) for axis, run in runs.items() if run < axis.extent <= run * MAX_SUMS)


def without_seams(kernel: Kernel, least: int = LEAST_RUN) -> Kernel:
    """Unflattened, and with a copy of the work for each piece of a concatenation."""
    for axis, run in itertools.islice(_seams(kernel := unflatten(kernel), least), 1):
        piece = Axis("piece", axis.extent // run)
        return unflatten(written_out(reshaped(kernel, [axis], [piece, Axis(axis.name, run)]), piece))
    return kernel


def _swept_work(kernel: Kernel) -> int:
    swept = (value for value in kernel.values if not value.axes.isdisjoint(kernel.inner))
    return sum(OPS[value.op].cost if isinstance(value, Op) else 1 for value in swept)


def _sharing_terms(kernel: Kernel, wide_loads: bool) -> Kernel:
    """With `wide_loads`, long pieces lose their masks too."""
    sweeps_once = kernel.row_length >= LEAST_SWEEP and len(kernel.sweeps) == 1
    masks_bytes = not kernel.inner and any(x.conditions and x.buffer.dtype in NARROW_INTEGERS for x in kernel.loads)
    has_seams = wide_loads and not kernel.inner and any(isinstance(x, Inside) for x in kernel.values)
    if not (sweeps_once or masks_bytes or has_seams) or len(kernel.values) > MAX_SWEPT_VALUES // 4:
        return kernel
    shaped = without_seams(kernel, LEAST_RUN if sweeps_once or masks_bytes else LEAST_WIDE_RUN)
    for axis in sorted(shaped.outer, key=lambda axis: axis.extent) if sweeps_once else ():
        if axis.extent * len(shaped.stores) <= MAX_SUMS:
            together = written_out(shaped, axis)
            shares = _swept_work(together) < SHARING * axis.extent * _swept_work(shaped)
            shaped = together if shares and len(together.values) <= MAX_SWEPT_VALUES else shaped
    return kernel if (shaped.rows, shaped.row_length) == (kernel.rows, kernel.row_length) else flattened(shaped)


def _in_registers(step: Step) -> Kernel | None:
    """The same work with one long axis and no sweep, if it can be put so."""
    if not isinstance(step, Kernel) or not is_plain(step) or step.row_length > SHORT or step.rows < LEAST_ROWS:
        return None
    kernel = unflatten(step)
    short = [*kernel.inner, *(axis for axis in kernel.outer if axis.extent <= SHORT)]
    copies = math.prod(axis.extent for axis in short)
    if copies > MAX_COPIES or copies * len(kernel.values) > 2 * MAX_VALUES:
        return None
    kernel = reduce(written_out, short, kernel)
    return (flattened(kernel) if short else step) if kernel.rows >= LEAST_ROWS else None


def _with_rows(kernel: Kernel, rows: int) -> Kernel | None:
    """Its addresses may have no need to tell a short last dimension from the long one."""
    if kernel.rows == rows:
        return kernel
    short = Axis("short", kernel.rows // rows)
    if kernel.rows % rows or short.extent > MAX_COPIES or short.extent * len(kernel.values) > MAX_VALUES:
        return None
    return written_out(reshaped(kernel, kernel.outer, [Axis(ROW, rows), short]), short)


def row_by_row(kernel: Kernel, rows: int) -> Kernel | None:
    """The same work for so many positions and with no sweep, if each then has only a little of it."""
    if not is_plain(kernel) or varies(rows) or kernel.row_length > SHORT or len(kernel.outer) > 1:
        return None
    return _with_rows(reduce(written_out, kernel.inner, kernel), rows)


class _Chains:
    """Each kernel takes in those that feed it, where both come down to the same long axis."""

    def __init__(self, steps: list[Step]) -> None:
        self.slots: dict[int, Step] = {}
        self.forms: dict[int, Kernel | None] = {}
        self.writers: dict[Buffer, set[int]] = defaultdict(set)
        self.readers: dict[Buffer, set[int]] = defaultdict(set)
        for slot, step in enumerate(steps):
            self.put(slot, step)

    def put(self, slot: int, step: Step | None) -> None:
        for each, change in ((self.slots.pop(slot, None), set.discard), (step, set.add)):
            for users, buffers in ((self.writers, each.writes), (self.readers, each.reads)) if each else ():
                for buffer in buffers:
                    change(users[buffer], slot)
        self.slots |= {slot: step} if step else {}

    def run(self) -> list[Step]:
        for slot, step in list(self.slots.items()):
            reads = step.reads if isinstance(step, Kernel) else []
            for buffer in sorted(reads, key=lambda buffer: -max(self.writers[buffer], default=0)):
                if all(isinstance(self.slots[each], Kernel) for each in self.writers[buffer]):
                    self.take_in(sorted(self.writers[buffer] - {slot}), slot)
        return [self.slots[slot] for slot in sorted(self.slots)]

    def form(self, slot: int) -> Kernel | None:
        if slot not in self.forms:
            self.forms[slot] = _in_registers(self.slots[slot])
        return self.forms[slot]

    def take_in(self, feeders: list[int], slot: int) -> None:
        if not feeders or not (host := self.form(slot)):
            return
        forms = [form for each in feeders if (form := self.form(each))] + [host]
        if not any(len(each.stores) > len(each.writes) for each in forms):
            return
        rows = min(each.rows for each in forms)
        if len(forms := [form for each in forms if (form := _with_rows(each, rows))]) <= len(feeders):
            return
        *guests, host = forms
        stores = [store for guest in guests for store in guest.stores]
        written = {store.buffer for store in stores}
        is_whole = len(stores) * host.rows == sum(buffer.numel for buffer in written)  # so no piece lies over another
        others = {each for buffer in written for each in self.readers[buffer] | self.writers[buffer]} - {*feeders}
        is_small = sum(len(each.values) for each in (host, *guests)) <= MAX_VALUES
        if not is_whole or not is_small or any(each < slot for each in others):
            return
        in_hand = {(store.buffer, store.offset): store.value for store in stores}

        def forward(old: Value, new: Value) -> Value:
            return in_hand.get((new.buffer, new.offset), new) if isinstance(new, Load) and not new.conditions else new

        rest = host.rewritten(Rewriter(replace=forward), host.outer, ())
        if written.isdisjoint(each for kernel in (rest, *guests) for each in kernel.reads):
            ops = tuple(dict.fromkeys(op for each in (*guests, host) for op in each.ops))
            self.forms[slot] = merged = replace(rest, stores=(*stores, *rest.stores), ops=ops)
            for each in (*feeders, slot):
                self.put(each, merged if each == slot else None)
