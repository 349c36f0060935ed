"""Records the Python that a traced call runs: each line, and each attribute that it reads."""

import builtins
import contextlib
import gc
import importlib.util
import inspect
import os
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

from kernelwright.compiler.frontend.capture.bytecode import Line, Load, is_in_try, key_asked_of, lines_of, nested
from kernelwright.compiler.frontend.capture.snapshots import COMPILER, Snapshots, is_a, own_dict, slots_of
from kernelwright.compiler.frontend.capture.state_runtime import _is_standard
from kernelwright.tasks.pickling import is_users_file

LAYERS = ("torch.nn.modules.", "torch.nn.utils.")
"""PyTorch's own layers are followed like the user's. The rest of it is known by name."""
TRACERS = ("torch.fx.", "torch._export", "torch.export", "torch._functorch")
ASIDES = ("importlib._bootstrap", "_frozen_importlib", "logging", "sympy.", "torch.fx.experimental.sym")
"""What runs under these is no part of the call."""
_MODULE_CODE = nn.Module.__module__
_REGISTER = nn.Module.register_buffer.__code__
_MODULE_FIELDS = vars(nn.Module()).keys()
_COMPILING = {
    torch.compiler.is_compiling.__code__: "_is_compiling_flag",
    torch.compiler.is_exporting.__code__: "_is_exporting_flag",
}
_ENVIRONMENT = type(os.environ).__getitem__.__code__


def key_of(owner: Any) -> int:
    """A tracer may show the code a proxy, which shares the owner's `__dict__`."""
    own = own_dict(owner)
    return id(owner if own is None else own)


def _home(frame: types.FrameType | None) -> str:
    return str(frame and frame.f_globals.get("__name__"))


def is_followed(home: str) -> bool:
    is_layer = home.startswith(LAYERS) and home != _MODULE_CODE
    return is_layer or not (_is_standard(home) or home.startswith(COMPILER))


def _fills_librarys_cache(frame: types.FrameType) -> bool:
    """As of which packages are installed. Whether that runs at all depends on the process's past."""
    is_cached = type(frame.f_globals.get(frame.f_code.co_name)).__name__ == "_lru_cache_wrapper"
    return is_cached and not is_users_file(frame.f_code.co_filename)


def _makes_tracers_proxy(frame: types.FrameType) -> bool:
    """Where a submodule has two names, the tracer derives a class from each module's own."""
    return frame.f_code.co_name == "__init_subclass__" and _home(frame.f_back).startswith(TRACERS)


