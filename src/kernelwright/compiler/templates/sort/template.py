"""Fusion makes these kernels from `Sort` nodes, so the template is its two generators."""

from kernelwright.compiler.templates.sort import cpp_kernel, triton_kernel  # noqa: F401
