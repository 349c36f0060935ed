"""A loop whose number of steps depends on data. Its body is traced once, from the state that it carries to the next."""

import functools
import itertools
import types
from collections import Counter
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch import Tensor

from kernelwright.compiler.frontend.capture.followers import stands_for
from kernelwright.compiler.frontend.capture.ragged.branches import Variables, assume, opposite
from kernelwright.compiler.frontend.capture.ragged.context import Restart, Scope, refuse, storage_of, tracer
from kernelwright.compiler.frontend.capture.ragged.gradients import Differentiated
from kernelwright.compiler.frontend.capture.ragged.growing import Growing
from kernelwright.compiler.frontend.capture.ragged.loop_reach import MAX_BITS
from kernelwright.compiler.frontend.capture.ragged.loops import Count, items_of
from kernelwright.compiler.frontend.capture.ragged.numbers import Number, Symbolic, arithmetic, kind_of
from kernelwright.compiler.frontend.capture.ragged.reach import replace_value

FEW_STEPS = 8
"""Up to this many are unrolled under predicates, so that the host need not read a flag after each."""
Sources = list[tuple[Tensor | None, int]]


class Stopping(Variables):
    """It runs in turn until a flag from data may have ended it. `source` is None for a `while`."""

    def __init__(self, frame: types.FrameType, source: Any, site: str, facts: Any, stop: str) -> None:
        super().__init__(frame, facts[0] if facts else (stop,))
        self.source, self.site, self.stop, self.is_plain = source, site, stop, facts is not None
        self.lists, self.is_repeating, self.has_values = facts[4] if facts else (), False, False
        if tracer().is_conditional and isinstance(source, Iterator):
            refuse("it draws from an iterator under a condition on data")

    def rebinds(self) -> bool:
        has_values, self.has_values = self.has_values, False
        return has_values or self.is_repeating

    def now(self) -> dict[str, Any]:
        """With the values that the next step will start by taking."""
        return dict(self.values) if self.has_values else super().now()

    def rebind(self, values: dict[str, Any]) -> None:
        self.values, self.has_values = self.now() | values, True

    def variables(self) -> dict[str, Any]:
        """All of the frame's, and the tensors of its growing lists."""
        found = {**(self.frame.f_locals if self.frame else {}), **self.now()}
        lists = {name: each for name, each in found.items() if isinstance(each, Growing)}
        return found | {f"{name}.{x}": getattr(each, x) for name, each in lists.items() for x in Growing.STATE}

    def __iter__(self) -> Iterator[Any]:
        trace, before = tracer(), self.now()
        is_bounded = isinstance(self.source, Sized) and not isinstance(self.source, Symbolic | Count)
        lists = {x: before[x] for x in self.lists if type(before.get(x)) is list}
        lists = lists if is_bounded and self.site not in trace.strategy.unrolled and not trace.scope.loop else {}
        outer = trace.lists
        if lists and self.site in trace.strategy.growing:
            trace.tried.append(self.site)
            trace.loops.add(self.site)
            self.rebind({x: Growing(each, len(self.source) * self.lists.count(x)) for x, each in lists.items()})
        else:
            trace.lists = dict.fromkeys(map(id, lists.values()), self.site) | outer
        try:
            yield from self.steps()
        finally:
            self.frame, trace.lists = None, outer

    def steps(self) -> Iterator[Any]:
        trace, source, end = tracer(), self.source, object()
        may_repeat = self.is_plain and not trace.scope.loop and self.site not in trace.strategy.unrolled
        must_step = any(site == self.site for site, _ in trace.strategy.awaited)
        if isinstance(source, Count):
            if not self.is_plain or trace.scope.loop:
                refuse("the steps of a loop inside another depend on each other")
            if must_step:
                assume(arithmetic("gt", source.length, 0), True)
                yield source.start
            start, count = source.start + source.step * must_step, source.length - int(must_step)
            if self.now().get(self.stop) is not True:
                yield from self.repeated(start, source.step, count)
            return
        items = itertools.repeat(None) if source is None else iter(source)
        for done in itertools.count():
            if (stop := self.now().get(self.stop, False)) is True:
                return
            if isinstance(stop, Number) and must_step and may_repeat:
                assume(opposite(stop), True)
                self.rebind({self.stop: (must_step := False)})
            elif isinstance(stop, Number):
                if may_repeat and source is None:
                    yield from self.repeated(0, 0, None)
                    return
                if may_repeat and isinstance(source, range) and len(source) - done > FEW_STEPS:
                    yield from self.repeated(source[done], source.step, len(source) - done)
                    return
                if source is None or items_of(source) is None:
                    refuse("nothing bounds the steps of a loop, and its body cannot be traced on its own")
            if (item := next(items, end)) is end:
                return
            yield item

    def repeated(self, first: Any, step: int, count: Any) -> Iterator[Any]:
        """A trace shows which variables cannot be carried, and which are written in place. The next one knows."""
        trace, before, strategy = tracer(), self.now(), tracer().strategy
        if trace.step:
            refuse("a loop over time has a loop in it that data ends")
        trace.has_data = True
        trace.tried += [self.site] * (type(count) is int)
        trace.loops.add(self.site)
        stop, variables = before.pop(self.stop, False), self.variables()
        written = {x: variables[x] for x in sorted(strategy.written[self.site]) if isinstance(variables.get(x), Tensor)}
        storages = {storage_of(each) for each in written.values()}
        before = {x: value for x, value in before.items() if x not in strategy.unbound[self.site] and x not in written}
        before = {x: value for x, value in before.items() if storages.isdisjoint(_storages(value))}
        slots = [each for value in before.values() for each in _slots(value)]
        with trace.inside():
            entered = Number.of(stop).data.logical_not() & _is_within(Number.of(0), count)
            entered = entered if trace.scope.active is None else entered & trace.scope.active
            own = [Number.of(each).data for each in (-1, 0, True, True, stop)]
            state, serial = [*own, *written.values(), *map(_tensor, slots)], next(trace.serials)
            given = (differentiated := Differentiated(self.site, serial, state)).enter(state)
            unchanged, index, holds, is_inside, _, *rest = given
            carried = _after_writing(written, rest)
            start = {name: _with_slots(value, carried) for name, value in before.items()}
            item = Number(index) * step + first if step else None
        counts = len(trace.assumed), len(trace.required)
        versions, made, depth = Counter(trace.versions), set(trace.made), len(trace.scopes)
        trace.scopes.append(Scope(site=self.site, serial=serial))
        self.values = {**start, **{x: written[x] for x in written if x in self.names}, self.stop: False}
        self.is_repeating = True
        trace.dropped |= {name: self.site for name in self.names if name not in (*self.values, *trace.dropped)}
        yield item
        with trace.inside():
            after = self.now()
            changed = {at for at in trace.versions - versions if at in made or at not in trace.made}
            self.learn(start, after, written, changed)
            must_step = trace.ignores_gradients and _drops_gradients(before, start, after)
            values = [stands_for(x.clone(), x) for name in start for x in map(_tensor, _slots(after[name]))]
            assumed, required = trace.assumed[counts[0] :], trace.required[counts[1] :]
            del trace.assumed[counts[0] :], trace.required[counts[1] :]
            holds, is_inside = (
                functools.reduce(torch.logical_and, *x) for x in ((assumed, holds), (required, is_inside))
            )
            ends = Number.of(after[self.stop] if self.stop else False).data
            goes_on = ~ends & _is_within(Number(index + 1), count)
            goes_on = functools.reduce(
                torch.logical_and, [holds] * bool(assumed) + [is_inside] * bool(required), goes_on
            )
            keeps = _when_kept(start, after)
            for at, flag in enumerate(keeps.values()):
                unchanged = torch.where(flag, unchanged, unchanged & ~(2**at))
            new = [unchanged, index + 1, holds, is_inside, ends, *written.values(), *values]
            del trace.scopes[depth:]
            if must_step:
                trace.assume(entered)
            in_place = [len(own) + at for at in range(len(written))]
            results = differentiated.leave(given, new, entered, goes_on, in_place)
            unchanged, _, holds, is_inside, ends, *rest = results
            trace.assumed += [holds.all()] * bool(assumed)
            trace.required += [is_inside.all()] * bool(required)
            carried = _after_writing(written, rest)
            self.values |= {name: _with_slots(after[name], carried) for name in start}
            self.values |= {x: before[x] for x in start if _is_constant(before[x], after[x])}
            self.values[self.stop] = Number(ends)
            kept = {storage: (unchanged & 2**at) != 0 for at, storage in enumerate(keeps)}
            self.note_aliases(before, start, after, entered, made, kept)

    def learn(
        self, start: dict[str, Any], after: dict[str, Any], written: dict[str, Tensor], changed: set[int]
    ) -> None:
        """Starts the trace again if it has assumed too much."""
        strategy, variables = tracer().strategy, self.variables()
        storages = {storage_of(each) for each in written.values()}
        if any(variables.get(name) is not tensor for name, tensor in written.items()):
            refuse("a loop both writes to a variable and gives it another tensor")
        if len(storages) < len(written):
            refuse("a loop writes to a tensor by two names")
        wholes = {storage_of(x): name for name, x in (*variables.items(), *start.items()) if _is_whole(x)}
        if not changed - storages <= wholes.keys():
            refuse("a loop whose steps depend on data writes to a tensor that no variable holds")
        lost = {
            x for x in start if x not in after or not _is_alike(start[x], after[x]) or changed & _storages(after[x])
        }
        if lost or changed - storages:
            strategy.written[self.site] |= {wholes[each] for each in changed - storages}
            strategy.unbound[self.site] |= lost - strategy.written[self.site]
            strategy.trained = {}
            raise Restart

    def note_aliases(
        self, before: Any, start: Any, after: Any, entered: Tensor, made: set[int], kept: dict[int, Tensor]
    ) -> None:
        """In eager, each tensor that the loop leaves is one from before it, or one that a step has made.

        `kept` says for some states whether no step has replaced them.
        """
        trace = tracer()
        columns = ([x for name in start for x in _slots(each[name])] for each in (before, start, after, self.values))
        rows = [row for row in zip(*columns, strict=True) if isinstance(row[0], Tensor)]
        earlier = {storage_of(given): (old, new) for old, given, new, _ in rows}
        for old, given, new, result in rows:
            reached, pending = set[int](), [storage_of(new)]
            while pending:
                if (storage := pending.pop()) not in reached:
                    reached.add(storage)
                    pending += map(storage_of, earlier.get(storage, ()) if storage_of(given) not in kept else ())
                    pending += [x for _, x in trace.merged.get(storage, ()) if storage not in made]
            twins = {storage_of(row[3]) for row in rows if row[2] is new and row[3] is not result}
            ends = {x for x in reached - earlier.keys() if x in made or x not in trace.merged}
            is_old = kept.get(storage_of(given), ~entered)
            sources: Sources = [(is_old, storage_of(old)), *((None, x) for x in sorted(ends | twins))]
            trace.made[storage_of(result)], trace.merged[storage_of(result)] = result, sources
            trace.frozen |= {storage_of(result), *(storage for _, storage in sources)}


