"""Observes a traced call. What it reads becomes a guard; what it writes is reproduced, or it cannot be captured."""

import contextlib
import functools
import os
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction

from kernelwright.compiler.frontend.capture.reads import Reads
from kernelwright.compiler.frontend.capture.snapshots import Write, is_a, own_dict
from kernelwright.compiler.frontend.capture.state import Route, State
from kernelwright.compiler.frontend.capture.state_runtime import _identity, _Match, _short_digest, _Table
from kernelwright.compiler.frontend.capture.state_table import table
from kernelwright.compiler.frontend.capture.tensor_uses import TensorUses
from kernelwright.compiler.frontend.guards import ChangesItself, Guards, NotCapturable, literal


class Effect(NamedTuple):
    """A statement, as the text before and after its value."""

    before: str
    value: Any
    after: str = ""


class Observer:
    def __init__(self, model: nn.Module, classes: Mapping[str, type]) -> None:
        """`classes` are those of the objects among the arguments, each by an expression that gives it."""
        self.model, self.classes = model, classes
        self.attributes = [(vars(each), dict(vars(each))) for each in model.modules()]
        self.reads = Reads()
        self.uses = TensorUses(self.reads)
        self.grad = False
        self.written: set[tuple[int, Any]] = set()
        self.cached: set[tuple[int, Any]] = set()
        """Added by an import, or to an installed library's global dicts: neither guarded nor reproduced."""
        self.kept: list[Any] = []
        self.reached: set[int] = set()
        self.settings: set[str] = set()
        """As they were during the trace."""
        self.effects: list[Effect] = []

    def state(self) -> State:
        return State(self.model, list(self.classes.values()), self.reads, self.written, self.grad, self.cached)

    @contextlib.contextmanager
    def observing(self, *roots: Any) -> Iterator[None]:
        """Afterwards the module is as it was before, and `effects` are the writes to it."""
        self.grad |= torch.is_grad_enabled()
        try:
            with self.uses, self.reads.recording(self.model, *roots):
                yield
        finally:
            writes = self.reads.snapshots.writes()
            for each in writes:
                each.undo()
            state = self.state()
            registries = {id(each.value) for each in state.registries}
            for each in writes:
                is_import = all(is_a(each.after.get(key), types.ModuleType) for key in each.keys)
                is_cache = id(each.holder) in registries or (is_import and "__path__" in each.before)
                if is_cache and each.before.keys().isdisjoint(each.keys):
                    self.cached.update((id(each.holder), key) for key in each.keys)
                    state.owners.pop(id(each.holder), None)
            for each in writes:
                each.redo() if id(each.holder) not in state.owners else None
        self.reached, self.settings = set(state.nodes), set(state.settings)
        self.effects = [
            effect for each in writes if id(each.holder) in state.owners for effect in self.replay(each, state)
        ]

    def observing_gradients(self) -> contextlib.AbstractContextManager[Any]:
        """The `backward` of an autograd.Function is traced after `forward` has returned."""

        def observed(plain: Any) -> Any:
            def apply(*args: Any) -> Any:
                effects = self.effects
                with self.observing():
                    result = plain(*args)
                if self.effects:
                    raise NotCapturable("a backward function changes Python state")
                if self.reads.variables:
                    raise NotCapturable(f"a backward function reads {self.reads.variables[0]}, which may have changed")
                self.effects = effects
                return result

            return apply

        entries = {name: observed(each) for name, each in vars(BackwardCFunction).items() if name.startswith("apply")}
        return mock.patch.multiple(BackwardCFunction, **entries)

    def replay(self, write: Write, state: State) -> Iterator[Effect]:
        holder, keys, owner = write.holder, write.keys, state.owners[id(write.holder)]
        if keys and all(str(key).startswith("_flat_weight") for key in keys):  # an RNN's second list of its weights
            return
        has_removed = not write.before.keys() <= write.after.keys()
        is_own_dict = holder is own_dict(owner.value) and "__class__" in owner.groups.get("fields", ())
        if is_own_dict and not has_removed and self.reads.attributes[id(holder)].isdisjoint([*keys, "__dict__"]):
            place = f"vars({self.keep(owner.value)})"
        elif holder is owner.value and is_a(holder, list, dict) and id(holder) not in state.read_whole:
            place = self.keep(holder)
        else:
            name = f"{owner.path}.{keys[0]}" if keys and type(keys[0]) is str else owner.path
            raise ChangesItself(f"forward changes the attribute {name.removeprefix('model.')}")
        for key in keys:
            self.written.add((id(holder), key))
            is_assigned = is_a(owner.value, nn.Module) and type(owner.value).__setattr__ is nn.Module.__setattr__
            if is_a(holder, list) and key not in write.before:
                yield Effect(f"{place}.append(", write.after[key], ")")
            elif is_own_dict and is_assigned and key in self.reads.names.stored:  # it may be a buffer by then
                yield Effect(f"setattr({self.keep(owner.value)}, {key!r}, ", write.after[key], ")")
            elif literal(key):
                yield Effect(f"{place}[{literal(key)}] = ", write.after[key])
            else:
                raise NotCapturable(f"forward stores into {owner.path} under a {type(key).__name__}")

    def keep(self, value: Any) -> str:
        """An expression for an object that the call reached, in the generated `forward`."""
        at = next((at for at, each in enumerate(self.kept) if each is value), len(self.kept))
        self.kept[at : at + 1] = [value]
        return f"state[{at}]"

    def path_of(self, value: Any) -> str | None:
        return self.keep(value) if _identity(value) in self.reached else None

    def refuse_marked(self, tensors: Sequence[Any]) -> None:
        for names in (self.reads.names.stored & vars(each).keys() for each in tensors if is_a(each, torch.Tensor)):
            if names:
                raise NotCapturable(f"it sets {min(names)}, a Python attribute of a tensor")

    @functools.cached_property
    def guards(self) -> Guards:
        """Ask once the tracer has put everything back. Raises NotCapturable."""
        for own, before in self.attributes:  # export leaves copies in place of lists and dicts
            own.update(before)
        state = self.state()
        for name in sorted(self.uses.methods):
            state.part(state.roots[0], "imports", "torch", Route(("Tensor", name), is_called=False))
        state.finish()
        if changed := self.settings - state.settings.keys():
            raise NotCapturable(f"it reads {min(changed).split()[0]}, which a tracer changes")
        if refusals := self.reads.refusals + state.refusals:
            raise NotCapturable(refusals[0])
        return self.guards_with_values(state)[0]

    def guards_with_values(self, state: State) -> tuple[Guards, tuple[Any, ...]]:
        """With what its `_State` reads from the module."""
        rows, roots = table(state.roots, self.kept)
        match = _Match(_Table(rows, roots, sys.version_info[:2]), (self.model, *self.classes.values()))
        if (values := match.read(self.model)) is None or len(match.first) != len(self.kept):
            raise NotCapturable(f"it reads {match.mismatch or 'something'}, which changes when it is looked at")
        places = reversed(list(zip(enumerate(values[len(self.kept) :], len(self.kept)), match.paths, strict=True)))
        settings = [*state.settings, *self.uses.settings, *map(_environment, sorted(self.reads.environment))]
        unknown = {each for each in self.reads.tensor_attributes if not hasattr(torch.Tensor, each)}
        guards = Guards(
            rows,
            roots,
            list(self.classes),
            list(dict.fromkeys(settings)),
            {id(tensor): (f"state[{at}]", path, tensor) for (at, tensor), path in places},
            grad_mode=self.grad if state.asks_grad_mode or (self.grad and "requires_grad" in self.uses.asked) else None,
            asked=self.uses.asked | unknown | (self.reads.names.consumed & {"Parameter"}),
            reads_strides=self.uses.reads_strides,
            compares_tensors=self.reads.compares_tensors,
            keeps_objects=bool(self.kept),
            has_effects=bool(self.written),
        )
        return guards, values


def _environment(name: str) -> str:
    """A value may be a secret, so the file holds its digest."""
    if name not in os.environ:
        return f"{name!r} not in os.environ"
    digest = _short_digest(os.fsencode(os.environ[name]))
    return f"_short_digest(os.fsencode(os.environ.get({name!r}, '\\0'))) == {digest!r}"
