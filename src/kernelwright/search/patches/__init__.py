"""Patches: what a writer changes in the compiler's work, while the rest is kept."""
