"""A loop over time is traced once: its body takes states and a window of some tensors, and gives the next states."""

import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelwright.compiler.frontend import time_loops
from kernelwright.compiler.frontend.capture.ragged.branches import Variables
from kernelwright.compiler.frontend.capture.ragged.context import Peeling, Restart, Scope, refuse, storage_of, tracer
from kernelwright.compiler.frontend.capture.ragged.dispatch import leaves, name_of
from kernelwright.compiler.frontend.capture.ragged.loops import Walk
from kernelwright.compiler.frontend.capture.ragged.numbers import Symbolic
from kernelwright.compiler.frontend.capture.ragged.repeats import LEAST_STEPS, LEAST_WITHOUT_WINDOWS
from kernelwright.compiler.frontend.capture.ragged.stacked import JOINS, Stacked, note_shared
from kernelwright.compiler.frontend.capture.ragged.step_body import Entry, StepBody
from kernelwright.compiler.frontend.capture.ragged.steps import Step, Uneven, Window
from kernelwright.compiler.frontend.capture.ragged.writes import may_write

_PLAIN = (int, float, bool, str, type(None), torch.Size, torch.dtype, torch.device)


class Source(NamedTuple):
    """What a loop walks."""

    length: int
    single: Callable[[int], Any]
    many: Callable[[range, StepBody], Any]


def _source(value: Any) -> Source | None:
    if type(value) is range:
        return Source(len(value), value.__getitem__, lambda steps, _: Step([value[each] for each in steps]))
    if isinstance(value, Walk):
        return _walked(value)
    with tracer().inside():
        if isinstance(value, Tensor) and value.dim() and type(value.shape[0]) is int:
            return Source(len(value), value.__getitem__, lambda at, body: body.enter(value, Window(0, at, None)).inside)
    if type(value) is not tuple or not (cut := tracer().pieces.get(tuple(map(id, value)))):
        return None
    _, whole, dim, length = cut

    def pieces(steps: range, body: StepBody) -> Tensor:
        starts = Step([each * (length or 1) for each in steps])
        item = slice(starts, starts + length) if length else starts  # type: ignore[operator]
        return body.enter(whole, Window.of(item, dim, whole.shape[dim])).inside

    return Source(len(value), value.__getitem__, pieces)


def _walked(walk: Walk) -> Source | None:
    given = list(walk.args)
    if walk.function is enumerate and len(given) == 1 and not walk.kwargs and (inner := _source(given[0])):
        given.insert(0, range(inner.length))
    elif walk.function is not zip:
        return None
    parts = [each for each in map(_source, given) if each]
    if len(parts) < len(given) or len({each.length for each in parts}) != 1:
        return None
    return Source(
        parts[0].length,
        lambda at: tuple(each.single(at) for each in parts),
        lambda steps, body: tuple(each.many(steps, body) for each in parts),
    )


def _intercepted(func: Any, args: Any, kwargs: Any) -> Any:
    """The result of an op that concerns a loop over time; else NotImplemented."""
    trace, name = tracer(), name_of(func)
    if name in JOINS and args and isinstance(args[0], Stacked) and not trace.is_conditional:
        with trace.inside():
            result = args[0].joined(name, *args[1:], **kwargs)
        trace.made[storage_of(result)] = trace.scope.fresh[storage_of(result)] = result
        return result
    if trace.step:
        with trace.inside():
            return trace.step.dispatch(func, args, kwargs)
    if any(isinstance(each, Step | Stacked) for each in leaves((args, kwargs))):
        refuse("an op takes a list that a loop has made")
    return NotImplemented


def _tensors(value: Any) -> list[Tensor] | None:
    """If it is one, or a tuple of nothing else."""
    if type(value) is not tuple:
        return [value] if isinstance(value, Tensor) else None
    parts = list(map(_tensors, value))
    return [x for each in parts for x in each or ()] if parts and all(parts) else None


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    return tuple(_mapped(each, change) for each in value) if type(value) is tuple else change(value)


def _flat(value: Any) -> list[Any]:
    return [x for each in value for x in _flat(each)] if type(value) is tuple else [value]


def _layout(tensor: Tensor) -> Any:
    strides = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size != 1]
    return tensor.shape, tensor.dtype, tensor.device, strides


