"""Everything that a call of `forward` can see, each thing named by the Python expression that reaches it.

Tensors become operands. The rest is fixed by capture, so it becomes facts that the result checks on each call.
"""

import dataclasses
import dis
import enum
import functools
import keyword
import math
import types
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from kernelwright.compiler.sizes import Varying
from kernelwright.tasks.objects import is_plain_object

MODEL_LIBRARIES = ("torch", "torchvision", "timm", "transformers")
"""The globals of their functions are taken as fixed."""
MAX_DEPTH = 6
"""How far to follow plain objects and functions. Submodules are followed to any depth."""
IMMUTABLE_TYPE = 1 << 8
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}


class NotCapturable(Exception):
    """Holds the reason, as a phrase for the report."""


class ChangesItself(NotCapturable):
    """The call sets an attribute. If only a first call does, the module can be captured after that."""


def literal(value: Any) -> str | None:
    """Source text for a plain value; None for anything else."""
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f"float('{value}')"
    if value is None or type(value) in (bool, int, str, complex, Varying):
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
    if value is None or type(value) is bool:
        return f"{path} is {value}"
    return f"{path} != {path}" if value != value else f"{path} == {literal(value)}"


def attribute(path: str, name: str) -> str:
    return f"{path}.{name}" if name.isidentifier() and not keyword.iskeyword(name) else f"getattr({path}, {name!r})"


def is_record(value: Any) -> bool:
    """A dataclass instance."""
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


@dataclass
class ModuleFacts:
    parent: str
    """The key of the module that holds it; empty for the root of a tree."""
    name: str
    """Its name in its parent; for a root, the expression that reaches it."""
    kind: str
    children: int
    hooks: int
    settings: dict[str, Any]
    """Its plain attributes."""
    state_id: int
    inherited: dict[str, str]
    """A fact for each plain attribute that it has from its class."""
    itself: tuple[str, nn.Module]
    """With its quick path."""


@dataclass
class Survey:
    tensors: dict[int, tuple[str, torch.Tensor]] = field(default_factory=dict)
    """By id."""
    classes: dict[type, str] = field(default_factory=dict)
    modules: dict[str, ModuleFacts] = field(default_factory=dict)
    """By a key such as `model.layers.0`, parents first."""
    facts: list[str] = field(default_factory=list)
    quick: dict[str, str] = field(default_factory=dict)
    """For each path, one that starts from `state[key]`, a module's `__dict__`. Module.__getattr__ is far slower."""
    objects: dict[int, tuple[str, Any]] = field(default_factory=dict)
    """Plain objects, such as configurations, by the id of their `__dict__`: the quick path and the object."""
    needs: dict[str, tuple[int, str]] = field(default_factory=dict)
    """For a fact about something in such an object, the attribute through which it is reached."""

    def forget_unread(self, reads: Mapping[tuple[int, str], Any]) -> None:
        """A setting, such as train or eval mode, matters only if `forward` looked at it."""

        def is_read(owner: int, name: str) -> bool:
            return (owner, name) in reads or (owner, "__dict__") in reads

        kept = [fact for fact in self.facts if fact not in self.needs or is_read(*self.needs[fact])]
        for (owner, name), value in reads.items():  # which may be a property, or another name for an attribute
            # One that the call sets and puts back has another value between calls.
            if (
                value is not ...
                and name[:2] != "__"
                and literal(getattr(self.objects[owner][1], name, ...)) == literal(value)
            ):
                kept.append(equals(attribute(self.objects[owner][0], name), value))
        owners = self.objects | {each.state_id: each.itself for each in self.modules.values()}
        for owner, name in reads:  # as by getattr with a default
            if owner in owners and name[:2] != "__" and not hasattr(owners[owner][1], name):
                kept.append(f"not hasattr({owners[owner][0]}, {name!r})")
        self.facts = list(dict.fromkeys(kept))
        for module in self.modules.values():
            if (module.state_id, "__dict__") not in reads:
                module.settings = {k: v for k, v in module.settings.items() if (module.state_id, k) in reads}
            self.facts += [fact for name, fact in module.inherited.items() if (module.state_id, name) in reads]


def survey(module: nn.Module) -> Survey:
    """`model` names the module, and `original` its own forward method."""
    found = Survey(quick={"model": "model", "original": "original"})
    seen: dict[int, tuple[str, Any]] = {}
    places: dict[str, tuple[str, str]] = {}
    queue: deque[tuple[Any, str, int, Any]] = deque([(module, "model", 0, None), (module.forward, "original", 0, None)])
    while queue:
        value, path, depth, need = queue.popleft()
        quick, known = found.quick[path], len(found.facts)
        if literal(value) is not None:
            found.facts.append(equals(quick, value))
        elif id(value) in seen:
            is_shared = isinstance(value, torch.Tensor) or path in places
            found.facts += [f"{quick} is {seen[id(value)][0]}"] * is_shared
        elif depth <= MAX_DEPTH:
            seen[id(value)] = (quick, value)
            if isinstance(value, torch.Tensor):
                found.tensors[id(value)] = (path, value)
            elif isinstance(value, type):
                found.classes[value] = path
            elif isinstance(value, nn.Module):
                for item, name, plain in _module_parts(value, path, found, places):
                    queue.append((item, name, depth, (id(vars(value)), plain) if plain else None))
                known = len(found.facts)
            elif isinstance(value, enum.Enum):
                found.facts.append(equals(f"{quick}.name", value.name))
            else:
                is_watched = is_plain_object(value) and not _is_library(type(value)) and _can_be_patched(type(value))
                found.objects |= {id(vars(value)): (quick, value)} if is_watched else {}
                for item, name in _parts(value, path, found):
                    found.quick[name] = name.replace(path, quick, 1)
                    is_named = is_watched and name.startswith(f"{path}.")
                    queue.append(
                        (item, name, depth + 1, (id(vars(value)), name[len(path) + 1 :]) if is_named else need)
                    )
        found.needs |= dict.fromkeys(found.facts[known:], need) if need else {}
    return found


