"""CUDA C++ beside Triton, for what Triton cannot say: taps read in shared memory, and operands made in registers."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from kernelwright.compiler.codegen.base import Function, argument_types
from kernelwright.compiler.codegen.cuda import cluster_rows, small_kernels  # noqa: F401 - they register themselves
from kernelwright.compiler.codegen.cuda.generator import HEADERS
from kernelwright.compiler.codegen.cuda.wgmma import wgmma_helper
from kernelwright.compiler.codegen.layout import wrapped
from kernelwright.compiler.codegen.snippets import cpp_helpers, python_helpers
from kernelwright.compiler.codegen.triton.backend import TritonBackend
from kernelwright.compiler.ir.sizes import varies
from kernelwright.compiler.ir.values import SizeArgument
from kernelwright.compiler.target import Target
from kernelwright.core.report import Resources


def with_alignment(function: Function, launcher: str) -> str:
    return f"_aligned({launcher}, {', '.join(map(str, function.aligned))})" if function.aligned else launcher


class CudaBackend(TritonBackend):
    languages = ("cuda", "triton")

    def __init__(self, target: Target) -> None:
        super().__init__(replace(target, cuda_cpp=True))

    def source(self, functions: Sequence[Function]) -> str:
        kernels = "\n\n".join(function.source for function in functions)
        needs = sorted({need for function in functions for need in function.needs})
        instructions = [wgmma_helper(kind, int(columns)) for kind, columns in map(str.split, needs)]
        return "\n\n".join([cpp_helpers(HEADERS.text, kernels), *instructions, kernels])

    def cuda_section(self, functions: Sequence[Function]) -> str:
        lines = [f'_cuda = _CudaLibrary(r"""\n{self.source(functions)}\n""")']
        for each in functions:
            blocks, *rest = each.launch
            sizes = ", ".join(buffer.name for buffer in each.buffers if isinstance(buffer, SizeArgument))
            grid = f"lambda {sizes}: {blocks}" if varies(blocks) else str(blocks)
            options, maps = ["is_dependent=True"] * each.is_dependent, ["_tensor_map"] * len(each.tensor_maps)
            arguments = ", ".join([f'"{each.name}"', grid, *map(str, rest), *maps, *argument_types(each), *options])
            launcher = f"_cuda.function({arguments})"
            if maps:
                launcher = f"_with_tensor_maps({launcher}, lambda {sizes}: {list(map(tuple, each.tensor_maps))})"
            lines.append(wrapped(f"{each.name} = {with_alignment(each, launcher)}"))
        helpers = python_helpers(__package__, "runtime.py", "\n".join(["_CudaLibrary", *lines[1:]]))
        return "\n".join([helpers, "\n", "_TENSOR = ctypes.c_void_p", *lines])

    def section(self, functions: Sequence[Function]) -> str:
        triton, cuda = ([each for each in functions if bool(each.launch) == wanted] for wanted in (False, True))
        return "\n\n\n".join(
            ([super().section(triton)] if triton else []) + ([self.cuda_section(cuda)] if cuda else [])
        )

    def ready_check(self, functions: Sequence[Function], gpu: str) -> str:
        cuda = f"_cuda.ready({gpu})" * (self.target.device != "cpu" and any(each.launch for each in functions))
        return " and ".join(filter(None, [cuda, super().ready_check([x for x in functions if not x.launch], gpu)]))

    def build(self, namespace: dict[str, Any], functions: Sequence[Function]) -> None:
        super().build(namespace, [each for each in functions if not each.launch])
        if any(each.launch for each in functions) and self.target.device != "cpu":
            with torch.cuda.device(self.target.device):
                namespace["_cuda"].modules[torch.cuda.current_device()] = namespace["_cuda"].load()

    def resources(self, namespace: dict[str, Any], functions: Sequence[Function]) -> tuple[Resources, ...]:
        found = super().resources(namespace, [each for each in functions if not each.launch])
        if self.target.device == "cpu":
            return found
        with torch.cuda.device(self.target.device):
            return (*found, *(_resources(namespace["_cuda"], each) for each in functions if each.launch))


def _resources(library: Any, function: Function) -> Resources:
    handle, value, module = ctypes.c_void_p(), ctypes.c_int(), library.modules[torch.cuda.current_device()]
    library.call("cuModuleGetFunction", ctypes.byref(handle), module, function.name.encode())

    def attribute(number: int) -> int:
        library.call("cuFuncGetAttribute", ctypes.byref(value), number, handle)
        return value.value

    static_bytes, local_bytes, registers = map(attribute, (1, 3, 4))
    return Resources(registers=registers, local_bytes=local_bytes, shared_bytes=static_bytes + function.launch[2])
