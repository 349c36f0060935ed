"""Kernels as source text: the generic generators, what the templates' generators share, and a back end by language."""
