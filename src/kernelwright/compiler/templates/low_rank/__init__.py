"""Low-rank adapters: thin products beside a 16-bit matmul."""
