"""Prints a depthwise convolution: each task pads a strip of one channel in the cache, and slides the filter over it."""

from kernelwright.compiler.codegen.base import Function, generates
from kernelwright.compiler.codegen.cpp.generator import HEADERS
from kernelwright.compiler.codegen.epilogue import epilogue
from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.index import Axis, Within, expr
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.tiling import Tiling
from kernelwright.compiler.templates.depthwise.payloads import Nchw
from kernelwright.compiler.templates.gemm.cpp_config import Panel
from kernelwright.compiler.templates.gemm.cpp_generator import SeedsOnly
from kernelwright.compiler.templates.gemm.cpp_kernel import GemmPrinter

HEADERS.add(__package__, "depthwise.h")
STRIP_FLOATS = 16_000


class NchwPrinter(GemmPrinter):
    LOCALS = f"{GemmPrinter.LOCALS} x y strip weights line"

    def function(self, name: str) -> Function:
        tiling, panel, plane = self.tiling, self.panel, self.tiling.payload_as(Nchw)
        (down, along), (height, width) = plane.slides, plane.filter_shape
        columns = -(-tiling.columns.extent // self.lanes) * self.lanes
        lines = (panel.height - 1) * down.stride + (height - 1) * down.dilation + 1
        pitch = -(-((columns - 1) * along.stride + (width - 1) * along.dilation + 1) // self.lanes) * self.lanes
        geometry = (panel.rows, height, width, down.stride, along.stride, down.dilation, along.dilation, pitch)
        with self.tasks([("first_row", tiling.rows, panel.height)], across=False):
            self.line(f"float weights[{height * width}];")
            with self.block(f"for (long k = 0; k < {height * width}; ++k) {{", "}"):
                self.line(f"weights[k] = {self.text(self.operand('b'))};")
            self.copy_strip(lines, pitch)
            self.line(f"const long end_row = minimum(first_row + {panel.height}, {tiling.rows.extent}L);")
            with (
                self.block(f"for (long block = first_row; block < end_row; block += {panel.rows}) {{", "}"),
                self.block(f"for (long first_lane = 0; first_lane < {columns}; first_lane += {self.lanes}) {{", "}"),
            ):
                corner = f"strip[(block - first_row) * {down.stride}] + first_lane * {along.stride}"
                self.prefetch_next_plane()
                self.line(f"floats sums[{panel.rows}];")
                self.line(f"slide<{', '.join(map(str, geometry))}>(sums, {corner}, weights);")
                self.finish(tiling.rows, "block", f"minimum(block + {panel.rows}, end_row)")
        return self.wrapped(name)

    def copy_strip(self, lines: int, pitch: int) -> None:
        plane, image = self.tiling.payload_as(Nchw), self.operand("a")
        (down, along), (y, x), self.vector = plane.slides, plane.axes, Axis("x", pitch)
        row = expr(Axis("first_row", self.tiling.rows.extent)) * down.stride + expr(Axis("line", lines)) - down.padding
        places = {y: row, x: expr(self.vector) - along.padding}
        conditions = [Within(at, axis.extent) for axis, at in places.items()]
        self.line(f"alignas(floats) float strip[{lines}][{pitch}];")
        with self.block(f"for (long line = 0; line < {lines}; ++line) {{", "}"):
            self.line(f"#pragma GCC unroll {16 if pitch <= 16 * self.lanes else 1}")
            with self.loop(self.vector):
                padded = values.load(image.buffer, image.offset.substitute(places), conditions)
                self.line(f"store(strip[line] + x, {self.spread(padded)});")
        self.vector = self.along

    def prefetch_next_plane(self) -> None:
        """Its inputs and its outputs, so that memory works while this plane is computed."""
        tiling, plane, image = self.tiling, self.tiling.payload_as(Nchw), self.operand("a")
        outputs, following = epilogue(self.kernel)[0].stores[0], {tiling.batch: expr(tiling.batch) + 1}
        places = zip(plane.axes, (tiling.rows, tiling.columns), plane.slides, strict=True)
        source = image.offset.substitute({axis: expr(at) * slide.stride for axis, at, slide in places})
        head = f"for (long m = block, n = first_lane; m < block + {self.panel.rows} && n % 16 == 0; ++m) {{"
        with self.block(head, "}"):
            for access, offset in ((image, source), (outputs, outputs.offset)):
                ahead = self.index(offset.substitute(following))
                self.line(f"__builtin_prefetch({self.parameters[access.buffer]} + {ahead}, 0, 2);")

    def total(self, row: str) -> None:
        self.line(f"const floats total = sums[{row}];")


@generates(Nchw, "cpp")
class CppNchw(SeedsOnly):
    printer = NchwPrinter

    def seeds(self, kernel: Kernel) -> list[Panel]:
        return list(dict.fromkeys(self.strip(kernel.tiling.in_example(), rows) for rows in (8, 4, 12)))

    def strip(self, tiling: Tiling, rows: int) -> Panel:
        """A task is a strip of the image, with `rows` in registers."""
        total, plane = tiling.rows.extent, tiling.payload_as(Nchw)
        rows, line = min(rows, total), plane.axes[1].extent * plane.slides[0].stride
        strips = -(-total // max(min(64, STRIP_FLOATS // line), rows))
        return Panel(rows, 1, 0, -(-total // (strips * rows)) * rows, 1, self.is_serial(tiling))
