"""A persistent GEMM in CUDA C++: one warpgroup issues TMA loads, and two run wgmma and then the epilogue.

Up to three products with one A lie side by side in a tile, so that an epilogue such as SwiGLU has them all in hand.
"""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import replace

import torch

from kernelwright.compiler.codegen.base import Function, Rendered, TensorMap, generates
from kernelwright.compiler.codegen.cuda.generator import HEADERS, CudaGenerator
from kernelwright.compiler.codegen.cuda.scalars import Scalars
from kernelwright.compiler.ir.contractions import Slide
from kernelwright.compiler.ir.index import Axis
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.sizes import varies
from kernelwright.compiler.ir.values import Buffer
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.wgmma import cuda_config
from kernelwright.compiler.templates.wgmma.cuda_config import BARRIER_BYTES, BLOCK_K, WgmmaConfig
from kernelwright.compiler.templates.wgmma.cuda_epilogue import EpiloguePrinter
from kernelwright.compiler.templates.wgmma.operands import Operand, WarpSpecialised, operands_of

HEADERS.add(__package__, "pipeline.h")
THREADS, LINE_BYTES = 384, 2 * BLOCK_K


@generates(WarpSpecialised, "cuda")
class WgmmaGenerator(CudaGenerator):
    def is_valid(self, kernel: Kernel, config: WgmmaConfig) -> bool:
        return cuda_config.is_valid(kernel, config)

    def seeds(self, kernel: Kernel) -> list[WgmmaConfig]:
        return cuda_config.ranked(kernel, self.target)[:3]

    def neighbours(self, kernel: Kernel, now: WgmmaConfig) -> Iterable[WgmmaConfig]:
        return cuda_config.neighbours(kernel, now, self.target)

    def printer(self, kernel: Kernel, config: WgmmaConfig) -> "WgmmaPrinter":
        return WgmmaPrinter(kernel, config, self.target, self.reserved_names())

    def render(self, kernel: Kernel, config: WgmmaConfig, name: str, checks: bool) -> Rendered:
        rows, functions = kernel.tiling.rows.extent, []
        bands = cuda_config.by_rows(kernel, config, self.target) if checks and varies(rows) else [(0, config)]
        for (least, each), (end, _) in zip(bands, [*bands[1:], (0, config)], strict=True):
            printer = self.printer(kernel, each)
            when = f"{least} <= " * bool(least) + f"{rows}" * bool(least or end) + f" < {end}" * bool(end)
            functions.append(replace(printer.function(f"{name}_from_{least}" if least else name), when=when))
        return self.rendered(*functions)


