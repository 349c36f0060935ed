"""A loop whose body depends on data is traced once, for all of its iterations."""

import itertools
import operator
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from kernelwright.compiler.frontend.capture.ragged.batched import Batched, as_number, lifted
from kernelwright.compiler.frontend.capture.ragged.branches import Variables
from kernelwright.compiler.frontend.capture.ragged.context import Iterations, Scope, refuse, storage_of, tracer
from kernelwright.compiler.frontend.capture.ragged.dims import Dim
from kernelwright.compiler.frontend.capture.ragged.dispatch import simplified
from kernelwright.compiler.frontend.capture.ragged.numbers import INDEX, Listed, Number, Symbolic, kind_of, unknown
from kernelwright.compiler.frontend.capture.ragged.sequences import Appended, Split
from kernelwright.compiler.frontend.capture.ragged.stacking import element_of


@dataclass
class Walk:
    """A call of `zip`, `enumerate` or `pairwise` that has not been made yet."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __iter__(self) -> Iterator[Any]:
        return self.function(*self.args, **self.kwargs)


@dataclass
class Items:
    """An iterable, as a function from the loop's index."""

    count: int
    item: Callable[[Any], Any]
    active: Tensor | None = None
    """If its length depends on data."""
    dim: Dim | None = None
    """If they are the rows of a ragged tensor."""


@dataclass
class Count:
    """A range whose length is in a tensor."""

    start: Any
    length: Number
    step: int

    def items(self) -> Items:
        trace, origin, limit = tracer(), None, self.length.most
        trace.depends_on_data()
        with trace.inside():
            if limit is None:
                number, limit = trace.next_limit()
                origin = number, 1
            trace.assume(self.length.data <= limit)
            outer, places = trace.scope.count, trace.arange(limit)
            active = (places < self.length.data[:, None]).expand(outer, limit).flatten()

        def item(index: Number) -> Any:
            number: Any = Number(places.repeat(outer)) if outer > 1 else index
            number.origin, is_plain = origin, type(self.start) is int and (self.start, self.step) == (0, 1)
            return number if is_plain else number * self.step + self.start

        return Items(limit, item, active)


