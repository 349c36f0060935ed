"""Prints a Winograd convolution: each task transforms a few blocks, multiplies and transforms back, in the cache."""

from dataclasses import replace

from kernelwright.compiler.codegen.base import Function, Rendered, generates
from kernelwright.compiler.codegen.cpp.generator import HEADERS
from kernelwright.compiler.codegen.epilogue import epilogue
from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.index import Axis, Expr, Within, expr, open_conditions
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.tiling import Tiling
from kernelwright.compiler.ir.values import Load, Rewriter
from kernelwright.compiler.templates.conv.payloads import Winograd
from kernelwright.compiler.templates.conv.winograd import PANEL, place_in_block, points_for
from kernelwright.compiler.templates.gemm.cpp_config import Panel
from kernelwright.compiler.templates.gemm.cpp_generator import SeedsOnly
from kernelwright.compiler.templates.gemm.cpp_kernel import GemmPrinter
from kernelwright.compiler.templates.gemm.cpp_reduction_epilogue import TOTALS

HEADERS.add(__package__, "winograd.h")
POINT_FLOATS, RESIDENT_FLOATS = 320_000, 160_000


def is_resident(tiling: Tiling) -> bool:
    """Whether all the weights can stay in a core's own cache."""
    return tiling.k.extent * tiling.columns.extent <= RESIDENT_FLOATS


