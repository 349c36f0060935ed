"""A helper that is copied into generated files for a GPU."""

from typing import Any

import torch


def _allocator() -> Any:
    """For the current GPU. It skips the dispatcher, unless a mode is watching that."""
    if torch._C._len_torch_dispatch_stack():
        return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda")
    return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
