"""Ends a call of the reference whose loop does not, as a bisection's does not below the spacing of its floats."""

import dis
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from kernelwright.referee.calls.inputs import same_bits

LEAST_S, SLOWER = 0.5, 20
"""Loops are watched once a call has taken this much CPU time, and this many times the usual."""
PATIENCE, LEAST_STEPS = 20, 100
"""A loop whose variables still change gets that many times as long, and at least that many more steps."""
_NOT_WATCHED = ("kernelwright.referee.", "torch.", "importlib.")


class Interrupted(BaseException):
    """The reference's own handlers must not take it for an error."""


@contextmanager
def alarm(timeout_s: float) -> Iterator[None]:
    """It ends this process, and its caller reports that."""
    signal.alarm(int(max(60.0, 5 * min(timeout_s, 1e6))))
    try:
        yield
    finally:
        signal.alarm(0)


@contextmanager
def ending_loops(usual_s: float | None) -> Iterator[None]:
    """Raises Interrupted, and only between two steps of a loop. So a slow op or a crowded machine never does."""
    if usual_s is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    watch, tracer = _Watch(max(LEAST_S, SLOWER * usual_s)), sys.gettrace()
    handler = signal.signal(signal.SIGVTALRM, watch.tick)
    signal.siginterrupt(signal.SIGVTALRM, False)
    signal.setitimer(signal.ITIMER_VIRTUAL, watch.limit_s, LEAST_S / 4)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
        if watch.is_tracing:
            sys.settrace(tracer)


@dataclass
class _Loop:
    """Finds a cycle in its variables, by Brent's method."""

    steps: int = 0
    earlier: list[Any] = field(default_factory=list)

    def repeats(self, frame: FrameType) -> bool:
        self.steps += 1
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
            now = [each for each in tree_leaves(dict(frame.f_locals)) if _is_variable(each)]
            if now and len(now) == len(self.earlier) and all(map(_is_same, now, self.earlier)):
                return True
            if self.steps.bit_count() == 1:
                self.earlier = [each.clone() if isinstance(each, Tensor) else each for each in now]
        return False


class _Watch:
    def __init__(self, limit_s: float) -> None:
        self.limit_s, self.start, self.is_tracing = limit_s, time.thread_time(), False

    def has_taken(self, limits: float) -> bool:
        """Other threads may only be spinning."""
        return time.thread_time() - self.start > limits * self.limit_s

    def tick(self, _: int, frame: FrameType | None) -> None:
        if not self.has_taken(1):
            return
        self.is_tracing = True
        sys.settrace(lambda *_: None)
        while frame and frame.f_globals.get("__name__") != "kernelwright.referee.reference.oracle":
            if not frame.f_trace and not str(frame.f_globals.get("__name__")).startswith(_NOT_WATCHED):
                frame.f_trace = self.tracer()
            frame = frame.f_back

    def tracer(self) -> Any:
        """For one frame."""
        loops, last = dict[int, _Loop](), -1

        def trace(frame: FrameType, event: str, _: Any) -> Any:
            nonlocal last
            went_back, last = frame.f_lasti <= last, frame.f_lasti
            if event == "line" and went_back and _is_unbounded(frame.f_code, last):
                loop = loops.setdefault(last, _Loop())
                if loop.repeats(frame) or (loop.steps > LEAST_STEPS and self.has_taken(PATIENCE)):
                    raise Interrupted
            return trace

        return trace


def _is_unbounded(code: CodeType, head: int) -> bool:
    """Whether the loop that starts there is a `while`, or may be a `for` over `itertools.count`."""
    first = next(each for each in code.co_code[head::2] if each != dis.EXTENDED_ARG)
    return dis.opname[first] != "FOR_ITER" or "count" in code.co_names


def _is_variable(value: Any) -> bool:
    is_tensor = type(value) is Tensor and value.layout == torch.strided and not value.is_nested
    return (is_tensor and torch._C._has_storage(value)) or isinstance(value, int | float)


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.device == second.device and same_bits(first, second)
    return type(first) is type(second) and (first == second or (first != first and second != second))
