"""A whole training step: the caller's own Python, with its modules, clipping and update on kernels."""
