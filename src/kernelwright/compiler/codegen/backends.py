"""The back end for a device."""

from dataclasses import replace
from importlib.util import find_spec

from kernelwright.compiler.codegen.base import Backend
from kernelwright.compiler.codegen.cpp.backend import CppBackend
from kernelwright.compiler.codegen.cuda.backend import CudaBackend
from kernelwright.compiler.codegen.triton.backend import TritonBackend
from kernelwright.compiler.target import target_of
from kernelwright.core.errors import UsageError


def backend_for(device: str, language: str | None = None) -> Backend:
    native = "cpp" if device == "cpu" else "triton"
    if language not in (None, native):
        raise UsageError(
            f"Cannot write {language!r} kernels for {device}", f"Use --language {native}, or leave it out."
        )
    if native == "cpp":
        return CppBackend()
    if find_spec("triton") is None:
        raise UsageError("GPU kernels need Triton, which is not installed", "Run: pip install triton")
    target, has_nvrtc = target_of(device), find_spec("cuda") and find_spec("cuda.bindings")
    return (CudaBackend if target.mma == "wgmma" and has_nvrtc and language is None else TritonBackend)(target)


def with_dependent_launch(backend: Backend) -> Backend:
    """For steps of text generation, if the target has it."""
    return type(backend)(replace(backend.target, dependent_launch=True)) if backend.target.cuda_cpp else backend
