"""The pass in `rolling.py` makes these kernels, so the template is its generator."""

from kernelwright.compiler.templates.recurrent import cpp_kernel, cuda_kernel, triton_kernel  # noqa: F401