class Reads:
    def __init__(self) -> None:
        self.loads: dict[int, set[Load]] = defaultdict(set)
        """By the id of a code object that ran."""
        self.codes: dict[int, tuple[types.CodeType, str]] = {}
        """The same, with its Python module's name."""
        self.attributes: dict[int, set[str]] = defaultdict(set)
        """By `key_of` their owner: those read before the call set them."""
        self.keys: dict[int, set[str]] = defaultdict(set)
        """The same, for those that it looked for in the owner's `__dict__` itself."""
        self.members: dict[type, set[str]] = defaultdict(set)
        """The same, by the owner's class."""
        self.refusals: list[str] = []
        self.names = Line()
        """Of all the lines that ran, outside PyTorch."""
        self.environment: set[str] = set()
        self.tensor_attributes: set[str] = set()
        """Those that `getattr` or `hasattr` asked for."""
        self.compares_tensors = False
        """Whether it may have asked if two tensors are one."""
        self.variables: list[str] = []
        """The globals, cells and attributes of modules that were read for their values in the latest recording."""
        self._listed: set[int] = set()
        self.paused = True
        self.snapshots = Snapshots(self.watch)
        self._alive: list[Snapshots] = []
        self._undo = contextlib.ExitStack()
        self._watched: set[type] = set()
        self._spaces: set[int] = set()
        self._lines: set[tuple[int, int]] = set()

    @contextlib.contextmanager
    def recording(self, *roots: Any) -> Iterator[None]:
        """Each use starts new snapshots, and adds to what was read."""
        self._alive.append(self.snapshots)  # ids must not be used again
        self.snapshots, self._watched, self._spaces, self._lines = Snapshots(self.watch), set(), set(), set()
        self.variables = []
        with self._undo:
            self.watch(nn.Module)
            self.snapshots.take(roots)
            if gc.isenabled():  # finalisers are no part of the call
                self._undo.callback(gc.enable)
                gc.disable()
            self._undo.callback(sys.settrace, sys.gettrace())
            sys.settrace(self.on_call)
            self.paused = False
            try:
                yield
            finally:
                self.paused = True

    def ran_as(self, code: types.CodeType, rewritten: types.CodeType) -> None:
        """What rewritten code read counts for the code that it stood for."""
        for each in nested(rewritten):
            if found := self.codes.pop(id(each), None):
                self.codes[id(code)] = code, found[1]
                self.loads[id(code)] |= self.loads.pop(id(each), set())

    def read_as(self, owner: Any, stand_in: Any) -> None:
        """What was read of a stand-in counts for the object too."""
        self.attributes[key_of(owner)] |= self.attributes[key_of(stand_in)]

    def unrecorded(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before, self.paused = self.paused, True
        try:
            return function(*args, **kwargs)
        finally:
            self.paused = before

    def watch(self, kind: Any) -> None:
        if not self._watched.isdisjoint(kind.__mro__):
            return
        self._watched.add(kind)
        plain = kind.__getattribute__

        def __getattribute__(owner: Any, name: str) -> Any:
            if self.paused:
                return plain(owner, name)
            caller = sys._getframe(1)
            is_lookup = caller.f_code.co_name in ("__getattr__", "__setattr__", "__delattr__")
            is_lookup |= caller.f_code is _REGISTER and sys._getframe(2).f_code is nn.Module.__setattr__.__code__
            if _home(caller).startswith(TRACERS) or (is_lookup and _home(caller) == _MODULE_CODE):
                self.unrecorded(self.snapshots.take, owner)
            else:
                self.unrecorded(self.note_load, owner, name, caller)
                self.names.consumed.update(() if id(caller.f_code) in self.codes else [name])
            return plain(owner, name)

        self._undo.enter_context(mock.patch.object(kind, "__getattribute__", __getattribute__))

    def note_load(self, owner: Any, name: str, frame: types.FrameType) -> None:
        """A module that only looks a name up in its `__dict__`, as those of diffusers do, has not read the rest."""
        if name == "__dict__" and is_a(owner, nn.Module) and (asked := key_asked_of(frame.f_code, frame.f_lasti)):
            key = asked.name if asked.group == "constants" else frame.f_locals.get(asked.name)
            if type(key) is str and key[:2] != "__" and not hasattr(nn.Module, key) and key not in _MODULE_FIELDS:
                self.keys[key_of(owner)].add(name := key)
                self.names.consumed.add(key)
        self.note(owner, name)

    def note(self, owner: Any, name: str) -> None:
        if is_a(owner, torch.Tensor):
            self.tensor_attributes.add(name)
            return
        if name in ("__reduce_ex__", "__reduce__", "__getstate__"):  # as for a copy, which C then makes
            for each in ("__dict__", *slots_of(type(owner))):
                self.note(owner, each)
        self.snapshots.take(owner)
        own = own_dict(owner) or {}
        self.variables += [name] * (name in own and is_a(owner, nn.Module))
        before = self.snapshots.before.get(id(own), (own, own))[1]
        if before.get(name, own) is own.get(name, own):
            self.attributes[key_of(owner)].add(name)
        if name[:2] != "__" and not is_a(owner, nn.Module, type, types.ModuleType):
            self.members[type(owner)].add(name)
        self.snapshots.take(own if name == "__dict__" else own.get(name))

    def on_call(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if self.paused:
            return None
        code, home = frame.f_code, _home(frame)
        if home.startswith(ASIDES) or _fills_librarys_cache(frame) or _makes_tracers_proxy(frame):
            self.paused, frame.f_trace_lines = True, False
            return self.on_aside
        if code is _ENVIRONMENT and is_followed(self.asker(frame)):
            self.environment.add(frame.f_locals["key"])
        elif home == "os" and code.co_name in ("__setitem__", "__delitem__") and is_followed(self.asker(frame)):
            self.refusals.append("it changes the environment")
        elif code is torch.Tensor.__hash__.__code__:
            self.note_hash(frame)
        elif code is nn.Module.__setattr__.__code__:  # a store of what was there already leaves no trace
            self.names.stored.add(frame.f_locals["name"])
        elif code in _COMPILING and self.is_asked_by_user(frame):
            return self.as_in_eager(_COMPILING[code])
        if not is_followed(home):
            return None
        self.codes[id(code)] = code, home
        self.unrecorded(self.enter, frame)
        return self.on_line

    def note_hash(self, frame: Any) -> None:
        if frame.f_back.f_code.co_name == "_named_members":  # `parameters()` lists a tied weight once
            self._listed.add(id(frame.f_locals["self"]))
        caller = _home(frame.f_back)
        self.compares_tensors |= len(self._listed) > 1 or (not _is_standard(caller) and is_followed(caller))

    @staticmethod
    def is_asked_by_user(frame: Any) -> bool:
        """A library asks whether it is being compiled only to leave out what cannot be traced."""
        while frame.f_code.co_name in ("is_compiling", "is_exporting") or _home(frame) == "typing_extensions":
            frame = frame.f_back
        return is_followed(_home(frame)) and is_users_file(frame.f_code.co_filename)

    @staticmethod
    def as_in_eager(flag: str) -> Any:
        """Clears a flag of `torch.compiler` until the frame returns."""
        before = getattr(torch.compiler, flag)
        setattr(torch.compiler, flag, False)

        def on_event(frame: types.FrameType, event: str, argument: Any) -> Any:
            setattr(torch.compiler, flag, before and event == "return")
            return on_event

        return on_event

    def on_aside(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        self.paused = event != "return"
        return self.on_aside

    @staticmethod
    def asker(frame: types.FrameType | None) -> str:
        while _home(frame) in ("os", "collections.abc", "_collections_abc"):
            frame = frame and frame.f_back
        return _home(frame)

    def enter(self, frame: types.FrameType) -> None:
        space = frame.f_globals
        if id(space) not in self._spaces and not _is_standard(_home(frame)):
            self._spaces.add(id(space))
            self.snapshots.hold(space)
            for name in {"getattr", "hasattr", "setattr"} - space.keys():
                space[name] = self.noting(getattr(builtins, name))
                self._undo.callback(space.pop, name)
        values = list(frame.f_locals.values())
        self.names.strings.update(each for each in values if type(each) is str)
        self.snapshots.take(values)

    def noting(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        def ask(owner: Any, name: str, *default: Any) -> Any:
            if not self.paused and plain is setattr:
                self.names.stored.add(name)
            elif not self.paused:
                self.names.consumed.add(name)
                self.unrecorded(self.note, owner, name)
            return plain(owner, name, *default)

        return ask

    def on_line(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            self.unrecorded(self.before_line, frame)
        elif event == "exception" and is_a(argument[1], AttributeError) and is_a(argument[1].obj, torch.Tensor):
            self.tensor_attributes.add(argument[1].name)
        elif event == "exception" and argument[0].__name__ == "GuardOnDataDependentSymNode" and self.is_in_try(frame):
            self.refusals.append("it would catch an error from code that depends on the values in a tensor")
        return self.on_line

    def before_line(self, frame: types.FrameType) -> None:
        code = frame.f_code
        if code.co_name == "__getattribute__" and code.co_argcount:  # it may ask `object` for another name
            values = frame.f_locals
            for name in [each for each in values.values() if type(each) is str]:
                self.note(values[code.co_varnames[0]], name)
        if (line := lines_of(code, code.co_firstlineno, code.co_filename).get(frame.f_lineno)) is None:
            return
        is_torch = _is_standard(_home(frame))
        for operands in line.compared if not is_torch else ():
            self.compares_tensors |= all(_may_be_tensor(each, frame) for each in operands)
        if (place := (id(code), frame.f_lineno)) in self._lines:
            return
        self._lines.add(place)
        for load in line.loads:
            if load.group == "imports":
                load = load._replace(name=importlib.util.resolve_name(load.name, frame.f_globals.get("__package__")))
            self.loads[id(code)].add(load)
            self.take_along(load, frame)
        self.names.filled |= line.filled
        self.names.indexed |= line.indexed
        self.names.consumed |= line.consumed
        if not is_torch:
            self.names.attributes |= line.attributes
            self.names.stored |= line.stored
            self.names.strings |= line.strings
        self.snapshots.take([each.get(name) for each in self.snapshots.modules for name in line.attributes])

    def take_along(self, load: Load, frame: types.FrameType) -> None:
        spaces = {"globals": frame.f_globals, "cells": frame.f_locals, "imports": sys.modules}
        value: Any = spaces[load.group].get(load.name)
        self.snapshots.take(value)
        is_standard = False
        for name in load.attributes:
            if is_a(value, types.ModuleType):
                is_standard |= _is_standard(value.__name__)
                self.snapshots.take(value := vars(value).get(name))
            elif is_a(value, type):
                value = inspect.getattr_static(value, name, value)
        is_code = callable(value) or is_a(value, types.ModuleType, classmethod) or value is None
        if not (is_code or is_standard) and is_users_file(frame.f_code.co_filename):
            self.variables.append(".".join([load.name, *load.attributes]))

    def is_in_try(self, frame: types.FrameType | None) -> bool:
        """Whether the user's code would catch an error from this frame."""
        while frame:
            code, offset, frame = frame.f_code, frame.f_lasti, frame.f_back
            if id(code) in self.codes and is_users_file(code.co_filename) and is_in_try(code, offset):
                return True
        return False


def _may_be_tensor(load: Load | None, frame: types.FrameType) -> bool:
    if load is None:
        return True
    if load.group == "locals" and load.name not in frame.f_locals:  # this very line sets it
        return True
    value = (frame.f_globals if load.group == "globals" else frame.f_locals).get(load.name)
    try:
        for name in load.attributes:
            value = getattr(value, name)
    except AttributeError:
        return False
    return is_a(value, torch.Tensor)
