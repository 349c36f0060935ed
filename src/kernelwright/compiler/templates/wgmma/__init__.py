"""A warp-specialised 16-bit GEMM for Hopper."""
