"""Prints a GEMM whose epilogue reduces along the columns. Each task holds all of them."""

from collections.abc import Callable
from dataclasses import replace

import torch

from kernelwright.compiler.codegen.epilogue import epilogue
from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.index import Axis, expr
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.values import Buffer, Rewriter
from kernelwright.compiler.templates.gemm.cpp_config import Panel
from kernelwright.compiler.templates.gemm.cpp_kernel import GemmPrinter

TOTALS = Buffer("totals", (), (), torch.float32)


class ReductionEpiloguePrinter(GemmPrinter):
    LOCALS = f"{GemmPrinter.LOCALS} totals_ptr"

    def __init__(self, kernel: Kernel, panel: Panel, lanes: int, threads: int, reserved: set[str]) -> None:
        super().__init__(kernel, panel, lanes, threads, reserved)
        self.panel = replace(panel, count=-(-self.along.extent // (panel.vectors * lanes)))
        self.parameters[TOTALS] = "totals_ptr"

    def finish(self, axis: Axis, first: str, end: str, origin: str = "") -> None:
        self.reduce_rows(first, end, lambda place: f"{place} - {first}")

    def write_zero_sums(self, first: str, end: str) -> None:
        self.line("__builtin_memset(sums[0], 0, sizeof sums[0]);")
        self.reduce_rows(first, end, lambda place: "0")

    def reduce_rows(self, first: str, end: str, sums_at: Callable[[str], str]) -> None:
        (kernel, total), rewriter = epilogue(self.whole), Rewriter()
        rewriter.done[total] = values.load(TOTALS, expr(self.along))
        kernel = kernel.rewritten(rewriter, [each for each in kernel.outer if each != self.along], [self.along])
        self.begin(kernel)
        with self.each_row(self.tiling.rows.name, first, end) as place:
            self.line(f"const float* totals_ptr = (const float*)sums[{sums_at(place)}];")
            for at, sweep in enumerate(kernel.sweeps):
                self.sweep(sweep, kernel.sweeps[at + 1 :])
            self.stores([store for store in kernel.stores if not kernel.is_inner(store)])
