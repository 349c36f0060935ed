"""The parameters that are worth sharing between processes instead of copying."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

LEAST_BYTES = 1 << 18
LEAST_WITHOUT_VALUES, STEP_BYTES = 1 << 18, 512
"""In elements, more than a trace would keep as a literal; and from one stand-in's address to the next."""


def is_large_parameter(tensor: Tensor) -> bool:
    """And a plain one that fills its storage."""
    return (
        type(tensor) is torch.nn.Parameter
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and tensor.is_contiguous()
        and LEAST_BYTES <= tensor.nbytes == tensor.untyped_storage().nbytes()
    )


def large_parameters(module: torch.nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in module.named_parameters() if is_large_parameter(each)}


def without_values(parameters: Mapping[str, Tensor], device: str) -> tuple[dict[str, Tensor], Tensor | None]:
    """Stand-ins for the largest, each with its own storage and address; and the one buffer behind them, to be kept."""
    largest = {name: each for name, each in parameters.items() if each.numel() >= LEAST_WITHOUT_VALUES}
    if not largest:
        return {}, None
    size = max(each.nbytes for each in largest.values()) + STEP_BYTES * len(largest)
    buffer, made = torch.empty(size, dtype=torch.uint8, device=device), {}
    for at, (name, each) in enumerate(largest.items()):
        address = buffer.data_ptr() + STEP_BYTES * at
        storage = torch._C._construct_storage_from_data_pointer(address, buffer.device, each.nbytes)
        made[name] = buffer.new_empty(0, dtype=each.dtype).set_(storage, 0, each.shape, each.stride())
    return made, buffer


def spans_of(tensors: Iterable[Tensor]) -> list[tuple[int, int]]:
    """The address and the bytes of each that is on the CPU. They must be contiguous."""
    return [(each.data_ptr(), each.nbytes) for each in tensors if each.is_cpu]


def has_no_views(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) == 2  # the tensor, and `storage` itself
