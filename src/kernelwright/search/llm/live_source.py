"""The source of a user's own module or function, for prompts. It is read before pickling, which loses it."""

import inspect
import textwrap
import types
from typing import Any

import torch

from kernelwright.tasks.pickling import is_users_file

MOST_FUNCTIONS = 30


def source_of(target: Any) -> str:
    """Its structure, the forward of each class in it that is not PyTorch's, and the user's functions that they call."""
    owner = getattr(target, "__self__", target)
    modules = list(owner.modules()) if isinstance(owner, torch.nn.Module) else []
    is_module = owner is target and bool(modules)
    subject = "is this module" if is_module else "calls the first function below, which is `self.function`"
    weights = ", with its module as `self.owner`" * (bool(modules) and not is_module)
    about = f"Model {subject}{weights}. Add no constructor. Names below are not in your file's scope."
    parts = [textwrap.indent(about + f"\n{owner!r}" * bool(modules), "# ")]
    waiting = [*[target] * (not is_module), *(type(module).forward for module in modules)]
    seen: list[Any] = []
    while waiting and len(seen) < MOST_FUNCTIONS:
        function = inspect.unwrap(getattr(found := waiting.pop(0), "__func__", found))
        if not isinstance(function, types.FunctionType) or function in seen:
            continue
        if not (function.__module__ or "").startswith("torch."):
            seen.append(function)
            parts.append(_text_of(function))
            waiting += _called_by(function, modules)
    return "\n\n".join(parts)


def _text_of(function: types.FunctionType) -> str:
    try:
        text = textwrap.dedent(inspect.getsource(function)).rstrip()
    except (OSError, SyntaxError):
        text = "# Its source cannot be found."
    numbers = [f"# {name} = {value!r}" for name, value in _scope(function).items() if isinstance(value, int | float)]
    return "\n".join([f"# {function.__qualname__}", *numbers, text])


def _scope(function: types.FunctionType) -> dict[str, Any]:
    try:
        found = inspect.getclosurevars(function)
    except ValueError:  # a cell that is still empty
        return {}
    return {**found.globals, **found.nonlocals}


def _called_by(function: types.FunctionType, modules: list[torch.nn.Module]) -> list[Any]:
    kinds = dict.fromkeys(map(type, modules))
    methods = [vars(kind).get(name) for kind in kinds for name in function.__code__.co_names]
    found = (each for each in (*_scope(function).values(), *methods) if isinstance(each, types.FunctionType))
    return [each for each in found if is_users_file(each.__code__.co_filename)]
