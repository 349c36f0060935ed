"""Which calls of a `forward` mean the same: by position or by keyword, with a default passed or left out."""

import inspect
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from kernelwright.tasks.pickling import FunctionModule, is_users_file


@dataclass(frozen=True)
class Signature:
    names: tuple[str, ...] = ()
    """Of the positional parameters. One that cannot be swapped for a keyword has a leading slash."""
    defaults: dict[str, Any] = field(default_factory=dict)
    keywords: tuple[str, ...] = ()
    """The parameters that take one. The order of any other keywords can be seen."""
    implied: dict[str, Any] = field(default_factory=dict)
    """Keywords that have been shown to change nothing, with their values."""


def function_of(module: nn.Module) -> Any:
    return module.function if isinstance(module, FunctionModule) else module.forward


def _words(code: types.CodeType) -> Iterator[Any]:
    yield from (*code.co_names, *code.co_varnames)
    for each in code.co_consts:
        yield from _words(each) if isinstance(each, types.CodeType) else each if type(each) is tuple else [each]


def signature_of(module: nn.Module) -> Signature:
    """A decorator may tell such calls apart. An installed library's is trusted for the names that it does not hold."""
    function = function_of(module)
    is_bound, function = inspect.ismethod(function), getattr(function, "__func__", function)
    mentioned: list[Any] = []
    while inspect.isfunction(function) and hasattr(function, "__wrapped__"):
        code = function.__code__
        if is_users_file(str(function.__globals__.get("__file__", ""))) or code.co_argcount > is_bound:
            return Signature()
        mentioned, function = [*mentioned, *_words(code)], function.__wrapped__
    if not inspect.isfunction(function) or hasattr(function, "__signature__"):
        return Signature()
    parameters = list(inspect.signature(function).parameters.values())
    parameters = parameters[is_bound and function.__code__.co_argcount > 0 :]
    names = {x.name: f"/{x.name}" if x.kind is x.POSITIONAL_ONLY or x.name in mentioned else x.name for x in parameters}
    is_plain = (type(None), bool, int, float, str)
    return Signature(
        tuple(names[x.name] for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)),
        {x.name: x.default for x in parameters if type(x.default) in is_plain and x.name == names[x.name]},
        tuple(x.name for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)),
    )
