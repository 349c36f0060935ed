"""The parameters that are worth sharing between processes instead of copying."""

from collections.abc import Iterable

import torch
from torch import Tensor

LEAST_BYTES = 1 << 18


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


def spans_of(tensors: Iterable[Tensor]) -> list[tuple[int, int]]:
    """The address and the bytes of each that is on the CPU. They must be contiguous."""
    return [(each.data_ptr(), each.nbytes) for each in tensors if each.is_cpu]


def has_no_views(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) == 2  # the tensor, and `storage` itself