def counted(*bounds: Any) -> range | Count:
    if not any(isinstance(each, Tensor | Symbolic) for each in bounds):
        return range(*bounds)
    with tracer().inside():
        start, stop, step = (*map(as_number, bounds if bounds[1:] else (0, *bounds)), 1)[:3]
    if type(step) is not int or step < 1 or {kind_of(start), kind_of(stop)} != {int}:
        refuse("a range's step depends on data, or is negative")
    length: Any = stop if type(start) is int and not start else stop - start
    return Count(start, length if step == 1 else (length + (step - 1)) // step, step)


def items_of(source: Any) -> Items | None:
    if isinstance(source, range):
        return Items(len(source), lambda at: at * source.step + source.start)
    if isinstance(source, Count):
        return source.items()
    if isinstance(source, Walk):
        return _walked(source)
    tensor = source.tensor if isinstance(source, Listed) else source
    if isinstance(tensor, Batched):
        return _of_ragged(tensor, tensor is not source) if tensor.ragged == [0] else None
    if isinstance(source, Tensor | Listed | Split):
        return Items(len(source), lambda at: source[at])
    if type(source) in (list, tuple, nn.ModuleList):
        return Items(len(source), lambda at: element_of(source, at))
    return None


def _walked(walk: Walk) -> Items | None:
    sources = walk.args[:1] if walk.function is enumerate else walk.args
    parts = [each for each in map(items_of, sources) if each and (each.active is None or each.dim)]
    if not parts or len(parts) < len(sources) or (walk.kwargs.get("strict") and len({x.count for x in parts}) > 1):
        return None
    if any(each.dim for each in parts):
        if walk.function is not zip or any(each.dim is not parts[0].dim for each in parts):
            return None
        return replace(parts[0], item=lambda at: tuple(each.item(at) for each in parts))
    if walk.function is enumerate:
        start = walk.args[1] if walk.args[1:] else walk.kwargs.get("start", 0)
        return Items(parts[0].count, lambda at: (at + start, parts[0].item(at)))
    if walk.function is itertools.pairwise:
        return Items(parts[0].count - 1, lambda at: (parts[0].item(at), parts[0].item(at + 1)))
    return Items(min(each.count for each in parts), lambda at: tuple(each.item(at) for each in parts))


def _of_ragged(x: Batched, is_listed: bool) -> Items:
    """Every row that it could have is an iteration."""
    assert x.tiled

    def item(index: Number) -> Any:
        with tracer().inside():
            row = Batched(x.rows().clone())
            if x.coordinate and len(x.coordinate[0].shape) == 1:
                row.form, row.origin = index.form, x.origin
            return row if not is_listed else Listed(row) if row.ndim else as_number(row)

    with tracer().inside():
        return Items(x.tiled.capacity, item, x.tiled.valid.flatten(), x.tiled)


class Sum(Symbolic):
    """Stands for a variable that a loop only adds to."""

    __slots__ = ("count", "has_gradients", "initial", "is_in_place", "terms")

    def __init__(self, initial: Any) -> None:
        self.initial, self.terms, self.is_in_place = initial, list[Any](), list[bool]()
        self.count, self.has_gradients = tracer().scope.count, torch.is_grad_enabled()

    def add(self, value: Any, in_place: bool) -> "Sum":
        trace = tracer()
        with trace.inside():
            term = lifted(value if not kind_of(value) else value + 0)
            is_harmless = in_place and self.has_gradients
            if trace.is_training and torch.is_grad_enabled() != self.has_gradients and not is_harmless:
                refuse("a loop adds to a sum in another grad mode than its own")
            if term.ragged or term.dtype == torch.bool:
                refuse("a loop sums ragged tensors or flags")
            total = term.filled(0).expand(trace.scope.count, *term.shape)
            total = total.unflatten(0, (self.count, -1)).sum(1, dtype=term.dtype)
            changes_type = kind_of(self.initial) is not kind_of(value) or not isinstance(value, Number | int | float)
            if changes_type and trace.scope.active is not None:
                trace.assume(trace.scope.active.expand(trace.scope.count).view(self.count, -1).any(1), is_masked=True)
            self.terms.append(Number(total) if kind_of(value) else simplified(Batched(total)))
        self.is_in_place.append(in_place)
        return self

    def __add__(self, value: Any) -> "Sum":
        return self.add(value, False)

    def __iadd__(self, value: Any) -> "Sum":
        return self.add(value, True)

    def __sub__(self, value: Any) -> "Sum":
        return self.add(-value, False)

    def __isub__(self, value: Any) -> "Sum":
        return self.add(-value, True)

    def total(self) -> Any:
        if isinstance(self.initial, Tensor) and len(set(self.is_in_place)) > 1:
            refuse("a loop adds to a tensor both in place and not")
        result = self.initial
        for term, in_place in zip(self.terms, self.is_in_place, strict=True):
            result = (operator.iadd if in_place else operator.add)(result, term)
        return result


class Loop(Variables):
    def __init__(self, frame: types.FrameType | None, source: Any, site: str, facts: Any) -> None:
        """`facts` are None if the body can leave early. Else see `rewriting.py`."""
        groups: list[tuple[str, ...]] = facts or [()] * 5
        names, self.targets, self.added, self.sums, self.lists = groups
        super().__init__(frame, names)
        trace, self.source, self.site = tracer(), source, site
        if trace.is_conditional and isinstance(source, Iterator):
            refuse("it draws from an iterator under a condition on data")
        may_vectorise = facts is not None and trace.observed is None and site not in trace.strategy.unrolled
        may_vectorise &= not trace.scope.loop or isinstance(source, Count)
        items = items_of(source) if may_vectorise else None
        self.items = items if items and isinstance(items.count, int) and items.count > (items.active is None) else None
        self.is_vectorised = bool(self.items and (site in trace.strategy.vectorised or self.items.active is not None))

    def rebinds(self) -> bool:
        return self.is_vectorised

    def __iter__(self) -> Iterator[Any]:
        return self.at_once(self.items) if self.items and self.is_vectorised else self.in_turn()

    def in_turn(self) -> Iterator[Any]:
        candidates = tracer().candidates
        candidates += [self.site] * bool(self.items)
        try:
            yield from self.source
        finally:
            self.frame = None
            if self.items:
                candidates.remove(self.site)

    def at_once(self, items: Items) -> Iterator[Any]:
        """Integers that the body carries are worked out from a dry run, and the real one checks them."""
        trace, before = tracer(), self.now()
        trace.tried.append(self.site)
        trace.loops.add(self.site)
        outer, count = trace.scope.loop, trace.scope.count * items.count
        lists = [name for name in self.lists if type(before.get(name)) is list and not before[name]]
        kept = {name: value for name, value in before.items() if outer and isinstance(value, Appended | Sum)}
        kept = {name: value for name, value in kept.items() if name in (*self.lists, *self.sums)}
        sums = [x for x in self.sums if kind_of(before.get(x)) or isinstance(before.get(x), Tensor)]
        carried = [x for x in before if kind_of(before[x]) is int and x not in (*self.targets, *sums)]
        if outer and carried:
            refuse("a loop inside another carries an integer")
        with trace.inside():
            given = {name: Number(Number.of(before[name]).data) for name in carried}
        for is_dry in [True, False][not carried :]:
            loop, depth = Iterations(count, is_dry), len(trace.scopes)
            if outer:
                loop = Iterations(count, outer.is_dry, outer, outer.read, outer.written)
            self.values = {**kept, **given, **{x: Appended() for x in lists}, **{x: Sum(before[x]) for x in sums}}
            with trace.inside():
                flags = [] if items.active is None else [items.active]
                if (active := trace.scope.active) is not None:
                    flags.append(active if len(active) == 1 else active.repeat_interleave(items.count))
                trace.scopes.append(Scope(loop, flags[0] & flags[-1] if flags else None, self.site))
                item = items.item(Number(trace.arange(count), unknown(None if outer else INDEX)))
            yield item
            with trace.inside():
                after = self.now()
                left = {name: self.left_in(after.get(name), given[name], items) for name in carried}
                if is_dry:
                    given = {name: self.at_start(name, given[name], left[name]) for name in carried}
                del trace.scopes[depth:]
        started = {storage_of(before[x]) for x in sums if isinstance(before[x], Tensor)}
        if (loop.read & started) or (not outer and loop.read & loop.written.keys()):
            refuse("a loop reads a tensor that it writes")
        with trace.inside():
            for name in carried:
                trace.assume((given[name].data[1:] == left[name].data[:-1]).all())
            last = {x: Number(left[x].data[-1:]) for x in carried if kind_of(after[x])}
        self.values = {
            **kept,
            **last,
            **{x: self.values[x] for x in lists},
            **{x: self.values[x].total() for x in sums},
        }
        self.frame = None

    @staticmethod
    def left_in(value: Any, given: Number, items: Items) -> Number:
        if kind_of(number := as_number(value)) is not int:
            refuse("a loop carries something other than an integer or a sum")
        number = Number.of(number)
        data = number.data if items.active is None else torch.where(items.active, number.data, given.data)
        return Number(data.expand(items.count), number.form)

    def at_start(self, name: str, initial: Number, left: Number) -> Number:
        """Of each iteration: the steps so far if the body adds to it, and else what the last iteration left."""
        if name in self.added or initial.form <= left.form:
            steps = left.data - initial.data
            return Number(initial.data + steps.cumsum(0) - steps)
        return Number(torch.cat([initial.data, left.data[:-1]]))