def _can_be_patched(kind: type) -> bool:
    return not kind.__flags__ & IMMUTABLE_TYPE


def _is_library(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] in (
        "torch",
        "builtins",
        "numpy",
        "logging",
        "typing",
    )


def _module_parts(
    module: nn.Module, path: str, found: Survey, places: dict[str, tuple[str, str]]
) -> Iterator[tuple[Any, str, str]]:
    """Each with its path, and with its name if it is a plain attribute.

    `places` holds the parent's key and the name for the path of each submodule.
    """
    plain = {name: value for name, value in vars(module).items() if name not in _MODULE_INTERNALS}
    settings = {name: value for name, value in plain.items() if literal(value) is not None and value == value}
    own_classes = [kind for kind in type(module).__mro__ if not _is_library(kind)]
    members = {name: value for kind in reversed(own_classes) for name, value in vars(kind).items() if name[:2] != "__"}
    inherited = {
        name: equals(attribute(found.quick[path], name), value)
        for name, value in members.items()
        if name not in plain and literal(value) is not None
    }
    # The root's class is replaced by ours, and its hooks run outside `forward`.
    hooks = len(module._forward_hooks) + len(module._forward_pre_hooks) + ("forward" in plain)
    kind, hooks = ("", 0) if path == "model" else (type(module).__name__, hooks)
    parent, own_name = places.get(path, ("", found.quick[path]))
    key = f"{parent}.{own_name}" if parent else path
    found.modules[key] = ModuleFacts(
        parent,
        own_name,
        kind,
        len(module._modules),
        hooks,
        settings,
        id(vars(module)),
        inherited,
        (found.quick[path], module),
    )
    holders = {holder: vars(module)[holder] for holder in ("_parameters", "_buffers", "_modules")} | {"": plain}
    for holder, items in holders.items():
        for name, value in items.items():
            if name in settings or name.startswith("_flat_weight"):  # an RNN's second list of its parameters
                continue
            numbered = holder == "_modules" and name.isdigit()
            child = f"{path}._modules[{name!r}]" if numbered else attribute(path, name)
            found.quick[child] = f"state[{key!r}]{f'[{holder!r}]' * bool(holder)}[{name!r}]"
            if holder == "_modules":
                places[child] = (key, name)
            elif isinstance(value, types.FunctionType | types.BuiltinFunctionType):  # such as self.activation = F.relu
                found.facts.append(equals(f"{found.quick[child]}.__name__", value.__name__))
            yield value, child, name * (not holder and name != "forward")
    for name, method in members.items():
        ours = path == "model" and name == "forward"
        if isinstance(method, types.FunctionType) and not (ours or name in plain):
            found.quick[f"{path}.{name}"] = f"{found.quick[path]}.{name}"
            yield method, f"{path}.{name}", ""


def _globals_read(code: types.CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _globals_read(constant)


def _parts(value: Any, path: str, found: Survey) -> Iterator[tuple[Any, str]]:
    if type(value) in (tuple, list):
        found.facts.append(f"len({found.quick[path]}) == {len(value)}")
        yield from ((item, f"{path}[{at}]") for at, item in enumerate(value))
    elif type(value) is dict:
        found.facts.append(f"len({found.quick[path]}) == {len(value)}")
        yield from ((item, f"{path}[{literal(key)}]") for key, item in value.items() if literal(key))
    elif isinstance(value, types.MethodType):
        yield from ((value.__self__, f"{path}.__self__"), (value.__func__, path))
    elif isinstance(value, functools.partial):
        yield from ((getattr(value, name), f"{path}.{name}") for name in ("func", "args", "keywords"))
    elif isinstance(value, types.FunctionType):
        if hasattr(value, "__wrapped__"):
            yield value.__wrapped__, f"{path}.__wrapped__"
        homes = (value.__globals__.get("__name__"), value.__module__)
        is_installed = any(str(home).partition(".")[0] in MODEL_LIBRARIES for home in homes)
        if not _is_library(value) and not is_installed:
            for name in dict.fromkeys(_globals_read(value.__code__)):
                if name in value.__globals__ and not name.startswith("__"):
                    yield value.__globals__[name], f"{path}.__globals__[{name!r}]"
            for at, (name, cell) in enumerate(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)):
                if name != "__class__":
                    yield cell.cell_contents, f"{path}.__closure__[{at}].cell_contents"
    elif not isinstance(value, types.ModuleType) and not _is_library(type(value)):
        public = {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
        yield from ((item, attribute(path, name)) for name, item in public.items())
