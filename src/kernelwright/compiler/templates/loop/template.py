"""The passes in `expanding.py` make these kernels, so the template is its generators."""

from kernelwright.compiler.templates.loop import cpp_kernel, triton_kernel  # noqa: F401
