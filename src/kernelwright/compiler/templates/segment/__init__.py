"""Sums over segments of uneven length, such as the rows of a CSR matrix."""
