"""Matmuls as tiled kernels, and the loop nest that convolutions and attention build on."""
