"""Which pages of this process's memory are still a mapped file's own."""

import ctypes
import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO

import numpy

Span = tuple[int, int]
"""An address and a number of bytes."""
PRESENT, FILE = 4, 1  # among the top three bits of an entry in /proc/self/pagemap


def drop_unwritten(spans: Iterable[Span]) -> None:
    """Unmaps those spans that have only been read. No other thread may be writing to them."""
    with suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        for start, size in whole_pages(spans):
            if is_clean(pagemap, start, size):
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def is_clean(pagemap: IO[bytes], start: int, size: int) -> bool:
    """Some pages have been read, and none written."""
    entries = os.pread(pagemap.fileno(), size // mmap.PAGESIZE * 8, start // mmap.PAGESIZE * 8)
    kinds = numpy.frombuffer(entries, numpy.uint64) >> 61
    return bool(len(kinds) * mmap.PAGESIZE == size and ((kinds == 0) | (kinds == PRESENT | FILE)).all() and kinds.any())


def whole_pages(spans: Iterable[Span]) -> Iterator[Span]:
    for address, size in spans:
        start, end = address + -address % mmap.PAGESIZE, address + size - (address + size) % mmap.PAGESIZE
        if start < end:
            yield start, end - start