class WgmmaPrinter(EpiloguePrinter):
    LOCALS = "g m n k pipeline tile tiles down within first_m group_m top left step full at sums part chunk run rank"
    LOCALS += " consumer turn previous a b warpgroup a_map a_map_2 a_map_3 a_map_4 b_map b_map_2 b_map_3 row along quad"
    LOCALS += " steps steps_of first height"

    def __init__(self, kernel: Kernel, config: WgmmaConfig, target: Target, reserved: set[str]) -> None:
        super().__init__(kernel, config, target, [*reserved, *self.LOCALS.split()])
        self.pieces, self.bs = operands_of(kernel)
        self.a = self.pieces[0]
        self.is_fp32, self.block_k = self.a.buffer.dtype == torch.float32, cuda_config.step_terms(self.a.buffer.dtype)
        self.steps, self.itemsize = -(-self.tiling.k.extent // self.block_k), LINE_BYTES // self.block_k
        self.dead_tables = list(dict.fromkeys(kernel.dead_tables)) if all(x["dead"] for x in kernel.dots) else []
        self.maps: dict[str, TensorMap] = {}
        self.kind = "tf32" if self.is_fp32 else "bf16" if self.a.buffer.dtype == torch.bfloat16 else "f16"
        self.width, self.panels = config.columns * len(self.bs), config.rows // 64
        tiles = math.prod(config.tiles(kernel))
        self.clusters = target.sm_count // config.cluster
        self.clusters = self.clusters if varies(tiles) else min(self.clusters, tiles)

    def parameter(self, buffer: Buffer) -> str:
        return Scalars.parameter(self, buffer)

    def function(self, name: str) -> Function:
        config, kernel = self.config, self.kernel
        stages, stage_bytes = config.stages(kernel, self.target), config.stage_bytes(kernel)
        self.line(
            f"const int warpgroup = warpgroup_index(), lane = threadIdx.x % 32, rank = blockIdx.x % {config.cluster};"
        )
        self.line(f"const int down = {config.tiles(kernel)[1]}, tiles = {math.prod(config.tiles(kernel))};")
        self.line(f"Pipeline<{stages}, {stage_bytes}, {config.cluster}> pipeline;")
        self.line(f"pipeline.start({4 if config.pingpong else 8});")
        self.line("await_previous(), let_next_start();")
        if self.dead_tables:
            self.count_steps()
        for head, registers, role in (
            ("if (warpgroup == 0) {", "give_registers<40>();", self.produce),
            ("else {", "take_registers<232>();", self.consume),
        ):
            with self.block(head, "}"):
                self.line(registers)
                role()
                self.line("pipeline.end();")
        self.wide.update(each.buffer for each in (*self.pieces, *self.bs))
        made = self.close(
            name, self.clusters * config.cluster, THREADS, stages * stage_bytes + BARRIER_BYTES, config.cluster
        )
        maps = "".join(f"const __grid_constant__ TensorMap {each}, " for each in self.maps)
        source = made.source.replace(f"({THREADS}) {name}(", f"({THREADS}, 1) {name}({maps}", 1)
        needs = frozenset([f"{self.kind} {self.width}"])
        return replace(made, source=source, needs=needs, tensor_maps=tuple(self.maps.values()), is_dependent=True)

    def count_steps(self) -> None:
        """Dead rows may have any sums. One step sets them, so no wgmma stands under a condition."""
        rows, height = self.tiling.rows.extent, self.config.cluster * self.config.block_m
        with self.block("const auto steps_of = [&](int tile) {", "};"):
            self.line("if (tile >= tiles) return 0;")
            self.place_tile()
            self.line(f"const int first = top - rank * {self.config.block_m};")
            self.line(f"const int height = minimum(int({rows}) - first, {height});")
            tables = (self.parameters[each] for each in self.dead_tables)
            is_dead = " && ".join(f"{each}[first + height] - {each}[first] == height" for each in tables)
            self.line(f"return {is_dead} ? 1 : {self.steps};")

    def steps_of(self, tile: str) -> str:
        return f"steps_of({tile})" if self.dead_tables else str(self.steps)

    def each_step(self) -> AbstractContextManager[None]:
        if not self.dead_tables:
            return self.each("step", self.steps, unrolled=False)
        self.line("#pragma unroll 1")
        return self.block("for (int step = 0, steps = steps_of(tile); step < steps; ++step) {", "}")

    def each_tile(self, first: str = "", stride: int = 1) -> AbstractContextManager[None]:
        start = f"blockIdx.x / {self.config.cluster}{first}"
        return self.block(f"for (int tile = {start}; tile < tiles; tile += {stride * self.clusters}) {{", "}")

    def place_tile(self) -> None:
        config, across = self.config, self.config.tiles(self.kernel)[2]
        self.line(f"const int g = tile / (down * {across}), within = tile % (down * {across});")
        self.line(f"const int first_m = within / {config.group_m * across} * {config.group_m};")
        self.line(f"const int group_m = minimum(down - first_m, {config.group_m}), at = within - first_m * {across};")
        top = f"((first_m + at % group_m) * {config.cluster} + rank) * {config.block_m}"
        self.line(f"const int top = {top}, left = at / group_m * {config.columns};")

    # The producer

    def produce(self) -> None:
        config = self.config
        with self.block("if (threadIdx.x == 0) {", "}"), self.each_tile():
            self.place_tile()
            with self.each_step():
                self.line(f"const unsigned full = pipeline.acquire(), k = step * {self.block_k};")
                if self.tiling.payload_as(WarpSpecialised).slides:
                    self.fill_with_pixels()
                else:
                    self.fill("a_map", self.a, self.tiling.rows, "top", 0, config.block_m, 1)
                for at, each in enumerate(self.bs):
                    name, line = f"b_map{f'_{at + 1}' * bool(at)}", config.block_m + at * config.columns
                    self.fill(name, each, self.tiling.columns, "left", line, config.columns, config.cluster)
                self.line("pipeline.advance();")

    def fill(self, name: str, operand: Operand, free: Axis, first: str, line: int, lines: int, blocks: int) -> None:
        """Loads this block's share of an operand's tile, from `first` on, to the stage's lines from `line` on."""
        k, share, stride = self.tiling.k.extent, lines // blocks, operand.stride
        batch, g = (self.tiling.batch.extent, "g") if operand.batch_stride else (1, "0")
        strides: tuple[int, ...] = (1, stride, operand.batch_stride or stride)
        for start in range(0, share, 64 if operand.is_transposed else share):
            skip = f" + rank * {share}" * (blocks > 1) + f" + {start}" * bool(start)
            head = f"<{blocks}>(pipeline.operands() + ({line}{skip}) * {LINE_BYTES}, {name}, full"
            shape: tuple[int, ...]
            box: tuple[int, ...]
            if operand.is_transposed:
                shape, box = (free.extent, k, batch), (64, BLOCK_K, 1)
                self.line(f"load_box{head}, {first}{skip}, k, {g});")
            elif cuda_config.is_permuted(self.kernel) and free is self.tiling.columns:
                shape, box = (k, 2, 4, 4, free.extent // 32), (self.block_k, 2, 4, 4, share // 32)
                strides = (1, stride, 8 * stride, 2 * stride, 32 * stride)
                self.line(f"load_permuted_box{head}, k, ({first}{skip}) / 32);")
            else:
                shape, box = (k, free.extent, batch), (self.block_k, share, 1)
                self.line(f"load_box{head}, k, {first}{skip}, {g});")
        argument = self.buffers.index(operand.buffer)
        self.maps[name] = TensorMap(argument, operand.offset, shape, strides, box, (), self.itemsize)

    def fill_with_pixels(self) -> None:
        payload, channels = self.tiling.payload_as(WarpSpecialised), 0
        (*_, rows, columns), (*_, down, along) = (1, *payload.sides), (Slide(), *payload.slides)
        taps, pitch = payload.filter_shape[-1], self.tiling.k.extent // math.prod(payload.filter_shape)
        window = f"top % {columns} * {along.stride} - {along.padding}, "
        window += f"top / {columns} % {rows} * {down.stride} - {down.padding}, top / {rows * columns}"
        tap = f"k / {pitch} % {taps} * {along.dilation}, k / {pitch * taps} * {down.dilation}"
        for at, piece in enumerate(self.pieces):
            (images, own, *sides), name = piece.buffer.shape, f"a_map{f'_{at + 1}' * bool(at)}"
            *_, height, width = 1, *sides
            shape = (own * payload.span, width - payload.span + 1, height, images)
            strides, lower = (1, own, own * width, own * width * height), (-along.padding, -down.padding)
            upper = (
                (columns - 1) * along.stride + 1 + lower[0] - shape[1],
                (rows - 1) * down.stride + 1 + lower[1] - height,
            )
            box, im2col = (self.block_k, self.config.block_m), (*lower, *upper, along.stride, down.stride)
            self.maps[name] = TensorMap(self.buffers.index(piece.buffer), 0, shape, strides, box, im2col, self.itemsize)
            test = "else " * bool(at) + f"if (k % {pitch} < {channels + own}) " * (at < len(self.pieces) - 1)
            channel = f"k % {pitch}" + f" - {channels}" * bool(at)
            self.line(f"{test}load_pixels(pipeline.operands(), {name}, full, {channel}, {window}, {tap});")
            channels += own

    # The consumers

    def consume(self) -> None:
        pingpong = self.config.pingpong
        self.line("const int consumer = warpgroup - 1, warp = threadIdx.x / 32 % 4, quad = lane % 4;")
        if pingpong:
            self.line("int turn = 1 - consumer;")
            self.line(f"pipeline.skip(consumer * {self.steps_of(f'blockIdx.x / {self.config.cluster}')});")
        with self.each_tile(f" + consumer * {self.clusters}" * pingpong, 1 + pingpong):
            self.place_tile()
            self.line(f"float sums[{self.panels}][{self.width // 2}];")
            self.write_out_columns()
            self.load_early()
            if pingpong:
                self.line("await_phase(pipeline.turn(consumer), turn), turn ^= 1;")
            self.multiply()
            if pingpong:
                self.line("if (lane == 0) arrive(pipeline.turn(1 - consumer));")
                self.line(f"pipeline.skip({self.steps_of(f'tile + {self.clusters}')});")
            self.compute_for_rows()
            for panel in range(self.panels):
                self.line(f"finish_products(sums[{panel}]);")
            self.line("pipeline.release(previous);")
            for panel in range(self.panels * (not cuda_config.is_permuted(self.kernel))):
                self.line(f"gather_runs(sums[{panel}]);")
            self.finish()

    def multiply(self) -> None:
        config, flags = self.config, [self.a.is_transposed, self.bs[0].is_transposed]
        own = "" if config.pingpong else f" + consumer * {config.rows * LINE_BYTES}"
        a, b = (f"k * {LINE_BYTES if each else 2}" for each in flags)  # a quarter of a step on, in units of 16 bytes
        self.line("int previous = 0;")
        with self.each_step():
            self.line(f"const unsigned long a = swizzled(pipeline.operands(){own});")
            self.line(f"const unsigned long b = swizzled(pipeline.operands() + {config.block_m * LINE_BYTES});")
            self.line("await_phase(pipeline.full(pipeline.stage), pipeline.phase);")
            self.line("start_products();")
            with self.each("k", BLOCK_K // 16):
                for panel in range(self.panels):
                    operands = f"sums[{panel}], a + {a}{' + 512' * panel}, b + {b}, step + k"
                    self.line(f"multiply_{self.kind}<{int(flags[0])}, {int(flags[1])}>({operands});")
            self.line("await_earlier_products();")
            self.line("if (step) pipeline.release(previous);")
            self.line("previous = pipeline.stage, pipeline.advance();")
