"""Keeps memory that is not in use in files, whose pages Linux can evict. Values and addresses never change."""

import ctypes
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy

from kernelwright.core.errors import UsageError
from kernelwright.core.files import cache_folder

Span = tuple[int, int]
"""An address and a number of bytes."""
MAP_FIXED, MREMAP_MAYMOVE, MREMAP_FIXED = 0x10, 1, 2
PRESENT, FILE = 4, 1  # among the top three bits of an entry in /proc/self/pagemap
READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
BLOCK_BYTES = 64 << 20

_libc = ctypes.CDLL(None, use_errno=True)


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


def drop_clean(spans: Iterable[Span]) -> None:
    """Unmaps the pages of each span that is still a file's own. They come back when they are read."""
    with suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        for start, size in _whole_pages(spans):
            entries = os.pread(pagemap.fileno(), size // mmap.PAGESIZE * 8, start // mmap.PAGESIZE * 8)
            kinds = numpy.frombuffer(entries, numpy.uint64) >> 61
            if len(kinds) * mmap.PAGESIZE == size and ((kinds == 0) | (kinds == PRESENT | FILE)).all() and kinds.any():
                _call("madvise", start, size, mmap.MADV_DONTNEED)


@contextmanager
def paged_out(spans: Iterable[Span]) -> Iterator[None]:
    """Within, ordinary memory is a copy-on-write mapping of a file.

    They can be read at any time. A write from another thread is lost if it comes as its block moves, out or back.
    """
    blocks = [
        (at, min(BLOCK_BYTES, start + size - at))
        for start, size in (() if _has_pinned_memory() else _mapped_from(0, list(_whole_pages(spans))))
        for at in range(start, start + size, BLOCK_BYTES)
    ]
    with ExitStack() as stack:
        if blocks and (file := file_on_disk(sum(size for _, size in blocks))):
            descriptor, offset = stack.enter_context(file).fileno(), 0
            stack.callback(_page_in, os.fstat(descriptor).st_ino, blocks)
            with suppress(OSError):  # the rest stays where it is
                for start, size in blocks:
                    write_at(descriptor, memoryview((ctypes.c_char * size).from_address(start)).cast("B"), offset)
                    _call("mmap", start, size, READ_WRITE, mmap.MAP_PRIVATE | MAP_FIXED, descriptor, offset)
                    offset += size
        yield


def _page_in(inode: int, blocks: list[Span]) -> None:
    """Some may have been freed since."""
    with suppress(OSError):  # with no memory for them, the mapping goes on serving
        for start, size in _mapped_from(inode, blocks):
            copy = _call("mmap", 0, size, READ_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
            ctypes.memmove(copy, start, size)
            _call("mremap", copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, start)


def _whole_pages(spans: Iterable[Span]) -> Iterator[Span]:
    for address, size in spans:
        start, end = address + -address % mmap.PAGESIZE, address + size - (address + size) % mmap.PAGESIZE
        if start < end:
            yield start, end - start


def _has_pinned_memory() -> bool:
    """Locked, or in use by a device. Linux does not say which pages."""
    with suppress(OSError):
        return b"VmLck: 0 kB VmPin: 0 kB" not in b" ".join(Path("/proc/self/status").read_bytes().split())
    return True


def _mapped_from(inode: int, spans: list[Span]) -> list[Span]:
    """Those that lie wholly in private, writable mappings of this file. Anonymous memory has inode 0."""
    runs: list[list[int]] = []
    for addresses, access, _, _, number, *_ in map(bytes.split, Path("/proc/self/maps").read_bytes().splitlines()):
        if access == b"rw-p" and int(number) == inode:
            low, high = (int(each, 16) for each in addresses.split(b"-"))
            runs.append([runs.pop()[0] if runs and runs[-1][1] == low else low, high])
    return [(at, size) for at, size in spans if any(low <= at and at + size <= high for low, high in runs)]


def _call(name: str, *args: int) -> int:
    function = getattr(_libc, name)
    function.restype = ctypes.c_int if name == "madvise" else ctypes.c_long
    if (result := function(*map(ctypes.c_long, args))) == -1:
        raise OSError(ctypes.get_errno(), name)
    return int(result)
