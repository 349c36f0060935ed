"""The objects that a recorded call did read, as a graph from the module.

A value reaches Python code as an argument, a default, a global, a cell, an import, an attribute or an item. Each is
followed, for the lines that ran. What is of an unknown kind, or acts on the world, is a refusal.
"""

import builtins
import collections
import contextvars
import enum
import functools
import logging
import os
import sys
import types
import warnings
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn

from kernelwright.compiler.frontend.capture import standard
from kernelwright.compiler.frontend.capture.bytecode import BY_GETATTR, Load, nested
from kernelwright.compiler.frontend.capture.caches import CACHED, empty_if_harmless, is_users_cache, mutable_in
from kernelwright.compiler.frontend.capture.reads import Reads, is_followed, key_of
from kernelwright.compiler.frontend.capture.snapshots import (
    CONTAINERS,
    IMMUTABLE_TYPE,
    MAX_ARRAY_BYTES,
    is_a,
    own_dict,
    slots_of,
)
from kernelwright.compiler.frontend.capture.state_runtime import (
    _ABSENT,
    _REGISTERED,
    _constant_text,
    _identity,
    _is_standard,
    _Lookups,
    _own_bases,
    _signature,
)
from kernelwright.tasks.pickling import FunctionModule, is_users_file

MAX_OBJECTS = 200_000
FIELDS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    collections.defaultdict: ("default_factory",),
    CACHED: ("__wrapped__",),
    types.MappingProxyType: (),
}
"""The state of some classes that are written in C."""
UNDERSTOOD = (object, int, float, str, types.SimpleNamespace, collections.OrderedDict, *CONTAINERS, *FIELDS)
DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)
OPERATORS = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
"""They are known by name. What a first call stores in one is only a cache."""
HOOKS = ("_forward_hooks", "_forward_pre_hooks")
BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")


@dataclass(eq=False)
class Node:
    value: Any
    path: str
    groups: dict[str, Any] = field(default_factory=dict)
    """Nodes for its parts, by name or in a list, as in a row of `_State`."""


class Route(NamedTuple):
    """How an object is reached, which says how much of it may have been read."""

    attributes: tuple[str, ...] = ()
    """Those that the code goes on to at once."""
    in_library: bool = False
    """From an installed package's globals or classes."""
    is_called: bool = True
    """False for what PyTorch itself calls, and for an object's class."""
    only_written: bool = False
    without_keys: bool = False
    only_run: bool = False
    """Forward hooks that only PyTorch has looked at."""
    is_unordered: bool = False


