"""The step that `optimize` gives: it calls the original function, with parts of PyTorch routed to kernels meanwhile."""

import contextlib
import functools
import importlib
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from kernelwright.train_step.clipping import Clipping
from kernelwright.train_step.lookahead import owner_of_next_call
from kernelwright.train_step.replay import Replay
from kernelwright.train_step.updates import Updates

CLIPS = "torch.nn.utils.clip_grad"
_in_use = threading.Lock()
"""Held by the one step that is routing PyTorch's optimizers."""


@dataclass(frozen=True)
class StepUsage:
    kernel_calls: int
    fallback_calls: int
    """Both count calls of the step's modules."""
    reasons: dict[str, int]
    replays: int
    fused_updates: int
    plain_updates: int
    """Both count groups of parameters."""


class Routed:
    """A module, and the kernels that serve its calls during a step."""

    def __init__(self, module: nn.Module, namespace: dict[str, Any], cuda_graphs: bool) -> None:
        """`namespace` is that of a generated file."""
        self.module, self.kind, self.was_called = module, type(module), False
        fast, self.usage = namespace["ModelNew"](module), namespace.get("_USAGE")
        if self.usage:
            self.usage.kernel_calls, self.usage.fallback_calls, self.usage.reasons = 0, 0, {}
        found = (each for name, each in namespace.items() if name.startswith("_PASSES") and cuda_graphs)
        self.replays = [Replay(each) for each in found if each.arguments is not None]

        @functools.wraps(self.kind.forward)
        def forward(own: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if own is not module or type(own) is not self.routing:  # as after `type(model)(...)` in the step
                return self.kind.forward(own, *args, **kwargs)
            self.was_called = True
            return fast.forward(*args, **kwargs)

        members = {"forward": forward, "_runs_kernels": True, "__module__": self.kind.__module__, "__slots__": ()}
        members["__reduce_ex__"] = lambda own, _: (object.__new__, (self.kind,), own.__getstate__())
        self.routing: type[nn.Module] = type(self.kind.__name__, (self.kind,), members)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """A parametrisation gives a module another class, which the kernels were not made for."""
        if is_same := type(self.module) is self.kind:
            self.module.__class__ = self.routing
        self.was_called = hasattr(self.module, "_runs_kernels") and not is_same  # an outer step has routed it
        for each in self.replays:
            each.passes.replay, each.thread = each, threading.get_ident()
        try:
            yield
        finally:
            for each in self.replays:
                each.passes.replay = None
            if is_same and type(self.module) is self.routing:
                self.module.__class__ = self.kind


class Step:
    def __init__(self, function: Callable[..., Any], routed: Sequence[Routed], fuses_updates: bool) -> None:
        self.function, self.routed, self.fuses_updates = function, routed, fuses_updates
        self.updates, self.has_warned = Updates(Clipping()), False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for each in self.routed:
                stack.enter_context(each.in_place())
            if self.fuses_updates and _in_use.acquire(blocking=False):
                stack.callback(_in_use.release)
                self.route_updates(stack)
            result = self.function(*args, **kwargs)
        if self.routed and not self.has_warned and not any(each.was_called for each in self.routed):
            self.has_warned = True
            cause = "This step called none of the modules that have its kernels"
            warnings.warn(f"{cause}. After replacing a model or its `forward`, load the step again.", stacklevel=2)
        return result

    @property
    def usage(self) -> StepUsage:
        usages = [each.usage for each in self.routed if each.usage]
        reasons = dict(sum((Counter(each.reasons) for each in usages), Counter()))
        calls = sum(each.kernel_calls for each in usages), sum(each.fallback_calls for each in usages)
        replays = sum(replay.count for each in self.routed for replay in each.replays)
        return StepUsage(*calls, reasons, replays, self.updates.fused, self.updates.plain)

    def route_updates(self, stack: contextlib.ExitStack) -> None:
        thread, clipping = threading.get_ident(), self.updates.clipping

        def route(home: str, name: str, stand_in: Callable[..., Any]) -> None:
            """For this thread alone."""
            module = importlib.import_module(home)
            original: Any = getattr(module, name, None)

            def routed(*args: Any, **kwargs: Any) -> Any:
                if threading.get_ident() != thread:
                    return original(*args, **kwargs)
                if torch.compiler.is_compiling():
                    clipping.settle()
                    self.fuses_updates = False  # each step's stand-ins would make it compile again
                    return original(*args, **kwargs)
                return stand_in(original, *args, **kwargs)

            if original:
                stack.callback(setattr, module, name, original)
                setattr(module, name, routed)

        def clip(original: Any, parameters: Any, max_norm: float, total_norm: Any, *rest: Any) -> None:
            parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
            caller = sys._getframe(2)
            while caller.f_back and caller.f_globals.get("__name__") == CLIPS:
                caller = caller.f_back
            if not clipping.put_off(parameters, max_norm, total_norm, owner_of_next_call(caller, "step")):
                original(parameters, max_norm, total_norm, *rest)

        stack.callback(clipping.settle)
        route(CLIPS, "_clip_grads_with_norm_", clip)
        route("torch.optim.adam", "adam", self.updates.adam)
        route("torch.optim.sgd", "sgd", self.updates.sgd)