def _drops_gradients(before: dict[str, Any], start: dict[str, Any], after: dict[str, Any]) -> bool:
    """Under `no_grad`: whether a first state has a gradient, which it keeps until a step replaces it."""
    columns = ([x for name in start for x in _slots(each[name])] for each in (before, start, after))
    rows = [row for row in zip(*columns, strict=True) if isinstance(row[0], Tensor)]
    trained = {storage_of(given) for old, given, _ in rows if old.requires_grad}
    if any(new.requires_grad or trained & _storages(new) for _, _, new in rows):
        refuse("a loop under no_grad passes on a tensor that has a gradient")
    return bool(trained)


def _when_kept(start: dict[str, Any], after: dict[str, Any]) -> dict[int, Tensor]:
    """By storage, the states that a branch either leaves or gives a new tensor, and whether it leaves them."""
    pairs = (pair for name in start for pair in zip(_slots(start[name]), _slots(after[name]), strict=True))
    nexts = {storage_of(given): storage_of(new) for given, new in pairs if isinstance(given, Tensor)}
    trace, found = tracer(), dict[int, Tensor]()

    @functools.cache
    def is_same(storage: int, given: int) -> Tensor | None:
        """None if that is not known."""
        if storage == given or given not in trace.aliases(storage):
            return Number.of(storage == given).data
        ways = [(flag, is_same(x, given)) for flag, x in trace.merged[storage] if given in trace.aliases(x)]
        known = [flag & inner for flag, inner in ways if flag is not None and inner is not None]
        return functools.reduce(torch.logical_or, known) if len(known) == len(ways) else None

    for given, new in nexts.items():
        if trace.aliases(new) & nexts.keys() == {given} and new != given and (flag := is_same(new, given)) is not None:
            found[given] = flag
    return dict(itertools.islice(found.items(), MAX_BITS))


