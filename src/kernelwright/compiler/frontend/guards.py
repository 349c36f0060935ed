"""The conditions under which a traced graph is the truth, and how they are written as Python."""

import dataclasses
import keyword
import math
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelwright.compiler.ir.sizes import SymbolicSize


class NotCapturable(Exception):
    """Holds the reason, as a phrase for the report."""


class ChangesItself(NotCapturable):
    """The call sets an attribute. If only a first call does, the module can be captured after that."""


def literal(value: Any) -> str | None:
    """Source text for a plain value; None for anything else."""
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f"float('{value}')"
    if value is None or type(value) in (bool, int, str, complex, SymbolicSize):
        return repr(value)
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    if isinstance(value, torch.device):
        return f"torch.device('{value}')"
    if type(value) in (tuple, list, torch.Size):
        items = [literal(item) for item in value]
        if None not in items:
            joined = ", ".join(map(str, items))
            return f"[{joined}]" if type(value) is list else f"({joined}{',' * (len(items) == 1)})"
    return None


def equals(path: str, value: Any) -> str:
    """A fact that tells 2 from 2.0, and 0.0 from -0.0."""
    if value is None or type(value) is bool:
        return f"{path} is {value}"
    if type(value) in (int, float, complex):
        plain = f"type({path}) is {type(value).__name__} and "
        if value != value or (not value and type(value) is not int):
            return f"{plain}str({path}) == {str(value)!r}"
        return f"{plain}{path} == {literal(value)}"
    return f"{path} == {literal(value)}"


def attribute(path: str, name: str) -> str:
    return f"{path}.{name}" if name.isidentifier() and not keyword.iskeyword(name) else f"getattr({path}, {name!r})"


def is_record(value: Any) -> bool:
    """A dataclass instance."""
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


@dataclass
class Guards:
    """What a call read besides its arguments."""

    rows: dict[str, Any] = field(default_factory=dict)
    roots: list[str] = field(default_factory=list)
    """With `rows`, the table of a `_State`: for the module, and then for each of `classes`."""
    classes: list[str] = field(default_factory=list)
    """Expressions for those of the objects among the arguments."""
    settings: list[str] = field(default_factory=list)
    """Facts about the process."""
    tensors: dict[int, tuple[str, str, torch.Tensor]] = field(default_factory=dict)
    """By id: its place in what the `_State` reads, and its path."""
    facts: list[str] = field(default_factory=list)
    """To be checked once those places are known."""
    grad_mode: bool | None = None
    """That of the call, if its code asks for it."""
    asked: set[str] = field(default_factory=set)
    """What it asked tensors for, beyond their shapes, strides, dtypes and devices."""
    reads_strides: bool = False
    compares_tensors: bool = False
    keeps_objects: bool = False
    """The result or the effects are written in terms of `state`."""
    has_effects: bool = False
