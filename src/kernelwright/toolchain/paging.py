"""Keeps kernelwright's own copies of data in files, whose pages Linux can evict."""

import ctypes
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO

import numpy

from kernelwright.core.errors import UsageError
from kernelwright.core.files import cache_folder

Span = tuple[int, int]
"""An address and a number of bytes."""
PRESENT, FILE = 4, 1  # among the top three bits of an entry in /proc/self/pagemap

_mappings = weakref.WeakValueDictionary[int, mmap.mmap]()
"""Those that `map_file` made, by address."""


def file_on_disk(nbytes: int) -> IO[bytes] | None:
    """A file with no name, in a folder that no confined process can open. None if there is no ample room."""
    with suppress(OSError, UsageError):
        if shutil.disk_usage(folder := cache_folder("paged")).free > 2 * nbytes:
            return tempfile.TemporaryFile(dir=folder, buffering=0)
    return None


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(descriptor, data[written:], offset + written)


def map_file(descriptor: int) -> mmap.mmap:
    """Copy-on-write."""
    mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    _mappings[ctypes.addressof(ctypes.c_char.from_buffer(mapping))] = mapping
    return mapping


def drop_clean(spans: Iterable[Span]) -> None:
    """Unmaps the pages of each span that is still a file's own. They come back when they are read.

    A write that came after the check would be lost, so memory that `map_file` did not map is left alone.
    """
    with suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        for start, size in _whole_pages(spans):
            for base, mapping in list(_mappings.items()):
                if base <= start and start + size <= base + len(mapping) and _is_clean(pagemap, start, size):
                    mapping.madvise(mmap.MADV_DONTNEED, start - base, size)


def _is_clean(pagemap: IO[bytes], start: int, size: int) -> bool:
    """Some pages have been read, and none written."""
    entries = os.pread(pagemap.fileno(), size // mmap.PAGESIZE * 8, start // mmap.PAGESIZE * 8)
    kinds = numpy.frombuffer(entries, numpy.uint64) >> 61
    return bool(len(kinds) * mmap.PAGESIZE == size and ((kinds == 0) | (kinds == PRESENT | FILE)).all() and kinds.any())


def _whole_pages(spans: Iterable[Span]) -> Iterator[Span]:
    for address, size in spans:
        start, end = address + -address % mmap.PAGESIZE, address + size - (address + size) % mmap.PAGESIZE
        if start < end:
            yield start, end - start
