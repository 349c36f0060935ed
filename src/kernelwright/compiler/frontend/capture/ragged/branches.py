"""A branch on a tensor's value: both sides run, under predicates, and each variable then takes one side's value."""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelwright.compiler.frontend.capture.followers import stands_for
from kernelwright.compiler.frontend.capture.ragged.batched import Batched, aligned, as_number, lifted, shielded
from kernelwright.compiler.frontend.capture.ragged.conditions import taken_in
from kernelwright.compiler.frontend.capture.ragged.context import (
    NeedsExample,
    Refused,
    Scope,
    refuse,
    storage_of,
    tracer,
)
from kernelwright.compiler.frontend.capture.ragged.dims import Dim
from kernelwright.compiler.frontend.capture.ragged.dispatch import simplified
from kernelwright.compiler.frontend.capture.ragged.growing import Growing
from kernelwright.compiler.frontend.capture.ragged.numbers import Listed, Number, chosen, kind_of
from kernelwright.compiler.frontend.capture.ragged.sequences import Appended
from kernelwright.compiler.frontend.capture.ragged.shapes import replaced


def truth(value: Any) -> Number | bool:
    if tracer().observed is not None:
        return bool(value)
    with tracer().inside():
        value = value.length() if isinstance(value, Growing) else value
        if isinstance(value, Appended):  # what is done with an empty one has other sizes
            value.assume_some()
            return value.scope is not None
        value = value.tensor.shape[0] if type(value) is Listed else value
        if isinstance(value, Tensor | Batched | Number):
            tracer().has_data = True
            return as_number(value).to(bool)
    return bool(value)


def enter(condition: Tensor, site: str = "", test: object = None) -> None:
    trace = tracer()
    with trace.inside():
        active = condition if trace.scope.active is None else condition & trace.scope.active
    trace.scopes.append(Scope(trace.scope.loop, active, site, test=test))


def opposite(condition: Number) -> Number:
    with tracer().inside():
        return Number(~condition.data)


def merged(condition: Number, scopes: Sequence[Scope], first: Any, second: Any) -> Any:
    """Raises Refused if no one value can stand for both."""
    if first is second:
        return first
    if tracer().ignores_gradients:
        with tracer().keeping_gradients():
            return merged(condition, scopes, first, second)
    if kind_of(first) and kind_of(second):
        return chosen(condition.data, first, second)
    if type(first) is type(second) and type(first) is tuple and len(first) == len(second):
        return tuple(merged(condition, scopes, *pair) for pair in zip(first, second, strict=True))
    if type(first) is type(second) is dict and list(first) == list(second) and _are_new(first, second):
        return {key: merged(condition, scopes, item, second[key]) for key, item in first.items()}
    if not all(isinstance(each, Tensor | Batched) for each in (first, second)):
        refuse("the type of a variable depends on data")
    a, b = _in_one_layout(condition, lifted(first), lifted(second))
    if (a.sizes, a.dtype) != (b.sizes, b.dtype) or any(x.version != x.memory.version for x in (a, b)):
        refuse("the shape or the type of a tensor depends on data")
    (flag, *sides), sizes = aligned([lifted(condition), a, b])
    sides = list(map(taken_in, scopes, sides))
    result = Batched(torch.where(flag, shielded(sides[0], sizes), shielded(sides[1], sizes)), sizes)
    trace, sources = tracer(), list[tuple[Tensor | None, int]]()
    for each, taken in ((first, condition.data), (second, ~condition.data)):
        if (storage := storage_of(each) if isinstance(each, Tensor) else each.memory.storage) is not None:
            sources.append((taken, storage))
    trace.frozen.update(storage for _, storage in sources)
    originals = [each.data if isinstance(each, Batched) else each for each in (first, second)]
    if result.ragged or result.data.shape[0] > 1:
        stands_for(result.data, *originals)
        result.memory.storage = -1  # it may be another tensor in eager, so nothing may write to it
        result.memory.is_callers = any(x not in trace.made for _, storage in sources for x in trace.aliases(storage))
        return result
    if first.stride() != second.stride():
        refuse("the strides of a tensor depend on data")
    tensor = simplified(result) if first.is_contiguous() else torch.empty_like(first).copy_(result.data[0])
    trace.made[storage_of(tensor)], trace.merged[storage_of(tensor)] = tensor, sources
    trace.frozen.add(storage_of(tensor))
    return stands_for(tensor, *originals)


def _in_one_layout(condition: Number, a: Batched, b: Batched) -> tuple[Batched, Batched]:
    """If they have different ragged sizes, each gets the size of the one that is taken."""
    if a.tiled is b.tiled or not (a.tiled and b.tiled) or a.ragged != b.ragged or a.ragged[1:]:
        return a, b
    if any(x.version != x.memory.version for x in (a, b)):
        refuse("a view that depends on data is out of date")
    length, axis = chosen(condition.data, a.tiled.length, b.tiled.length), a.ragged[0]
    dim = Dim.dense(length, max(a.tiled.limit, b.tiled.limit), a.tiled.capacity + b.tiled.capacity)
    first, second = (
        Batched(x.at(dim.iteration[:, None], dim.position).movedim(1, axis + 1), replaced(x.sizes, axis, dim))
        for x in (a, b)
    )
    return first, second


