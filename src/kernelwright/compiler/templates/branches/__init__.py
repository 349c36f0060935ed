"""Small independent kernels in one Triton launch."""
