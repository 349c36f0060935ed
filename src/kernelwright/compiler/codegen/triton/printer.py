"""Prints a kernel as a Triton function, with one tile dimension for each tiled axis and one for the sweep."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch

from kernelwright.compiler.codegen.base import Function, next_power_of_two
from kernelwright.compiler.codegen.layout import constant
from kernelwright.compiler.codegen.printer import Printer, atomic, has_sharp_quotient, infix, linear_text, spell
from kernelwright.compiler.codegen.row_split import EACH_PART
from kernelwright.compiler.codegen.triton.schedule import Layout, Schedule
from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.dtypes import NARROW_INTEGERS, compute_type, short_name
from kernelwright.compiler.ir.index import Atom, Axis, Capped, Digit, Expr, Within, atom_bounds, reach
from kernelwright.compiler.ir.kernel import Kernel, Store, Sweep
from kernelwright.compiler.ir.ops import OPS, REDUCTIONS
from kernelwright.compiler.ir.sizes import at_most, size_hint, varies
from kernelwright.compiler.ir.values import (
    Argument,
    Buffer,
    Checked,
    Convert,
    Index,
    Inside,
    Literal,
    Load,
    Op,
    ReduceOp,
    ScanOp,
    SizeArgument,
    Value,
)

INT32_LIMIT = 2**31 - 2**17  # leaves room for the masked end of a tile
RESERVED = "tl triton libdevice program start maximum minimum multiply keep_larger keep_smaller arrived_ptr torch"
RESERVED += (
    " binade round_tf32 weak_lines weak_pairs is_tiny halves high_and_low divide from_e4m3 to_e4m3 raised as_record"
)
RESERVED += " bisected key_at"
COMBINERS = {"prod": "multiply", "max": "maximum", "min": "minimum", "argmax": "keep_larger", "argmin": "keep_smaller"}


def type_name(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else f"tl.{short_name(dtype)}"


def _number(value: Literal) -> str:
    if isinstance(value.number, float) and not math.isfinite(value.number):
        return f'float("{value.number}")'
    return repr(values.shortest(value) if value.dtype.is_floating_point else value.number)


def _types_itself(value: Value) -> bool:
    """Whether Triton gives this literal the right type when it is written bare."""
    assert isinstance(value, Literal)
    if values.is_negative_zero(value):
        return False
    size = abs(value.number)
    return (value.dtype == torch.int32 and size < 2**31) or (value.dtype == torch.float32 and not 0 < size < 2**-126)


def _from_zero(total: ReduceOp | ScanOp) -> str:
    """PyTorch's sums start from 0, so none is -0."""
    return " + 0.0" * (total.kind == "sum" and total.dtype.is_floating_point)


def _records(stores: Sequence[Store]) -> Iterator[list[Store]]:
    """Runs of plain stores to adjacent addresses, whose length is a power of two. Any other store comes alone."""
    plain = {(x.buffer, x.offset): x for x in stores if type(x) is Store and not x.conditions and x.offset.terms}
    taken: set[int] = set()
    for store in (each for each in stores if id(each) not in taken):
        record = [store]
        for size in (16, 8, 4, 2) if store.value.dtype != torch.bool and not varies(*store.offset.sizes()) else ():
            start = store.offset - store.offset.constant % size
            fields = [each for at in range(size) if (each := plain.get((store.buffer, start + at)))]
            is_aligned = all(factor % size == 0 for _, factor in start.terms)
            if is_aligned and len(fields) == size and any(each is store for each in fields):
                record = fields
                break
        taken.update(map(id, record))
        yield record