class Rolled(Variables):
    """Steps at the start or at the end that differ from the others run in turn."""

    def __init__(self, frame: types.FrameType, source: Source, site: str, facts: Any) -> None:
        super().__init__(frame, facts[0])
        self.source, self.site, self.lists, self.is_pending = source, site, facts[4], False
        self.peeling: Peeling = tracer().strategy.peeled[site]

    @classmethod
    def of(cls, frame: types.FrameType, value: Any, site: str, facts: Any) -> "Rolled | None":
        trace, strategy = tracer(), tracer().strategy
        if not strategy.rolls or not facts or site in (*strategy.not_rolled, *strategy.vectorised, *strategy.unrolled):
            return None
        if not (source := _source(value)) or source.length < LEAST_STEPS:
            return None
        if trace.step and source.length >= trace.rolled[-1][1]:
            refuse("a loop over time has a longer one in it")
        return None if trace.is_conditional else cls(frame, source, site, facts)

    def rebinds(self) -> bool:
        is_pending, self.is_pending = self.is_pending, False
        return is_pending

    def __iter__(self) -> Iterator[Any]:
        trace, count = tracer(), self.source.length
        steps = range(self.peeling.head, count - self.peeling.tail)
        trace.rolled, trace.intercept = [*trace.rolled, (self.site, count)], _intercepted
        yield from map(self.source.single, range(steps.start))
        before, had_data = self.now(), trace.has_data
        body = trace.step = StepBody(Scope(site=self.site), self.peeling.changed)
        with trace.inside():
            carried = {name: _mapped(x, body.enter) for name, x in before.items() if _tensors(x)}
            item = self.source.many(steps, body)
        self.values = {name: _mapped(entries, lambda each: each.inside) for name, entries in carried.items()}
        for name in (lists := [x for x in self.lists if type(before.get(x)) in (list, Stacked)]):
            self.values[name] = stacked = Stacked(before[name]) if type(before[name]) is list else before[name]
            stacked.pending = []
        trace.scopes.append(body.scope)
        self.is_pending, trace.has_data = True, False
        yield item
        if trace.has_data or trace.scopes.pop() is not body.scope:
            refuse("a step depends on data")
        with trace.inside():
            ending = _Ending(body, self.peeling, len(steps), carried, after := self.now())
            self.values = before | ending.variables({x: after[x] for x in lists if after.get(x) is self.values[x]})
        self.values = {name: value for name, value in self.values.items() if value is not _LOST}
        self.is_pending, trace.has_data, trace.step = True, had_data, None
        yield from map(self.source.single, range(steps.stop, count))
        self.frame = None


_LOST = object()
"""For a variable whose last value is not known. It is unbound, so reading it ends the trace."""


