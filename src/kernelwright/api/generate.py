"""`optimize(model.generate)`: a result that has its own cache and its own loop."""

import sys
import types
from collections.abc import Callable
from typing import Any

from kernelwright.core.errors import UsageError
from kernelwright.core.policy import Policy


class GenerationError(UsageError, ValueError):
    """Where kernelwright is not installed, a result raises a plain ValueError."""


def is_generate(function: Callable[..., Any], policy: Policy) -> bool:
    """Whether it is that method of a transformers model, for plain inference."""
    if not isinstance(function, types.MethodType) or "transformers" not in sys.modules:
        return False
    model, is_plain = function.__self__, not (policy.backward or policy.autocast or policy.train)
    is_method = function.__func__ is getattr(type(model), "generate", None)
    return is_plain and is_method and isinstance(model, sys.modules["transformers"].GenerationMixin)


def generates(source: str) -> bool:
    """Whether a result is of this kind."""
    return "\nclass _Generate:" in source


def finished(fast: Any, members: dict[str, Any], reduced: tuple[Any, ...]) -> Any:
    """With the members of any result. `reduced` is what pickles it."""
    fast.engine.error = GenerationError
    vars(fast).update(members, kernelwright=types.SimpleNamespace(**members))
    fast.__class__ = type(type(fast).__name__, (type(fast),), {"__reduce__": lambda _: reduced})
    return fast