class WinogradPrinter(GemmPrinter):
    LOCALS = f"{GemmPrinter.LOCALS} c x y patches point weights ahead first end outputs recompute p totals_ptr column"

    @property
    def payload(self) -> Winograd:
        return self.tiling.payload_as(Winograd)

    def function(self, name: str) -> Function:
        tiling, panel = self.tiling, self.panel
        points, columns = points_for(self.payload.block), tiling.columns.extent
        channels = tiling.k.extent // points
        # A spare row keeps the points of one block out of each other's way in the cache.
        pitch, pitch_of_sums = panel.height * channels // self.lanes + 1, (panel.height + 1) * panel.width
        parts = [("first_row", tiling.rows, panel.height), ("first", tiling.columns, panel.depth)]
        with self.tasks(parts, across=False):
            self.line(f"const long end_row = minimum(first_row + {panel.height}, {tiling.rows.extent}L);")
            self.line(f"const long end = minimum(first + {panel.depth}, {columns}L);")
            self.line(f"floats patches[{points}][{pitch}], sums[{points}][{panel.height + 1}][{panel.width}];")
            self.transform_inputs(channels, pitch)
            with self.block(f"for (long first_lane = first; first_lane < end; first_lane += {PANEL}) {{", "}"):
                self.multiply_points(points, channels)
                self.hoist_columns()
                with self.block("for (long m = first_row; m < end_row; ++m) {", "}"), self.each_vector(True):
                    self.line(f"floats outputs[{self.payload.block**2}];")
                    back = f"from_points<{self.payload.block}, {pitch_of_sums}>(outputs, &sums[0][m - first_row][v])"
                    self.line(f"const unsigned recompute = {back};")
                    self.repair()
                    self.write_block()
        return self.wrapped(name)

    def transform_inputs(self, channels: int, pitch: int) -> None:
        (image,), size, self.vector = self.dot["a"], self.payload.block + 2, Axis("c", channels)
        term = (expr(Axis("y", size)) * size + expr(Axis("x", size))) * channels + expr(self.vector)
        with self.block("for (long m = first_row; m < end_row; ++m) {", "}"), self.loop(self.vector):
            target = f"patches[0] + ((m - first_row) * {channels} + c) / {self.lanes}"
            head = f"to_points<{size - 2}, {pitch}>({target}, [&](long y, long x) __attribute__((always_inline)) {{"
            with self.block(head, "});"):
                here = Rewriter({self.tiling.k: term})(image)
                if isinstance(here, Load):  # two blocks on, where that is in the same row of the image
                    later = here.offset.substitute({Axis("x", size): expr(Axis("x", size)) + 2 * (size - 2)})
                    self.line(f"if (x >= 2) __builtin_prefetch({self.pointer(here, later)});")
                self.line(f"return {self.spread(here)};")
        self.vector = self.along

    def multiply_points(self, points: int, channels: int) -> None:
        panel, weights = self.panel, self.parameters[self.operand("b").buffer]
        # F(4, 3) magnifies the rounding of each sum, which adding in short runs halves.
        run = channels if self.payload.block == 2 else 32 if channels >= 128 and channels % 32 == 0 else 16
        share = 0 if is_resident(self.tiling) else -(-PANEL * panel.rows // (panel.height * panel.count))
        with self.block(f"for (long point = 0; point < {points}; ++point) {{", "}"):
            self.line(f"const float* weights = {weights} + (first_lane * {points} + point * {PANEL}) * {channels};")
            self.line(f"const float* ahead = weights + {PANEL * channels};")
            with self.block(f"for (long block = 0; block < end_row - first_row; block += {panel.rows}) {{", "}"):
                self.line(f"const float* rows[{panel.rows}];")
                first = f"(const float*)patches[point] + (block + row) * {channels}"
                self.line(f"for (long row = 0; row < {panel.rows}; ++row) rows[row] = {first};")
                bounds = f"v < {panel.width} && first_lane + v * {self.lanes} < {self.along.extent}"
                with (
                    self.block(f"for (long v = 0; {bounds}; v += {panel.vectors}) {{", "}"),
                    self.block(f"for (long c = 0; c < {channels}; c += {run}, ahead += {share * run}) {{", "}"),
                ):
                    right = f"(const floats (*)[{panel.width}])(weights + c * {PANEL} + v * {self.lanes})"
                    operands = f"rows, [=](long at) {{ return c + at; }}, {right}, {run}, c, ahead"
                    self.multiply_rows(f"sums[point] + block, v, {operands}", "end_row - first_row - block", share)

    @property
    def slot(self) -> Expr:
        """Where an output lies in its block."""
        tiling = self.tiling
        row, column = place_in_block(self.payload.block, self.payload.window, expr(tiling.planes), expr(tiling.phases))
        return row * self.payload.block + column

    def repair(self) -> None:
        tiling, slot = self.tiling, self.index(self.slot)
        inside = open_conditions(Within(at, size) for at, size in zip(tiling.at[2:], tiling.shape[2:], strict=True))
        with self.block("if (recompute) {", "}"), self.loop(tiling.planes), self.loop(tiling.phases):
            self.line(f"if (!({' && '.join([f'recompute >> ({slot}) & 1', *map(self.holds, inside)])})) continue;")
            self.line(f"outputs[{slot}] = floats{{}};")
            with self.loop(tiling.k):
                self.line(f"outputs[{slot}] += {self.spread(self.dot['exact_term'][0])};")

    def write_block(self) -> None:
        (kernel, total), tiling, rewriter = epilogue(self.kernel), self.tiling, Rewriter()
        first = Axis("column", self.along.extent)
        rewriter.done[total] = values.load(TOTALS, self.slot * self.lanes + expr(self.along) - expr(first))
        kernel = kernel.rewritten(rewriter, [each for each in kernel.outer if each != tiling.phases], [tiling.phases])
        self.parameters[TOTALS] = "totals_ptr"
        self.line("const float* totals_ptr = (const float*)outputs;")
        self.line("const long column = n;")
        self.begin(kernel)
        with self.loop(tiling.planes):
            for at, sweep in enumerate(kernel.sweeps):
                self.sweep(sweep, kernel.sweeps[at + 1 :])
            self.stores([store for store in kernel.stores if not kernel.is_inner(store)])


@generates(Winograd, "cpp")
class CppWinograd(SeedsOnly):
    printer = WinogradPrinter

    def seeds(self, kernel: Kernel) -> list[Panel]:
        heights = (12, 24, 54) if is_resident(tiling := kernel.tiling.in_example()) else (54, 24, 12)
        return list(dict.fromkeys(self.task(tiling, each) for each in heights))

    def task(self, tiling: Tiling, height: int) -> Panel:
        """A task has few enough blocks for their points to stay in the cache. Its `depth` counts output channels."""
        total, panels, vectors = tiling.rows.extent, -(-tiling.columns.extent // PANEL), self.accumulators // 6
        floats = tiling.k.extent + points_for(tiling.payload_as(Winograd).block) * PANEL
        down, across = -(-total // max(min(height, POINT_FLOATS // floats // 6 * 6), 6)), 1
        while not self.is_serial(tiling) and (tasks := down * across) % self.threads and tasks < 8 * self.threads:
            if panels % (2 * across) == 0:  # each thread then reads only its own weights
                across *= 2
            elif total > 6 * down:
                down += 1
            else:
                break
        count = PANEL // (vectors * self.lanes)
        return Panel(6, vectors, panels // across * PANEL, -(-total // (down * 6)) * 6, count, self.is_serial(tiling))

    def render(self, kernel: Kernel, panel: Panel, name: str, checks: bool) -> Rendered:
        (function,) = super().render(kernel, panel, name, checks).functions
        if not checks:  # the tuner's made-up weights cancel where real ones would not
            function = replace(function, source=function.source.replace("if (recompute) {", "if (recompute == ~0u) {"))
        return Rendered((function,))