def _are_new(*holders: Any) -> bool:
    return all(id(each) in tracer().containers for each in holders)


class Variables:
    """New values for some of a frame's variables. One that has none is unbound, so reading it ends the trace."""

    values: dict[str, Any]

    def __init__(self, frame: types.FrameType | None, names: Sequence[str]) -> None:
        self.frame, self.names = frame, names

    def now(self) -> dict[str, Any]:
        variables = self.frame.f_locals if self.frame else {}
        return {name: variables[name] for name in self.names if name in variables}

    def value(self, name: str) -> Any:
        return self.values.get(name)

    def lacks(self, name: str) -> bool:
        return name not in self.values


class Decided:
    """A branch that takes one side."""

    def __init__(self, side: bool) -> None:
        self.side = side

    def takes_first(self) -> bool:
        return self.side

    def takes_second(self) -> bool:
        return not self.side

    def switches(self) -> bool:
        return False

    joins = switches


class Predicated(Variables):
    def __init__(
        self, frame: types.FrameType, names: Sequence[str], condition: Number, site: str, goes_on: bool
    ) -> None:
        """With `goes_on`, its first side is the rest of a loop's step."""
        super().__init__(frame, names)
        self.goes_on = goes_on
        self.condition, self.site, self.values, self.test = condition, site, self.now(), object()

    def takes_first(self) -> bool:
        enter(self.condition.data, self.site, self.test)
        return True

    def switches(self) -> bool:
        self.scopes = [tracer().scopes.pop()]
        self.first = self.now()
        return True

    def takes_second(self) -> bool:
        enter(opposite(self.condition).data, self.site, self.test)
        return True

    def joins(self) -> bool:
        self.scopes.append(tracer().scopes.pop())
        second, self.values, done = self.now(), {}, dict[tuple[int, int], Any]()
        for name in (name for name in self.first if name in second):
            pair = self.first[name], second[name]
            try:
                with tracer().inside():
                    if (key := (id(pair[0]), id(pair[1]))) not in done:
                        done[key] = merged(self.condition, self.scopes, *pair)
                self.values[name] = done[key]
            except Refused:
                continue
        for name in sorted(self.first.keys() - self.values.keys()) if self.goes_on else ():
            if (self.site, name) in tracer().strategy.awaited:
                assume(self.condition, True)
                self.values[name] = self.first[name]
            else:
                tracer().dropped.setdefault(name, self.site)
        self.frame = None
        return True


def assume(condition: Number, side: bool) -> None:
    with tracer().inside():
        tracer().assume(condition.data if side else ~condition.data)


def _side(frame: types.FrameType, test: Any, site: str, joins: bool, usual: bool | None) -> tuple[Number | bool, str]:
    """The condition if both sides are to run, or else the side that is; and a name for the branch.

    If both cannot, the example's side is assumed. With no example it is the `usual` one, which does not leave early.
    """
    trace, condition, site = tracer(), truth(test), f"{frame.f_code.co_filename}:{site}"
    if not isinstance(condition, Number):
        if trace.observed is not None:
            trace.observed[site].add(condition)
        return condition, site
    if joins and site not in trace.strategy.guarded:
        trace.depends_on_data()
        trace.tried.append(site)
        return condition, site
    if trace.strategy.sides is None:
        raise NeedsExample
    if sides := trace.strategy.sides.get(site):
        usual = None if len(sides) > 1 else min(sides)
    if usual is None:
        refuse("neither can both sides of a branch run, nor is one always taken")
    assume(condition, usual)
    return usual, site


def branch(
    frame: types.FrameType, test: Any, site: str, names: Sequence[str], joins: bool, usual: bool | None, goes_on: bool
) -> Decided | Predicated:
    condition, site = _side(frame, test, site, joins, usual)
    return Predicated(frame, names, condition, site, goes_on) if isinstance(condition, Number) else Decided(condition)


def under(condition: Number, side: Callable[[], Any], site: str, test: object) -> tuple[Scope, Any]:
    enter(condition.data, site, test)
    value = side()
    return tracer().scopes.pop(), value


def choice(frame: types.FrameType, test: Any, site: str, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    condition, site = _side(frame, test, site, True, None)
    if not isinstance(condition, Number):
        return first() if condition else second()
    sides = under(condition, first, site, test := object()), under(opposite(condition), second, site, test)
    with tracer().inside():
        return merged(condition, [scope for scope, _ in sides], *(value for _, value in sides))


def short_circuit(stops_at: bool, value: Any, *rest: Callable[[], Any]) -> Number | bool:
    """The truth of `or`, which stops at True, or of `and`."""
    condition = truth(value)
    if not rest or condition is stops_at:
        return condition
    if not isinstance(condition, Number):
        return short_circuit(stops_at, rest[0](), *rest[1:])
    goes_on = opposite(condition) if stops_at else condition
    enter(goes_on.data)
    tracer().scope.is_test = True
    later = short_circuit(stops_at, rest[0](), *rest[1:])
    tracer().scopes.pop()
    with tracer().inside():
        return chosen(goes_on.data, later, stops_at)
