"""A CSR matrix as three plain tensors. While it is traced, a product with it is a weighted `embedding_bag`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

PARTS = ("crow_indices", "col_indices", "values")
PRODUCTS = (torch.matmul, torch.mm, torch.mv, torch.sparse.mm, torch.spmm)


def is_csr(value: Any) -> bool:
    is_plain = isinstance(value, Tensor) and value.layout == torch.sparse_csr and value.dim() == value.sparse_dim() == 2
    return isinstance(value, Csr) or (is_plain and value.is_floating_point() and value._nnz() > 0)


@dataclass(frozen=True, eq=False)
class Csr:
    """Any other use raises, and so leaves the module to PyTorch."""

    parts: tuple[Any, ...]
    shape: torch.Size
    layout = torch.sparse_csr

    @staticmethod
    def visited(matrix: Any, path: str, visit: Callable[[Any, str], Any], facts: list[str]) -> "Csr":
        facts += [f"{path}.layout == torch.sparse_csr", f"{path}.shape == {tuple(matrix.shape)}"]
        parts = matrix.parts if isinstance(matrix, Csr) else [getattr(matrix, name)() for name in PARTS]
        return Csr(
            tuple(visit(part, f"{path}.{name}()") for part, name in zip(parts, PARTS, strict=True)), matrix.shape
        )

    def __matmul__(self, dense: Tensor) -> Tensor:
        starts, columns, values = self.parts
        if not isinstance(dense, Tensor) or dense.dim() > 2 or dense.shape[:1] != self.shape[1:]:
            raise TypeError("a sparse matrix is multiplied by something other than a dense matrix or vector")
        table = dense if dense.dim() == 2 else dense[:, None]
        sums = torch.nn.functional.embedding_bag(
            columns, table, starts, mode="sum", per_sample_weights=values, include_last_offset=True
        )
        return sums if dense.dim() == 2 else sums[:, 0]

    matmul = mm = mv = __matmul__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = function in (*PRODUCTS, torch._C._sparse._sparse_mm) and len(args) == 2 and not kwargs  # type: ignore[attr-defined]
        return args[0] @ args[1] if is_product and isinstance(args[0], Csr) else NotImplemented