def _is_within(index: Number, count: Any) -> Tensor:
    return Number.of(True if count is None else index < count).data


def _after_writing(written: dict[str, Tensor], values: list[Tensor]) -> Iterator[Tensor]:
    """The first of the values go into these tensors."""
    for tensor, value in zip(written.values(), values, strict=False):
        replace_value(tensor, value)
    return iter(values[len(written) :])


def _slots(value: Any) -> list[Any]:
    """What is carried of a variable. Anything else in it must stay the very same."""
    if type(value) is tuple:
        return [x for each in value for x in _slots(each)]
    return [value] if isinstance(value, Tensor) or kind_of(value) else []


def _with_slots(value: Any, tensors: Iterator[Tensor]) -> Any:
    if type(value) is tuple:
        return tuple(_with_slots(each, tensors) for each in value)
    return Number(next(tensors)) if kind_of(value) else next(tensors) if isinstance(value, Tensor) else value


def _tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else Number.of(value).data


def _storages(value: Any) -> set[int]:
    """Those that its tensors may have in eager."""
    return {x for each in _slots(value) if isinstance(each, Tensor) for x in tracer().aliases(storage_of(each))}


def _is_whole(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and value._base is None


def _is_alike(old: Any, new: Any) -> bool:
    if type(old) is tuple and type(new) is tuple:
        return len(old) == len(new) and all(map(_is_alike, old, new))
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
    return kind_of(old) is kind_of(new) if kind_of(old) else old is new


def _is_constant(old: Any, new: Any) -> bool:
    return type(old) in (bool, int, float) and type(old) is type(new) and old == new
