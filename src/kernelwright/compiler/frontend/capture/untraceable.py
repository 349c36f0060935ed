"""Ops whose own code looks at values, though their sizes do not depend on those. Each is traced as one stand-in."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch.utils._pytree import tree_leaves

from kernelwright.compiler.frontend import data_loops

aten = torch.ops.aten
_library = torch.library.Library("kernelwright_untraceable", "DEF")
_real_ops: dict[Any, Any] = {}


def _stand_in(real: Any, result: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    """It has no derivative, so a call that needs one tries the real op."""
    name = real.__name__.partition(".")[0]
    _library.define(f"{name}({str(real._schema).partition('(')[2]}")
    torch.library.register_fake(f"{_library.ns}::{name}", result, lib=_library)
    _real_ops[op := getattr(getattr(torch.ops, _library.ns), name).default] = real

    def call(input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        needs_gradient = any(getattr(each, "requires_grad", False) for each in tree_leaves((input, args, kwargs)))
        is_cast = torch.is_autocast_enabled(input.device.type)
        return (real if is_cast or (needs_gradient and torch.is_grad_enabled()) else op)(input, *args, **kwargs)

    return call


def _square(x: torch.Tensor, **settings: Any) -> torch.Tensor:
    rows = x.shape[0] if x.dim() == 2 else 1
    return x.new_empty(() if rows == 1 else (rows, rows), dtype=torch.result_type(x, 1.0))


def _choices(x: torch.Tensor, r: int = 2, with_replacement: bool = False) -> torch.Tensor:
    return x.new_empty((math.comb(int(x.shape[0]) + (r - 1) * with_replacement, r), r) if r else (0,))


def _losses(
    x: torch.Tensor, targets: Any, lengths: Any, counts: Any, blank: int = 0, reduction: int = 1, *_: Any
) -> Any:
    return x.new_empty(() if reduction else x.shape[1:-1])


_ctc = _stand_in(aten.ctc_loss.Tensor, _losses)


def _ctc_loss(*args: Any, blank: int, reduction: str, zero_infinity: bool) -> Any:
    call: Any = _ctc if all(isinstance(each, torch.Tensor) for each in args) else torch.ctc_loss
    return call(*args, blank, ("none", "mean", "sum").index(reduction), zero_infinity)


STAND_INS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([torch.cov, torch.Tensor.cov], _stand_in(aten.cov.default, _square)),
    **dict.fromkeys([torch.corrcoef, torch.Tensor.corrcoef], _stand_in(aten.corrcoef.default, _square)),
    torch.combinations: _stand_in(aten.combinations.default, _choices),
    F.ctc_loss: _ctc_loss,
}


def restore(graph: fx.Graph) -> None:
    for node in data_loops.nodes_of(graph):
        if node.target in _real_ops:
            node.target = _real_ops[node.target]
            node.meta.pop("torch_fn", None)
