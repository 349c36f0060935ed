"""Watching `forward` as it is traced: where it wants gradients, and ops better traced another way."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.nn.functional import multi_head_attention_forward
from torch.overrides import TorchFunctionMode

from kernelwright.compiler.frontend.capture import foreach, recurrent

# A subtraction compares its `alpha` with 1, which would fix that number. An addition does not.
ADDITIONS: dict[Any, Any] = {
    torch.sub: torch.add,
    torch.Tensor.sub: torch.Tensor.add,
    torch.Tensor.sub_: torch.Tensor.add_,
}


@dataclasses.dataclass
class Trace:
    """What a traced call showed, beyond its graph."""

    fuse_attention: bool = True
    """Whether multi-head attention gets its output from scaled_dot_product_attention even if it asks for weights."""
    attends_twice: bool = False
    """That has happened, which is a waste if the weights are then used."""
    template: str = ""
    """A format string that rebuilds the result from the graph's outputs."""
    changes: list[str] = dataclasses.field(default_factory=list)
    """The same for statements that update the objects among its arguments."""
    selections: dict[int, tuple[int, str]] | None = None
    """As in `Gradients`. If it is None, the template takes those rows."""
    follows_grad_mode: bool = False
    """Some op is outside every `no_grad` block."""
    enables_gradients: bool = False
    grad_mode: bool | None = None
    """That of the call, if a stand-in for one of PyTorch's layers depends on it."""


class _Watch(TorchFunctionMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace
        self.blocks = 0
        """How many `no_grad` blocks are open."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch._C._set_grad_enabled:
            self.trace.enables_gradients |= args[0]
            return func(*args) if args[0] or torch.is_grad_enabled() else None
        if func in recurrent.STAND_INS and recurrent.is_unpacked(args):
            func = recurrent.STAND_INS[func]
        if func in foreach.STAND_INS:
            with self:
                return foreach.STAND_INS[func](*args, **kwargs)
        if func in ADDITIONS and isinstance(kwargs.get("alpha"), torch.SymFloat):
            func, kwargs = ADDITIONS[func], {**kwargs, "alpha": -kwargs["alpha"]}
        result = func(*args, **kwargs)
        if func is multi_head_attention_forward and self.trace.fuse_attention and _is_plain_attention(args, kwargs):
            self.trace.attends_twice = True
            result = func(*args, **{**kwargs, "need_weights": False})[0], result[1]
        only_looks = isinstance(result, int | float | torch.Size | torch.dtype | torch.device)
        self.trace.follows_grad_mode |= not self.blocks and not only_looks
        return result

    @contextlib.contextmanager
    def counting_blocks(self, kind: Any) -> Iterator[None]:
        """Gradients are off already, so a block that turns them off needs only to be counted."""
        enter, leave = kind.__enter__, kind.__exit__

        def step(plain: Callable[..., None], change: int) -> Callable[..., None]:
            def method(block: Any, *exception: Any) -> None:
                if change > 0:
                    block.is_counted = not torch.is_grad_enabled() and getattr(block, "mode", True)
                if block.is_counted:
                    self.blocks += change
                else:
                    plain(block, *exception)

            return method

        with mock.patch.multiple(kind, __enter__=step(enter, 1), __exit__=step(leave, -1)):
            yield


def _is_plain_attention(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """The two ways differ on a row that is wholly masked, and in their random numbers."""
    masked = kwargs.get("attn_mask") is not None or kwargs.get("key_padding_mask") is not None
    return len(args) == 13 and kwargs["need_weights"] and not masked and not (kwargs["training"] and args[10])


@contextlib.contextmanager
def watching(trace: Trace) -> Iterator[None]:
    with (
        _Watch(trace) as watch,
        watch.counting_blocks(torch.no_grad),
        watch.counting_blocks(torch.inference_mode),
    ):
        yield
