"""A depthwise convolution: a block pads some planes in shared memory, and each thread sums a patch of outputs."""

from dataclasses import dataclass, replace

from kernelwright.compiler.codegen.base import Function, Rendered, generates
from kernelwright.compiler.codegen.cuda.generator import CudaGenerator
from kernelwright.compiler.codegen.cuda.vector_loads import VectorLoads
from kernelwright.compiler.codegen.epilogue import epilogue
from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.index import Axis, Expr, Within, expr, unravel
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.values import Load, Rewriter, Value
from kernelwright.compiler.templates.depthwise.payloads import Nchw

MAX_THREADS, MAX_SUMS, MAX_SHARED_BYTES = 512, 64, 110 << 10


@dataclass(frozen=True)
class NchwConfig:
    rows: int
    columns: int
    """Of each thread's outputs."""
    threads: int
    """The most in a block."""


def _up(size: int, unit: int) -> int:
    return -(-size // unit)


def _evenly(count: int, most: int) -> int:
    return _up(count, _up(count, most))


class Strip:
    """What a block holds. Threads are counted by plane, down and along."""

    def __init__(self, kernel: Kernel, patch: NchwConfig) -> None:
        assert kernel.dot
        tiling, plane = kernel.dot.tiling, kernel.dot.tiling.payload_as(Nchw)
        wanted = (tiling.batch.extent, _up(tiling.rows.extent, patch.rows), _up(tiling.columns.extent, patch.columns))
        along = _evenly(wanted[2], patch.threads // min(wanted[1], 8))
        down = _evenly(wanted[1], patch.threads // along)
        self.threads = (min(wanted[0], patch.threads // (down * along)), down, along)
        self.blocks = tuple(map(_up, wanted, self.threads))
        outputs = (down * patch.rows, along * patch.columns)
        spans = zip(outputs, plane.slides, plane.filter_shape, strict=True)
        self.lines, width = ((size - 1) * s.stride + (taps - 1) * s.dilation + 1 for size, s, taps in spans)
        self.pitch, self.taps = 4 * _up(width, 4), (plane.filter_shape[0], 4 * _up(plane.filter_shape[1], 4))
        self.nbytes = 4 * self.threads[0] * (self.lines * self.pitch + self.taps[0] * self.taps[1])


@generates(Nchw, "cuda")
class NchwGenerator(CudaGenerator):
    def is_valid(self, kernel: Kernel, patch: NchwConfig) -> bool:
        assert kernel.dot
        sized = patch.columns >= 4 and 1 <= patch.rows < 2 * kernel.dot.tiling.rows.extent
        sized = sized and patch.rows * patch.columns <= MAX_SUMS and 32 <= patch.threads <= MAX_THREADS
        return sized and Strip(kernel, patch).nbytes <= MAX_SHARED_BYTES

    def seeds(self, kernel: Kernel) -> list[NchwConfig]:
        shapes = [(4, 8, 128), (4, 4, 256), (2, 8, 256), (1, 8, 256), (1, 4, 128), (1, 4, 32)]
        return [patch for each in shapes if self.is_valid(kernel, patch := NchwConfig(*each))][:3]

    def render(self, kernel: Kernel, schedule: NchwConfig, name: str, checks: bool) -> Rendered:
        return self.rendered(*NchwPrinter(kernel, schedule, self.reserved_names()).functions(name))


class NchwPrinter(VectorLoads):
    LOCALS = "g m n k strip filters sums at plane line first_plane first_row first_column down along"

    def __init__(self, kernel: Kernel, patch: NchwConfig, reserved: set[str]) -> None:
        super().__init__(kernel, [*reserved, *self.LOCALS.split()])
        assert kernel.dot
        self.dot, self.tiling, self.plane = kernel.dot, kernel.dot.tiling, kernel.dot.tiling.payload_as(Nchw)
        self.patch, self.strip = patch, Strip(kernel, patch)
        planes, down, along = self.strip.threads
        self.busy = planes * down * along
        self.threads = 32 * _up(self.busy, 32)

    def functions(self, name: str) -> tuple[Function, ...]:
        strip, patch, slides = self.strip, self.patch, self.plane.slides
        (planes, _, _), blocks = strip.threads, strip.blocks[0] * strip.blocks[1] * strip.blocks[2]
        block = unravel(expr(Axis("int(blockIdx.x)", blocks)), strip.blocks)
        named = zip(("first_plane", "first_row", "first_column"), block, strip.threads, strict=True)
        first = [self.variable(noun, at) * count for noun, at, count in named]
        self.line("float* const strip = (float*)shared_memory();")
        self.line(f"float* const filters = strip + {planes * strip.lines * strip.pitch};")
        self.copy_in(first[0], first[1] * patch.rows, first[2] * patch.columns)
        self.line("__syncthreads();")
        self.line(f"if (threadIdx.x >= {self.busy}) return;")
        own = unravel(expr(Axis("int(threadIdx.x)", self.busy)), strip.threads)
        plane, down, along = map(self.variable, ("plane", "down", "along"), own)
        corner = (plane * strip.lines + down * patch.rows * slides[0].stride) * strip.pitch
        corner += along * patch.columns * slides[1].stride
        sizes = (*self.plane.filter_shape, *(s.stride for s in slides), *(s.dilation for s in slides), strip.pitch)
        taps = f"filters + {self.index(plane * strip.taps[0] * strip.taps[1])}"
        self.line(f"float sums[{patch.rows}][{patch.columns}] = {{}};")
        self.line(f"slide_patch<{', '.join(map(str, sizes))}>(sums, strip + {self.index(corner)}, {taps});")
        self.finish(first[0] + plane, (first[1] + down) * patch.rows, (first[2] + along) * patch.columns)
        parameters = ", ".join(map(self.parameter, self.buffers))
        return (self.finished(name, self.buffers, (blocks, self.threads, strip.nbytes), parameters),)

    def copy_in(self, first_plane: Expr, first_row: Expr, first_column: Expr) -> None:
        tiling, strip, (down, along), (y, x) = self.tiling, self.strip, self.plane.slides, self.plane.axes
        shape = (strip.threads[0], strip.lines, strip.pitch)
        plane, line, column = unravel(expr(Axis("int(at)", shape[0] * shape[1] * shape[2])), shape)
        at = {y: first_row * down.stride + line - down.padding, x: first_column * along.stride + column - along.padding}
        self.copy("strip", shape, self.dot["a"][0], at | {tiling.batch: first_plane + plane})
        shape = (strip.threads[0], *strip.taps)
        plane, line, column = unravel(expr(Axis("int(at)", shape[0] * shape[1] * shape[2])), shape)
        width = self.plane.filter_shape[1]
        at = {tiling.k: line * width + column.capped(width - 1), tiling.batch: first_plane + plane}
        self.copy("filters", shape, self.dot["b"][0], at)

    def copy(self, target: str, shape: tuple[int, ...], load: Value, places: dict[Axis, Expr]) -> None:
        assert isinstance(load, Load)
        count, conditions = shape[0] * shape[1] * shape[2], [Within(at, axis.extent) for axis, at in places.items()]
        self.line("#pragma unroll 8")
        with self.block(f"for (unsigned at = threadIdx.x; at < {count}; at += {self.threads}) {{", "}"):
            self.line(
                f"{target}[at] = {self.text(values.load(load.buffer, load.offset.substitute(places), conditions))};"
            )

    def finish(self, plane: Expr, row: Expr, column: Expr) -> None:
        tiling, (kernel, total) = self.tiling, epilogue(self.kernel)
        self.variable("g", plane)
        self.line(f"if (g >= {tiling.batch.extent}) return;")
        self.line("#pragma unroll")
        with self.block(f"for (int line = 0; line < {self.patch.rows}; ++line) {{", "}"):
            self.line(f"const int m = {self.index(row)} + line;")
            self.line(f"if (m >= {tiling.rows.extent}) return;")
            stores = []
            for at in range(self.patch.columns):
                edge = (Within(column + at, tiling.columns.extent),)

                def guarded(old: Value, new: Value, edge: tuple[Within, ...] = edge) -> Value:
                    if isinstance(new, Load) and tiling.columns in old.axes:
                        return values.load(new.buffer, new.offset, new.conditions + edge, new.fill)
                    return new

                rewriter = Rewriter({tiling.columns: column + at}, guarded)
                rewriter.done[total] = self.standing_for(f"sums[line][{at}]")
                moved = (each.rewritten(rewriter) for each in kernel.stores)
                stores += [replace(each, conditions=Rewriter().conditions(each.conditions + edge)) for each in moved]
            self.stores(stores)
