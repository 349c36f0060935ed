"""Prints a GEMM whose B is in panels already. Each is fetched while the one before it is in use."""

import math

from kernelwright.compiler.codegen.base import Function
from kernelwright.compiler.codegen.epilogue import epilogue
from kernelwright.compiler.ir.index import Axis, expr
from kernelwright.compiler.ir.sizes import at_most, size_hint
from kernelwright.compiler.ir.values import Load
from kernelwright.compiler.templates.gemm.cpp_kernel import GemmPrinter
from kernelwright.compiler.templates.gemm.payloads import Prepacked


class PrepackedPrinter(GemmPrinter):
    LOCALS = f"{GemmPrinter.LOCALS} weights ahead end column"

    def function(self, name: str) -> Function:
        tiling, panel = self.tiling, self.panel
        depth, is_whole = tiling.k.extent, panel.depth >= tiling.k.extent
        with self.tasks([("first_row", tiling.rows, panel.height), ("h", tiling.planes, 1)], order=self.order()):
            self.take_rows()
            self.line(f"floats sums[{panel.rows if is_whole else panel.height}][{panel.width}];")
            self.hoist_columns()
            with self.each_stretch("0", str(depth)):
                steps = self.steps_along(self.operand("a"), tiling.k, "start", "count")
                with self.block(f"for (long block = first_row; block < end_row; block += {panel.rows}) {{", "}"):
                    self.line(f"const long end = minimum(block + {panel.rows}, end_row);")
                    self.point_at_rows(self.operand("a"), tiling.k, tiling.rows, "end_row")
                    self.prefetch_epilogue()
                    self.multiply_block("sums" if is_whole else "sums + (block - first_row)", steps)
                    with self.block(f"if (start + count == {depth}) {{", "}"):
                        self.finish(tiling.rows, "block", "end", "block" if is_whole else "first_row")
            self.finish_dead_rows()
        return self.wrapped(name)

    def order(self) -> str:
        """A thread takes runs of tasks, since each fetches for the next. Many runs make up for a slow core."""
        tiling, panel = self.tiling, self.panel
        steps = ((tiling.batch, 1), (tiling.rows, panel.height), (self.along, panel.width * self.lanes))
        run = math.prod(-(-size_hint(axis.extent) // step) for axis, step in steps) // (32 * self.threads)
        return f"dynamic, {run}" if run >= 8 else "static"

    def prefetch_epilogue(self) -> None:
        """What this block will read and write, so that memory works while it is multiplied."""
        tiling, (kernel, total) = self.tiling, epilogue(self.kernel)
        accesses = [each for each in kernel.accesses if each is not total and tiling.rows in each.offset.axes]
        lines = {
            self.pointer(each, each.offset)
            for each in accesses
            if each.offset.stride(self.along) == 1 and not (isinstance(each, Load) and each.operands)
        }
        if lines:
            with (
                self.each_row("m", "block", f"end && start + count == {tiling.k.extent}"),
                self.block(
                    f"for (long n = first_lane; n < first_lane + {self.panel.width * self.lanes}; n += 16) {{", "}"
                ),
            ):
                for line in sorted(lines):
                    self.line(f"__builtin_prefetch({line}, 0, 2);")

    def multiply_block(self, sums: str, steps: str) -> None:
        tiling, panel, right = self.tiling, self.panel, self.operand("b")
        width, depth, pitch = panel.vectors * self.lanes, tiling.k.extent, tiling.payload_as(Prepacked).panel
        places = {tiling.columns: expr(Axis("column", tiling.columns.extent)), tiling.k: expr(Axis("start", depth))}
        head = f"for (long q = 0, column = first_lane; q < {panel.count} && column < {self.along.extent}; "
        with self.block(f"{head}++q, column += {width}) {{", "}"):
            self.line(f"const float* weights = {self.pointer(right, right.offset.substitute(places))};")
            arguments = f"{sums}, q * {panel.vectors}, rows, {steps}, (const floats (*)[{pitch // self.lanes}])weights"
            # Each block of rows fetches its share of the next stretch, or else of the next task's first.
            is_resident = panel.depth >= depth and at_most(self.along.extent, panel.count * width)
            share = 0 if is_resident else -(-pitch * panel.rows // panel.height)
            onward = f"start + count < {depth} ? count * {pitch} : {panel.count * width * depth} - start * {pitch}"
            skipped = f"(block - first_row) / {panel.rows} * count * {share}"
            self.line(f"const float* ahead = weights + ({onward}) + {skipped};")
            self.multiply_rows(f"{arguments}, count, start, ahead", "end - block", share)
