"""A checksum of weights, which is copied into generated files."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import platform
import struct
import sys
import threading
import time
import types
from pathlib import Path
from typing import Any

import torch


class _WriteTracker:
    """Has Linux note the first write to each page, by userfaultfd's asynchronous write protection (6.7 and later).

    A page has one such bit, so all results in a process share one tracker. `resets` counts how often bits were cleared.
    """

    USERFAULTFD = {"x86_64": 323, "aarch64": 282}
    UFFDIO_API, UFFDIO_REGISTER, PAGEMAP_SCAN = 0xC018AA3F, 0xC020AA00, 0xC0606610
    USER_MODE_ONLY, WP_UNPOPULATED, WP_ASYNC, MODE_WP = 1, 1 << 13, 1 << 15, 2
    WP_MATCHING, CHECK_WPASYNC = 1, 2
    WRITTEN, FILE, PRESENT = 2, 4, 8
    # ext4, XFS and Btrfs. Once a file is synced, any write to it moves its ctime, through a mapping too.
    FILE_SYSTEMS = (0xEF53, 0x58465342, 0x9123683E)
    SETTLED_S = 2  # a newer ctime could be given again to the next write

    @classmethod
    def shared(cls) -> Any:
        holder = vars(sys.modules.setdefault("_kernelwright_write_tracker", types.ModuleType("write_tracker")))
        if "tracker" not in holder:
            os.register_at_fork(after_in_child=lambda: holder.pop("tracker", None))
        return holder.get("tracker") or holder.setdefault("tracker", cls())

    def __init__(self) -> None:
        self.lock, self.resets, self.libc = threading.Lock(), 0, ctypes.CDLL(None)
        self.faults = self.pagemap = -1
        with contextlib.suppress(KeyError, OSError, ValueError):
            self.faults = self.libc.syscall(self.USERFAULTFD[platform.machine()], os.O_CLOEXEC | self.USER_MODE_ONLY)
            fcntl.ioctl(self.faults, self.UFFDIO_API, struct.pack("3Q", 0xAA, self.WP_ASYNC | self.WP_UNPOPULATED, 0))
            self.pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)

    def scan(self, span: Any, flags: int, kinds: int, inverted: int = 0) -> bool:
        """Whether any page is of one of these kinds. With WP_MATCHING it marks all as unwritten."""
        found = (ctypes.c_uint64 * 3)()
        output = (0, 0, 0) if flags & self.WP_MATCHING else (ctypes.addressof(found), 1, 1)
        masks = (0, kinds) if inverted else (kinds, 0)
        request = bytearray(struct.pack("12Q", 96, flags, *span, 0, *output, inverted, *masks, kinds))
        return bool(fcntl.ioctl(self.pagemap, self.PAGEMAP_SCAN, request))

    def track(self, spans: list[Any]) -> Any:
        """Those spans of whole pages to which every write will show from now on, and a mark for `is_clean`."""
        tracked, files = [], dict[str, Any]()
        with self.lock:
            with contextlib.suppress(OSError):
                mappings = self.mappings() if spans and self.pagemap >= 0 else []
                for span in spans if mappings else ():
                    with contextlib.suppress(OSError):
                        if self.watch_files(span, mappings, files):
                            self.protect(span)
                            tracked.append(span)
            return tracked, (self, self.resets, tracked, files)

    def protect(self, span: Any) -> None:
        fcntl.ioctl(self.faults, self.UFFDIO_REGISTER, struct.pack("4Q", span[0], span[1] - span[0], self.MODE_WP, 0))
        if self.scan(span, self.CHECK_WPASYNC, self.WRITTEN):
            self.resets += 1
            self.scan(span, self.CHECK_WPASYNC | self.WP_MATCHING, self.WRITTEN)

    def is_clean(self, mark: Any) -> bool:
        tracker, resets, spans, files = mark
        try:
            if tracker is not self or any(self.scan(span, self.CHECK_WPASYNC, self.WRITTEN) for span in spans):
                return False
            if any(self.stamp(os.stat(path)) != stamp for path, stamp in files.items()):
                return False
        except OSError:
            return False
        return resets == self.resets or not spans  # read last, as another thread may have cleared a bit meanwhile

    @staticmethod
    def mappings() -> list[Any]:
        """The start, end, sharing, inode and path of each. None at all if a device can write to pinned pages."""
        if b"VmPin: 0 kB" not in b" ".join(Path("/proc/self/status").read_bytes().split()):
            return []
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).split("\n")[:-1]
        return [
            (*(int(each, 16) for each in span.split("-")), access.endswith("s"), int(inode), "".join(path))
            for span, access, _, _, inode, *path in (line.split(maxsplit=5) for line in lines)
        ]

    def watch_files(self, span: Any, mappings: list[Any], files: dict[str, Any]) -> bool:
        """Adds the files behind a span to `files`. False if another mapping could change it unseen."""
        for start, end, is_shared, inode, path in mappings:
            if start >= span[1] or end <= span[0] or not (inode or is_shared) or path in files:
                continue
            if not is_shared and not self.scan(span, 0, self.FILE | self.PRESENT, inverted=self.PRESENT):
                continue  # each page has been copied from the file
            status, system = os.stat(path), (ctypes.c_long * 16)()
            self.libc.statfs(os.fsencode(path), system)
            is_settled = time.time() - status.st_ctime > self.SETTLED_S
            if status.st_ino != inode or system[0] not in self.FILE_SYSTEMS or not is_settled:
                return False
            with open(path, "rb") as file:
                os.fdatasync(file)
            files[path] = self.stamp(status)
        return True

    @staticmethod
    def stamp(status: os.stat_result) -> tuple[int, ...]:
        return status.st_dev, status.st_ino, status.st_ctime_ns


class _Checksum:
    """Of every byte of some tensors. Pages that are known to be unwritten since the last call are not read again."""

    LEAST_TRACKED = 1 << 16
    RETRY_S = 3
    KEY = os.urandom(4096 + 64)

    def __init__(self, tensors: Any, library: Any) -> None:
        self.library = library
        self.known: Any = None
        self.spans, self.pages = set[Any](), dict[Any, int]()
        for at, tensor in enumerate(tensors):
            reach = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
            start = tensor.data_ptr()
            end = start + reach * tensor.element_size() * bool(tensor.numel())
            first, last = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
            if last - first < self.LEAST_TRACKED:
                self.spans.add((start, end))
            else:  # its first and last pages hold other data too
                self.spans |= {(start, first), (first, last), (last, end)}
                self.pages[first, last] = at

    def __call__(self, tensors: Any) -> int:
        tracker, known = _WriteTracker.shared(), self.known
        if known is None or time.monotonic() > known[0] or not tracker.is_clean(known[1]):
            has_gpu = torch.cuda.is_initialized()  # which writes to pinned pages unseen
            pageable = [span for span, at in self.pages.items() if not (has_gpu and tensors[at].is_pinned())]
            tracked, mark = tracker.track(pageable)
            retry = time.monotonic() + self.RETRY_S if len(tracked) < len(self.pages) else float("inf")
            rest = self.table(self.spans.difference(tracked))
            known = self.known = (retry, mark, self.read(self.table(tracked)), rest)
        return int(known[2] + self.read(known[3])) % 2**64

    @staticmethod
    def table(spans: Any) -> Any:
        return (ctypes.c_ulong * (2 * len(spans)))(*(address for span in spans for address in span))

    def read(self, table: Any) -> int:
        total = ctypes.c_ulong()
        self.library.loaded.checksum_spans(table, len(table) // 2, self.KEY, ctypes.byref(total))
        return total.value
