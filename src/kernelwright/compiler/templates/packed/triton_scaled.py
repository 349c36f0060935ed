"""Prints dense attention's kernel for fp32 operands that are scaled into fp16, on tiles of one sequence each."""

from dataclasses import replace

from kernelwright.compiler.codegen.base import generates
from kernelwright.compiler.ir.index import Axis
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.templates.attention.triton_kernel import AttentionPrinter
from kernelwright.compiler.templates.gemm.triton_generator import TritonGemm
from kernelwright.compiler.templates.packed.payloads import ScaledPacked

SMALL_LOADS = 8 << 10


class ScaledPrinter(AttentionPrinter):
    """It reads no key outside the tile's range, where another sequence may have a NaN."""

    LOCALS = f"{AttentionPrinter.LOCALS} end k_ok"

    def visible(self, size: int) -> str:
        with self.scope():
            before, after = map(self.text, self.dot["hidden"])
        self.line(f"end = {self.extent(self.tiling.k)} - tl.maximum(tl.min({after} + 0 * m), 0)")
        return f"{before}, end"

    def define(self, axis: Axis, text: str, block: int) -> None:
        if axis != self.tiling.k:
            return super().define(axis, text, block)
        self.masks[axis] = "k_ok"
        self.line(f"k = {text}")
        return self.line("k_ok = k < end")


@generates(ScaledPacked, "triton")
class TritonScaledPacked(TritonGemm):
    printer = ScaledPrinter

    def most_stages(self, kernel: Kernel, rows: int, columns: int, depth: int) -> int:
        """Scales and tables are fetched ahead too."""
        return TritonGemm(replace(self.target, shared_bytes=self.target.shared_bytes - SMALL_LOADS)).most_stages(
            kernel, rows, columns, depth
        )
