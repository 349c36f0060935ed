"""PyTorch's own matmuls and convolutions."""
