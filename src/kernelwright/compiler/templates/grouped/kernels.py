"""The printers of the plain kernels, with one more line."""

import contextlib
from collections.abc import Iterator
from typing import Any

from kernelwright.compiler.codegen.base import generates
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.templates.gemm import cpp_kernel, triton_kernel
from kernelwright.compiler.templates.gemm.cpp_generator import PanelGenerator
from kernelwright.compiler.templates.gemm.triton_generator import TritonGemm
from kernelwright.compiler.templates.grouped.payloads import GroupedGemm


class CppGemmPrinter(cpp_kernel.GemmPrinter):
    LOCALS = f"{cpp_kernel.GemmPrinter.LOCALS} group"

    @contextlib.contextmanager
    def tasks(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        with super().tasks(*args, **kwargs):
            self.line(f"const long group = {self.text(self.dot['group'][0])};")
            yield


class TritonGemmPrinter(triton_kernel.GemmPrinter):
    LOCALS = f"{triton_kernel.GemmPrinter.LOCALS} group"

    def open_tile(self) -> None:
        super().open_tile()
        self.line(f"group = {self.text(self.dot['group'][0])}")


@generates(GroupedGemm, "cpp")
class CppGroupedGemm(PanelGenerator):
    printer = CppGemmPrinter


@generates(GroupedGemm, "triton")
class TritonGroupedGemm(TritonGemm):
    printer = TritonGemmPrinter

    def suits_tma(self, kernel: Kernel) -> bool:
        return False
