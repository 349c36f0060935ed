"""Fusion makes these kernels from `Scatter` nodes, so the template is its two generators."""

from kernelwright.compiler.templates.scatter import cpp_kernel, triton_kernel  # noqa: F401
