"""Watching `forward` as it is traced: what it reads, where it wants gradients, and ops better traced another way."""

import contextlib
import dataclasses
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn.functional import multi_head_attention_forward
from torch.overrides import TorchFunctionMode

from kernelwright.compiler.capture import foreach, recurrent
from kernelwright.compiler.capture.survey import NotCapturable, Survey, literal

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
    reads: dict[tuple[int, str], Any] = dataclasses.field(default_factory=dict)
    """The attributes of modules and other objects that were read, each with the id of its owner's `__dict__`."""
    follows_grad_mode: bool = False
    """Some op is outside every `no_grad` block."""
    enables_gradients: bool = False
    grad_mode: bool | None = None
    """That of the call, if its code asks for it."""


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
        if func == torch.Tensor.grad.__get__:  # type: ignore[union-attr]
            raise NotCapturable("it reads a tensor's .grad; pass gradients as arguments instead")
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


def _is_bookkeeping(frame: types.FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    is_lookup = module == nn.Module.__module__ and frame.f_code.co_name in ("__getattr__", "__setattr__")
    return is_lookup or module.startswith("torch.fx.")


@contextlib.contextmanager
def noting_reads(trace: Trace, survey: Survey) -> Iterator[None]:
    def reader(plain: Any) -> Callable[[Any, str], Any]:
        def read(owner: Any, name: str) -> Any:
            key = (id(object.__getattribute__(owner, "__dict__")), name)
            if name == "__dict__" and _is_bookkeeping(sys._getframe(1)):
                return plain(owner, name)
            trace.reads.setdefault(key, ...)
            value = plain(owner, name)
            if key[0] in survey.objects and literal(value) is not None:
                trace.reads[key] = value
            return value

        return read

    is_grad_enabled, at_start = torch.is_grad_enabled, torch.is_grad_enabled()

    def grad_mode() -> bool:
        if str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0] not in ("torch", "kernelwright"):
            trace.grad_mode = at_start
        return is_grad_enabled()

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch, "is_grad_enabled", grad_mode))
        for kind in dict.fromkeys([nn.Module, *(type(each) for _, each in survey.objects.values())]):
            stack.enter_context(mock.patch.object(kind, "__getattribute__", reader(kind.__getattribute__)))
        yield


@contextlib.contextmanager
def watching(trace: Trace, survey: Survey) -> Iterator[None]:
    with (
        noting_reads(trace, survey),
        _Watch(trace) as watch,
        watch.counting_blocks(torch.no_grad),
        watch.counting_blocks(torch.inference_mode),
    ):
        yield
