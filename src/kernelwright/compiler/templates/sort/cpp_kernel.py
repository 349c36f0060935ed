"""Prints a kernel that sorts. Each row's keys are sorted in a buffer, before the first sweep that reads them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kernelwright.compiler.codegen.base import generates
from kernelwright.compiler.codegen.cpp.generator import HEADERS, CppGenerator
from kernelwright.compiler.codegen.cpp.printer import CppPrinter
from kernelwright.compiler.codegen.cpp.schedule import Schedule
from kernelwright.compiler.ir.index import Axis
from kernelwright.compiler.ir.kernel import Kernel, Sweep
from kernelwright.compiler.ir.tiling import Sorting
from kernelwright.compiler.ir.values import ScanOp, Value, walk

HEADERS.add(__package__, "sort.h")


class SortPrinter(CppPrinter):
    def scans_in(self, sweep: Sweep) -> list[ScanOp]:
        return self.pending(sweep.roots)

    def pending(self, roots: Sequence[Value]) -> list[ScanOp]:
        """The scans that `roots` need and that no buffer holds, each after those that it needs."""
        needed = walk(roots, lambda value: value in self.known or value in self.kept)
        return [x for x in needed if isinstance(x, ScanOp) and x not in self.known and x not in self.kept]

    def sweep(self, sweep: Sweep, later: Sequence[Sweep]) -> None:
        for each in (scan for scan in self.scans_in(sweep) if scan.kind == "sort"):
            self.sort(each)
        super().sweep(sweep, later)

    def sort(self, value: ScanOp) -> None:
        axis, row = value.over, self.names.fresh("sorted")
        self.hoist(value.inputs, self.kernel.outer)
        self.line(f"SortedRow<{self.extent(axis)}> {row};")
        for scan in self.pending(value.inputs):
            self.start_scan(scan)
        with self.loop(axis):
            self.known.update({each: f"{kept}[{axis.name} / {self.lanes}]" for each, kept in self.kept.items()})
            self.line(f"{row}.put({axis.name}, {self.spread(value.inputs[0])});")
        self.line(f"{row}.sort();")
        self.kept[value] = row


@generates(Sorting, "cpp")
class CppSorts(CppGenerator):
    """Rows stay whole, and the lanes run along them."""

    printer = SortPrinter

    def vector_choices(self, kernel: Kernel) -> list[Axis]:
        return list(kernel.inner)

    def seeds(self, kernel: Kernel) -> list[Schedule]:
        return list(dict.fromkeys(replace(each, chunk=0) for each in super().seeds(kernel)))

    def _moves(self, kernel: Kernel, now: Schedule) -> Iterator[Schedule]:
        return (each for each in super()._moves(kernel, now) if each.rows == 1)
