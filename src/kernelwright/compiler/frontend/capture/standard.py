"""Which functions of Python, NumPy and PyTorch depend only on their arguments, and which read a setting."""

import contextlib
import pkgutil
import re
from typing import Any

from kernelwright.compiler.frontend.guards import equals, literal

PURE = """builtins math cmath operator itertools functools collections collections_abc contextlib contextvars copy
copyreg dataclasses enum typing types abc numbers re string inspect bisect heapq fractions decimal statistics textwrap
weakref argparse json numpy torch"""
_IMPURE = re.compile(
    r"(builtins|io)\.(print|input|open|eval|exec|globals|breakpoint|__import__)$"
    r"|numpy\.(random\.|.*\b(load|save|fromfile|memmap|genfromtxt|seterr))"
    r"|torch\.(.*\brandom\.|serialization\.|hub\.|(autograd\.)?profiler\.(?!record_function)|(_C\.)?Generator$)"
    r"|torch\.(.*\.)?_?(use_deterministic|set_(?!grad_enabled|stance)|enable_\w+_sdp|empty_cache|synchronize)"
)
_GETTER = re.compile(r"(get|is|are|current)_\w+|\w+_(enabled|count)")
_COVERED = re.compile(r"compil|export|trac|script|captur|autocast|available|built|grad_enabled")
"""Other guards see to these, or they cannot change."""


def name_of(value: Any) -> str:
    """Of a function, method or class."""
    owner = getattr(value, "__objclass__", None) or type(getattr(value, "__self__", None) or value)
    home = getattr(value, "__module__", None) or owner.__module__
    return f"{home}.{getattr(value, '__name__', type(value).__name__)}"


def is_pure_module(name: str) -> bool:
    return name.partition(".")[0].lstrip("_") in PURE.split()


def is_pure(value: Any) -> bool:
    return is_pure_module(name := name_of(value)) and not _IMPURE.match(name.lstrip("_"))


def setting(name: str) -> str | None:
    """The fact that an attribute under `torch`, or a getter with no arguments, has its present value."""
    if _COVERED.search(last := name.rpartition(".")[2]):
        return None
    with contextlib.suppress(Exception):  # it takes arguments, or has no answer here
        value = pkgutil.resolve_name(name)
        if callable(value) and _GETTER.fullmatch(last):
            name, value = f"{name}()", value()
        return equals(name, value) if literal(value) else None
    return None
