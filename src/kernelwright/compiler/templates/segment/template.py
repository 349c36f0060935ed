"""Fusion makes these kernels from `Segments` nodes, so the template is its three generators."""

from kernelwright.compiler.templates.segment import cpp_kernel, cuda_kernel, triton_kernel  # noqa: F401
