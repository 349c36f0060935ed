"""The names that each line of a function loads and stores."""

import dis
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

_ROOTS = {"LOAD_GLOBAL": "globals", "LOAD_NAME": "globals", "STORE_GLOBAL": "globals", "DELETE_GLOBAL": "globals"}
_ROOTS |= dict.fromkeys(["LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF", "STORE_DEREF"], "cells")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_FILLERS = ("EXTENDED_ARG", "PUSH_NULL", "NOP", "CACHE", "NOT_TAKEN")
BY_GETATTR = "getattr()"
"""Ends the attributes of what is only handed to `getattr` or `hasattr`, whose names are seen when they run."""


class Load(NamedTuple):
    """`torch.nn.functional.relu` is the global `torch`, with three attributes."""

    group: str
    """`globals`, `cells`, `imports` or `locals`."""
    name: str
    attributes: tuple[str, ...]


@dataclass
class Line:
    loads: list[Load] = field(default_factory=list)
    attributes: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)
    """Attributes that are set or deleted."""
    filled: set[str] = field(default_factory=set)
    """Names whose value is loaded for `.append` or an item's assignment."""
    indexed: set[str] = field(default_factory=set)
    """Those for an item's assignment."""
    consumed: set[str] = field(default_factory=set)
    """Names whose value is loaded for anything else."""
    strings: set[str] = field(default_factory=set)
    compared: list[list[Load | None]] = field(default_factory=list)
    """The operands of each `is` and `id` that has no constant; None for one that is more than a name."""


@functools.cache
def lines_of(code: CodeType, first_line: int, file: str) -> dict[int, Line]:
    """Code objects compare equal across files, so the place is part of the key."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _FILLERS]
    lines: dict[int, Line] = defaultdict(Line)
    number = first_line
    for at, step in enumerate(steps):
        line = lines[number := (step.positions and step.positions.lineno) or number]
        if step.opname in _ROOTS or step.opname in _ATTRIBUTES:
            is_written = _is_only_written(steps[at + 1 : at + 8])
            (line.filled if is_written else line.consumed).add(step.argval)
            line.indexed.update([step.argval] * (is_written and steps[at + 1].argval != "append"))
        if step.opname in _ROOTS:
            attributes = tuple(each.argval for each in _leading_attributes(steps[at + 1 :]))
            is_asked = steps[at - 1].opname == "LOAD_GLOBAL" and steps[at - 1].argval in ("getattr", "hasattr")
            line.loads.append(Load(_ROOTS[step.opname], step.argval, attributes + (BY_GETATTR,) * is_asked))
        elif step.opname in _ATTRIBUTES or step.opname == "IMPORT_FROM":
            line.attributes.add(step.argval)
        elif step.opname in ("STORE_ATTR", "DELETE_ATTR"):
            line.stored.add(step.argval)
        elif step.opname == "MATCH_CLASS":
            line.attributes.update(steps[at - 1].argval)
        elif step.opname == "IMPORT_NAME":
            line.loads += _imports("." * steps[at - 2].argval + step.argval, steps[at - 1].argval)
        elif step.opname == "LOAD_CONST" and isinstance(step.argval, str):
            line.strings.add(step.argval)
        elif step.opname == "IS_OP" and steps[at - 1].opname != "LOAD_CONST":
            line.compared.append([_last_load(steps[:at]), _last_load(_before_operand(steps[:at]))])
        if step.opname == "LOAD_GLOBAL" and step.argval == "id":
            end = at + 2 + len(_leading_attributes(steps[at + 2 :]))
            line.compared.append(
                [_last_load(steps[:end]) if "CALL" in steps[min(end, len(steps) - 1)].opname else None]
            )
    return dict(lines)


def _leading_attributes(steps: Sequence[dis.Instruction]) -> list[dis.Instruction]:
    """Where branches meet, what follows belongs to either."""
    return list(itertools.takewhile(lambda step: step.opname in _ATTRIBUTES and not step.is_jump_target, steps))


def _is_only_written(following: Sequence[dis.Instruction]) -> bool:
    if not following or following[0].opname in _ATTRIBUTES:
        return bool(following) and following[0].argval == "append"
    is_key = following[0].opname in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_DEREF")
    rest = following[1 + len(_leading_attributes(following[1:])) :]
    return is_key and bool(rest) and rest[0].opname == "STORE_SUBSCR"


def _imports(module: str, names: Sequence[str] | None) -> list[Load]:
    if names:
        return [Load("imports", module, (name,)) for name in names]
    return [Load("imports", module, ()), Load("imports", module.partition(".")[0], ())]


def _before_operand(steps: Sequence[dis.Instruction]) -> Sequence[dis.Instruction]:
    """Without those that push the last value. Empty if there is a branch among them."""
    depth = 0
    for at in reversed(range(len(steps))):
        if steps[at].is_jump_target or steps[at].opcode in dis.hasjrel or type(steps[at].argval) is tuple:
            break
        if (depth := depth + dis.stack_effect(steps[at].opcode, steps[at].arg)) == 1:
            return steps[:at]
    return ()


def _last_load(steps: Sequence[dis.Instruction]) -> Load | None:
    attributes = _leading_attributes(steps[::-1])
    root = steps[-1 - len(attributes)] if len(attributes) < len(steps) else None
    if root is None or (root.opname not in _ROOTS and not root.opname.startswith("LOAD_FAST")):
        return None
    name = root.argval[-1] if isinstance(root.argval, tuple) else root.argval
    group = "globals" if root.opname == "LOAD_GLOBAL" else "locals"
    return Load(group, name, tuple(each.argval for each in reversed(attributes)))


def is_in_try(code: CodeType, offset: int) -> bool:
    """Whether an `except` clause of this code would get an exception from the instruction at `offset`."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    while entry := next((each for each in entries if each.start <= offset < each.end), None):
        offset = entry.target
        handler = [step.opname for step in dis.get_instructions(code) if step.offset >= offset]
        clause = itertools.takewhile(lambda name: name not in ("RERAISE", "WITH_EXCEPT_START"), handler)
        if handler[:2] == ["PUSH_EXC_INFO", "POP_TOP"] or "CHECK_EXC_MATCH" in clause:
            return True
    return False


@functools.cache
def key_asked_of(code: CodeType, offset: int) -> Load | None:
    """If the instruction at `offset` loads a `__dict__` only for `key in x.__dict__` or `x.__dict__["key"]`, that key.

    Its group is `constants` or `locals`.
    """
    steps = [step for step in dis.get_instructions(code) if step.opname not in _FILLERS]
    at = max(at for at, step in enumerate(steps) if step.offset <= offset)
    if (steps[at].opname, steps[at].argval) != ("LOAD_ATTR", "__dict__") or not 2 <= at < len(steps) - 1:
        return None
    key, owner, own, following, *later = steps[at - 2 : at + 3]
    is_subscript = later and (later[0].opname == "BINARY_SUBSCR" or later[0].argrepr == "[]")
    if following.opname == "LOAD_CONST" and is_subscript and type(following.argval) is str:
        return Load("constants", following.argval, ())
    if following.opname != "CONTAINS_OP" or not owner.opname.startswith("LOAD_FAST") or own.is_jump_target:
        return None
    if type(owner.argval) is tuple:  # one instruction loads both
        return Load("locals", owner.argval[0], ())
    if owner.is_jump_target or type(key.argval) is not str:
        return None
    group = "constants" if key.opname == "LOAD_CONST" else "locals" if key.opname.startswith("LOAD_FAST") else ""
    return Load(group, key.argval, ()) if group else None


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        yield from nested(each) if isinstance(each, CodeType) else ()
