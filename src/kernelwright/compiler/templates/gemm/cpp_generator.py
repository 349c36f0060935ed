"""GEMMs in C++."""

from kernelwright.compiler.codegen.base import Generator, Rendered, generates
from kernelwright.compiler.codegen.cpp.generator import HEADERS, rendered, reserved_names
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.tiling import Tiling
from kernelwright.compiler.templates.gemm.cpp_config import Panel, PanelSpace
from kernelwright.compiler.templates.gemm.cpp_kernel import GemmPrinter
from kernelwright.compiler.templates.gemm.cpp_prepacked import PrepackedPrinter
from kernelwright.compiler.templates.gemm.cpp_prologue import ProloguePrinter
from kernelwright.compiler.templates.gemm.cpp_reduction_epilogue import ReductionEpiloguePrinter
from kernelwright.compiler.templates.gemm.payloads import Gemm, Prepacked, Prologue

HEADERS.add(__package__, "gemm.h")


class PanelGenerator(PanelSpace):
    printer = GemmPrinter

    def printer_for(self, kernel: Kernel) -> type[GemmPrinter]:
        return self.printer

    def render(self, kernel: Kernel, panel: Panel, name: str, checks: bool) -> Rendered:
        printer = self.printer_for(kernel)(kernel, panel, self.lanes, self.threads, reserved_names())
        return rendered([printer], name, checks)


class SeedsOnly(PanelGenerator):
    """For kernels whose few schedules are all among their seeds."""

    neighbours = Generator.neighbours  # type: ignore[assignment]
    adapted = Generator.adapted  # type: ignore[assignment]


@generates(Gemm, "cpp")
class CppGemm(PanelGenerator):
    def printer_for(self, kernel: Kernel) -> type[GemmPrinter]:
        return ReductionEpiloguePrinter if kernel.sweeps else GemmPrinter


@generates(Prologue, "cpp")
class CppPrologue(PanelGenerator):
    printer = ProloguePrinter


@generates(Prepacked, "cpp")
class CppPrepacked(PanelGenerator):
    printer = PrepackedPrinter

    def shaped(self, tiling: Tiling, vectors: int, depth: int, height: int, count: int) -> Panel:
        """A block of sums spans a panel, or an even part of one."""
        in_panel = tiling.payload_as(Prepacked).panel // self.lanes
        vectors = max(each for each in range(1, self.accumulators // 6 + 1) if in_panel % each == 0)
        return super().shaped(tiling, vectors, depth, height, count)
