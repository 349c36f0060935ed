"""A digest of the code that a call of a live module may run. Kernels that were made for other code must not be used."""

import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from kernelwright.api.wrappers import unwrapped
from kernelwright.compiler.api import literal
from kernelwright.core.record import digest_of
from kernelwright.tasks.pickling import is_users_file

ENTRIES = ("forward", "__call__", "__getattr__", "__getitem__", "__iter__", "apply", "backward", "setup_context")
"""Members that run without being named."""


def code_digest(module: Any) -> str:
    """The same wherever that code stands in its files, and whatever their comments and other definitions."""
    reach = _Reach()
    with unwrapped(module):
        reach.visit(module)
    while members := [each for each in reach.named_members() if id(each) not in reach.seen]:
        for member in members:
            reach.visit(member)
    return digest_of(sorted(reach.texts))


class _Reach:
    """Follows the user's own code anywhere. An installed library counts by its version and its nearest functions."""

    def __init__(self) -> None:
        self.seen: dict[int, Any] = {}
        self.texts: set[str] = set()
        self.names = set(ENTRIES)
        self.namespaces: list[Any] = []
        """Classes and Python modules. A member counts once some code has its name."""

    def named_members(self) -> list[Any]:
        return [member for each in self.namespaces for name, member in vars(each).items() if name in self.names]

    def visit(self, root: Any) -> None:
        waiting = [root]
        while waiting:
            if id(value := waiting.pop()) not in self.seen:
                self.seen[id(value)] = value
                waiting += self.parts(value)

    def parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, FunctionType):
            yield from self.function_parts(value)
        elif isinstance(value, type):
            self.namespaces += [each for each in value.__mro__ if not _is_fixed(each.__module__)]
        elif isinstance(value, ModuleType):
            self.namespaces += [value] * _is_users(value.__name__)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, property | functools.cached_property | functools.partial | functools.partialmethod):
            yield value.fget if isinstance(value, property) else value.func
        elif isinstance(value, staticmethod | classmethod) or type(value).__name__ == "_lru_cache_wrapper":
            yield value.__wrapped__
        elif isinstance(value, dict | list | tuple):
            yield from filter(callable, value.values() if isinstance(value, dict) else value)
        elif isinstance(value, torch.nn.Module) or _is_users(type(value).__module__):
            own = vars(value) if type(value).__dictoffset__ else {}
            self.names.update(each for each in own.values() if isinstance(each, str))  # for getattr(self, self.kind)
            yield from (type(value), *(each for name, each in own.items() if "hooks" not in name))

    def function_parts(self, function: FunctionType) -> Iterator[Any]:
        yield getattr(function, "__wrapped__", None)
        if _is_fixed(home := str(function.__globals__.get("__name__"))):
            return
        is_users, codes = is_users_file(function.__code__.co_filename), list(_nested(function.__code__))
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        version = None if is_users else vars(sys.modules.get(home.partition(".")[0], sys)).get("__version__")
        steps = [(step.opname, step.argval) for code in codes for step in dis.get_instructions(code)]
        found = [function.__globals__.get(name) for op, name in steps if op == "LOAD_GLOBAL"]
        self.names.update(name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str))
        self.names.discard("__init__")
        self.texts.add(repr([*map(_text, codes), *map(literal, defaults), version]))
        if not is_users:
            yield from (each for each in found if inspect.isfunction(each) and each.__module__ == function.__module__)
            return
        found += [sys.modules.get(name) for op, name in steps if op == "IMPORT_NAME"]
        found += [*defaults, *inspect.getclosurevars(function).nonlocals.values()]
        self.texts.update(f"{function.__name__} {each.__name__}" for each in found if inspect.isroutine(each))
        yield from found


def _is_fixed(module: str) -> bool:
    package = module.partition(".")[0]
    return package in ("torch", "kernelwright") or (package in sys.stdlib_module_names and package != "__main__")


def _is_users(module: str) -> bool:
    return not _is_fixed(module) and is_users_file(vars(sys.modules.get(module, sys)).get("__file__") or "")


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        yield from _nested(each) if isinstance(each, CodeType) else ()


def _text(code: CodeType) -> str:
    constants = [each for each in code.co_consts if not isinstance(each, CodeType)]
    ordered = [sorted(map(repr, each)) if isinstance(each, frozenset) else each for each in constants]
    return repr([code.co_code, code.co_names, ordered])
