"""Generic vectorised OpenMP C++ kernels, and how C++ kernels are built and launched."""
