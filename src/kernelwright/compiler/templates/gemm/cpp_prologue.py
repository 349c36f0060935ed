"""Prints a GEMM whose A is computed: a few rows at a time, into the first cache."""

import contextlib
from dataclasses import replace

import torch

from kernelwright.compiler.codegen.base import Function
from kernelwright.compiler.fusion.short_axes import without_seams
from kernelwright.compiler.ir.index import Axis, expr
from kernelwright.compiler.ir.kernel import Kernel, Store
from kernelwright.compiler.ir.values import Buffer, Rewriter
from kernelwright.compiler.passes.operands import stretches
from kernelwright.compiler.templates.gemm.cpp_config import Panel
from kernelwright.compiler.templates.gemm.cpp_kernel import GemmPrinter

LINE = Buffer("line", (), (), torch.float32)
MOST_TRIED = 6


class ProloguePrinter(GemmPrinter):
    LOCALS = f"{GemmPrinter.LOCALS} lines line stretch j j0 j1 j2 j3 j4 j5"

    def __init__(self, kernel: Kernel, panel: Panel, lanes: int, threads: int, reserved: set[str]) -> None:
        super().__init__(kernel, panel, lanes, threads, reserved)
        sizes = sorted(stretches(self.tiling.k.extent), key=lambda size: abs(size - panel.depth))
        self.filling = min(map(self.line_of, sizes[:MOST_TRIED]), key=self.irregularity)
        self.panel = replace(panel, depth=self.filling.rows * len(self.filling.stores))
        self.parameters[LINE] = "line"

    def line_of(self, size: int) -> Kernel:
        """A kernel that computes one stretch of one row."""
        depth, within = self.tiling.k, Axis("j", size)
        value = Rewriter({depth: expr(Axis("stretch", depth.extent // size)) * size + expr(within)})(
            self.dot["computed"][0]
        )
        return without_seams(Kernel((within,), (), (Store(LINE, expr(within), value),)))

    @staticmethod
    def irregularity(filling: Kernel) -> int:
        return sum(load.offset.stride(axis) is None for load in filling.loads for axis in filling.outer)

    def function(self, name: str) -> Function:
        tiling, panel = self.tiling, self.panel
        with self.tasks([("first_row", tiling.rows, panel.height)]):
            self.line(f"const long end_row = minimum(first_row + {panel.height}, {tiling.rows.extent}L);")
            self.line(
                f"floats panels[{panel.count}][{panel.depth}][{panel.vectors}], sums[{panel.height}][{panel.width}];"
            )
            self.line(f"alignas(floats) float lines[{panel.rows}][{panel.depth + self.lanes}];")
            with self.each_stretch("0", str(tiling.k.extent)):
                self.pack("b", tiling.k, "start", "count")
                with self.block(f"for (long block = first_row; block < end_row; block += {panel.rows}) {{", "}"):
                    self.compute_rows()
                    is_inside = f"first_lane + q * {panel.vectors * self.lanes} < {self.along.extent}"
                    self.line(f"for (long q = 0; q < {panel.count} && {is_inside}; ++q)")
                    target = f"sums + (block - first_row), q * {panel.vectors}"
                    operands = f"rows, [](long at) {{ return at; }}, panels[q], {panel.depth}, start"
                    self.line(f"{self.indent}multiply<{panel.vectors}>({target}, {operands});")
            self.finish(tiling.rows, "first_row", "end_row")
        return self.wrapped(name)

    def compute_rows(self) -> None:
        tiling, whole, filling = self.tiling, self.kernel, self.filling
        stretch = Axis("stretch", tiling.k.extent // self.panel.depth)
        self.line(f"const float* rows[{self.panel.rows}];")
        with self.block(f"for (long row = 0; row < {self.panel.rows}; ++row) {{", "}"), contextlib.ExitStack() as nest:
            self.line(f"const long m = minimum(block + row, end_row - 1), stretch = start / {self.panel.depth};")
            self.line("float* const line = lines[row];")
            self.line("rows[row] = line;")
            self.begin(filling)
            self.vector = next((axis for axis in filling.outer[::-1] if axis.extent >= 4), None)
            loops = self.lanes_last(filling.outer)
            for at, axis in enumerate(loops):
                self.hoist((store.value for store in filling.stores), [tiling.batch, tiling.rows, stretch, *loops[:at]])
                if self.steps(axis) <= 4:
                    self.line("#pragma GCC unroll 4")
                nest.enter_context(self.loop(axis))
            self.stores(filling.stores)
        self.begin(whole)
        self.vector = self.along
