"""`.to()` and its like on a result. They would convert the user's module too, so the two part ways first."""

import gc
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kernelwright.core.errors import UsageError
from kernelwright.tasks.copying import deep_copy


def unshare(fast: Any, shared: set[int], function: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Gives `fast` a copy of its state, if `function` would change a tensor whose id is in `shared`."""
    kinds = {(x.dtype, x.device, x.dim()) for x in (*fast.parameters(), *fast.buffers()) if id(x) in shared}
    probes = (torch.empty((2,) * rank, dtype=dtype, device=device) for dtype, device, rank in kinds)
    if all(function(each) is each for each in probes):
        return
    before = list(fast.parameters())
    fast.__dict__ = deep_copy(vars(fast), {id(fast): fast})
    copies = {id(old): weakref.ref(new) for old, new in zip(before, fast.parameters(), strict=True)}
    for optimizer in [each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer)]:
        if pairs := [
            (x, copies[id(x)]) for group in optimizer.param_groups for x in group["params"] if id(x) in copies
        ]:
            optimizer.register_step_pre_hook(partial(_refuse_idle_step, pairs))


def _refuse_idle_step(pairs: list[tuple[torch.Tensor, Any]], *_: Any) -> None:
    """An optimizer from before the copy holds the module's weights, while the gradients go to the result's."""
    if all(old.grad is None for old, _ in pairs) and any(getattr(new(), "grad", None) is not None for _, new in pairs):
        raise UsageError(
            "This optimizer would train nothing: the result took its own copy of the weights when it was converted",
            "Make the optimizer after `.to()`, or convert the model before you optimise it.",
        )
