"""Prints a kernel as a C++ function: OpenMP loops over the outer axes, with a loop nest for each sweep."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Sequence

import torch

from kernelwright.compiler.codegen.base import Function
from kernelwright.compiler.codegen.cpp.expressions import SCALARS, STORED, Expressions, number, vector_type
from kernelwright.compiler.codegen.cpp.schedule import Schedule, is_strand
from kernelwright.compiler.codegen.printer import infix, spell
from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.index import Axis
from kernelwright.compiler.ir.kernel import Kernel, Store, Sweep
from kernelwright.compiler.ir.ops import HEAVY, OPS, REDUCTIONS
from kernelwright.compiler.ir.sizes import size_hint, varies
from kernelwright.compiler.ir.values import Checked, Op, ReduceOp, ScanOp, Value

LONG_SUM = 64
"""Additions into one lane beyond which rounding errors would outgrow PyTorch's."""
TASKS_PER_THREAD = 16


class CppPrinter(Expressions):
    def __init__(
        self, kernel: Kernel, vector: Axis | None, schedule: Schedule, lanes: int, threads: int, reserved: set[str]
    ) -> None:
        super().__init__(kernel, vector, {*reserved, "failed"})
        self.schedule, self.lanes, self.threads = schedule, lanes, threads
        self.carries: dict[ScanOp, str] = {}
        self.kept: dict[Value, str] = {}
        """Row buffers that an earlier sweep has filled."""

    def steps(self, axis: Axis) -> int:
        return -(-size_hint(axis.extent) // self.lanes) if axis == self.vector else size_hint(axis.extent)

    def lanes_last(self, axes: Sequence[Axis]) -> list[Axis]:
        return sorted(axes, key=lambda axis: axis == self.vector)

    @contextlib.contextmanager
    def loop(self, axis: Axis) -> Iterator[None]:
        name, step = axis.name, f"{axis.name} += {self.lanes}" if axis == self.vector else f"++{axis.name}"
        with self.block(f"for (long {name} = 0; {name} < {self.extent(axis)}; {step}) {{", "}"):
            outside = self.tail
            if axis == self.vector and axis.extent % self.lanes:
                self.tail = self.names.fresh("live")
                self.line(f"const Live {self.tail} = first_lanes({self.extent(axis)} - {name});")
            yield
            self.tail = outside

    def function(self, name: str) -> Function:
        kernel, loops = self.kernel, self.lanes_last(self.kernel.outer)
        fails = any(isinstance(value, Checked) for value in kernel.values)
        if fails:
            self.line("int failed = 0;")
        shared, tasks = 0, 1
        while not self.schedule.serial and shared < len(loops) and tasks < TASKS_PER_THREAD * self.threads:
            tasks, shared = tasks * self.steps(loops[shared]), shared + 1
        if tasks > 1 or (shared and kernel.symbols):
            clauses = f" collapse({shared})" * (shared > 1) + " reduction(| : failed)" * fails
            self.line(f"#pragma omp parallel for schedule(static){clauses}")
        roots = [store.value for store in kernel.stores]
        with contextlib.ExitStack() as nest:
            for depth, axis in enumerate(loops):
                if depth >= shared:
                    self.hoist(roots, loops[:depth])
                nest.enter_context(self.loop(axis))
            for at, sweep in enumerate(kernel.sweeps):
                self.sweep(sweep, kernel.sweeps[at + 1 :])
            self.stores([store for store in kernel.stores if not kernel.is_inner(store)])
        if self.schedule.stream:
            self.line("finish_streams();")
        self.line(f"return {'failed' if fails else 0};")
        return self.wrapped(name)

    def wrapped(self, name: str) -> Function:
        head = f'extern "C" int {name}({", ".join(map(self.parameter, self.buffers))}) {{'
        lines = self.lines
        if names := "|".join(each.name for each in self.buffers if isinstance(each, values.SizeArgument)):
            # Such sizes print as Python, and are long without a literal's suffix.
            lines = [re.sub(rf"(\)|\b(?:{names}))L\b", r"\1", re.sub(r"(?<=[\w)]) // ", " / ", each)) for each in lines]
        return Function(name, "\n".join([head, *lines, "}"]), tuple(self.buffers))

    def parameter(self, buffer: values.Buffer) -> str:
        if buffer.strides is None:
            return f"{SCALARS[buffer.dtype]} {self.parameters[buffer]}"
        qualifier = "" if self.kernel.overwrites else " __restrict"
        return (
            f"{'' if self.is_written(buffer) else 'const '}{STORED[buffer.dtype]}*{qualifier} {self.parameters[buffer]}"
        )

    def stores(self, stores: Sequence[Store]) -> None:
        """All values come first: a load may not follow a store to the same memory."""
        for store in stores:
            self.text(store.value, named=len(stores) > 1)
        for store in self.weave(stores):
            if self.is_vector(store.offset):
                self.store_vector(store, self.spread(store.value))
            else:
                text = self.text(store.value) + "[0]" * self.is_vector(store.value)
                guard = f"if ({self.first_lane_holds(store)}) " if store.conditions else ""
                target = f"{self.parameters[store.buffer]}[{self.index(store.offset)}]"
                self.line(f"{guard}{target} = {self.narrowed(text, store.buffer.dtype, False)};")

    def weave(self, stores: Sequence[Store]) -> list[Store]:
        """Prints as one those that fill each other's gaps, as the parts of complex numbers do. Gives the others."""
        left = {(store.buffer, store.offset): store for store in stores if is_strand(store, self.vector)}
        woven: set[Store] = set()
        for (buffer, offset), first in left.items():
            assert self.vector
            strands = [left.get((buffer, offset + gap)) for gap in range(offset.stride(self.vector) or 0)]
            if len(found := [each for each in strands if each]) == len(strands) and woven.isdisjoint(found):
                woven.update(found)
                place = infix(self.parameters[buffer], "+", self.index(first.offset))
                texts = ", ".join(self.spread(each.value) for each in found)
                self.line(f"weave({place}, {self.tail or 'every_lane'}, {texts});")
        return [store for store in stores if store not in woven]

    def store_vector(self, store: Store, text: str) -> None:
        assert self.vector
        live, text = self.live(store.conditions), self.narrowed(text, store.buffer.dtype, True)
        verb = "stream" if self.schedule.stream and store.offset.stride(self.vector) == 1 else "store"
        self.line(f"{self.access(verb, 'scatter', store, [text] + [live] * bool(live))};")

    def first_lane_holds(self, store: Store) -> str:
        return " && ".join(f"(unsigned long)({self.index(each.index)}) < {each.size}" for each in store.conditions)

    # Sweeps

    def sweep(self, sweep: Sweep, later: Sequence[Sweep]) -> None:
        loops = self.lanes_last(sweep.axes)
        self.hoist(sweep.roots, self.kernel.outer)
        self.line(f"// {self.summary(sweep)}")
        accumulators = {fold: self.accumulator(fold, loops) for fold in sweep.folds}
        scans = self.scans_in(sweep)
        for scan in scans:
            self.start_scan(scan)
        reused = {value: row for value, row in self.kept.items() if value.axes - set(self.kernel.outer) == set(loops)}
        fresh = {value: self.row_buffer(value, loops[0]) for value in self.worth_keeping(sweep, later)}
        with contextlib.ExitStack() as nest:
            for depth, axis in enumerate(loops):
                if depth:
                    self.hoist(sweep.roots, [*self.kernel.outer, *loops[:depth]])
                nest.enter_context(self.loop(axis))
            slot = f"[{loops[0].name} / {self.lanes}]"
            self.known.update({value: row + slot for value, row in reused.items()})
            for value, row in fresh.items():
                self.line(f"{row}{slot} = {self.text(value, named=True)};")
            for add, _ in accumulators.values():
                self.line(add())
            self.stores(sweep.stores)
            if self.schedule.prefetch and self.kernel.sweeps[1:2] == [sweep] and loops == [self.vector]:
                self.prefetch_next_row(loops[0])
        self.kept |= fresh
        for fold, (_, result) in accumulators.items():
            self.known[fold] = result
            self.bind(fold)

    def prefetch_next_row(self, along: Axis) -> None:
        kernel = self.kernel
        for load in kernel.loads if kernel.outer else ():
            step, streams = load.offset.stride(kernel.outer[-1]), 16 * load.buffer.nbytes > kernel.bytes_moved
            if (
                step
                and streams
                and load.offset.stride(along) == 1
                and load.axes <= {*kernel.outer, along}
                and not load.operands
            ):
                self.line(
                    f"__builtin_prefetch({self.parameters[load.buffer]} + {self.index(load.offset + step)}, 0, 2);"
                )

    def worth_keeping(self, sweep: Sweep, later: Sequence[Sweep]) -> list[Value]:
        if not self.schedule.keep or sweep.axes != (self.vector,) or varies(sweep.axes[0].extent):
            return []
        here = set(values.walk(sweep.roots, lambda value: value in self.known or value in self.kept))

        def is_costly(value: Value) -> bool:
            costly = isinstance(value, Op) and OPS[value.op].cost >= HEAVY
            return costly and value in here and self.is_vector(value)

        roots = [root for each in later if each.axes == sweep.axes for root in each.roots]
        again = values.walk(roots, lambda value: is_costly(value) or isinstance(value, ReduceOp))
        return [value for value in again if is_costly(value) and value not in self.kept][:4]

    def row_buffer(self, value: Value, axis: Axis) -> str:
        name = self.names.fresh(f"kept_{self.noun(value)}")
        self.line(f"{vector_type(value.dtype)} {name}[{self.steps(axis)}];")
        return name

    def term(self, value: Value, fill: values.Literal, across_lanes: bool) -> str:
        """The value as a vector. Where lanes will be joined, those past the end hold `fill`."""
        text = self.spread(value)
        return f"where(is_live({self.tail}), {text}, {self.spread(fill)})" if self.tail and across_lanes else text

    def is_centre(self, fold: ReduceOp) -> bool:
        """Whether its mean is subtracted. A norm then magnifies its error, most of all on a row of equal values."""
        taken_off = (each.operands[1] for each in self.kernel.values if isinstance(each, Op) and each.op == "sub")
        return any(isinstance(each, Op) and each.op in ("div", "mul") and fold in each.operands for each in taken_off)

    def may_be_long(self, loops: Sequence[Axis]) -> bool:
        return varies(*(axis.extent for axis in loops)) or math.prod(map(self.steps, loops)) > LONG_SUM

    def accumulator(self, fold: ReduceOp, loops: Sequence[Axis]) -> tuple[Callable[[], str], str]:
        """Declares a fold's state. Gives what prints its update, and the text of its result."""
        name, reduction = self.names.fresh(f"lane_{fold.kind}"), REDUCTIONS[fold.kind]
        across_lanes, fills = self.vector in fold.over, values.fills(fold)
        types, start = [vector_type(each.dtype) for each in fold.inputs], [self.spread(fill) for fill in fills]
        first_lane = "" if self.is_vector(fold) else "[0]"

        def terms() -> list[str]:
            return [self.term(each, fill, across_lanes) for each, fill in zip(fold.inputs, fills, strict=True)]

        if reduction.positional:
            self.line(f"Winner<{str(fold.kind == 'argmax').lower()}, {', '.join(types)}> {name}{{{', '.join(start)}}};")
            result = f"{name}.overall()" if across_lanes else f"{name}.at{first_lane}"
        elif fold.kind == "sum" and fold.dtype.is_floating_point and self.may_be_long(loops):
            self.line(f"LongSum<{types[0]}{f', FourSums<{types[0]}>' * self.is_centre(fold)}> {name};")
            total, scalar = f"{name}.total()", SCALARS[fold.dtype]
            result = f"{scalar}(across({total}, add_of))" if across_lanes else f"cast<{scalar}>({total}){first_lane}"
        elif fold.kind == "sum" and math.prod(map(self.steps, loops)) > 8 and self.is_centre(fold):
            self.line(f"FourSums<{types[0]}> {name};")
            result = f"across({types[0]}({name}), add_of)" if across_lanes else f"{types[0]}({name}){first_lane}"
            return lambda: f"{name} += {terms()[0]};", result
        else:
            self.line(f"{types[0]} {name} = {start[0]};")
            result = f"across({name}, {reduction.combine}_of)" if across_lanes else f"({name}){first_lane}"
            return lambda: f"{name} = {spell(OPS[reduction.combine].cpp, [name, *terms()])};", result
        return lambda: f"{name}.add({', '.join(terms())});", result

    @staticmethod
    def carry_type(scan: ScanOp) -> torch.dtype:
        """Floats are carried in double, as PyTorch carries them."""
        return torch.float64 if scan.dtype.is_floating_point else scan.dtype

    def start_scan(self, scan: ScanOp) -> None:
        self.carries[scan] = self.names.fresh("carry")
        identity = values.identity(scan.kind, self.carry_type(scan))
        if self.is_vector(scan) and scan.over != self.vector:
            self.line(f"{vector_type(identity.dtype)} {self.carries[scan]} = {self.spread(identity)};")
        else:
            self.line(f"{SCALARS[identity.dtype]} {self.carries[scan]} = {number(identity)};")

    def spell(self, value: Value) -> str:
        if not isinstance(value, ScanOp):
            return super().spell(value)
        carry, join = self.carries[value], REDUCTIONS[value.kind].combine
        narrow, wide = SCALARS[value.dtype], SCALARS[self.carry_type(value)]

        def joined(*operands: str) -> str:
            return spell(OPS[join].cpp, operands)

        if value.over != self.vector:
            is_vector, term = self.is_vector(value), self.text(value.inputs[0])
            self.line(f"{carry} = {joined(carry, f'cast<{wide}>({term})' if is_vector else f'{wide}({term})')};")
            text = f"cast<{narrow}>({carry})" if is_vector else f"{narrow}({carry})"
        else:
            # Within a vector, a product needs double's range; a sum does not.
            inner = values.identity(value.kind, self.carry_type(value) if value.kind == "prod" else value.dtype)
            term = self.term(value.inputs[0], values.identity(value.kind, value.dtype), True)
            term = term if inner.dtype == value.dtype else f"cast<{wide}>({term})"
            local = self.names.fresh("in_vector")
            self.line(f"const {vector_type(inner.dtype)} {local} = prefix({term}, {self.spread(inner)}, {join}_of);")
            text = f"cast<{narrow}>({joined(local, f'splat<{SCALARS[inner.dtype]}>({carry})')})"
        self.declare(name := self.names.fresh(self.noun(value)), value, text)
        if value.over == self.vector:
            self.line(f"{carry} = {joined(carry, f'{wide}({local}[{self.lanes - 1}])')};")
        return name
