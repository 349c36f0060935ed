"""Sparse tensors as the plain tensors that hold them."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
LAYOUTS = (torch.sparse_coo, *BY_ROWS, torch.sparse_csc, torch.sparse_bsc)


def parts_of(tensor: Tensor) -> tuple[Tensor, ...]:
    """Its indices, then its values."""
    if tensor.layout == torch.sparse_coo:
        return tensor._indices(), tensor._values()
    if tensor.layout in BY_ROWS:
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def from_parts(parts: Sequence[Tensor], layout: torch.layout, shape: tuple[int, ...], coalesced: bool) -> Tensor:
    """It shares their memory, and reads none of it."""
    *indices, values = parts
    with warnings.catch_warnings(action="ignore"):  # that sparse layouts are in beta
        if layout == torch.sparse_coo:
            return torch.sparse_coo_tensor(indices[0], values, shape, check_invariants=False, is_coalesced=coalesced)
        return torch.sparse_compressed_tensor(
            indices[0], indices[1], values, shape, layout=layout, device=values.device, check_invariants=False
        )
