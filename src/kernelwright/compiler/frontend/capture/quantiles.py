"""On a CPU, `quantile` reads its fractions to check them. A trace either fails there or drops the check."""

import functools
from typing import Any

import torch
from torch import Tensor

ROUNDINGS = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round, "linear": None, "midpoint": None}


def _quantile(
    func: Any,
    input: Tensor,
    q: Any,
    dim: Any = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
    **more: Any,
) -> Tensor:
    is_number = type(q) in (int, float) and 0 <= q <= 1
    is_plain = is_number or (isinstance(q, Tensor) and q.is_cpu and q.dim() <= 1 and q.dtype == input.dtype)
    is_plain &= input.is_cpu and input.dtype in (torch.float32, torch.float64) and interpolation in ROUNDINGS
    if more or not (is_plain and input.dim() and input.numel()):
        return func(input, q, dim, keepdim, interpolation=interpolation, **more)
    if is_number:
        q = input.new_full((), q)
    else:
        torch._assert_async(((q >= 0) & (q <= 1)).all(), "quantile() q values must be in the range [0, 1]")
    ordered = (input.flatten() if dim is None else input.movedim(dim, -1)).sort().values
    nans, last, fractions = ordered.isnan().sum(-1, keepdim=True), ordered.shape[-1] - 1, q.reshape(-1).clamp(0, 1)
    if func.__name__ == "nanquantile":
        ranks = fractions * (last - nans).clamp(min=0)
    else:
        ranks = torch.where(nans > 0, last, fractions * last)
    if rounding := ROUNDINGS[interpolation]:
        found = ordered.gather(-1, rounding(ranks).long())
    else:
        below, above = (ordered.gather(-1, each.long()) for each in (ranks, ranks.ceil()))
        found = below.lerp(above, 0.5 if interpolation == "midpoint" else ranks - ranks.floor())
    if keepdim:
        found = found.view(*[1] * input.dim(), -1) if dim is None else found.unsqueeze(dim % input.dim())
    return found.movedim(-1, 0) if q.dim() else found.squeeze(-1)


STAND_INS = {
    each: functools.partial(_quantile, each)
    for each in (torch.quantile, torch.nanquantile, Tensor.quantile, Tensor.nanquantile)
}
