"""The user's functions under `lru_cache`. A hit would hide what the function reads, so a trace starts them cold."""

import functools
import gc
import sys
import types
from typing import Any

from torch._subclasses.fake_tensor import is_fake

from kernelwright.compiler.frontend.capture.state_runtime import _constant_text, _is_standard
from kernelwright.tasks.pickling import is_users_file

CACHED: Any = type(functools.cache(abs))


def is_users_cache(value: Any) -> bool:
    if type(value) is not CACHED or _is_standard(home := getattr(value, "__module__", "")):
        return False
    return is_users_file(getattr(sys.modules.get(home), "__file__", None) or "")


def mutable_in(function: Any) -> list[Any]:
    """Its arguments and results that can be changed."""
    own = (vars(function), function.__wrapped__)
    held = [each for each in gc.get_referents(function) if not any(each is x for x in own)]
    items = (item for each in held for item in (each.values() if type(each) is dict else [each]))
    leaves = (leaf for item in items for leaf in (item if type(item) is tuple else [item]))
    plain = (type, types.FunctionType, types.BuiltinFunctionType)
    others = (each for each in leaves if not isinstance(each, plain) and not _constant_text(each))
    return [each for each in others if type(each) is not object and type(each).__module__ != "functools"]


def empty_if_harmless(function: Any) -> None:
    """If it holds only constants, or a tracer has left its own tensors in it."""
    if not (held := mutable_in(function)) or any(map(is_fake, held)):
        function.cache_clear()
