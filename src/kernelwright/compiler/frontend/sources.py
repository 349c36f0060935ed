"""Which line of the user's code an op or an error came from."""

import contextlib
import inspect
import os
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

from torch import fx

from kernelwright.compiler.ir.graph import Source

_NOT_THE_USERS = frozenset(["torch", "kernelwright", "numpy", "sympy", *sys.stdlib_module_names]) - {"__main__"}


def _source(code: types.CodeType, space: dict[str, Any], line: int) -> Source:
    """Its names go into generated comments, so they keep only plain characters."""
    path = str(space.get("__file__") or "") if code.co_filename == "<dynamic-code>" else ""  # cloudpickle's mark
    file, function = (
        re.sub(r"[^\w.<>-]", "_", each) for each in (os.path.basename(path or code.co_filename), code.co_qualname)
    )
    return Source(file, line, function)


def _innermost(frames: Iterable[tuple[types.FrameType, int]], outermost: Any = None) -> Source | None:
    for frame, line in frames:
        if frame.f_code is outermost:
            return None
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_USERS:
            return _source(frame.f_code, frame.f_globals, line)
    return None


def noting_sources(
    caller: types.CodeType, marks: Callable[[], dict[str, Any]]
) -> contextlib.AbstractContextManager[Any]:
    """Each traced op gets its line, from the frames below `caller`, and `marks`. PyTorch's own cost far more."""
    plain = fx.proxy.TracerBase.create_node

    def create_node(*args: Any, **kwargs: Any) -> fx.Node:
        node = plain(*args, **kwargs)
        if source := _innermost(traceback.walk_stack(sys._getframe()), caller):
            node.meta["custom"] = {**node.meta.get("custom", {}), "source": source}  # it survives decomposition
        if found := marks():
            node.meta["custom"] = {**node.meta.get("custom", {}), **found}
        return node

    return mock.patch.object(fx.proxy.TracerBase, "create_node", create_node)


def source_of(node: fx.Node) -> Source | None:
    return node.meta.get("custom", {}).get("source")


def has_safe_indices(node: fx.Node) -> bool:
    return bool(node.meta.get("custom", {}).get("is_safe"))


def raised_at(error: BaseException | None) -> Source | None:
    if error is None:
        return None
    return raised_at(error.__cause__) or _innermost(reversed(list(traceback.walk_tb(error.__traceback__))))


def defined_at(function: Any) -> Source | None:
    code = getattr(function := inspect.unwrap(function), "__code__", None)
    return code and _source(code, function.__globals__, code.co_firstlineno)
