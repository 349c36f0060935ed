"""Moving and casting tensors without losing their strides or the memory that they share."""

from collections import Counter
from typing import Any

import torch

from kernelwright.tasks.objects import map_tensors

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def cast_type(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.dtype:
    """Integer, boolean, complex and 8-bit types are never cast."""
    return dtype if dtype is not None and tensor.dtype in _CASTABLE else tensor.dtype


def place(value: Any, device: str | torch.device, dtype: torch.dtype | None = None) -> Any:
    """`value` with its tensors on `device` and its floats in `dtype`. Those already so are not copied."""
    target = torch.empty(0, device=device).device
    tensors: dict[int, torch.Tensor] = {}
    map_tensors(lambda tensor: tensors.setdefault(id(tensor), tensor), value)
    users = Counter(_storage_key(tensor) for tensor in tensors.values() if tensor.layout == torch.strided)
    storages: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        new_type = cast_type(tensor, dtype)
        if tensor.device == target and tensor.dtype == new_type:
            return tensor
        data = tensor.detach()
        if data.layout != torch.strided or data.is_conj() or (data.is_contiguous() and users[_storage_key(data)] == 1):
            moved = data.to(target, new_type)
        else:
            if (key := _storage_key(data)) not in storages:
                length = data.untyped_storage().nbytes() // data.element_size()
                storages[key] = data.as_strided((length,), (1,), 0).to(target, new_type)
            moved = storages[key].as_strided(data.shape, data.stride(), data.storage_offset())
        return moved.requires_grad_(tensor.requires_grad)

    converted = {key: convert(tensor) for key, tensor in tensors.items()}
    return map_tensors(lambda tensor: converted[id(tensor)], value)


def _storage_key(tensor: torch.Tensor) -> tuple[int, torch.dtype]:
    return tensor.untyped_storage()._cdata, tensor.dtype
