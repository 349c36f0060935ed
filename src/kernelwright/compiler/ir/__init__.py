"""The graph, the kernel and the program, with the algebra of indices and sizes under them."""
