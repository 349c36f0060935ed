"""Prints a scatter. Each address belongs to one thread, which takes its values in order, so no atomics are needed."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

from kernelwright.compiler.codegen.base import Function, Rendered, generates
from kernelwright.compiler.codegen.cpp.generator import HEADERS, rendered, reserved_names
from kernelwright.compiler.codegen.cpp.printer import CppPrinter
from kernelwright.compiler.codegen.cpp.schedule import PARALLEL_WORK, Schedule, Space
from kernelwright.compiler.codegen.printer import atomic, spell
from kernelwright.compiler.ir import axes
from kernelwright.compiler.ir.index import Axis, Expr, Lookup, expr
from kernelwright.compiler.ir.kernel import Kernel, ScatterStore
from kernelwright.compiler.ir.ops import OPS
from kernelwright.compiler.ir.sizes import guessing, size_hint, varies
from kernelwright.compiler.ir.tiling import Scattering

HEADERS.add(__package__, "scatter.h")
LEAST_OWNED_ROW = 16


@dataclass(frozen=True)
class Sharing:
    """By default the threads share out the axes along which no address repeats."""

    vector: int = 0
    serial: bool = False
    by_owner: bool = False
    """Each thread reads all positions, and does the rows whose position it owns."""


def in_order(kernel: Kernel) -> list[Axis]:
    """The dimensions of its values."""
    return sorted((*kernel.outer, *kernel.inner), key=lambda axis: int(axis.name[1:]))


def _positions(kernel: Kernel) -> Expr:
    """Equal wherever two addresses are."""
    looked_up = dict.fromkeys(atom for atom in kernel.stores[0].offset.atoms() if isinstance(atom, Lookup))
    return sum(map(expr, looked_up), Expr())


class ScatterPrinter(CppPrinter):
    by_owner = False

    def function(self, name: str) -> Function:
        kernel, store = self.kernel, self.kernel.scatter
        assert store
        self.buffers.remove(store.over)
        self.uses.update(store.roots[1:])
        loops, shared = self.lanes_last(in_order(kernel)), list[Axis]()
        if not self.schedule.serial and not self.by_owner:
            shared = [axis for axis in loops if axis in kernel.outer and axis != self.vector] or [*kernel.outer]
            loops = shared + [axis for axis in loops if axis not in shared]
        self.line("int failed = 0;")
        if shared or self.by_owner:
            collapse = f" collapse({len(shared)})" * (len(shared) > 1)
            self.line(f"#pragma omp parallel for schedule(static){collapse} reduction(| : failed)")
        with contextlib.ExitStack() as nest:
            if self.by_owner:
                nest.enter_context(self.block(f"for (long owner = 0; owner < {self.threads}; ++owner) {{", "}"))
            for depth, axis in enumerate(loops):
                if self.by_owner and axis == self.vector:
                    self.hoist([store.when], loops[:depth])
                    self.line(f"if ({atomic(self.index(_positions(kernel)))} % {self.threads} != owner) continue;")
                if depth >= len(shared):
                    self.hoist(store.roots, loops[:depth])
                nest.enter_context(self.loop(axis))
            self.write(store)
        self.line("return failed;")
        return self.wrapped(name)

    def write(self, store: ScatterStore) -> None:
        pointer, dtype, when = self.parameters[store.buffer], store.buffer.dtype, self.text(store.when)
        if not self.vector:
            place, text = f"{pointer}[{self.index(store.offset)}]", self.narrowed(self.text(store.value), dtype, False)
            self.line(f"if ({when}) {place} = {f'{store.combine}_of({place}, {text})' if store.combine else text};")
            return
        text, live = self.narrowed(self.spread(store.value), dtype, True), self.tail or "every_lane"
        guard = "" if self.is_vector(store.when) else f"if ({when}) "
        live = live if guard else f"{live} & live_if({when})"
        if (step := store.offset.stride(self.vector)) and not varies(step):
            if store.combine:
                text = spell(OPS[store.combine].cpp, [self.access("load", "gather", store, [live]), text])
            self.line(f"{guard}{self.access('store', 'scatter', store, [text, live])};")
            return
        kind = self.lane_type(store.offset)
        offsets = f"splat<{kind}>({self.index(store.offset)})" if step == 0 else self.indices(store.offset, kind)
        verb, join = ("combine_at", f", {store.combine}_of") if store.combine else ("scatter", "")
        self.line(f"{guard}{verb}({pointer}, {offsets}, {text}, {live}{join});")


@generates(Scattering, "cpp")
class CppScatters(Space):
    @guessing()
    def vector_choices(self, kernel: Kernel) -> list[Axis]:
        """Of the axes along which addresses may repeat, only the last, so that their order stays."""

        def merit(axis: Axis) -> float:
            filled = axis.extent / (math.ceil(axis.extent / self.lanes) * self.lanes)
            return (axes.contiguity(kernel, axis) + 1e-9) * filled

        return sorted((*kernel.inner[-1:], *kernel.outer[::-1]), key=merit, reverse=True)[:2]

    def sharings(self, kernel: Kernel, at: int) -> Iterator[Sharing]:
        """The likeliest to win first."""
        vector = next(iter(self.vector_choices(kernel)[at:]), None)
        work = size_hint(kernel.rows * kernel.row_length) * len(kernel.values)
        if vector and self.threads > 1 and work >= PARALLEL_WORK:
            tasks = math.prod(size_hint(axis.extent) for axis in kernel.outer if axis != vector)
            if tasks >= self.threads:
                yield Sharing(at)
            is_row = vector not in _positions(kernel).axes and size_hint(vector.extent) >= LEAST_OWNED_ROW
            if is_row and kernel.inner and vector in kernel.outer:
                yield Sharing(at, by_owner=True)
            if tasks < self.threads and size_hint(kernel.rows) > (1 if tasks > 1 else 2 * self.lanes):
                yield Sharing(at)
        yield Sharing(at, serial=True)

    def seeds(self, kernel: Kernel) -> list[Sharing]:  # type: ignore[override]
        return list(self.sharings(kernel, 0))

    def neighbours(self, kernel: Kernel, now: Sharing) -> list[Sharing]:  # type: ignore[override]
        choices = range(len(self.vector_choices(kernel)))
        return [each for at in choices for each in self.sharings(kernel, at) if each != now]

    def adapted(self, kernel: Kernel, wanted: Sharing) -> Sharing:  # type: ignore[override]
        default = self.seeds(kernel)[0]
        return wanted if wanted in self.neighbours(kernel, default) else default

    def render(self, kernel: Kernel, schedule: Sharing, name: str, checks: bool) -> Rendered:
        vector = next(iter(self.vector_choices(kernel)[schedule.vector :]), None)
        plain, names = Schedule(serial=schedule.serial), {*reserved_names(), "owner"}
        printer = ScatterPrinter(kernel, vector, plain, self.lanes_for(kernel, vector), self.threads, names)
        printer.by_owner = schedule.by_owner
        return rendered([printer], name, checks)