class TritonPrinter(Printer):
    size_type = torch.int32
    more_parameters: Sequence[str] = ()
    """Of the kernel, after its buffers."""

    def __init__(self, kernels: Sequence[Kernel], layout: Layout, schedule: Schedule, checks: bool) -> None:
        super().__init__(kernels, RESERVED.split())
        self.schedule, self.checks = schedule, checks
        self.blocks = dict(layout.blocks)
        tiled: list[Axis | None] = list(layout.blocks)
        sweeps: list[Axis | None] = [None] * bool(kernels[0].inner)
        self.dims = (sweeps + tiled if layout.by_columns else tiled + sweeps)[:: -1 if layout.strided else 1]
        """What each dimension of a tile runs along; None is the sweep."""
        self.masks: dict[Axis, str] = {}
        self.opened: set[Axis] = set()
        self.carries: dict[ScanOp, str] = {}
        self.final_pass = True
        self.volatile: set[Buffer] = set()
        self.asserts = False
        self.exact_division = has_sharp_quotient(self.kernel)

    # Axes

    def programs(self) -> int:
        return math.prod(-(-axis.extent // self.blocks.get(axis, 1)) for axis in self.kernel.outer)

    @staticmethod
    def block_size(axis: Axis | None, size: int) -> str:
        return constant(f"block_{axis.name}" if axis else "block", size)

    def arange(self, size: int, along: Axis | None) -> str:
        spread = ", ".join(":" if dim == along else "None" for dim in self.dims)
        return f"tl.arange(0, {self.block_size(along, size)})" + (f"[{spread}]" if len(self.dims) > 1 else "")

    def define(self, axis: Axis, text: str, block: int) -> None:
        self.line(f"{axis.name} = {text}")
        if axis.extent % block:
            if axis not in self.masks:
                self.masks[axis] = self.names.fresh(f"{axis.name}_ok")
            self.line(f"{self.masks[axis]} = {axis.name} < {self.extent(axis)}")

    def open_outer(self) -> None:
        counts = [-(-axis.extent // self.blocks.get(axis, 1)) for axis in self.kernel.outer]
        for at, (axis, count) in enumerate(zip(self.kernel.outer, counts, strict=True)):
            block, later = self.blocks.get(axis, 1), math.prod(counts[at + 1 :])
            text = "program" if later == 1 else f"program // {later}"
            text = text if later * count == self.programs() else f"{text} % {count}"
            text = f"{atomic(text)}.to(tl.int64)" if size_hint(axis.extent) > INT32_LIMIT else text
            if block > 1:
                text = f"{text} * {self.block_size(axis, block)} + " * (count != 1) + self.arange(block, axis)
            self.define(axis, text, block)

    def sweep_block(self, axis: Axis) -> int:
        whole = next_power_of_two(axis.extent)
        return whole if axis.name == EACH_PART else min(whole, self.schedule.sweep)

    def fits_in_a_tile(self, axis: Axis) -> bool:
        return at_most(axis.extent, self.sweep_block(axis))

    def open_whole(self, axis: Axis) -> None:
        if axis not in self.opened:
            self.opened.add(axis)
            self.define(axis, self.arange(self.sweep_block(axis), None), self.sweep_block(axis))

    # Indices

    def index(self, index: Expr) -> str:
        if reach(index) < INT32_LIMIT:
            return linear_text(index, self.atom, self.stride)
        # The first term, and any that is too large by itself, takes the sum to 64 bits.
        large = {a for a, f in index.terms if abs(size_hint(f * atom_bounds(a)[1])) >= INT32_LIMIT} | {
            a for a, _ in index.terms[:1]
        }
        return linear_text(index, lambda a: f"{atomic(self.atom(a))}.to(tl.int64)" if a in large else self.atom(a))

    def atom(self, atom: Atom) -> str:
        if isinstance(atom, Axis):
            return atom.name
        if isinstance(atom, Capped):
            return f"tl.minimum({self.index(atom.inner)}, {atom.cap})"
        if isinstance(atom, Digit):
            text = (
                self.index(atom.inner) if atom.divisor == 1 else infix(self.index(atom.inner), "//", str(atom.divisor))
            )
            return infix(text, "%", str(atom.modulus)) if atom.modulus else text
        assert isinstance(atom.value, Value)
        return self.text(atom.value)

    def tests(self, conditions: Iterable[Within]) -> list[str]:
        tests = []
        for each in conditions:
            moved = self.index(each.index - each.index.constant)
            tests += [f"{moved} >= {-each.index.constant}"] * each.may_be_under
            tests += [f"{moved} < {each.size - each.index.constant}"] * each.may_be_over
        return tests

    def mask(self, axes: Iterable[Axis], conditions: Iterable[Within] = ()) -> str:
        tests = [self.masks[axis] for axis in sorted(axes) if axis in self.masks] + self.tests(conditions)
        return " & ".join(map(atomic, tests)) if len(tests) > 1 else "".join(tests)

    def address(self, access: Load | Store, axes: frozenset[Axis]) -> str:
        """A pointer that is spread along all of `axes`, as its mask is."""
        text = self.parameters[access.buffer]
        if access.offset.terms or access.offset.constant:
            text = infix(text, "+", self.index(access.offset))
        tiled = (axis for axis in sorted(axes - access.offset.axes) if axis in self.blocks or axis in self.kernel.inner)
        return text + "".join(f" + 0 * {axis.name}" for axis in tiled)

    # Values

    def declare(self, name: str, value: Value, text: str) -> None:
        self.line(f"{name} = {text}")

    def bare(self, value: Value) -> str:
        return _number(value) if isinstance(value, Literal) and _types_itself(value) else self.text(value)

    def spell(self, value: Value) -> str:
        match value:
            case Literal() if values.is_negative_zero(value):  # Triton drops the sign of the literal
                return f"tl.full([], 0, {type_name(value.dtype)}) * -1"
            case Literal():
                return f"tl.full([], {_number(value)}, {type_name(value.dtype)})"
            case Argument():
                return f"tl.full([], {self.parameters[value.buffer]}, {type_name(value.buffer.dtype)})" + (
                    f".to({type_name(value.dtype)})" if value.dtype != value.buffer.dtype else ""
                )
            case Index():
                return f"{atomic(self.index(value.index))}.to({type_name(value.dtype)})"
            case Inside():
                return self.mask((), value.conditions)
            case Load():
                return self.load(value)
            case Op():
                return self.op(value)
            case Convert():
                steps = [torch.int32] * (value.storage in NARROW_INTEGERS) + [value.storage, value.dtype]
                steps = [dtype for at, dtype in enumerate(steps) if dtype != [value.inputs[0].dtype, *steps][at]]
                return atomic(self.text(value.inputs[0])) + "".join(f".to({type_name(dtype)})" for dtype in steps)
            case Checked():
                return self.checked(value)
            case ScanOp():
                return self.scan(value)
        raise AssertionError(f"{type(value).__name__} is used before its sweep")

    def op(self, value: Op) -> str:
        template, dtype = OPS[value.op].triton, value.inputs[-1].dtype
        if value.op == "div" and self.exact_division and dtype == torch.float32:
            is_shared = frozenset() < value.inputs[1].axes < value.inputs[0].axes
            template = "divide({0}, {1})" if is_shared else "tl.div_rn({0}, {1})"
        elif value.op == "pow" and dtype == torch.float32 and not isinstance(value.inputs[1], Literal):
            return f"raised({', '.join(map(self.text, value.inputs))})"
        elif value.op == "sqrt" and dtype == torch.float64:
            template = "libdevice.sqrt({0})"
        elif value.op == "mul" and isinstance(value.inputs[1], Literal) and value.inputs[1].number == -1:
            return infix(self.text(value.inputs[0]), "*", "-1")
        operands = value.inputs[value.op == "where" :]
        may_be_bare = not all(isinstance(each, Literal) for each in operands) and not template.startswith("libdevice")
        return spell(template, [self.bare(each) if may_be_bare else self.text(each) for each in value.inputs])

    def load(self, load: Load) -> str:
        arguments = [self.address(load, load.axes)]
        if mask := self.mask(load.axes, load.conditions):
            arguments += [f"mask={mask}", f"other={self.bare(load.fill) if load.fill.number else 0}"]
        streams = load.axes.issuperset(self.kernel.outer) and not load.axes.isdisjoint(self.kernel.inner or load.axes)
        if load.buffer in self.volatile:
            arguments.append("volatile=True")
        elif self.schedule.evict and streams:
            arguments.append(f'eviction_policy="evict_{"first" if self.final_pass else "last"}"')
        widen = f".to({type_name(load.dtype)})" if compute_type(load.buffer.dtype) != load.buffer.dtype else ""
        return f"tl.load({', '.join(arguments)}){widen}"

    def checked(self, value: Checked) -> str:
        position = self.text(value.inputs[0], named=True)
        if self.checks:
            self.asserts = True
            test = f"({position} >= 0) & ({position} < {value.extent})"
            mask = self.mask(value.axes)
            self.line(f'tl.device_assert({f"({test}) | ~{atomic(mask)}" if mask else test}, "index out of range")')
        return f"tl.minimum(tl.maximum({position}, 0), {value.extent - 1})"

    def store_axes(self, store: Store) -> frozenset[Axis]:
        return store.offset.axes.union(*(each.index.axes for each in store.conditions))

    def store(self, store: Store) -> None:
        text, axes = self.text(store.value), self.store_axes(store)
        mask = self.mask(axes, store.conditions)
        evict = ', eviction_policy="evict_first"' if self.schedule.evict and self.kernel.is_inner(store) else ""
        self.line(f"tl.store({self.address(store, axes)}, {text}{f', mask={mask}' if mask else ''}{evict})")

    # Sweeps

    def tile(self, fill: Literal, sweep: int) -> str:
        shape = [self.blocks[dim] if dim else sweep for dim in self.dims]
        return f"tl.full({shape}, {_number(fill)}, {type_name(fill.dtype)})"

    def lanes(self, value: Value, axis: Axis, fill: Literal) -> str:
        """The value along all of the sweep's tile, with `fill` past the end of the row."""
        if axis in self.masks:
            return f"tl.where({self.masks[axis]}, {self.text(value)}, {self.bare(fill)})"
        text = self.text(value)
        return text if axis in value.axes else f"tl.where({axis.name} >= 0, {text}, {self.bare(fill)})"

    def collapse(self, kind: str, tiles: Sequence[str], is_whole: bool = False) -> str:
        where = f"{self.dims.index(None)}", ", keep_dims=True" * (len(self.dims) > 1)
        if kind == "sum" or (is_whole and kind in ("max", "min")):  # which have no NaN to pass on
            return f"tl.{kind}({tiles[0]}, {''.join(where)})"
        if REDUCTIONS[kind].positional:
            return f"tl.reduce(tl.broadcast({', '.join(tiles)}), {where[0]}, {COMBINERS[kind]}{where[1]})[1]"
        return f"tl.reduce({tiles[0]}, {where[0]}, {COMBINERS[kind]}{where[1]})"

    def scan(self, value: ScanOp) -> str:
        terms = self.lanes(value.inputs[0], value.over, values.identity(value.kind, value.dtype))
        text = f"tl.cum{value.kind}({terms}, {self.dims.index(None)})"
        if value.kind in ("max", "min"):
            text = f"tl.associative_scan({terms}, {self.dims.index(None)}, {COMBINERS[value.kind]})"
        if value not in self.carries:
            return text + _from_zero(value)
        name, carry = self.names.fresh(self.noun(value)), self.carries[value]
        self.line(f"{name} = {spell(OPS[REDUCTIONS[value.kind].combine].triton, [carry, text])}")
        last = f"tl.where({value.over.name} == start + {self.sweep_block(value.over) - 1}, {name}, 0)"
        self.line(f"{carry} = {self.collapse('sum', [last])}")
        return name

    def terms(self, fold: ReduceOp, axis: Axis) -> list[str]:
        return [self.lanes(each, axis, fill) for each, fill in zip(fold.inputs, values.fills(fold), strict=True)]

    def sweep(self, sweep: Sweep) -> None:
        (axis,) = sweep.axes
        folds = [fold for fold in sweep.folds if fold not in self.known]
        if not folds and not sweep.stores:
            return
        self.line(f"# {self.summary(sweep)}")
        if not self.fits_in_a_tile(axis):
            tiles = self.loop(sweep, axis)
        else:
            self.open_whole(axis)
            tiles = {fold: self.terms(fold, axis) for fold in folds}
            self.stores(sweep.stores)
        for fold, tile in tiles.items():
            self.known[fold] = self.collapse(fold.kind, tile, not fold.dtype.is_floating_point)
            self.known[fold] += _from_zero(fold) * (self.fits_in_a_tile(axis) and axis not in self.masks)
            self.bind(fold)

    def loop(self, sweep: Sweep, axis: Axis) -> dict[ReduceOp, list[str]]:
        block = self.sweep_block(axis)
        self.hoist(sweep.roots, self.kernel.outer)
        tiles = {}
        for fold in sweep.folds:
            tiles[fold] = [
                self.names.fresh(name) for name in (f"lane_{fold.kind}", "lane_position")[: len(fold.inputs)]
            ]
            for name, fill in zip(tiles[fold], values.fills(fold), strict=True):
                self.line(f"{name} = {self.tile(fill, block)}")
        for scan in self.scans_in(sweep):
            self.carries[scan] = self.names.fresh("carry")
            fill = values.identity(scan.kind, scan.dtype)
            self.line(f"{self.carries[scan]} = {self.tile(fill, 1) if len(self.dims) > 1 else self.text(fill)}")
        with self.block(f"for start in range(0, {self.extent(axis)}, {self.block_size(None, block)}):"):
            self.define(axis, f"start + {self.arange(block, None)}", block)
            for fold, names in tiles.items():
                reduction, operands = REDUCTIONS[fold.kind], [*names, *self.terms(fold, axis)]
                update = f"{COMBINERS[fold.kind]}({', '.join(operands)})" if reduction.positional else ""
                self.line(f"{', '.join(names)} = {update or spell(OPS[reduction.combine].triton, operands)}")
            self.stores(sweep.stores)
        return tiles

    def stores(self, stores: Sequence[Store]) -> None:
        """All values come first: a load may not follow a store to the same memory."""
        for store in stores:
            self.text(store.value, named=len(stores) > 1)
        for record in _records(stores):
            self.store(record[0]) if len(record) == 1 else self.store_record(record)

    def store_record(self, fields: Sequence[Store]) -> None:
        """Neighbours in memory go as one store, which fills whole sectors."""

        def joined(texts: list[str]) -> str:
            return f"tl.join({joined(texts[::2])}, {joined(texts[1::2])})" if texts[1:] else texts[0]

        axes = self.store_axes(fields[0])
        record = joined([self.text(each.value) for each in fields])
        record = f"as_record({record}, {len(fields).bit_length() - 1})" if fields[2:] else record
        place = f"tl.expand_dims({self.address(fields[0], axes)}, -1) + tl.arange(0, {len(fields)})"
        mask = f", mask=tl.expand_dims({mask}, -1)" if (mask := self.mask(axes)) else ""
        self.line(f"tl.store({place}, {record}{mask})")

    def body(self, is_last: bool = True) -> None:
        kernel = self.kernel
        for sweep in kernel.sweeps:
            stays = self.fits_in_a_tile(sweep.axes[0])
            self.final_pass = is_last and (stays or sweep is kernel.sweeps[-1])
            self.sweep(sweep)
        self.stores([store for store in kernel.stores if not kernel.is_inner(store)])

    # Functions

    def single(self, name: str, is_last: bool) -> Function:
        if self.kernel.outer:
            self.line("program = tl.program_id(0)")
        self.open_outer()
        self.body(is_last)
        return self.function(name, self.programs())

    def chained(self, name: str, second: Kernel, arrived: Buffer) -> Function:
        """Both phases of a split row in one launch, so that the second finds its data on the chip.

        Each program counts itself in when its partial results are stored. With a lag, it then finishes a part
        that is `lag` programs back, so it waits only for programs that started before it, and reads from the
        cache. With none, it waits for the rest of its own row and keeps its part in registers. The launch is
        cooperative, so the blocks all run at once, and each takes many programs in turn.
        """
        lag, programs, parts = self.schedule.lag or 0, self.programs(), self.kernel.outer[-1].extent
        self.buffers.append(arrived)
        self.parameters[arrived] = "arrived_ptr"
        self.volatile = set(self.kernel.writes)
        counter = f"arrived_ptr + program // {parts}"

        def first_phase() -> None:
            self.open_outer()
            self.body(is_last=not lag)
            self.line("tl.debug_barrier()")
            self.line(f'tl.atomic_add({counter}, 1, sem="release")')
            self.begin(second)

        def second_phase() -> None:
            self.final_pass = True
            for load in (each for each in second.loads if second.inner[-1] in each.axes and not each.operands):
                self.open_whole(second.inner[-1])
                self.text(load)
            self.line("# Wait until every part of the row has stored its partial results.")
            self.line(f'while tl.atomic_add({counter}, 0, sem="acquire") < {parts}:')
            self.line("    pass")
            self.body()

        self.names.taken.add("turn")
        with self.block(f"for turn in range(tl.program_id(0), {programs + lag}, tl.num_programs(0)):"):
            self.line("program = turn")
            if lag:
                with self.block(f"if program < {programs}:"):
                    first_phase()
                self.opened.clear()
                self.line(f"program -= {lag}")
                with self.block("if program >= 0:"):
                    self.open_outer()
                    second_phase()
            else:
                first_phase()
                second_phase()
        return self.function(name, programs + lag, f", together={parts}" * (not lag) + ", launch_cooperative_grid=True")

    def function(self, name: str, programs: int, options: str = "") -> Function:
        self.buffers.sort(key=lambda buffer: isinstance(buffer, SizeArgument))
        numbers = [buffer for buffer in self.buffers if buffer.strides is None]
        typed = (self.parameters[b] + f": {type_name(b.dtype)}" * (b in numbers) for b in self.buffers)
        generic = [self.parameters[buffer] for buffer in (self.buffers if self.schedule.narrow else numbers)]
        jit = f"(do_not_specialize={generic})" if generic else ""
        options += ", debug=True, sanitize_overflow=False" * self.asserts
        sizes = ", ".join(each.name for each in self.buffers if isinstance(each, SizeArgument))
        grid = f"lambda {sizes}: {programs}" if varies(programs) else programs
        head = [
            f"@_Launch(programs={grid}, num_warps={self.schedule.warps}{options})",
            f"@triton.jit{jit}",
            f"def {name}({', '.join([*typed, *self.more_parameters])}):",
        ]
        return Function(name, "\n".join(head + self.lines), tuple(self.buffers))
