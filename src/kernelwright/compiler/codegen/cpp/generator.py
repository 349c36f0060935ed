"""Generic C++ kernels: pointwise work, reductions and scans."""

from collections.abc import Sequence
from dataclasses import replace
from types import NoneType

from kernelwright.compiler.codegen.base import Rendered, generates
from kernelwright.compiler.codegen.cpp.printer import CppPrinter
from kernelwright.compiler.codegen.cpp.schedule import Schedule, Space
from kernelwright.compiler.codegen.cpp.transpose import TransposePrinter, transpose_axis
from kernelwright.compiler.codegen.snippets import Headers
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.ops import OPS

HEADERS = Headers(__package__, "vector.h", "memory.h", "maths.h")


def reserved_names() -> set[str]:
    return {*HEADERS.names, *OPS, "W"}


def rendered(printers: Sequence[CppPrinter], name: str, checks: bool) -> Rendered:
    """A function from each printer."""
    functions = []
    for at, printer in enumerate(printers):
        function = printer.function(name if at == len(printers) - 1 else f"{name}_partials{at or ''}")
        source = function.source if checks else function.source.replace("return failed;", "return 0;")
        needs = {f"lanes {printer.lanes}", *(f"{op}_{kind}" for op, kind in printer.calls)}
        functions.append(replace(function, source=source, needs=frozenset(needs)))
    return Rendered(tuple(functions))


@generates(NoneType, "cpp")
class CppGenerator(Space):
    printer = CppPrinter

    def render(self, kernel: Kernel, schedule: Schedule, name: str, checks: bool) -> Rendered:
        printers = []
        for phase, vector in self.lay_out(kernel, schedule):
            lanes = self.lanes_for(phase, vector)
            printer = TransposePrinter if not schedule.stream and transpose_axis(phase, vector, lanes) else self.printer
            printers.append(printer(phase, vector, schedule, lanes, self.threads, reserved_names()))
        return rendered(printers, name, checks)
