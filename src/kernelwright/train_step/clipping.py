"""`clip_grad_norm_` leaves its scaling to the update, if none of the user's code can run between the two."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._device import DeviceContext

FUSED = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
_hooks: Any = importlib.import_module("torch.optim.optimizer")


def _runs_only_pytorch(optimizer: Any) -> bool:
    """In its `step`, which a schedule may have wrapped."""
    if type(optimizer) not in FUSED or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return False
    hooks = [*_hooks._global_optimizer_pre_hooks.values(), *_hooks._global_optimizer_post_hooks.values()]
    modes = torch.overrides._get_current_function_mode_stack()
    if torch._C._len_torch_dispatch_stack() or not all(type(each) is DeviceContext for each in modes):
        return False
    if any(
        type(x) not in (torch.Tensor, torch.nn.Parameter) for each in optimizer.param_groups for x in each["params"]
    ):
        return False
    step = optimizer.step
    while getattr(step, "__globals__", {}).get("__name__", "").startswith("torch.optim."):
        step = getattr(step, "__wrapped__", None)
    return step is None and all(getattr(each, "__module__", "").startswith(f"{__package__}.") for each in hooks)


class Clipping:
    """Gradients that are still to be scaled."""

    def __init__(self) -> None:
        self.waiting: dict[int, torch.Tensor] = {}
        self.factor = torch.ones(())
        self.restore: Callable[[], object] | None = None
        """Gives the optimizer its own `step` back."""

    def put_off(self, parameters: Sequence[Any], max_norm: float, total_norm: torch.Tensor, optimizer: Any) -> bool:
        """Until the end of `optimizer.step()`, which the caller runs next. Whether that could be done."""
        self.settle()
        if not _runs_only_pytorch(optimizer):
            return False
        gradients = [gradient for each in parameters if (gradient := each.grad) is not None]
        device = total_norm.device
        are_plain = all(type(x) is torch.Tensor and x.layout == torch.strided and x.device == device for x in gradients)
        if not are_plain or type(total_norm) is not torch.Tensor or total_norm.dim():
            return False
        if len({each.data_ptr() for each in gradients}) < len(gradients):
            return False
        self.factor = torch.clamp(float(max_norm) / (total_norm + 1e-6), max=1.0)
        self.waiting = {id(each): each for each in gradients}
        self.settle_after(optimizer)
        return True

    def settle_after(self, optimizer: Any) -> None:
        """Even if its step raises."""
        own, step = vars(optimizer), optimizer.step
        self.restore = (lambda: own.update(step=step)) if "step" in own else (lambda: own.pop("step"))

        def settling() -> Any:
            try:
                return step()
            finally:
                self.settle()

        own["step"] = settling

    def taken(self, gradients: Sequence[torch.Tensor]) -> list[bool]:
        """Which of them were waiting. The caller must now scale those."""
        return [self.waiting.pop(id(each), None) is not None for each in gradients]

    def scale(self, gradients: Sequence[torch.Tensor]) -> None:
        if due := [each for each, waited in zip(gradients, self.taken(gradients), strict=True) if waited]:
            with torch.no_grad():
                torch._foreach_mul_(due, self.factor)

    def settle(self) -> None:
        if restore := self.restore:
            self.restore = None
            restore()
        self.scale(list(self.waiting.values()))
