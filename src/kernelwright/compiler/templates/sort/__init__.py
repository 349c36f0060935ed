"""Kernels that sort each row, among their other work."""