class State:
    def __init__(
        self,
        model: nn.Module,
        classes: Sequence[type],
        reads: Reads,
        written: Container[Any],
        grad: bool,
        varying: Container[Any] = (),
    ):
        """`classes` are those of the arguments.

        `written` has the id of a dict and a key for each reproduced write, and `varying` for each that is unguarded.
        """
        self.reads, self.written, self.grad, self.varying = reads, written, grad, varying
        self.nodes: dict[int, Node] = {}
        self.refusals: list[str] = []
        self.settings: dict[str, None] = {}
        self.asks_grad_mode = False
        self.read_whole: set[int] = set()
        """The containers that are more than written to."""
        self.owners: dict[int, Node] = {}
        """By the id of what holds its state."""
        self.strings: set[str] = set()
        self.targets: dict[Node, None] = {}
        """The containers that are only written to."""
        self.registries: list[Node] = []
        self.covered: set[int] = set()
        self.finder, self.done = _Lookups(model), set[tuple[int, Route]]()
        self.waiting: collections.deque[tuple[Node, Route]] = collections.deque()
        self.model = model
        self.roots = [self.reach(model, "model", Route())]
        self.roots += [self.reach(each, each.__name__, Route(is_called=False)) for each in classes]
        self.finish()

    def finish(self) -> None:
        while self.waiting:
            while self.waiting:
                self.expand(*self.waiting.popleft())
            for node in list(self.targets):
                self.unwritten_entries(node)
            for node in self.registries:
                for key in sorted(self.strings | self.reads.names.strings.intersection(node.value)):
                    self.part(node, "entries", key, Route(in_library=True))
        for identity, (code, home) in self.reads.codes.items():
            if identity not in self.covered and not _is_standard(home) and is_users_file(code.co_filename):
                self.refusals += [f"it runs {code.co_qualname}, by a way that cannot be followed"] * (
                    code.co_filename[:1] != "<" or (_is_users(home) and not home.startswith("namedtuple_"))
                )

    def reach(self, value: Any, path: str, route: Route) -> Node:
        if value is _ABSENT or _constant_text(value) is not None:
            self.strings |= {value} if type(value) is str and not route.in_library else set()
            return Node(value, path)
        node = Node(value, path)
        if type(value) not in (tuple, types.MethodType):  # which are made anew at will
            node = self.nodes.setdefault(_identity(value), node)
        if len(self.done) > MAX_OBJECTS:
            self.refusals.append(f"it reads over {MAX_OBJECTS:,} Python objects")
        elif type(value) in (tuple, types.MethodType) or (id(node), route) not in self.done:
            self.done.add((id(node), route))
            self.waiting.append((node, route))
        return node

    def part(self, node: Node, group: str, name: Any, route: Route) -> Node:
        ((value, _),) = self.finder.parts(node.value, group, [name])
        path = name if group in ("globals", "cells", "imports") else f"{node.path}.{name}"
        if (id(own_dict(node.value) if group == "attributes" else node.value), name) in self.varying:
            return Node(None, path)
        if group != "entries":
            route = route._replace(
                only_written=name in self.reads.names.filled and name not in self.reads.names.consumed
            )
        parts = node.groups.setdefault(group, {})
        if name not in parts or type(value) not in (tuple, types.MethodType) or route.attributes:
            parts[name] = self.reach(value, path, route)
        return parts[name]

    def all_of(self, node: Node, group: str, route: Route) -> None:
        parts = self.finder.parts(node.value, group, ())
        node.groups[group] = [self.reach(each, f"{node.path}.{at}", route) for at, (each, _) in enumerate(parts)]

    def expand(self, node: Node, route: Route) -> None:
        value, kind = node.value, type(node.value)
        inner = Route(in_library=route.in_library)
        for holder in () if is_a(value, *OPERATORS) else (value, own_dict(value)):
            self.owners.setdefault(id(holder), node)
        if is_a(value, torch.Tensor):
            if names := self.reads.names.attributes & vars(value).keys():
                self.refusals.append(f"it reads {min(names)}, a Python attribute of the tensor {node.path}")
        elif is_a(value, types.ModuleType):
            self.module(node, route)
        elif is_a(value, type):
            self.kind(node, route)
        elif kind is types.FunctionType:
            self.function(node, route)
        elif kind is numpy.ndarray:
            if value.dtype.hasobject or value.nbytes > MAX_ARRAY_BYTES:
                self.refusals.append(f"it reads {node.path}, a NumPy array too large to check on each call")
        elif kind is contextvars.ContextVar:
            self.all_of(node, "context", inner)
        elif kind is tuple:
            self.all_of(node, "items", route._replace(only_written=False, attributes=()))
        elif kind in (*CONTAINERS, collections.OrderedDict, types.MappingProxyType):
            self.container(node, route)
        elif value is os.environ or kind in DESCRIPTORS:
            pass
        elif not _signature(value).startswith("instance") and not is_a(value, enum.Enum, *FIELDS):
            self.builtin(node, route)
        else:
            self.instance(node, route)

    def builtin(self, node: Node, route: Route) -> None:
        value, owner = node.value, getattr(node.value, "__self__", None)
        if type(value) is object:
            return
        if owner is not None and not is_a(owner, types.ModuleType, type) and not hasattr(torch, value.__name__):
            self.part(node, "fields", "__self__", Route(in_library=route.in_library))
        self.check(value, route)

    def check(self, value: Any, route: Route) -> None:
        """Of something to call that is known by name."""
        if not route.is_called:
            return
        name = standard.name_of(value)
        self.asks_grad_mode |= name == "torch.is_grad_enabled"
        if not standard.is_pure(value) and value is not os.getenv:
            self.refusals.append(f"it calls {name}, which has an effect or state of its own")
        elif name.startswith("torch.") and (fact := standard.setting(name)):
            self.settings[fact] = None

    def container(self, node: Node, route: Route) -> None:
        value, inner = node.value, Route(in_library=route.in_library)
        if route.only_written and is_a(value, list, dict):
            self.targets[node] = None
            return
        self.read_whole.add(id(value))
        if (id(value), ...) in self.varying:
            return
        if not is_a(value, dict, types.MappingProxyType):
            self.all_of(node, "unordered" if route.is_unordered else "items", inner)
        elif route.in_library:  # a registry, which other code fills with entries of its own
            self.registries.append(node)
        elif route.only_run and value:
            self.all_of(node, "hooks", inner)
        else:
            pairs = enumerate(zip(value, self.finder.parts(value, "values", ()), strict=True))
            node.groups["values"] = [
                self.reach(each, f"{node.path}.{at}", inner._replace(is_unordered=self.lists_keys(value, key, each)))
                for at, (key, (each, _)) in pairs
            ]
            self.all_of(node, "keys", inner) if not route.without_keys and value else None

    def lists_keys(self, holder: Any, key: Any, item: Any) -> bool:
        """Whether it is a library's private list of some of the dict's own keys, which no line that ran has named.

        diffusers makes one from a set, so each process has another order.
        """
        home, names = type(holder).__module__, self.reads.names
        is_private = type(key) is str and key[:1] == "_" and key not in names.strings | names.attributes
        is_librarys = is_private and not _is_standard(home) and not _is_users(home)
        return is_librarys and type(item) is list and all(type(each) is str and each in holder for each in item)

    def unwritten_entries(self, node: Node) -> None:
        """A store of what was there already leaves no trace. That can only be a constant, or what the call reached."""
        value, is_indexed = node.value, node.path.rpartition(".")[2] in self.reads.names.indexed
        for key, item in value.items() if is_a(value, dict) else enumerate(value) if is_indexed else ():
            is_known = _constant_text(item) or _identity(item) in self.nodes
            if is_known and (id(value), key) not in self.written and key not in node.groups.get("entries", ()):
                if type(key) in (str, int):
                    self.part(node, "entries", key, Route())
                elif _constant_text(key) and id(value) not in self.read_whole:
                    self.container(node, Route())

    def module(self, node: Node, route: Route) -> None:
        name, names = node.value.__name__, self.reads.attributes.get(key_of(node.value), set())
        if name.startswith("torch.backends") and route.is_called:
            self.backend(name, route.attributes)
        elif type(node.value) is types.ModuleType or not _is_standard(name):
            if not route.attributes and route.is_called:  # it is passed on, so any attribute may be read
                names = names | (self.reads.names.attributes | self.reads.names.stored) & vars(node.value).keys()
                if _is_standard(name) and self.reads.names.stored & names:
                    self.refusals.append(f"it may set an attribute of the module {name}")
            tails = [route.attributes] * bool(route.attributes) + [(each,) for each in sorted(names)]
            for first, *rest in (each for each in tails if each[0] != BY_GETATTR):
                is_lazy = (
                    _is_standard(name) or "__getattr__" in vars(node.value) or type(node.value) is not types.ModuleType
                )
                self.part(node, "fields" if is_lazy else "attributes", first, route._replace(attributes=tuple(rest)))

    def backend(self, name: str, attributes: Sequence[str]) -> None:
        path = ".".join([name, *(each for each in attributes if each != BY_GETATTR)])
        found: Any = torch
        for each in path.split(".")[1:]:
            found = getattr(found, each, None)
        if callable(found):
            self.check(found, Route())
        elif fact := standard.setting(path):
            self.settings[fact] = None
        elif BY_GETATTR not in attributes:
            self.refusals.append(f"it may change a setting in {path}")

    def kind(self, node: Node, route: Route) -> None:
        if _is_standard(node.value.__module__):
            self.check(
                node.value, route._replace(is_called=route.is_called and not issubclass(node.value, BaseException))
            )
        names = {*self.reads.members.get(node.value, ()), *self.reads.attributes.get(id(node.value), ())}
        for base in (each for each in _own_bases(node.value) if is_followed(each.__module__)):
            named = set() if _is_standard(base.__module__) else self.reads.names.attributes | self.reads.names.stored
            names |= {
                name for name in named & vars(base).keys() if name[:2] != "__" and not any(_functions(vars(base)[name]))
            }
            names |= {name for name, member in vars(base).items() if self.ran(member)}
        for name in sorted(names.union(route.attributes[:1]) - {BY_GETATTR}):
            self.member(node, name)

    def member(self, node: Node, name: str) -> None:
        if name not in node.groups.get("members", ()) and name not in (
            "__class__",
            "__dict__",
            "__name__",
            "__module__",
        ):
            homes = [each.__module__ for each in _own_bases(node.value) if name in vars(each)]
            self.part(node, "members", name, Route(in_library=not any(map(_is_users, homes))))

    def ran(self, member: Any) -> bool:
        return any(id(each.__code__) in self.reads.codes for each in _functions(member))

    def function(self, node: Node, route: Route) -> None:
        function, home = node.value, str(node.value.__globals__.get("__name__"))
        codes = list(nested(function.__code__)) if id(function.__code__) in self.reads.codes else []
        loads = sorted({load for code in codes for load in self.reads.loads.get(id(code), ())})
        self.covered.update(map(id, codes))
        if _is_standard(home):
            wrapped = [each for each in _functions(function) if not _is_standard(each.__globals__.get("__name__"))]
            if "registry" in vars(function):  # of singledispatch
                self.part(node, "attributes", "registry", Route(is_called=False))
            if wrapped:  # as by torch.no_grad()
                self.part(node, "fields", "__wrapped__", Route())
            else:
                self.check(function, route)
            self.layer_calls(node, loads)
        elif codes:
            inner = Route(in_library=not _is_users(home, function.__code__))
            if function.__defaults__ or function.__kwdefaults__:
                self.all_of(node, "defaults", Route())
            for load in loads:
                self.load(node, load, inner)
        asked = self.reads.names.attributes & vars(function).keys() | self.reads.attributes.get(key_of(function), set())
        for name in sorted(each for each in asked if each[:2] != "__" and not _is_standard(home)):
            self.part(node, "attributes", name, Route(in_library=route.in_library))

    def layer_calls(self, node: Node, loads: Sequence[Load]) -> None:
        """The public functions that one of PyTorch's layers calls, such as `F.gelu`."""
        for load in loads:
            space = node.value.__globals__.get(load.name) if load.group == "globals" else None
            name = next(iter(load.attributes), "_")
            if (space is torch or space is nn.functional) and name[0] != "_" and callable(getattr(space, name, None)):
                self.part(self.roots[0], "imports", space.__name__, Route((name,), is_called=False))

    def load(self, node: Node, load: Load, route: Route) -> None:
        function, route = node.value, route._replace(attributes=load.attributes)
        if load.group == "cells":
            if load.name in function.__code__.co_freevars:
                is_class = load.name == "__class__"
                self.part(node, "cells", load.name, Route(load.attributes, is_called=not is_class))
                self.owners[id(function.__closure__[function.__code__.co_freevars.index(load.name)])] = Node(
                    None, load.name
                )
            return
        value = (sys.modules if load.group == "imports" else function.__globals__).get(load.name, _ABSENT)
        if route.in_library and (value is warnings or is_a(value, logging.Logger)):
            return  # a library's diagnostics are no part of its answer
        if load.group == "imports":
            is_acting = _is_standard(load.name) and (load.attributes or not standard.is_pure_module(load.name))
            if value is not _ABSENT and (is_acting or not route.in_library):
                self.part(node, "imports", load.name, route)
            return
        if not route.in_library:
            self.owners.setdefault(id(function.__globals__), Node(None, "globals"))
        if value is _ABSENT and hasattr(builtins, load.name):
            self.check(getattr(builtins, load.name), route) if callable(getattr(builtins, load.name)) else None
        if value is not _ABSENT or not route.in_library:
            self.part(node, "globals", load.name, route)

    def instance(self, node: Node, route: Route) -> None:
        value, kind, own = node.value, type(node.value), own_dict(node.value)
        inner = Route(in_library=route.in_library)
        if not _is_understood(kind):
            self.refusals.append(f"it reads {node.path}, a {kind.__name__} whose state cannot be checked")
            return
        if is_a(value, *CONTAINERS):
            self.container(node, route._replace(only_written=False))
        for name in (name for base, names in FIELDS.items() if is_a(value, base) for name in names):
            self.part(node, "fields", name, inner._replace(is_called=route.is_called and name != "fset"))
        if is_users_cache(value) and (held := mutable_in(value)):
            what = "tensor" if is_a(held[0], torch.Tensor) else type(held[0]).__name__
            self.reads.refusals.append(f"it calls {value.__name__}, whose cache holds a {what} that can be changed")
            empty_if_harmless(value)
        if kind in FIELDS:
            return
        if kind is FunctionModule and value is self.model:  # the result has a class of its own for this
            self.part(node, "attributes", "function", inner)
            return
        of = self.part(node, "fields", "__class__", Route(is_called=False))
        names = set(self.reads.attributes.get(key_of(value), ()))
        if kind.__flags__ & IMMUTABLE_TYPE:  # it reported nothing
            names |= self.reads.names.attributes & {*(own or ()), "__dict__"}
            names |= {"__dict__"} if {"vars", "attrgetter"} & self.reads.names.consumed and own else set()
        names |= {each for each in self.reads.names.stored & set(own or ()) if (id(own), each) not in self.written}
        if is_a(value, nn.Module):
            names = self.torch_module(node, names)
        for name in ("__call__", "__getattr__", "__getattribute__", *["forward"] * (value is self.model)):
            self.member(of, name) if not _is_standard(kind.__module__) or is_a(value, nn.Module) else None
        for name in sorted(self.reads.keys.get(key_of(value), ())):
            self.part(node, "holds", name, inner)
        for name in sorted(names):
            if name == "__dict__" or name in slots_of(kind):
                self.part(node, "fields", name, inner)
            elif name[:2] != "__":
                self.part(node, "attributes", name, inner) if own is not None else None
                is_own = any(name in (own or {}).get(each, ()) for each in _REGISTERED) or name in (own or ())
                if not is_own or any(name in vars(each) for each in _own_bases(kind)):
                    self.member(of, name)

    def torch_module(self, node: Node, names: set[str]) -> set[str]:
        """Takes its hooks. Gives the other names to follow, with all its weights, since a tracer takes all."""
        own = vars(node.value)
        for holder in (*_REGISTERED, *HOOKS, *BACKWARD_HOOKS):
            self.owners.setdefault(id(own[holder]), Node(None, node.path))
        if names.intersection(HOOKS):  # it was called
            hooks = [*HOOKS, *BACKWARD_HOOKS * self.grad]
            for name in hooks:
                self.part(self.roots[0], "imports", nn.Module.__module__, Route((f"_global{name}",), is_called=False))
                if name in BACKWARD_HOOKS and (own[name] or getattr(nn.modules.module, f"_global{name}")):
                    self.refusals.append(f"{node.path} has a backward hook")
            for name in hooks + [each for each in names if each.startswith(HOOKS) and each not in HOOKS]:
                parts = node.groups.setdefault("attributes", {})
                seen = self.reads.names.attributes, self.reads.names.strings
                only_run = name == HOOKS[0] and not any(name in each for each in seen)
                parts[name] = self.reach(own[name], f"{node.path}.{name}", Route(without_keys=True, only_run=only_run))
        for holder in _REGISTERED:
            held = {name for name, each in own[holder].items() if each is not None and _has_weights(each)}
            names = names - own[holder].keys() if holder in names else names | held
        skipped = (*HOOKS, *BACKWARD_HOOKS, "_call_impl", "_compiled_call_impl", "_flat_weight")
        return {name for name in names if not name.startswith(skipped)}


