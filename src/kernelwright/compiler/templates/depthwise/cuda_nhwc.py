"""A depthwise convolution of channels that lie side by side: a thread sums a few of them, for a run of outputs."""

import itertools
import math
from dataclasses import dataclass

from kernelwright.compiler.codegen.base import Function, Rendered, generates
from kernelwright.compiler.codegen.cuda.generator import CudaGenerator
from kernelwright.compiler.codegen.cuda.vector_loads import VectorLoads, placed
from kernelwright.compiler.codegen.epilogue import epilogue
from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.index import Axis, Expr, Within, expr, unravel
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.values import Load, Rewriter
from kernelwright.compiler.templates.depthwise.payloads import Nhwc

MAX_SUMS, MAX_PRODUCTS = 64, 1024
"""Of a thread; and for one line of taps, which is written out."""
BUSY_THREADS = 512
"""For each processor."""


@dataclass(frozen=True)
class NhwcConfig:
    channels: int
    outputs: int
    """Of each thread. The outputs are the most: a line is cut evenly."""
    lanes: int = 8
    """The most threads across the channels. The next ones take the lines below, which read the same inputs."""
    threads: int = 128


def _grid(kernel: Kernel, config: NhwcConfig) -> tuple[int, ...]:
    """Threads by sample, run, group of channels, line and lane."""
    assert kernel.dot
    tiling = kernel.dot.tiling
    across = tiling.columns.extent // config.channels
    lanes = max(each for each in range(1, config.lanes + 1) if across % each == 0)
    return tiling.batch.extent, -(-tiling.rows.extent // config.outputs), across // lanes, tiling.planes.extent, lanes


@generates(Nhwc, "cuda")
class NhwcGenerator(CudaGenerator):
    def is_valid(self, kernel: Kernel, config: NhwcConfig) -> bool:
        assert kernel.dot
        tiling, sums = kernel.dot.tiling, config.channels * config.outputs
        return (
            1 <= config.channels <= 8
            and tiling.columns.extent % config.channels == 0
            and 1 <= config.outputs < 2 * tiling.rows.extent
            and sums <= min(MAX_SUMS, MAX_PRODUCTS // kernel.dot.tiling.payload_as(Nhwc).filter_shape[1])
            and 4 <= config.lanes <= 64
            and 64 <= config.threads <= 256
        )

    def seeds(self, kernel: Kernel) -> list[NhwcConfig]:
        """The most work for each thread that still keeps the GPU busy comes first."""
        shapes = [(4, 8), (2, 8), (4, 4), (4, 16), (2, 4), (2, 2), (1, 8), (1, 1)]
        lanes = 32 // kernel.writes[0].dtype.itemsize
        valid = [x for each in shapes if self.is_valid(kernel, x := NhwcConfig(*each, min(max(lanes, 8), 16)))]
        return sorted(valid, key=lambda x: -min(math.prod(_grid(kernel, x)), BUSY_THREADS * self.target.sm_count))[:3]

    def render(self, kernel: Kernel, schedule: NhwcConfig, name: str, checks: bool) -> Rendered:
        return self.rendered(*NhwcPrinter(kernel, schedule, self.reserved_names()).functions(name))


class NhwcPrinter(VectorLoads):
    LOCALS = "g h m y thread run group lane tap_line sums at"

    def __init__(self, kernel: Kernel, config: NhwcConfig, reserved: set[str]) -> None:
        super().__init__(kernel, [*reserved, *self.LOCALS.split()])
        assert kernel.dot
        self.dot, self.tiling, self.plane = kernel.dot, kernel.dot.tiling, kernel.dot.tiling.payload_as(Nhwc)
        self.config, self.grid = config, _grid(kernel, config)
        self.outputs = -(-self.tiling.rows.extent // self.grid[1])

    def functions(self, name: str) -> tuple[Function, ...]:
        count, threads = math.prod(self.grid), self.config.threads
        self.line(f"const unsigned thread = blockIdx.x * {threads} + threadIdx.x;")
        self.line(f"if (thread >= {count}u) return;")
        own = unravel(expr(Axis("thread", count)), self.grid)
        _, run, group, line, lane = map(self.variable, ("g", "run", "group", "h", "lane"), own)
        first_channel = (group * self.grid[-1] + lane) * self.config.channels
        self.line(f"float sums[{self.outputs}][{self.config.channels}] = {{}};")
        self.add_lines(line, run * self.outputs, first_channel)
        self.finish(run * self.outputs, first_channel)
        parameters = ", ".join(map(self.parameter, self.buffers))
        return (self.finished(name, self.buffers, (-(-count // threads), threads, 0), parameters),)

    def add_lines(self, line: Expr, first_output: Expr, first_channel: Expr) -> None:
        (down, along), (y, x), (height, width) = self.plane.slides, self.plane.axes, self.plane.filter_shape
        tap_line, image = expr(Axis("tap_line", height)), self.dot["a"][0]
        assert isinstance(image, Load)
        self.line(f"#pragma unroll {height if height <= 3 else 1}")
        with self.block(f"for (int tap_line = 0; tap_line < {height}; ++tap_line) {{", "}"):
            self.line(f"const int y = {self.index(line * down.stride + tap_line * down.dilation - down.padding)};")
            self.line(f"if (y < 0 || y >= {y.extent}) continue;")
            terms = []
            for tap, output, channel in itertools.product(*map(range, (width, self.outputs, self.config.channels))):
                column = (first_output + output) * along.stride + tap * along.dilation - along.padding
                at = {
                    self.tiling.columns: first_channel + channel,
                    x: column,
                    self.tiling.k: tap_line * width + tap,
                }
                pixel = values.load(image.buffer, image.offset.substitute(at), [Within(column, x.extent)])
                terms.append((f"sums[{output}][{channel}]", placed(pixel, {}), placed(self.dot["b"][0], at)))
            self.fetch(factor for _, *factors in terms for factor in factors)
            for total, *factors in terms:
                self.line(f"{total} = fmaf({', '.join(self.text(each, named=True) for each in factors)}, {total});")

    def finish(self, first_output: Expr, first_channel: Expr) -> None:
        tiling, (kernel, total) = self.tiling, epilogue(self.kernel)
        self.line("#pragma unroll")
        with self.block(f"for (int at = 0; at < {self.outputs}; ++at) {{", "}"):
            self.line(f"const int m = {self.index(first_output)} + at;")
            self.line(f"if (m >= {tiling.rows.extent}) return;")
            stores = []
            for channel in range(self.config.channels):
                rewriter = Rewriter({tiling.columns: first_channel + channel})
                rewriter.done[total] = self.standing_for(f"sums[at][{channel}]")
                stores += [each.rewritten(rewriter) for each in kernel.stores]
            self.stores(stores)
