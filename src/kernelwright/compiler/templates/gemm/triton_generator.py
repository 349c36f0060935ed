"""GEMMs in Triton."""

import torch

from kernelwright.compiler.codegen.base import Rendered, generates
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.values import Buffer
from kernelwright.compiler.templates.gemm.payloads import Gemm, Prologue
from kernelwright.compiler.templates.gemm.triton_config import Tile, TileSpace, count_tiles
from kernelwright.compiler.templates.gemm.triton_kernel import GemmPrinter
from kernelwright.compiler.templates.gemm.triton_prologue import ProloguePrinter
from kernelwright.compiler.templates.gemm.triton_tma import TmaPrinter


@generates(Gemm, "triton")
class TritonGemm(TileSpace):
    printer = GemmPrinter

    def render(self, kernel: Kernel, tile: Tile, name: str, checks: bool) -> Rendered:
        assert kernel.dot
        printer = TmaPrinter if tile.tma else self.printer
        flags = Buffer("recompute", (count_tiles(kernel, tile),), (1,), torch.float32)
        recompute = flags if kernel.dot.may_need_repair else None
        functions = [printer(kernel, tile, recompute).product(name)]
        if recompute and checks:
            functions.append(printer(kernel, tile, recompute).recomputation(f"{name}_repair", self.target.sm_count))
        return Rendered(tuple(functions))


@generates(Prologue, "triton")
class TritonPrologue(TritonGemm):
    printer = ProloguePrinter
