"""Helpers that are copied into generated files for CPUs."""

import ctypes
import mmap
import threading
import weakref
from typing import Any

_LIBC = ctypes.CDLL(None)


def _in_huge_pages(tensor: Any) -> Any:
    """Asks Linux for pages of 2 MB, as NumPy does. Fresh memory then costs few faults, and few translations."""
    start, end = -(-tensor.data_ptr() >> 21) << 21, (tensor.data_ptr() + tensor.nbytes) >> 21 << 21
    if start < end and hasattr(mmap, "MADV_HUGEPAGE"):
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_HUGEPAGE)
    return tensor


class _Packed:
    """What `pack` makes of some weights, kept until a byte of them changes or one is freed."""

    def __init__(self, pack: Any, checksum_for: Any) -> None:
        self.pack, self.checksum_for = pack, checksum_for
        self.lock = threading.Lock()
        self.kept: dict[tuple[int, ...], Any] = {}

    def __call__(self, *weights: Any) -> Any:
        storages = [each.untyped_storage() for each in weights]
        key, addresses = tuple(map(id, storages)), [each.data_ptr() for each in weights]
        if (packed := self.find(key, addresses, weights)) is not None:
            return packed
        with self.lock:
            if (packed := self.find(key, addresses, weights)) is None:
                self.kept.pop(key, None)
                checksum = self.checksum_for(weights)
                value, packed = checksum(weights), self.pack(*weights)
                if checksum(weights) == value:  # else they were written to meanwhile
                    watchers = [weakref.ref(each, lambda _: self.kept.pop(key, None)) for each in storages]
                    self.kept[key] = (addresses, checksum, value, packed, watchers)
        return packed

    def find(self, key: tuple[int, ...], addresses: list[int], weights: Any) -> Any:
        known = self.kept.get(key)
        return known[3] if known and known[0] == addresses and known[1](weights) == known[2] else None