def _has_weights(value: Any) -> bool:
    return not is_a(value, nn.Module) or next(iter([*value.parameters(), *value.buffers()]), None) is not None


def _is_users(home: str, code: types.CodeType | None = None) -> bool:
    """The module's file, or that of some code in it, is neither standard nor installed."""
    file = code.co_filename if code and code.co_filename[:1] != "<" else ""
    file = file or getattr(sys.modules.get(home), "__file__", None) or ""
    return not _is_standard(home) and is_users_file(file)


def _is_understood(kind: type) -> bool:
    """Whether all of an instance's state is in attributes, slots, items and FIELDS."""
    in_c = (
        each
        for each in kind.__mro__
        if each.__flags__ & IMMUTABLE_TYPE or type(vars(each).get("__new__")) is types.BuiltinFunctionType
    )
    return all(each in UNDERSTOOD or each.__name__ == "Generic" for each in in_c)


def _functions(member: Any) -> Iterator[types.FunctionType]:
    """Those that a member of a class stands for, or wraps."""
    for _ in range(32):
        if type(member) is types.FunctionType:
            yield member
        if is_a(member, staticmethod, classmethod, property):
            member = member.fget if is_a(member, property) else member.__func__
        elif (member := (own_dict(member) or {}).get("__wrapped__")) is None:
            return
