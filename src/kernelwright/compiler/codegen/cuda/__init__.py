"""CUDA C++ beside Triton: what its kernels share, and how they are built and launched."""
