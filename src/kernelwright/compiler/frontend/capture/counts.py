"""The size of `bincount`'s result depends on data, unless the ops that made its operand keep that below `minlength`."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kernelwright.compiler.frontend.capture.ragged.context import CURRENT
from kernelwright.compiler.frontend.symbolic_sizes import hint

PLACES = ("argmax", "argmin", "argsort", "topk", "sort", "max", "min", "kthvalue", "median")
MOVES = """view view_as reshape flatten ravel squeeze unsqueeze contiguous clone detach long t transpose permute
__getitem__ select narrow gather index_select repeat repeat_interleave""".split()  # noqa: SIM905
WIDE = (torch.int32, torch.int64)


class Bounds:
    """For one run of the traced code."""

    def __init__(self) -> None:
        self.known: dict[int, tuple[torch.Tensor, int, int]] = {}
        """By id: an integer tensor, its version, and a number that all its elements are below."""

    def of(self, x: Any) -> int | None:
        tensor, version, bound = self.known.get(id(x), (None, 0, None))
        return bound if tensor is not None and tensor._version == version else None

    def note(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        made, *_ = *tree_leaves(result)[::-1], None
        if not args or not isinstance(made, torch.Tensor) or made.dtype not in WIDE:
            return
        bound = self.bound(getattr(func, "__name__", ""), args, kwargs, isinstance(result, tuple))
        if type(bound) is int and "out" not in kwargs and not made.is_inference():
            self.known[id(made)] = made, made._version, bound

    def bound(self, name: str, args: Any, kwargs: dict[str, Any], is_pair: bool) -> Any:
        x, *rest = args
        if name in MOVES and not any(isinstance(each, torch.dtype) for each in (*rest, *kwargs.values())):
            return self.of(x)
        if name in PLACES and (is_pair or name.startswith("arg")) and isinstance(x, torch.Tensor) and x.dim():
            given = rest[name in ("topk", "kthvalue") :]
            dim = kwargs.get("dim", kwargs.get("axis", given[0] if given else None if name[:4] == "argm" else -1))
            return x.numel() if dim is None else x.shape[dim] if type(dim) is int else None
        if name in ("__mod__", "remainder") and rest and type(rest[0]) is int and rest[0] > 0:
            return rest[0]
        if name in ("clamp", "clip") and type(most := kwargs.get("max", [*rest, None, None][1])) is int:
            return most + 1
        return None

    def bincount(self, input: torch.Tensor, weights: torch.Tensor | None = None, minlength: Any = 0) -> torch.Tensor:
        bound, trace = self.of(input), CURRENT.get(None)
        if bound is None and trace and type(minlength) is int and minlength > 1 and input.dtype in WIDE:
            trace.assume(input < minlength)  # other sizes of this call already stay on the device
            input, bound = input.clamp(max=minlength - 1), minlength
        is_plain = weights is None or (weights.shape == input.shape and not weights.requires_grad)
        if bound is None or type(minlength) is not int or bound > minlength or input.dim() != 1 or not is_plain:
            return torch.bincount(input, weights, minlength)
        if not hint(input.numel()):  # the result's type is then another
            return torch.bincount(input, weights, minlength)
        if weights is None:
            weights = torch.ones_like(input, dtype=torch.int64)
        elif weights.dtype != torch.float32:
            weights = weights.double()
        return weights.new_zeros(minlength).index_add(0, input, weights)
