"""Prints a depthwise convolution of channels that lie side by side: the lanes run across them."""

from kernelwright.compiler.codegen.base import Function, generates
from kernelwright.compiler.ir.index import expr
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.tiling import Tiling
from kernelwright.compiler.templates.depthwise.payloads import Nhwc
from kernelwright.compiler.templates.gemm.cpp_config import Panel
from kernelwright.compiler.templates.gemm.cpp_generator import SeedsOnly
from kernelwright.compiler.templates.gemm.cpp_kernel import GemmPrinter


class NhwcPrinter(GemmPrinter):
    LOCALS = f"{GemmPrinter.LOCALS} x y first_line"

    def function(self, name: str) -> Function:
        tiling, panel, plane = self.tiling, self.panel, self.tiling.payload_as(Nhwc)
        (down, along), (y, x), image, weights = plane.slides, plane.axes, self.operand("a"), self.operand("b")
        steps = (image.offset.stride(y) or 0, image.offset.stride(x) or 0, weights.offset.stride(tiling.k) or 0)
        sizes = (panel.rows, *plane.filter_shape, along.stride, down.dilation, along.dilation, y.extent, x.extent)
        corner = self.pointer(image, image.offset.substitute({y: expr(0), x: expr(0)}))
        filters = self.pointer(weights, weights.offset.substitute({tiling.k: expr(0)}))
        first = f"h * {down.stride} - {down.padding}L, block * {along.stride} - {along.padding}L"
        lines = f"long h = first_line; h < minimum(first_line + {panel.height}, {tiling.planes.extent}L); ++h"
        with self.tasks([("first_line", tiling.planes, panel.height)], order="static"):
            self.hoist_columns()
            with (
                self.block(f"for ({lines}) {{", "}"),
                self.block(f"for (long block = 0; block < {tiling.rows.extent}; block += {panel.rows}) {{", "}"),
            ):
                self.line(f"floats sums[{panel.rows}][{panel.width}];")
                with self.each_vector(stops_at_end=True):
                    arguments = f"sums, v, {corner}, {filters}, {first}, {self.tail or 'every_lane'}"
                    self.line(f"slide_across<{', '.join(map(str, (*sizes, *steps)))}>({arguments});")
                self.finish(tiling.rows, "block", f"minimum(block + {panel.rows}, {tiling.rows.extent}L)", "block")
        return self.wrapped(name)


@generates(Nhwc, "cpp")
class CppNhwc(SeedsOnly):
    printer = NhwcPrinter

    def seeds(self, kernel: Kernel) -> list[Panel]:
        shapes = ((8, 16), (4, 16), (self.accumulators * 2 // 3, 4))
        return list(dict.fromkeys(self.task(kernel.tiling.in_example(), *each) for each in shapes))

    def task(self, tiling: Tiling, most_rows: int, most_vectors: int) -> Panel:
        """A task is `height` lines of `count` vectors of channels."""
        total, lines, vectors = tiling.rows.extent, tiling.planes.extent, -(-tiling.columns.extent // self.lanes)
        across = -(-vectors // most_vectors)
        down = next(
            (n for n in range(1, self.threads) if tiling.batch.extent * across * n % self.threads == 0), self.threads
        )
        return Panel(
            -(-total // -(-total // most_rows)), 1, 0, -(-lines // down), -(-vectors // across), self.is_serial(tiling)
        )
