"""`clip_grad_norm_` leaves its scaling to the update, unless something could see the gradients before that."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._pytree import tree_leaves

SCALAR_BYTES = 8


def _is_scalar(tensor: torch.Tensor) -> bool:
    """And so neither a gradient that waits, nor a view of one, nor its parameter."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and torch._C._has_storage(tensor) and tensor.untyped_storage().nbytes() <= SCALAR_BYTES


class Clipping(TorchFunctionMode):
    """Gradients that are still to be scaled. As a mode, it scales them before any op on more than scalars."""

    def __init__(self) -> None:
        super().__init__()
        self.waiting: dict[int, torch.Tensor] = {}
        self.factor = torch.ones(())
        self.outer_modes: list[Any] = []
        """Those that were entered before the step, and so outlast it."""

    def put_off(self, parameters: Iterable[torch.Tensor], max_norm: float, total_norm: torch.Tensor) -> bool:
        """Whether that could be done."""
        self.settle()
        if _get_current_function_mode_stack() != self.outer_modes or torch._C._current_graph_task_id() != -1:
            return False  # the end of the inner mode, or of autograd's hook, would end this one
        gradients = [gradient for each in parameters if (gradient := each.grad) is not None]
        waiting, device = {id(each): each for each in gradients}, total_norm.device
        are_plain = all(type(x) is torch.Tensor and x.layout == torch.strided and x.device == device for x in gradients)
        if not are_plain or len(waiting) < len(gradients) or type(total_norm) is not torch.Tensor or total_norm.dim():
            return False
        self.factor, self.waiting = torch.clamp(float(max_norm) / (total_norm + 1e-6), max=1.0), waiting
        self.scale([each for each in gradients if each.nbytes <= SCALAR_BYTES])
        self.__enter__()
        return True

    def taken(self, gradients: Sequence[torch.Tensor]) -> list[bool]:
        """Which of them were waiting. The caller must now scale those."""
        return [self.waiting.pop(id(each), None) is not None for each in gradients]

    def scale(self, gradients: Sequence[torch.Tensor]) -> None:
        if due := [each for each, waited in zip(gradients, self.taken(gradients), strict=True) if waited]:
            with torch.no_grad():
                torch._foreach_mul_(due, self.factor)

    def stop_watching(self) -> None:
        """Other modes may have been entered since."""
        if self in (modes := _get_current_function_mode_stack()):
            above = [torch.overrides._pop_mode() for _ in modes[modes.index(self) :]]
            for each in reversed(above[:-1]):
                torch.overrides._push_mode(each)

    def settle(self) -> None:
        self.stop_watching()
        self.scale(list(self.waiting.values()))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = (each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor))
        if self.waiting and (getattr(func, "__name__", "") == "backward" or not all(map(_is_scalar, tensors))):
            self.scale(list(self.waiting.values()))
        return func(*args, **(kwargs or {}))
