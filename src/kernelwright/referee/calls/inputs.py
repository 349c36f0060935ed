"""A call's arguments, held as flat buffers and views of them, so that every copy keeps strides and aliasing."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from kernelwright.referee.calls import sparse
from kernelwright.tasks.objects import opened

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
REAL_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
WHOLE_TYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@dataclass(frozen=True)
class View:
    """Stands for one tensor argument."""

    name: str
    buffer: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def of(self, buffers: list[Tensor]) -> Tensor:
        return buffers[self.buffer].as_strided(self.shape, self.stride, self.offset).detach()


@dataclass(frozen=True)
class SparseView:
    """Stands for one sparse argument. Its last part holds the values."""

    parts: tuple[View, ...]
    layout: torch.layout
    shape: tuple[int, ...]
    coalesced: bool

    def of(self, buffers: list[Tensor]) -> Tensor:
        return sparse.from_parts([part.of(buffers) for part in self.parts], self.layout, self.shape, self.coalesced)


@dataclass(frozen=True)
class Inputs:
    structure: pytree.TreeSpec
    leaves: list[Any]
    """A View for each tensor; anything else as it is."""
    names: list[str]
    buffers: list[Tensor]

    @classmethod
    def of(cls, arguments: Arguments) -> Self:
        found, structure = pytree.tree_flatten_with_path(opened(arguments))
        names = [_name(path) for path, _ in found]
        leaves: list[Any] = []
        buffers: list[Tensor] = []
        known: dict[tuple[int, torch.dtype], int] = {}

        def view(name: str, tensor: Tensor) -> View:
            tensor = tensor.detach().resolve_conj().resolve_neg()
            storage = tensor.untyped_storage()
            index = known.setdefault((storage.data_ptr(), tensor.dtype), len(buffers))
            if index == len(buffers):
                buffers.append(tensor.as_strided((storage.nbytes() // tensor.element_size(),), (1,), 0).detach())
            return View(name, index, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

        for name, (_, leaf) in zip(names, found, strict=True):
            if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_quantized:
                leaf = view(name, leaf)
            elif isinstance(leaf, Tensor) and leaf.layout in sparse.LAYOUTS:
                parts = tuple(view(name, part) for part in sparse.parts_of(leaf.detach()))
                leaf = SparseView(parts, leaf.layout, tuple(leaf.shape), leaf.is_sparse and leaf.is_coalesced())
            leaves.append(leaf)
        return cls(structure, leaves, names, buffers)

    @property
    def views(self) -> list[View]:
        parts = (leaf.parts if isinstance(leaf, SparseView) else [leaf] for leaf in self.leaves)
        return [part for group in parts for part in group if isinstance(part, View)]

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers)

    def first_view(self, buffer: int) -> View:
        return next(view for view in self.views if view.buffer == buffer)

    def values(self) -> list[Any]:
        """The leaves, with new tensor objects over the buffers."""
        return [leaf.of(self.buffers) if isinstance(leaf, View | SparseView) else leaf for leaf in self.leaves]

    def arguments(self, values: list[Any] | None = None) -> Arguments:
        return pytree.tree_unflatten(self.values() if values is None else values, self.structure)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, buffers=[change(buffer) for buffer in self.buffers])

    def floating(self) -> list[int]:
        """The buffers whose values can be varied freely."""
        return [
            index
            for index, buffer in enumerate(self.buffers)
            if (buffer.dtype in REAL_TYPES or buffer.is_complex()) and 0 not in self.first_view(index).shape
        ]

    def shufflable(self) -> list[int]:
        """The buffers of integers and booleans that are not sorted. Sorted ones may be offsets, and must stay so."""
        structure = {part.buffer for leaf in self.leaves if isinstance(leaf, SparseView) for part in leaf.parts[:-1]}
        return [
            index
            for index, buffer in enumerate(self.buffers)
            if buffer.dtype in WHOLE_TYPES
            and index not in structure
            and 0 not in self.first_view(index).shape
            and (buffer.dtype == torch.bool or bool((buffer[1:] < buffer[:-1]).any()))
        ]


def _name(path: pytree.KeyPath) -> str:
    _, argument, *inner = path
    label = getattr(argument, "idx", None)
    return f"argument {getattr(argument, 'key', label)}{pytree.keystr(tuple(inner))}"


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def as_words(tensor: Tensor) -> Tensor:
    """A contiguous tensor's bits, in the widest integers that fit."""
    data = tensor.reshape(-1).view(torch.uint8)
    for dtype in (torch.int64, torch.int32):
        if data.numel() and data.numel() % dtype.itemsize == 0 == data.storage_offset() % dtype.itemsize:
            return data.view(dtype)
    return data


def same_bits(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if not first.numel():
        return True
    ours, theirs = as_words(first.contiguous()), as_words(second.contiguous())
    if ours.dtype != theirs.dtype:
        ours, theirs = ours.view(torch.uint8), theirs.view(torch.uint8)
    return torch.equal(ours, theirs)


def same_values(first: Tensor, second: Tensor) -> Tensor:
    return (first == second) | (first.isnan() & second.isnan())


def flattened(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """One-dimensional and real. Formats of eight bits must match as integers do, though every NaN is the same."""
    flat = {name: as_real(leaf).reshape(-1) for name, leaf in tensors.items()}
    return {
        name: _codes(leaf) if leaf.is_floating_point() and leaf.dtype not in REAL_TYPES else leaf
        for name, leaf in flat.items()
    }


def _codes(tensor: Tensor) -> Tensor:
    codes = tensor.view(torch.uint8)
    return torch.where(tensor.float().isnan(), 127, codes) if str(tensor.dtype).endswith(("e4m3fn", "e5m2")) else codes


def sample(tensor: Tensor, count: int = 1 << 16) -> Tensor:
    """Up to `count` elements of a contiguous tensor, from places that depend only on its size."""
    flat = tensor.reshape(-1)
    if flat.numel() <= count:
        return flat
    golden_step = int(flat.numel() * 0.6180339887) | 1
    return flat[torch.arange(count, device=flat.device) * golden_step % flat.numel()]


def chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    """Pieces of a contiguous tensor that are small enough for temporaries of their size not to matter."""
    return tensor.reshape(-1).split(1 << 26 if tensor.is_cuda else 1 << 19)


def transposed(tensor: Tensor) -> Tensor:
    if not tensor.is_contiguous():
        return tensor.contiguous()
    return tensor.transpose(-1, -2).contiguous().transpose(-1, -2)


def padded(tensor: Tensor) -> Tensor:
    """The same values, in a slice of a larger tensor."""
    if tensor.dim() == 1:
        return tensor.new_ones(2 * len(tensor))[1::2].copy_(tensor)
    return tensor.new_ones(*tensor.shape[:-1], tensor.shape[-1] + 1)[..., 1:].copy_(tensor)
