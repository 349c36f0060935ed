"""Helpers that put kernels on a module."""

import collections.abc
import functools
import types
import weakref
from typing import Any

import torch


def _subclass(kind: type, *mixins: Any, **members: Any) -> Any:
    """A mixin's forward keeps the signature, which libraries read to choose what to pass."""
    for mixin in mixins:
        if not hasattr(mixin.forward, "__wrapped__"):
            functools.update_wrapper(mixin.forward, kind.forward)  # type: ignore[attr-defined]
    return type(kind.__name__, (*mixins, kind), {"__module__": kind.__module__, "_runs_kernels": True, **members})


def _install(root: Any, path: str, mixin: type) -> None:
    module = root.get_submodule(path)
    module.__class__ = _subclass(type(module), mixin)


def _twin(module: Any, kind: Any) -> Any:
    """It shares the module's attributes, so that a change to either is a change to both, and it equals the module."""
    twin: Any = object.__new__(kind)
    twin.__dict__ = vars(module)
    source, made_for, code = weakref.ref(module), type(module), object.__hash__(module)
    if made_for.__eq__ is object.__eq__:
        kind.__eq__ = lambda twin, other: getattr(other, "__dict__", None) is twin.__dict__
        kind.__hash__ = lambda twin: code

    def call(twin: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A parametrisation gives the module another class."""
        module = None if torch.compiler.is_compiling() else source()
        if module is not None and type(module) is not made_for and vars(module) is vars(twin):
            return module(*args, **kwargs)
        return made_for.__call__(twin, *args, **kwargs)

    if not hasattr(made_for, "_runs_kernels"):
        kind.__call__ = call
    return twin


def _with_mixin(*mixins: type) -> Any:
    return lambda module: _twin(module, _subclass(type(module), *mixins))


class _Children(collections.abc.MutableMapping):
    """A twin's `_modules`: its module's own, but for twins of those that lead to kernels."""

    def __init__(self, parent: Any, makers: dict[str, Any]) -> None:
        self.own, self.makers = vars(parent)["_modules"], makers
        if not hasattr(parent, "_twins"):
            object.__setattr__(parent, "_twins", {})
        self.twins = parent._twins

    def __getitem__(self, name: str) -> Any:
        child = self.own[name]
        if name not in self.makers or child is None:
            return child
        source, kind, twin = self.twins.get(name, (None, None, None))
        if source is not child or kind is not type(child):
            self.twins[name] = child, type(child), (twin := _overlaid(child, self.makers[name]))
        return twin

    def __setitem__(self, name: str, child: Any) -> None:
        self.own[name] = child

    def __delitem__(self, name: str) -> None:
        del self.own[name]

    def __iter__(self) -> Any:
        return iter(self.own)

    def __len__(self) -> int:
        return len(self.own)

    def copy(self) -> dict[str, Any]:
        return dict(self)


def _overlaid(module: Any, makers: dict[str, Any]) -> Any:
    """A twin in which the submodule at each path is what its maker makes of it. The module stays as it is."""
    below: dict[str, Any] = {}
    for path in filter(None, makers):
        name, _, rest = path.partition(".")
        below.setdefault(name, {})[rest] = makers[path]

    def child(name: str) -> property:
        return property(lambda twin: twin._modules[name] if name in twin._modules else twin.__getattr__(name))

    if below:
        children = property(lambda twin: _Children(twin, below), lambda twin, new: vars(twin).update(_modules=new))
        members = {name: child(name) for name in below}
        module = _twin(module, _subclass(type(module), __slots__=("_twins",), _modules=children, **members))
    return makers[""](module) if "" in makers else module


def _rebound(model: Any) -> Any:
    """Makes a bound method call the twin of its module."""
    if type(model).__name__ == "_Function" and isinstance(getattr(model.function, "__self__", None), torch.nn.Module):
        model.function = types.MethodType(model.function.__func__, model.owner)
    return model
