"""Prints a kernel that sums segments of uneven length. Lanes never lie along a run: most are too short to fill them."""

from collections import defaultdict
from collections.abc import Sequence

from kernelwright.compiler.codegen.base import generates
from kernelwright.compiler.codegen.cpp.generator import CppGenerator
from kernelwright.compiler.codegen.cpp.printer import LONG_SUM, CppPrinter
from kernelwright.compiler.codegen.cpp.schedule import Schedule
from kernelwright.compiler.ir.index import Axis
from kernelwright.compiler.ir.kernel import Kernel, Sweep
from kernelwright.compiler.ir.tiling import Segmented


class SegmentPrinter(CppPrinter):
    def __init__(
        self, kernel: Kernel, vector: Axis | None, schedule: Schedule, lanes: int, threads: int, reserved: set[str]
    ) -> None:
        vector = None if vector in kernel.inner else vector
        super().__init__(kernel, vector, schedule, lanes, threads, {*reserved, "end", "pause"})

    def sweep(self, sweep: Sweep, later: Sequence[Sweep]) -> None:
        entry, by_length = sweep.axes[0].name, defaultdict(list)
        for fold in sweep.folds:
            by_length[fold.inputs[0]].append(fold)
        self.hoist(sweep.roots, self.kernel.outer)
        for length, folds in by_length.items():
            end = f"across({self.text(length)}, maximum_of)" if self.is_vector(length) else self.text(length)
            sums = {fold: (self.names.fresh("run_sum"), self.names.fresh("recent")) for fold in folds}
            self.line("// Sum a run. Two levels keep the error of a long one small.")
            for fold, (total, _) in sums.items():
                self.line(f"{self.type_of(fold)} {total}{{}};")
            with self.block(f"for (long {entry} = 0, end = {end}; {entry} < end;) {{", "}"):
                for fold, (_, recent) in sums.items():
                    self.line(f"{self.type_of(fold)} {recent}{{}};")
                head = f"for (const long pause = minimum({entry} + {LONG_SUM}, end); {entry} < pause; ++{entry}) {{"
                with self.block(head, "}"):
                    for fold, (_, recent) in sums.items():
                        term = fold.inputs[1]  # which is masked for the sake of lanes with shorter runs
                        self.line(f"{recent} += {self.text(term if self.is_vector(length) else term.arguments[1])};")
                for total, recent in sums.values():
                    self.line(f"{total} += {recent};")
            self.known.update({fold: total for fold, (total, _) in sums.items()})


@generates(Segmented, "cpp")
class CppSegments(CppGenerator):
    printer = SegmentPrinter
