"""Thin contractions as multiplications and a sum, which fuse like any others."""
