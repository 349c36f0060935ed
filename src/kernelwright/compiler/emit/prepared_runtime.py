"""Helpers that are copied into generated files for CPUs. The package reads this file and never imports it."""

import ctypes
import mmap
import threading
import weakref
from typing import Any

import torch

_LIBC = ctypes.CDLL(None)


def _in_huge_pages(tensor: Any) -> Any:
    """Asks Linux for pages of 2 MB, as NumPy does. Fresh memory then costs few faults, and few translations."""
    start, end = -(-tensor.data_ptr() >> 21) << 21, (tensor.data_ptr() + tensor.nbytes) >> 21 << 21
    if start < end and hasattr(mmap, "MADV_HUGEPAGE"):
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_HUGEPAGE)
    return tensor


class _Packed:
    """What `pack` makes of some weights, kept until one of them changes or is freed."""

    def __init__(self, pack: Any, library: Any) -> None:
        self.pack, self.library = pack, library
        self.lock = threading.Lock()
        self.kept: dict[tuple[int, ...], Any] = {}

    def __call__(self, *weights: Any) -> Any:
        if any(map(torch.Tensor.is_inference, weights)):  # these have no version
            return self.pack(*weights)
        storages = [each.untyped_storage() for each in weights]
        key = tuple(map(id, storages))
        state = [(id(each), each.data_ptr(), each._version) for each in weights]
        if (packed := self.find(key, state)) is None:
            with self.lock:
                if (packed := self.find(key, state)) is None:
                    self.kept.pop(key, None)
                    table = self.table(weights)
                    digest, packed = self.digest(table), self.pack(*weights)
                    watchers = [weakref.ref(each, lambda _: self.kept.pop(key, None)) for each in storages]
                    self.kept[key] = (state, table, digest, packed, watchers)
        return packed

    def find(self, key: tuple[int, ...], state: list[Any]) -> Any:
        known = self.kept.get(key)
        return known[3] if known and known[0] == state and known[2] == self.digest(known[1]) else None

    @staticmethod
    def table(weights: Any) -> Any:
        """For each: its address, its item size, and the length and stride of its first two wide dimensions."""
        numbers = []
        for each in weights:
            wide = [number for pair in zip(each.shape, each.stride(), strict=True) if pair[0] > 1 for number in pair]
            numbers += [each.data_ptr(), each.element_size(), *[*wide, 1, 0, 1, 0][:4]] * bool(each.numel())
        return (ctypes.c_long * len(numbers))(*numbers)

    def digest(self, table: Any) -> int:
        """Of one element in each row and column. A change through `.data` or NumPy leaves the version as it was."""
        result = ctypes.c_ulong()
        self.library.loaded.digest_diagonals(table, len(table) // 6, ctypes.byref(result))
        return result.value
