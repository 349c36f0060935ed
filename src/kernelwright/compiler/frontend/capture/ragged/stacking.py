"""The element of a Python list at a loop's index. Modules that are alike become one, with stacked weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kernelwright.compiler.frontend.capture.ragged.batched import as_number
from kernelwright.compiler.frontend.capture.ragged.context import refuse, tracer
from kernelwright.compiler.frontend.capture.ragged.dispatch import dispatch
from kernelwright.compiler.frontend.capture.ragged.numbers import Number, kind_of
from kernelwright.compiler.frontend.capture.snapshots import own_dict
from kernelwright.compiler.frontend.guards import literal

_TABLES = ("_parameters", "_buffers", "_modules")


def element_of(items: Sequence[Any], index: Any) -> Any:
    with tracer().inside():
        return _stacked(list(items), as_number(index))


def _stacked(items: list[Any], index: Number) -> Any:
    first, trace = items[0], tracer()
    if index.origin:
        trace.note_limit(index.origin[0], index.origin[1] * len(items))
    if all(each is first for each in items) and index.steps() == (0, 1) and len(items) >= trace.scope.count:
        return first
    if kind_of(first) and all(kind_of(each) is kind_of(first) for each in items):
        if any(isinstance(each, Number) for each in items):
            table = torch.cat([Number.of(each).data.reshape(1) for each in items])
        else:
            table = torch.tensor(items, dtype=Number.of(first).data.dtype, device=trace.device)
        return as_number(dispatch(Tensor.__getitem__, (table, index), {}))
    if all(
        isinstance(x, Tensor) and (x.shape, x.dtype, x.device) == (first.shape, first.dtype, trace.device)
        for x in items
    ):
        if trace.scope.active is not None and torch.is_grad_enabled() and any(x.requires_grad for x in items):
            if index.steps() != (0, 1) or len(items) != trace.scope.count:
                refuse("which weights get a gradient depends on data")
            trace.assume(trace.scope.active.all(), is_masked=True)  # else eager would give some no gradient
        return _noted(dispatch(Tensor.__getitem__, (torch.stack(items), index), {}), items)
    if isinstance(first, nn.Module) and all(type(each) is type(first) for each in items):
        return _module(items, index)
    return refuse("a list that is indexed by a loop holds things that differ in kind")


def _noted(stacked: Any, items: list[Tensor]) -> Any:
    """A copy stands for them, so they count as read."""
    for each in items:
        dispatch(Tensor.detach, (each,), {})
    return stacked


def _module(modules: list[nn.Module], index: Number) -> nn.Module:
    states = [dict(own_dict(each) or {}) for each in modules]
    clone = object.__new__(type(modules[0]))
    own: Any = own_dict(clone)
    for name, value in states[0].items():
        values = [each.get(name, states) for each in states]
        if name in _TABLES and all(list(each) == list(value) for each in values):
            columns = {key: [each[key] for each in values] for key in value}
            value = {
                key: None if all(x is None for x in items) else _stacked(items, index) for key, items in columns.items()
            }
        elif isinstance(value, Tensor):
            value = _stacked(values, index)
        elif not all(_is_same(each, value) for each in values) or states[0].keys() != states[-1].keys():
            refuse(f"modules that a loop calls in turn differ in their {name}")
        own[name] = value
    tracer().stand_ins += [(each, clone) for each in modules]
    return clone


def _is_same(first: Any, second: Any) -> bool:
    are_empty = type(first) is type(second) and isinstance(first, dict | set) and not first and not second
    return first is second or are_empty or (literal(first) is not None and literal(first) == literal(second))
