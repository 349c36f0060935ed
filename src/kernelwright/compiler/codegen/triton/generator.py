"""Generic Triton kernels: pointwise work, reductions and scans."""

from types import NoneType

import torch

from kernelwright.compiler.codegen.base import Rendered, generates
from kernelwright.compiler.codegen.triton.printer import TritonPrinter
from kernelwright.compiler.codegen.triton.schedule import Schedule, Space, lay_out
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.values import Buffer


@generates(NoneType, "triton")
class TritonGenerator(Space):
    printer = TritonPrinter

    def printed(self, kernel: Kernel, schedule: Schedule, checks: bool) -> TritonPrinter:
        """With the work of the program whose number is `program`, for a schedule that leaves rows whole."""
        layout = lay_out(kernel, schedule)
        printer = self.printer(layout.phases, layout, schedule, checks)
        printer.open_outer()
        printer.body()
        return printer

    def render(self, kernel: Kernel, schedule: Schedule, name: str, checks: bool) -> Rendered:
        layout = lay_out(kernel, schedule)
        phases = layout.phases
        if schedule.lag is not None:
            printer = TritonPrinter(phases, layout, schedule, checks)
            arrived = Buffer("arrived", (printer.programs() // phases[0].outer[-1].extent,), (1,), torch.int32)
            return Rendered((printer.chained(name, phases[1], arrived),), (arrived,))
        functions = []
        for at, phase in enumerate(phases):
            is_last = at == len(phases) - 1
            printer = self.printer([phase], layout, schedule, checks)
            functions.append(printer.single(name if is_last else f"{name}_partials{at or ''}", is_last))
        return Rendered(tuple(functions))
