"""How much freed memory glibc's malloc keeps in a worker. With another C library these do nothing."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
USUAL_MMAP_BYTES, LEAST_MMAP_BYTES = 32 << 20, 256 << 10


def settle() -> None:
    """Start where glibc's moving thresholds end up, so that page faults do not depend on what ran before."""
    _set(M_MMAP_THRESHOLD, USUAL_MMAP_BYTES)
    _set(M_TRIM_THRESHOLD, 1 << 30)


@contextmanager
def large_blocks_returned() -> Iterator[None]:
    """For a pass over all weights. The heap would grow by each temporary: an aligned block misses its own gap."""
    _set(M_MMAP_THRESHOLD, LEAST_MMAP_BYTES)
    try:
        yield
    finally:
        _set(M_MMAP_THRESHOLD, USUAL_MMAP_BYTES)


def release_freed_memory() -> None:
    gc.collect()
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _set(option: int, value: int) -> None:
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(option, value)
