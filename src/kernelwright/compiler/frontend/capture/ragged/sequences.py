"""Lists of tensors that stand for all of a loop's iterations: what it appends, and what `split` gives it."""

from typing import Any

import torch
from torch import Tensor

from kernelwright.compiler.frontend.capture.ragged.batched import (
    Batched,
    as_number,
    dim_of,
    is_ragged,
    lifted,
    needs_gradient,
    positions,
    retiled,
    rule,
)
from kernelwright.compiler.frontend.capture.ragged.context import Scope, Unsupported, refuse, spread, tracer
from kernelwright.compiler.frontend.capture.ragged.dims import Dim
from kernelwright.compiler.frontend.capture.ragged.indexing import index_select
from kernelwright.compiler.frontend.capture.ragged.numbers import Listed, Number, Symbolic, kind_of
from kernelwright.compiler.frontend.capture.ragged.pointwise import from_numbers
from kernelwright.compiler.frontend.capture.ragged.shapes import (
    axis_of,
    flatten,
    join,
    movedim,
    repeat_evenly,
    replaced,
    split_evenly,
    stack,
)
from kernelwright.compiler.frontend.symbolic_sizes import hint


class Appended(Symbolic):
    """A list that a vectorised loop appends to, once in each iteration at most."""

    EAGER_TYPE, PUBLIC = list, ("append", "extend")
    __slots__ = ("count", "is_extended", "scope", "value")

    def __init__(self) -> None:
        self.scope: Scope | None = None
        self.value: Any = None
        self.is_extended, self.count = False, tracer().scope.count
        """There is a list for each iteration of an outer loop."""

    def extend(self, values: Any) -> None:
        if not isinstance(values, Listed) or self.count > 1:
            refuse("a loop extends a list with another")
        self.append(values.tensor)
        self.is_extended = True

    def append(self, value: Any) -> None:
        trace = tracer()
        if self.scope or not trace.scope.loop or not (kind_of(value) or isinstance(value, Tensor | Batched)):
            refuse("a loop appends twice to a list, or appends what is no tensor")
        self.scope, self.value = trace.scope, value
        if isinstance(value, Batched) and value.memory.storage is not None:
            trace.frozen.add(value.memory.storage)

    def stacked(self) -> Batched:
        """With a first dimension for the iterations that appended."""
        if self.is_extended:
            return self.joined(0)
        if not self.scope or (x := self.tensor).ragged:
            raise Unsupported("it stacks ragged tensors, or none")
        if x.version != x.memory.version:
            refuse("a loop changes what it has appended")
        data = x.data.expand(self.scope.count, *x.data.shape[1:]).clone().unflatten(0, (self.count, -1))
        if self.scope.active is None:
            return Batched(data)
        found = Batched(data, [dim := Dim.masked(self.active), *x.sizes])
        return found if self.count == 1 else retiled(found, 0, Dim.dense(dim.length, dim.limit))

    @property
    def tensor(self) -> Batched:
        """With a value for each iteration of the loop that appended, or one for all."""
        x, count = lifted(self.value), self.scope.count if self.scope else 1
        return (
            x if x.ragged or len(x.data) in (1, count) else Batched(x.data.repeat_interleave(count // len(x.data), 0))
        )

    @property
    def active(self) -> Tensor:
        assert self.scope and self.scope.active is not None
        return self.scope.active.expand(self.scope.count).view(self.count, -1)

    def length(self) -> Any:
        if self.is_extended:
            return self.joined(0).shape[0]
        if not self.scope or self.scope.active is None:
            return self.scope.count // self.count if self.scope else 0
        return Number(self.active.sum(1))

    def assume_some(self) -> None:
        if isinstance(count := self.length(), Number):
            tracer().assume(count.data > 0)

    def __len__(self) -> int:
        return self.length() if isinstance(self.length(), int) else super().__len__()

    def __getitem__(self, index: Any) -> Any:
        if not kind_of(index):
            refuse("it slices a list that a loop has made")
        trace, loop = tracer(), self.scope and self.scope.loop
        may_differ = loop and (trace.stand_ins or any(each.loop is loop for each in trace.conditions))
        with trace.inside(), trace.keeping_gradients():
            if may_differ and not trace.scope.loop and needs_gradient(self.value):
                refuse("it trains one element of a list, whose others may follow from other weights")
            item = trace.dispatch(Tensor.__getitem__, (self.stacked(), index), {})
            return as_number(item) if kind_of(self.value) or self.is_extended else item

    def joined(self, dim: int) -> Batched:
        x = lifted(self.value)
        axis = axis_of(x, dim)
        if self.count > 1 or (self.is_extended and x.ragged != [0]):
            raise Unsupported("it joins what a loop inside another has made")
        if not (tiled := x.tiled):
            parts = self.stacked()
            return movedim(None, flatten(None, movedim(None, parts, axis + 1, 1), 0, 1), 0, axis)
        if x.ragged != [axis] or x.version != x.memory.version:
            raise Unsupported("it joins ragged tensors along a fixed dimension")
        assert self.scope
        counts = tiled.counts if self.scope.active is None else torch.where(self.active[0], tiled.counts, 0)
        ends, limit = counts.cumsum(0), tiled.capacity
        whole = Dim.dense(Number(ends[-1:]), limit)
        whole.origin = tiled.origin
        iteration = torch.searchsorted(ends, whole.position.contiguous(), right=True).clamp(max=len(ends) - 1)
        rows = x.at(iteration, whole.position - (ends - counts)[iteration])
        return movedim(None, Batched(rows, [whole, *x.sizes[:axis], *x.sizes[axis + 1 :]]), 0, axis)


def _end_to_end(parts: list[Batched], dim: int) -> Batched:
    """`cat` along a ragged dimension."""
    axis, count = axis_of(parts[0], dim), tracer().scope.count
    if any(set(x.ragged) - {axis} or replaced(x.sizes, axis) != replaced(parts[0].sizes, axis) for x in parts):
        raise Unsupported("it joins tensors with two ragged dimensions")
    sizes: list[Any] = [x.sizes[axis] for x in parts]
    limit = sum(dim_of(each).limit if is_ragged(each) else each for each in sizes)
    capacity = sum(dim_of(each).capacity if is_ragged(each) else each * count for each in sizes)
    whole = Dim.dense(Number.of(sum(x.shape[axis] for x in parts)), limit, capacity)
    start, rows = Number.of(0), None
    for part in parts:
        offset = whole.position - whole.by_tile(start.data)[:, None]
        new = part.at(whole.iteration[:, None], offset, axis)
        rows = new if rows is None else torch.where(spread(offset >= 0, new.dim()), new, rows)
        start += part.shape[axis]
    assert rows is not None
    return Batched(rows.movedim(1, axis + 1), replaced(parts[0].sizes, axis, whole))


@rule("cat concat concatenate")
def cat(func: Any, parts: Any, dim: int = 0) -> Batched:
    if not isinstance(parts, Appended):
        values = list(map(lifted, parts))
        return _end_to_end(values, dim) if any(axis_of(x, dim) in x.ragged for x in values) else join(parts, dim)
    parts.assume_some()
    result = parts.joined(dim)
    return Batched(result.data.contiguous(), result.sizes)


@rule("stack")
def stack_parts(func: Any, parts: Any, dim: int = 0) -> Batched:
    if not isinstance(parts, Appended):
        return stack(parts, dim)
    parts.assume_some()
    result = movedim(None, parts.stacked(), 0, dim)
    return Batched(result.data.contiguous(), result.sizes)


@rule("tensor as_tensor")
def from_list(func: Any, values: Any, **options: Any) -> Batched:
    return from_numbers(func, Listed(values.stacked()) if isinstance(values, Appended) else values, **options)


class Split(Symbolic):
    """The parts of a tensor, whose sizes are in another."""

    EAGER_TYPE = tuple
    __slots__ = ("axis", "sizes", "starts", "whole")

    def __init__(self, whole: Any, axis: int, sizes: Tensor) -> None:
        self.axis, self.sizes, self.starts = axis, Listed(sizes), Listed(sizes.cumsum(0) - sizes)
        self.whole = whole.detach() if tracer().ignores_gradients else whole
        tracer().assume((sizes.sum() == Number.of(whole.shape[axis]).data) & (sizes >= 0).all())

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: Any) -> Any:
        start = self.starts[index]
        place = (*[slice(None)] * self.axis, slice(start, start + self.sizes[index]))
        with tracer().keeping_gradients():
            return tracer().dispatch(Tensor.__getitem__, (self.whole, place), {})


@rule("split split_with_sizes")
def split(func: Any, x: Any, sections: Any, dim: int = 0) -> Any:
    if isinstance(sections, list | tuple) and any(isinstance(each, Number) for each in sections):
        sizes = from_numbers(torch.tensor, sections, device=tracer().device)
        sections = Listed(sizes.data[0] if len(sizes.data) == 1 else sizes)
    if isinstance(sections, Listed) and isinstance(sections.tensor, Tensor) and isinstance(x, Tensor):
        return Split(x, axis_of(x, dim), sections.tensor)
    if isinstance(sections, Symbolic) or not isinstance(x, Batched):
        raise Unsupported("it splits a ragged tensor")
    return split_evenly(func, x, sections, dim)


@rule("repeat_interleave")
def repeat_interleave(func: Any, x: Any, repeats: Any = None, dim: Any = None, *, output_size: Any = None) -> Batched:
    if type(repeats) is int and dim is not None:
        return repeat_evenly(x, repeats, dim)
    if repeats is None:
        x, repeats = tracer().arange(len(x)).to(x.dtype), x
    trace, is_plain = tracer(), all(isinstance(each, Tensor) and hint(each.numel()) for each in (x, repeats))
    if type(output_size) not in (int, type(None)) or trace.is_conditional or not is_plain:
        raise Unsupported("nothing bounds the size of its result")
    x, axis = (x.flatten(), 0) if dim is None else (x, axis_of(x, dim))
    ends = repeats.expand(x.shape[axis]).cumsum(0)
    if not (is_given := output_size is not None):  # a use may show it, by needing a size to be the same
        number, output_size = trace.next_limit()
        if number not in trace.strategy.limits:
            found = Dim.dense(Number(ends[-1:]), output_size)
            found.origin = number
            return index_select(None, x, axis, positions(found))
        trace.note_limit(number, output_size)
    trace.assume((ends[-1:] == output_size) & (repeats >= 0).all(), is_index=is_given)  # else 1 broadcasts
    places = torch.searchsorted(ends, trace.arange(output_size), right=True).clamp(max=len(ends) - 1)
    return lifted(x.index_select(axis, places))
