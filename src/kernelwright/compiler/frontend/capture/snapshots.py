"""What mutable objects held before a traced call touched them, so that its writes can be found and undone."""

import collections
import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy
import torch

from kernelwright.compiler.frontend.capture.caches import empty_if_harmless, is_users_cache
from kernelwright.compiler.frontend.capture.state_runtime import _cell_value, _is_standard

RAGGED = "kernelwright.compiler.frontend.capture.ragged."
COMPILER = ("kernelwright.compiler.", "kernelwright.tasks.")
MAX_ARRAY_BYTES = 1 << 20
IMMUTABLE_TYPE = 1 << 8
CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)


def is_a(value: Any, *kinds: Any) -> bool:
    """Unlike isinstance, it runs none of the value's code."""
    return issubclass(type(value), kinds)


def own_dict(value: Any) -> dict[str, Any] | None:
    try:
        return None if is_a(value, type) else object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


def slots_of(kind: type) -> dict[str, Any]:
    spaces = (vars(each) for each in reversed(kind.__mro__) if "__slots__" in vars(each))
    return {name: each for space in spaces for name, each in space.items() if type(each) is types.MemberDescriptorType}


def _contents(holder: Any) -> dict[Any, Any]:
    if is_a(holder, dict):
        return dict(
            collections.OrderedDict.items(holder) if is_a(holder, collections.OrderedDict) else dict.items(holder)
        )
    if is_a(holder, list, collections.deque, set):
        return dict(enumerate(holder))
    if is_a(holder, numpy.ndarray):
        return {0: holder.tobytes()}
    if is_a(holder, types.CellType):
        return {"cell_contents": _cell_value(holder)}
    if is_a(holder, type):
        return dict(vars(holder))
    filled = {}
    for name, slot in slots_of(type(holder)).items():
        with contextlib.suppress(AttributeError):
            filled[name] = slot.__get__(holder)
    return filled


def _fill(holder: Any, contents: dict[Any, Any]) -> None:
    if is_a(holder, numpy.ndarray):
        holder[...] = numpy.frombuffer(contents[0], holder.dtype).reshape(holder.shape)
    elif is_a(holder, *CONTAINERS):
        base: Any = next(each for each in (collections.OrderedDict, *CONTAINERS) if is_a(holder, each))
        base.clear(holder)
        if issubclass(base, dict):
            for key, value in contents.items():
                base.__setitem__(holder, key, value)
        else:
            (base.update if base is set else base.extend)(holder, contents.values())
    else:
        now, base = _contents(holder), type if is_a(holder, type) else object
        for name in now.keys() - contents.keys():
            base.__delattr__(holder, name)
        for name in (name for name, value in contents.items() if now.get(name, now) is not value):
            base.__setattr__(holder, name, contents[name])


class Write(NamedTuple):
    holder: Any
    before: dict[Any, Any]
    after: dict[Any, Any]

    @property
    def keys(self) -> list[Any]:
        """Those that were set, added or removed."""
        return [key for key in self.before | self.after if self.before.get(key, self) is not self.after.get(key, self)]

    def undo(self) -> None:
        _fill(self.holder, self.before)

    def redo(self) -> None:
        _fill(self.holder, self.after)


class Snapshots:
    def __init__(self, watch: Callable[[type], None]) -> None:
        """`watch` makes a class report its instances' attributes as they are read."""
        self.watch, self.seen = watch, dict[int, Any]()
        self.before: dict[int, tuple[Any, dict[Any, Any]]] = {}
        self.modules: list[dict[str, Any]] = []
        """The globals of the Python modules among them."""

    def hold(self, holder: Any) -> dict[Any, Any]:
        if id(holder) not in self.before:
            self.before[id(holder)] = holder, _contents(holder)
        return self.before[id(holder)][1]

    def take(self, value: Any) -> None:
        """Of a value, and of all that can be had from it without a report."""
        waiting = [value]
        while waiting:
            value = waiting.pop()
            if type(value) not in (int, float, str, bool, type(None)) and id(value) not in self.seen:
                self.seen[id(value)] = value
                waiting += self.parts(value)

    def parts(self, value: Any) -> Iterator[Any]:
        kind, own = type(value), own_dict(value)
        if is_a(value, torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool) or str(kind.__module__).startswith(
            RAGGED
        ):
            return
        if is_users_cache(value):
            empty_if_harmless(value)
        if is_a(value, type):
            for each in (each for each in value.__mro__ if not _is_standard(each.__module__)):
                yield from self.hold(each).values()
        elif is_a(value, types.ModuleType):
            if own is not None and not _is_standard(value.__name__):
                self.modules.append(self.hold(own))
        elif is_a(value, numpy.ndarray):
            self.hold(value) if value.nbytes <= MAX_ARRAY_BYTES and not value.dtype.hasobject else None
        elif is_a(value, types.FunctionType):
            yield own
            if not _is_standard(home := str(value.__globals__.get("__name__"))) and not home.startswith(COMPILER):
                yield from (value.__defaults__, value.__kwdefaults__, *(value.__closure__ or ()))
        elif is_a(value, types.MethodType, types.BuiltinMethodType):
            yield from (value.__self__, getattr(value, "__func__", None))
        elif is_a(value, types.CellType):
            yield from self.hold(value).values()
        elif is_a(value, staticmethod, classmethod):
            yield value.__func__
        elif kind.__name__ == "partial":
            yield from (value.func, value.args, value.keywords)
        else:
            if is_a(value, *CONTAINERS):
                yield from value if is_a(value, tuple, frozenset) else self.hold(value).values()
            if kind.__flags__ & IMMUTABLE_TYPE:
                yield own
            elif own is not None or slots_of(kind):
                for base in (each for each in kind.__mro__ if not _is_standard(each.__module__)):
                    self.hold(base)
                self.watch(kind)
                yield kind
                self.hold(own) if own is not None else None
                self.hold(value) if slots_of(kind) and not is_a(value, *CONTAINERS) else None
                if is_a(value, torch.nn.Module) and own:  # its own methods reach these through __dict__
                    yield from (each for name, each in own.items() if name[:1] == "_" and is_a(each, dict))

    def writes(self) -> list[Write]:
        found = (Write(holder, before, _contents(holder)) for holder, before in self.before.values())
        return [
            each
            for each in found
            if (each.before != each.after if is_a(each.holder, numpy.ndarray) else each.keys)
            or (list(map(id, each.before)) != list(map(id, each.after)) and is_a(each.holder, dict))
        ]
