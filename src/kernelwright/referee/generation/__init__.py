"""Judging a `generate` method. The models are too large to copy, so this runs in the caller's process."""
