"""Generic Triton kernels, and how Triton kernels are built and launched."""
