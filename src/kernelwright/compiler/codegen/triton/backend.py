"""Triton kernels, for GPUs."""

import importlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

import kernelwright.compiler.codegen.triton.generator  # noqa: F401 - it registers itself
from kernelwright.compiler.codegen.base import Backend, Function
from kernelwright.compiler.codegen.layout import wrapped
from kernelwright.compiler.codegen.snippets import python_helpers
from kernelwright.compiler.codegen.triton.launchers import keep_launchers_apart
from kernelwright.compiler.ir.sizes import guessing
from kernelwright.compiler.ir.values import Buffer
from kernelwright.core.report import Resources

NUMBERS = {torch.float64: 0.5, torch.int64: 3, torch.int32: 3, torch.bool: True}


class TritonBackend(Backend):
    languages: tuple[str, ...] = ("triton",)
    seeds, neighbours, adapted = (guessing()(each) for each in (Backend.seeds, Backend.neighbours, Backend.adapted))  # type: ignore[assignment]

    def identity(self) -> str:
        return f"triton {importlib.import_module('triton').__version__} on {self.target.name}"

    def section(self, functions: Sequence[Function]) -> str:
        kernels = "\n\n\n".join(function.source for function in functions)
        if functions and self.target.device != "cpu":
            rows = [f"({each.name}, {', '.join(map(_example, each.buffers))})" for each in functions]
            rows += ["tensor_cores=True"] * ("tl.dot(" in kernels)
            kernels += "\n\n\n# Each kernel, and the types of its arguments.\n_triton = _TritonLibrary(\n"
            kernels += "".join(wrapped(f"    {row},\n") for row in rows) + ")"
        helpers = python_helpers(__package__, ("runtime.py", "library_runtime.py"), kernels)
        return f"{helpers}\n\n\n{kernels}"

    def ready_check(self, functions: Sequence[Function], gpu: str) -> str:
        return f"_triton.ready({gpu})" if functions and self.target.device != "cpu" else ""

    def build(self, namespace: dict[str, Any], functions: Sequence[Function]) -> None:
        if functions and self.target.device != "cpu":
            keep_launchers_apart()
            with torch.cuda.device(self.target.device), ThreadPoolExecutor() as pool:
                namespace["_triton"].load(torch.cuda.current_device(), pool.map)

    def resources(self, namespace: dict[str, Any], functions: Sequence[Function]) -> tuple[Resources, ...]:
        loaded = (x for each in functions for x in namespace[each.name].loaded.values())
        return tuple(
            Resources(registers=x.n_regs, local_bytes=4 * x.n_spills, shared_bytes=x.metadata.shared) for x in loaded
        )


def _example(buffer: Buffer) -> str:
    return str(NUMBERS[buffer.dtype] if buffer.strides is None else buffer.dtype)