class _Ending:
    """Checks that the step stands for all, and gives what the loop leaves behind."""

    def __init__(
        self, body: StepBody, peeling: Peeling, count: int, carried: dict[str, Any], after: dict[str, Any]
    ) -> None:
        self.body, self.count, self.carried = body, count, carried
        if more := {list(body.outer).index(each) for each in body.read if body.is_written(each)}:
            if more & peeling.changed:
                refuse("a step writes to a tensor by two names")
            peeling.changed |= more
            raise Restart
        self.after = {name: _mapped(value, self.current) for name, value in after.items()}
        self.written = [each for storage, each in body.entries.items() if body.is_written(storage)]
        self.nexts: dict[Entry, Tensor] = {each: each.inside for each in body.states.values()}

    def current(self, value: Any) -> Any:
        return self.body.states[id(value)].inside if id(value) in self.body.states else value

    def entry_of(self, tensor: Tensor) -> Entry | None:
        return self.body.entries.get(storage_of(tensor))

    def variables(self, lists: dict[str, Stacked]) -> dict[str, Any]:
        appended = {name: [self.current(x) for x in each.pending or ()] for name, each in lists.items()}
        if any(len(each) > 1 or not all(isinstance(x, Tensor) for x in each) for each in appended.values()):
            refuse("a step appends twice, or something other than a tensor")
        items = [x for each in appended.values() for x in each]
        variables = {name: value for name, value in self.after.items() if name not in lists}
        held = [x for value in variables.values() for x in _flat(value) if isinstance(x, Tensor)]
        held = [x for x in held if self.entry_of(x) or storage_of(x) in self.body.scope.fresh]
        self.carry([*items, *held])
        self.check_writes(items)
        if not (items or any(x.window for x in self.body.entries.values())) and self.count < LEAST_WITHOUT_WINDOWS:
            refuse("a short loop is better unrolled")
        states, windows = ([x for x in self.written if bool(x.window) == wanted] for wanted in (False, True))
        lasts = list({id(x): x for x in (*held, *(each.inside for each in states))}.values())
        slots, stacked = [each.slot for each in self.nexts], [*items, *(each.inside for each in windows)]
        results = time_loops.leave(slots, list(self.nexts.values()), lasts, stacked, self.count)
        finals, runs = dict(zip(map(id, lasts), results, strict=False)), results[len(lasts) :]
        for entry, run in zip(windows, runs[len(items) :], strict=True):
            assert entry.window
            may_write(entry.source)
            entry.window.view(entry.source).copy_(entry.window.ordered(run))
        for entry in states:
            may_write(entry.source)
            finals[id(entry.inside)] = entry.source.copy_(finals[id(entry.inside)])
        shared = self.note_sharing(lasts, items, finals)
        for name, each in lists.items():
            each.pending = None
            each.parts += [(runs.pop(0), shared(item)) for item in appended[name]]

        def last(value: Any) -> Any:
            return value.values[-1] if isinstance(value, Step) else finals.get(id(value), value)

        def is_known(value: Any) -> bool:
            return isinstance(value, Tensor | Step) or (type(value) in _PLAIN and not isinstance(value, Symbolic))

        lost = dict.fromkeys(self.carried.keys() - variables.keys(), _LOST)
        return (
            lost
            | lists
            | {x: _mapped(y, last) if all(map(is_known, _flat(y))) else _LOST for x, y in variables.items()}
        )

    def carry(self, kept: Sequence[Tensor]) -> None:
        """A variable is a state if a step uses what the one before left in it."""
        for entry in filter(None, map(self.entry_of, kept)):
            entry.is_used = True
        for name, entries in self.carried.items():
            if not any(each.is_used for each in _flat(entries)):
                continue
            value = self.after.get(name)
            if not _tensors(value) or _mapped(value, bool.__instancecheck__) != _mapped(
                entries, bool.__instancecheck__
            ):
                raise Uneven(1, 0)
            for entry, new in zip(_flat(entries), _flat(value), strict=True):
                if entry.is_used and _layout(entry.inside) != _layout(new):
                    raise Uneven(1, 0)
                self.nexts |= {entry: new} if entry.is_used else {}

    def check_writes(self, items: Sequence[Tensor]) -> None:
        """What a step writes to must reach it in only one way. A window may also be read one step later."""
        body = self.body
        for entry in self.written:
            storage, window = storage_of(entry.source), entry.window
            others = [x for x in body.entries.values() if x.is_used and storage_of(x.source) == storage and x != entry]
            shape, strides = window.layout(entry.source) if window else (entry.source.shape, entry.source.stride())
            if storage in body.read or (list(shape), list(strides)) != (
                list(entry.inside.shape),
                list(entry.inside.stride()),
            ):
                refuse("a step reads the whole of a tensor that it writes to, or reshapes one in place")
            for other in others:
                is_before = window and other.window and other.source is entry.source and other.window.follows(window)
                if not is_before or other in self.written:
                    refuse("a step reaches a tensor that it writes to in two ways")
                self.nexts[other] = entry.inside
            aliases = [x for other, x in self.nexts.items() if other is not entry] + list(items)
            if window.overlaps if window else self.nexts.get(entry) is not entry.inside:
                refuse("a step writes to what another step wrote, under another name")
            if not window and any(self.entry_of(each) is entry for each in aliases):
                refuse("a step keeps a tensor that the next one writes to")
        sources = {storage_of(each.source) for each in self.written}
        if any(storage_of(each) in sources for each in (*self.nexts.values(), *items)):
            refuse("a step keeps a tensor that the next one writes to")

    def note_sharing(
        self, lasts: Sequence[Tensor], items: Sequence[Tensor], finals: dict[int, Tensor]
    ) -> Callable[[Tensor], list[int]]:
        """Each result is a tensor of its own, which in eager it need not be. Gives the storages that one may share."""
        trace, fresh = tracer(), self.body.scope.fresh

        def origins(tensor: Tensor, seen: frozenset[Entry] = frozenset()) -> list[int]:
            if not (entry := self.entry_of(tensor)):
                return [] if storage_of(tensor) in fresh else [storage_of(tensor)]
            later = origins(self.nexts[entry], seen | {entry}) if entry in self.nexts and entry not in seen else []
            return [storage_of(entry.source), *later]

        def shared(tensor: Tensor) -> list[int]:
            alike = [storage_of(finals[id(x)]) for x in lasts if storage_of(x) == storage_of(tensor)]
            is_whole = _layout(tensor) == _layout(torch.empty_like(tensor))
            return [*origins(tensor), *alike, *[-1] * (not is_whole)]

        for each in items:
            trace.frozen.update(shared(each))
        for each in lasts:
            if (entry := self.entry_of(each)) and finals[id(each)] is entry.source:
                continue
            storage = storage_of(result := finals[id(each)])
            trace.made[storage] = trace.scope.fresh[storage] = result
            if set(shared(each)) - {storage}:
                note_shared(result, shared(each))
        return shared
