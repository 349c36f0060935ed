"""Rules for factorisations and solves. A matrix that does not exist is the identity, so that it cannot fail."""

from typing import Any

import torch

from kernelwright.compiler.frontend.capture.ragged.batched import Batched, lifted, rule, with_rank
from kernelwright.compiler.frontend.capture.ragged.context import Unsupported
from kernelwright.compiler.frontend.capture.ragged.pointwise import pointwise
from kernelwright.compiler.frontend.capture.ragged.shapes import fixed_axis, squeeze, unsqueeze


def _regular(x: Batched) -> torch.Tensor:
    sizes = [x.shape[fixed_axis(x, dim)] for dim in (-2, -1)]
    return x.filled(torch.eye(*sizes, dtype=x.dtype, device=x.device))


@rule("linalg_inv inverse linalg_cholesky linalg_det det logdet")
def of_matrix(func: Any, x: Any, **options: Any) -> Batched:
    data = func(_regular(x := lifted(x)), **options)
    return Batched(data, x.sizes[: data.dim() - 1])


@rule("linalg_solve linalg_solve_triangular")
def solve(func: Any, matrix: Any, right: Any, **options: Any) -> Batched:
    a, b = lifted(matrix), lifted(right)
    is_vector = func.__name__ == "linalg_solve" and (b.ndim == 1 or b.sizes == a.sizes[:-1])
    if not options.get("left", True) or (b.ndim < a.ndim and not is_vector and (a.ragged or b.ragged)):
        raise Unsupported("it is a solve from the right, or one whose meaning depends on a size")
    b = unsqueeze(None, b, -1) if is_vector else b
    fixed_axis(b, -2), fixed_axis(b, -1)
    a, b = (with_rank(each, max(a.ndim, b.ndim)) for each in (a, b))
    if a.ragged != b.ragged or a.tiled is not b.tiled:
        raise Unsupported("a solve has two ragged sizes")
    found = Batched(func(_regular(a), pointwise(torch.clone, b).data, **options), b.sizes)
    return squeeze(None, found, -1) if is_vector else found
