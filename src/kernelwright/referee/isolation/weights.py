"""Sets of weights that never change. Each lies once in a file that no worker can write, whoever uses it."""

import fcntl
import os
import weakref
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Self, TypeVar

import torch
from torch import Tensor

from kernelwright.referee.isolation.arena import Slot
from kernelwright.tasks.large_parameters import spans_of
from kernelwright.toolchain import malloc, paging, sandbox

Made = TypeVar("Made")
ALIGNMENT = 512
_SEALS = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL


class SealedFile:
    """Tensors that a worker cannot change, even with the descriptor.

    A memory file has the kernel's seals. A file on disk, whose pages can be evicted, is left open for reading alone,
    and Landlock keeps a candidate from opening it again.
    """

    def __init__(self, bytes_on_disk: int = 0) -> None:
        self._writable = paging.file_on_disk(bytes_on_disk) if bytes_on_disk and sandbox.isolation() else None
        self.is_on_disk = self._writable is not None
        if self._writable:
            self.descriptor = os.open(f"/proc/self/fd/{self._writable.fileno()}", os.O_RDONLY)
        else:
            self.descriptor = os.memfd_create("kernelwright-weights", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        weakref.finalize(self, os.close, self.descriptor)
        self._size = ALIGNMENT

    def append(self, tensor: Tensor) -> Slot:
        slot = Slot(self._size, tensor.dtype, tuple(tensor.shape), tensor.nbytes, str(tensor.device))
        flat = tensor.detach().resolve_conj().resolve_neg().contiguous().cpu().as_strided((tensor.numel(),), (1,))
        descriptor = self._writable.fileno() if self._writable else self.descriptor
        paging.write_at(descriptor, flat.view(torch.uint8).numpy().data, slot.offset)
        self._size += (slot.nbytes // ALIGNMENT + 1) * ALIGNMENT
        return slot

    def seal(self) -> None:
        if self._writable:
            with self._writable:
                self._writable.truncate(self._size)
        else:
            os.ftruncate(self.descriptor, self._size)
            fcntl.fcntl(self.descriptor, fcntl.F_ADD_SEALS, _SEALS)


def map_privately(descriptor: int, slots: Mapping[str, Slot]) -> dict[str, Tensor]:
    """Tensors on the CPU that take no memory until they are written, and whose writes nothing else sees."""
    mapping = paging.map_file(descriptor)

    def tensor_in(slot: Slot) -> Tensor:
        if not slot.nbytes:
            return torch.empty(slot.shape, dtype=slot.dtype, device="cpu")
        flat = torch.frombuffer(mapping, dtype=slot.dtype, count=slot.nbytes // slot.dtype.itemsize, offset=slot.offset)
        return flat.resize_(slot.shape)  # a view would be a second user of the storage

    tensors = {slot: tensor_in(slot) for slot in slots.values()}
    return {name: tensors[slot] for name, slot in slots.items()}


class Weights(dict[str, Tensor]):
    """By their names in the state dict. Tied weights are one tensor. Those in a file are on the CPU."""

    def __init__(
        self, tensors: Mapping[str, Tensor], file: SealedFile | None = None, slots: Mapping[str, Slot] | None = None
    ) -> None:
        super().__init__(tensors)
        self.file, self.slots = file, dict(slots or {})

    @classmethod
    def copy_of(cls, live: Mapping[str, Tensor], device: str, are_large: bool = False) -> Self:
        """Large ones are kept out of the device's memory: a GPU's on the host, and a CPU's on disk."""
        if (device == "cpu" or are_large) and all(map(_is_bytes_alone, live.values())):
            return cls._sealed(live, lambda _, tensor: tensor, on_disk=are_large and device == "cpu")
        return cls(_once_each(live, lambda _, tensor: tensor.detach().clone()))

    def changed(self, change: Callable[[str, Tensor], Tensor]) -> Self:
        """Another set. `change` is called once for each tensor, in order, on the device that it came from."""
        if not self.file:
            return type(self)(_once_each(self, change))

        def changed(name: str, tensor: Tensor) -> Tensor:
            self.evict([last.pop()] if last else [])
            last.append(tensor)
            return change(name, tensor.to(self.slots[name].device))

        last: list[Tensor] = []
        other = self._sealed(self, changed, self.file.is_on_disk)
        self.evict(self.values())
        return other

    def evict(self, tensors: Iterable[Tensor]) -> None:
        """Gives up the memory of tensors that map a set like this, until they are next read."""
        if self.file and self.file.is_on_disk:
            paging.drop_clean(spans_of(tensors))

    def only(self, names: Container[str]) -> Self:
        slots = {name: slot for name, slot in self.slots.items() if name in names}
        return type(self)({name: tensor for name, tensor in self.items() if name in names}, self.file, slots)

    def mapped(self) -> dict[str, Tensor]:
        """Copies that take no memory until they are written. A set that is not sealed has none."""
        return map_privately(self.file.descriptor, self.slots) if self.file else {}

    @classmethod
    def _sealed(cls, tensors: Mapping[str, Tensor], change: Callable[[str, Tensor], Tensor], on_disk: bool) -> Self:
        file = SealedFile(sum(each.nbytes for each in tensors.values()) if on_disk else 0)
        with malloc.large_blocks_returned():
            slots = _once_each(tensors, lambda name, tensor: file.append(change(name, tensor)))
        file.seal()
        return cls(map_privately(file.descriptor, slots), file, slots)


def _once_each(tensors: Mapping[str, Tensor], make: Callable[[str, Tensor], Made]) -> dict[str, Made]:
    made: dict[int, Made] = {}
    for name, tensor in tensors.items():
        if id(tensor) not in made:
            made[id(tensor)] = make(name, tensor)
    return {name: made[id(tensor)] for name, tensor in tensors.items()}


def _is_bytes_alone(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_quantized and not tensor.is_nested
    return is_plain and not tensor.is_meta
