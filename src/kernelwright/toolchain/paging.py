"""Keeps kernelwright's own copies of data in files, whose pages Linux can evict."""

import ctypes
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import IO

from kernelwright.core.errors import UsageError
from kernelwright.core.files import cache_folder
from kernelwright.core.pages import Span, is_clean, whole_pages

MOST_MAPPED_BYTES, WATCH_INTERVAL_S = 16 << 20, 0.002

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
        for start, size in whole_pages(spans):
            for base, mapping in list(_mappings.items()):
                if base <= start and start + size <= base + len(mapping) and is_clean(pagemap, start, size):
                    mapping.madvise(mmap.MADV_DONTNEED, start - base, size)


class Unmapper:
    """While it runs, little of a shared mapping is resident in this process. The file keeps what is written.

    Linux evicts unmapped pages before any other, and a monitor that ends large processes does not count them.
    """

    def __init__(self, shared: mmap.mmap) -> None:
        self._mapping = weakref.ref(shared)
        self.start()

    def start(self) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=(self._stopped,), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        self.unmap()

    def unmap(self) -> None:
        if (mapping := self._mapping()) is not None:
            mapping.madvise(mmap.MADV_DONTNEED)

    def _watch(self, stopped: threading.Event) -> None:
        with suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as status:

            def mapped() -> int:
                return int(os.pread(status.fileno(), 256, 0).split()[2]) * mmap.PAGESIZE

            least = mapped()
            while not stopped.wait(WATCH_INTERVAL_S) and self._mapping() is not None:
                if mapped() > least + MOST_MAPPED_BYTES:
                    self.unmap()
                    least = mapped()
                least = min(least, mapped())
