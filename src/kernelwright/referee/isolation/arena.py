"""Memory that the judge shares with its workers: a sealed memory file on a CPU, CUDA IPC on a GPU."""

import ctypes
import fcntl
import mmap
import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelwright.toolchain import cuda_driver

GUARD_BYTES = 4096
POISON = 0xFF
"""As floats this byte is NaN, and as integers -1."""


@dataclass(frozen=True)
class Slot:
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    nbytes: int
    device: str
    """A GPU task may have some tensors on the host. They travel through the GPU's arena."""


@dataclass(frozen=True)
class SharedTensors:
    """Where some contiguous tensors lie in an arena."""

    handle: bytes
    slots: tuple[Slot, ...]


def tensor_at(address: int, slot: Slot, device: str) -> Tensor:
    """A tensor with a storage of its own over memory that it does not own."""
    empty = torch.empty(0 if slot.nbytes else slot.shape, dtype=slot.dtype, device=device)
    if not slot.nbytes:
        return empty
    storage = torch._C._construct_storage_from_data_pointer(address + slot.offset, empty.device, slot.nbytes)
    return empty.set_(storage, 0, (slot.nbytes // slot.dtype.itemsize,), (1,)).view(slot.shape).detach()


def lay_out(tensors: Sequence[Tensor], devices: Sequence[str] = (), shift: int = 0) -> tuple[tuple[Slot, ...], int]:
    """Slots with a guard zone on each side, and the bytes that they span."""
    slots, end = [], shift + GUARD_BYTES
    for tensor, device in zip(tensors, devices or [str(tensor.device) for tensor in tensors], strict=True):
        nbytes = tensor.numel() * tensor.element_size()
        slots.append(Slot(end, tensor.dtype, tuple(tensor.shape), nbytes, device))
        end += (nbytes + 511) // 512 * 512 + GUARD_BYTES
    return tuple(slots), end


def _map(descriptor: int, size: int) -> tuple[mmap.mmap, int]:
    mapping = mmap.mmap(descriptor, size)
    return mapping, ctypes.addressof(ctypes.c_char.from_buffer(mapping))


class Arena:
    """The judge's side. It grows by moving, and frees nothing until it is closed, since others may still map it."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.descriptor: int | None = None
        self.size = self._address = 0
        self.handle = b""
        self._allocations: list[Any] = []

    def has_room(self, tensors: Sequence[Tensor]) -> bool:
        return lay_out(tensors)[1] <= self.size

    def reserve(self, tensors: Sequence[Tensor], shift: int = 0) -> SharedTensors:
        """Room for tensors like these."""
        slots, end = lay_out(tensors, shift=shift)
        if end > self.size:
            spare = end // 64 if end > 1 << 28 else 2 * end  # for probes with padded rows or larger sizes
            self._allocate((((end + spare) >> 21) + 1) << 21)
        return SharedTensors(self.handle, slots)

    def wipe(self, shared: SharedTensors) -> None:
        end = max((slot.offset + slot.nbytes + 7) // 8 * 8 for slot in shared.slots) if shared.slots else 0
        self._bytes(0, end + GUARD_BYTES).view(torch.int64).fill_(-1)

    def write(self, tensors: Sequence[Tensor], shift: int = 0) -> SharedTensors:
        """Tensors of equal sizes get equal addresses, unless `shift` moves them."""
        shared = self.reserve(tensors, shift)
        if shift:
            self._bytes(0, shift).fill_(POISON)
        for zone in self._guard_zones(shared):
            zone.fill_(POISON)
        for place, tensor in zip(self.read(shared), tensors, strict=True):
            place.copy_(tensor)
        return shared

    def read(self, shared: SharedTensors) -> list[Tensor]:
        return [tensor_at(self._address, slot, self.device) for slot in shared.slots]

    def guards_intact(self, shared: SharedTensors) -> bool:
        return bool((torch.cat(self._guard_zones(shared)) == POISON).all())

    def close(self) -> None:
        for allocation in self._allocations if self.device != "cpu" else ():
            cuda_driver.free(allocation)
        self._allocations, self.size = [], 0

    def _guard_zones(self, shared: SharedTensors) -> list[Tensor]:
        first = shared.slots[0].offset - GUARD_BYTES if shared.slots else 0
        starts = [first, *(slot.offset + slot.nbytes for slot in shared.slots)]
        return [self._bytes(start, GUARD_BYTES) for start in starts]

    def _bytes(self, start: int, count: int) -> Tensor:
        return tensor_at(self._address, Slot(start, torch.uint8, (count,), count, self.device), self.device)

    def _new_file(self, size: int) -> int:
        descriptor = os.memfd_create("kernelwright", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
        return descriptor

    def _allocate(self, size: int) -> None:
        if self.device == "cpu":
            self.descriptor = self._new_file(size)
            mapping, self._address = _map(self.descriptor, size)
            self.handle = secrets.token_bytes(8)
            self._allocations.append(mapping)
        else:
            torch.cuda.empty_cache()
            self._address, self.handle = cuda_driver.allocate_shared(size)
            self._allocations.append(self._address)
        self.size = size


class Attachments:
    """A worker's side."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._addresses: dict[bytes, int] = {}
        self.mappings: dict[bytes, mmap.mmap] = {}

    def attach(self, handle: bytes, size: int, descriptor: int | None) -> None:
        if descriptor is None:
            self._addresses[handle] = cuda_driver.open_shared(handle)
        else:
            self.mappings[handle], self._addresses[handle] = _map(descriptor, size)
            os.close(descriptor)

    def read(self, shared: SharedTensors) -> list[Tensor]:
        return [tensor_at(self._addresses[shared.handle], slot, self.device) for slot in shared.slots]
