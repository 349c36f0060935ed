"""What the generators of CUDA C++ share."""

from kernelwright.compiler.codegen.base import Function, Generator, Rendered
from kernelwright.compiler.codegen.snippets import Headers
from kernelwright.compiler.ir.ops import OPS

HEADERS = Headers(__package__, "hopper.h", "scalar.h")


class CudaGenerator(Generator):
    @staticmethod
    def reserved_names() -> set[str]:
        return {*HEADERS.names, *OPS}

    @staticmethod
    def rendered(*functions: Function) -> Rendered:
        return Rendered(functions, language="cuda")
