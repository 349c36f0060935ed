"""The warp-specialised GEMM on fp8 operands, or with sums that leave the tensor cores at each step.

Tensor cores truncate their sums, to 14 bits for fp8. So each step's are scaled and added in fp32.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch

from kernelwright.compiler.codegen.base import generates
from kernelwright.compiler.codegen.cuda.vector_loads import placement
from kernelwright.compiler.ir.index import Axis, expr
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.tiling import Role
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.wgmma.cuda_config import BLOCK_K, PROMOTED_COLUMNS, WgmmaConfig
from kernelwright.compiler.templates.wgmma.cuda_kernel import LINE_BYTES, WgmmaGenerator, WgmmaPrinter
from kernelwright.compiler.templates.wgmma.operands import Operand, WarpSpecialised

FP8 = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


@dataclass(frozen=True, kw_only=True)
class Promoted(WarpSpecialised):
    """Scales may change from step to step. B's are the same for all of a tile's columns."""

    roles: ClassVar[tuple[Role, ...]] = ("a", "b", "a_scale", "b_scale")
    most_dots: ClassVar[int] = 1
    tile_columns: ClassVar[int] = PROMOTED_COLUMNS
    kinds: tuple[torch.dtype, ...]
    sums_fast: bool = False
    """The tensor cores may keep the whole sum."""

    @property
    def promotes(self) -> bool:
        return not self.sums_fast


@generates(Promoted, "cuda")
class PromotedGenerator(WgmmaGenerator):
    def printer(self, kernel: Kernel, config: WgmmaConfig) -> WgmmaPrinter:
        return PromotedPrinter(kernel, config, self.target, self.reserved_names())


class PromotedPrinter(WgmmaPrinter):
    LOCALS = f"{WgmmaPrinter.LOCALS} partial factors next_scales scaled_row first_term first_column"

    def __init__(self, kernel: Kernel, config: WgmmaConfig, target: Target, reserved: set[str]) -> None:
        super().__init__(kernel, config, target, reserved)
        self.payload, self.terms = self.tiling.payload_as(Promoted), LINE_BYTES // self.a.buffer.dtype.itemsize
        self.steps, self.is_fp32 = -(-self.tiling.k.extent // self.terms), self.terms == BLOCK_K
        self.kind = self.kind if self.is_fp32 else "_".join(FP8[each] for each in self.payload.kinds)
        self.scales = [*kernel.dots[0]["a_scale"], *kernel.dots[0]["b_scale"]]

    def fill(self, name: str, operand: Operand, free: Axis, first: str, line: int, lines: int, blocks: int) -> None:
        """TMA moves bytes in pairs."""
        super().fill(name, operand, free, first, line, lines, blocks)
        if not self.is_fp32:
            made = self.maps[name]
            shape, strides = (made.shape[0] // 2, *made.shape[1:]), (1, *(each // 2 for each in made.strides[1:]))
            self.maps[name] = made._replace(offset=made.offset // 2, shape=shape, strides=strides)

    def multiply(self) -> None:
        if self.payload.sums_fast:
            return super().multiply()
        config, flags, count = self.config, [self.a.is_transposed, self.bs[0].is_transposed], self.width // 2
        a, b = (f"k * {LINE_BYTES if each else 2}" for each in flags)
        self.line(f"float partial[{count}], factors[2] = {{1, 1}};")
        self.line("int previous = 0;")
        if self.scales:
            self.line(f"float next_scales[2][{len(self.scales)}];")
            self.load_scales("0")
        with self.each("at", count):
            self.line("sums[0][at] = 0;")
        with self.each("step", self.steps, unrolled=False):
            self.line(f"const unsigned long a = swizzled(pipeline.operands() + consumer * {config.rows * LINE_BYTES});")
            self.line(f"const unsigned long b = swizzled(pipeline.operands() + {config.block_m * LINE_BYTES});")
            if self.scales:
                with self.each("part", 2):
                    self.line(
                        f"factors[part] = {' * '.join(f'next_scales[part][{at}]' for at in range(len(self.scales)))};"
                    )
                self.load_scales(f"minimum(step + 1, {self.steps - 1})")
            self.line("await_phase(pipeline.full(pipeline.stage), pipeline.phase);")
            self.line("start_products();")
            with self.each("k", BLOCK_K // 16):
                self.line(f"multiply_{self.kind}<{int(flags[0])}, {int(flags[1])}>(partial, a + {a}, b + {b}, k);")
            self.line("finish_products(partial);")
            self.line(f"if (step < {self.steps - 1}) pipeline.release(pipeline.stage);")
            self.line("previous = pipeline.stage, pipeline.advance();")
            with self.each("at", count):
                self.line("sums[0][at] += partial[at] * factors[at / 2 % 2];")
        return None

    def load_scales(self, step: str) -> None:
        """Those of a step are loaded during the step before."""
        tiling = self.tiling
        names = {tiling.rows: "scaled_row", tiling.columns: "first_column", tiling.k: "first_term"}
        rewriter = placement({axis: expr(Axis(name, axis.extent)) for axis, name in names.items()})
        with self.each("part", 2), self.scope():
            row = "top + consumer * 64 + warp * 16 + part * 8 + lane / 4"
            self.line(f"const int scaled_row = minimum({row}, int({tiling.rows.extent}) - 1);")
            self.line(f"const int first_column = left, first_term = {step} * {self.terms};")
            for at, each in enumerate(self.scales):
                self.line(f"next_scales[part][{at}] = {self.text(rewriter(each))};")
