"""The printers of the plain kernels, with one more line."""

import contextlib
from collections.abc import Iterator
from typing import Any

from kernelwright.compiler.codegen.base import generates
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.templates.gemm import cpp_kernel, triton_kernel
from kernelwright.compiler.templates.gemm.cpp_generator import PanelGenerator
from kernelwright.compiler.templates.gemm.triton_generator import TritonGemm
from kernelwright.compiler.templates.grouped.payloads import LINES, GroupedGemm


class CppGemmPrinter(cpp_kernel.GemmPrinter):
    LOCALS = f"{cpp_kernel.GemmPrinter.LOCALS} group"

    @contextlib.contextmanager
    def tasks(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        with super().tasks(*args, **kwargs):
            self.line(f"const long group = {self.text(self.dot['group'][0])};")
            yield


class SkippingPrinter(CppGemmPrinter):
    """A tile's terms are hidden all or none."""

    @contextlib.contextmanager
    def each_stretch(self, first: str, end: str) -> Iterator[None]:
        for skipped in self.dot["hidden"][1:]:
            self.line(f"if ({self.text(skipped)}) __builtin_memset(sums, 0, sizeof sums);")
            self.line("else")
        with super().each_stretch(first, end):
            yield


class TritonGemmPrinter(triton_kernel.GemmPrinter):
    LOCALS = f"{triton_kernel.GemmPrinter.LOCALS} group {' '.join(LINES)}"

    def open_tile(self) -> None:
        super().open_tile()
        for name, table in (
            *zip(["group"], self.dot["group"], strict=False),
            *zip(LINES, self.dot["line"], strict=False),
        ):
            self.line(f"{name} = {self.text(table)}")


@generates(GroupedGemm, "cpp")
class CppGroupedGemm(PanelGenerator):
    printer = SkippingPrinter


@generates(GroupedGemm, "triton")
class TritonGroupedGemm(TritonGemm):
    printer = TritonGemmPrinter

    def suits_tma(self, kernel: Kernel) -> bool:
        return False
