"""Attention within sequences that are packed into one tensor, or into the pages of a cache."""
