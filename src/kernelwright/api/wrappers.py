"""Wrappers that a library put round `forward` while it was recorded, as accelerate does for mixed precision.

They end in the recorder, which calls the `forward` of whatever class it is bound to. So they can wrap the kernels too.
"""

import contextlib
import inspect
import types
from collections.abc import Iterator
from typing import Any

from torch import nn


def _ends_in_recorder(method: Any) -> bool:
    """And that recorder replaced no `forward` of the instance's own."""
    if not isinstance(method, types.MethodType):
        return False
    inner = inspect.unwrap(method.__func__, stop=_is_marked)
    return _is_marked(inner) and inner._recorded_over[1] is None


def _is_marked(function: Any) -> bool:
    return hasattr(function, "_recorded_over")


def is_wrapped(module: Any) -> bool:
    return isinstance(module, nn.Module) and _ends_in_recorder(vars(module).get("forward"))


@contextlib.contextmanager
def unwrapped(module: Any) -> Iterator[None]:
    own = vars(module) if is_wrapped(module) else {}
    taken = {name: own.pop(name) for name in ("forward", "_original_forward") if name in own}
    try:
        yield
    finally:
        own.update(taken)


class Rewrapped:
    """A result's `forward`: the wrappers among the attributes that it shares, bound to the result."""

    def __init__(self, forward: Any) -> None:
        self.forward = forward

    def __get__(self, result: Any, kind: Any = None) -> Any:
        if result is None:
            return self.forward
        own = vars(result).get("forward")
        if own is None or _ends_in_recorder(own):
            return types.MethodType(own.__func__ if own else self.forward, result)
        return own

    def __set__(self, result: Any, value: Any) -> None:
        vars(result)["forward"] = value

    def __delete__(self, result: Any) -> None:
        del vars(result)["forward"]
