"""Rules for reading at positions, in ranges and under masks that come from data."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelwright.compiler.frontend.capture.ragged.batched import (
    Batched,
    Size,
    aligned,
    as_number,
    assume_equal,
    dim_of,
    extent,
    is_ragged,
    lifted,
    needs_gradient,
    positions,
    retiled,
    rule,
    with_rank,
)
from kernelwright.compiler.frontend.capture.ragged.context import Unsupported, spread, storage_of, tracer
from kernelwright.compiler.frontend.capture.ragged.dims import Dim, known_dim
from kernelwright.compiler.frontend.capture.ragged.numbers import (
    Listed,
    Number,
    Symbolic,
    element_form,
    extreme,
    kind_of,
)
from kernelwright.compiler.frontend.capture.ragged.pointwise import from_numbers, pointwise
from kernelwright.compiler.frontend.capture.ragged.shapes import (
    axis_of,
    expand,
    movedim,
    permute,
    replaced,
    stack,
    unsqueeze,
    viewing,
)


def is_mask(item: Any) -> bool:
    return isinstance(item, Tensor | Batched) and item.dtype == torch.bool


def is_indices(item: Any) -> bool:
    return isinstance(item, Tensor | Batched) and item.dtype != torch.bool


def is_range(item: Any) -> bool:
    return isinstance(item, slice) and any(isinstance(each, Number) for each in (item.start, item.stop))


def items_of(index: Any, rank: int) -> list[Any]:
    """With no ellipsis, and with a Number for each tensor that stands for one."""

    def plain(item: Any) -> Any:
        if isinstance(item, slice):
            if isinstance(item.step, Tensor | Symbolic):
                raise Unsupported("a step depends on data")
            return slice(as_number(item.start), as_number(item.stop), item.step)
        if isinstance(item, list | Listed):
            return from_numbers(torch.tensor, item, device=tracer().device)
        if isinstance(item, Tensor | Batched) and item.dtype not in (torch.bool, torch.int32, torch.int64):
            raise Unsupported(f"it indexes with {item.dtype}")
        item = as_number(item) if is_indices(item) and not item.ndim else item
        if kind_of(item) in (bool, float) or (is_mask(item) and not item.ndim):
            raise Unsupported("it indexes with a flag")
        return item

    items = [plain(each) for each in (index if isinstance(index, tuple) else [index])]
    used = sum(each.ndim if is_mask(each) else each is not None and each is not ... for each in items)
    at = next((at for at, each in enumerate(items) if each is ...), len(items))
    if used > rank:
        raise Unsupported("it has too many indices")
    return [*items[:at], *[slice(None)] * (rank - used), *items[at + 1 :]]


def checked(index: Batched, size: Size, wraps: bool = True) -> Batched:
    """Positions that are safe to read, wherever they are. Those that count must be in range."""
    if index.origin:
        tracer().note_limit(
            index.origin[0], index.origin[1] * (dim_of(size).limit if is_ragged(size) else extent(size))
        )
    if index.coordinate and not is_ragged(size) and index.coordinate[0].shape[index.coordinate[1]] <= size:
        return index
    (data, limit), sizes = aligned([index, lifted(dim_of(size).length if is_ragged(size) else size)])
    data = torch.where(data < 0, data + limit, data) if wraps else data
    is_inside = (data >= 0) & (data < limit)
    tracer().assume(Batched(is_inside, sizes).filled(True), is_masked=True, is_index=True)
    return Batched(torch.where(is_inside, data, 0), sizes)


def looked_up(x: Batched, indices: dict[int, Batched]) -> Batched:
    """At safe positions along some axes. The indices' dimensions come first in the result."""
    tensors, sizes = aligned(list(indices.values()))
    rest = [at for at in range(x.ndim) if at not in indices]
    tiled, kept = next((size for size in sizes if isinstance(size, Dim)), None), [x.sizes[at] for at in rest]
    if len(x.ragged) > 1 or (tiled and any(map(is_ragged, kept))):
        raise Unsupported("a lookup gives two ragged sizes")
    data = x.data.permute(0, *(at + 1 for at in (*indices, *rest)))
    if x.tiled and x.axis not in indices:
        leading = spread(tracer().arange(x.tiled.tiles), len(sizes) + 1)
        return Batched(data[(leading, *map(x.tiled.by_tile, tensors))], [*sizes, *kept])
    count = x.tiled.counts.shape[0] if x.tiled else data.shape[0]
    if count == 1 and not x.tiled:
        return Batched(data[0][tuple(tensors)], [*sizes, *kept])
    leading = spread(tiled.iteration if tiled else tracer().arange(count), len(sizes) + 1)
    if x.tiled:
        at = list(indices).index(x.ragged[0])
        slots = x.tiled.slots(leading, tensors[at])
        leading, tensors[at] = slots // x.tiled.rows, slots % x.tiled.rows
    return Batched(data[(leading, *tensors)], [*sizes, *kept])


def _placed(found: Batched, rank: int, axis: int) -> Batched:
    """With its first `rank` dimensions at `axis`."""
    order = [*range(rank, rank + axis), *range(rank), *range(rank + axis, found.ndim)]
    return permute(None, found, order) if order else found


def by_iteration(x: Batched, axis: int, index: Number) -> Tensor | None:
    """A view with a first dimension for the iterations, if the index steps evenly through an ordinary tensor."""
    steps, count = index.steps(), tracer().scope.count
    if not steps or x.ragged or x.data.shape[0] != 1 or not 0 <= steps[0] < x.shape[axis] - (count - 1) * steps[1]:
        return None
    return x.data[0].movedim(axis, 0)[steps[0] : steps[0] + (count - 1) * steps[1] + 1 : steps[1]]


def _select(x: Batched, axis: int, index: Any) -> Batched:
    if not isinstance(index, Number) and axis not in x.ragged:
        return Batched(x.data.select(axis + 1, index), replaced(x.sizes, axis))
    if isinstance(index, Number) and index.origin and not is_ragged(x.sizes[axis]):
        tracer().note_limit(index.origin[0], index.origin[1] * x.shape[axis])
    if isinstance(index, Number) and (view := by_iteration(x, axis, index)) is not None:
        return Batched(view)
    place = checked(lifted(index), x.sizes[axis])
    if x.data.shape[0] == 1 and not x.ragged:
        return Batched(x.data[0].movedim(axis, 0).index_select(0, place.data))
    return looked_up(x, {axis: place})


def _is_from_end(bound: Any) -> bool:
    """As in `x[-count:]`."""
    if is_negated := isinstance(bound, Number) and bool(bound.form) and all(factor < 0 for _, factor in bound.form):
        tracer().assume(bound.data < 0)
    return is_negated or (type(bound) is int and bound < 0)


def bounds(item: slice, size: Size) -> tuple[Number, Number]:
    """The start and the length of a range, which is assumed to lie inside its dimension."""
    if item.step not in (None, 1):
        raise Unsupported("a range that depends on data has a step")
    whole: Any = dim_of(size).length if is_ragged(size) else size
    start, stop = item.start if item.start is not None else 0, item.stop if item.stop is not None else whole
    start, stop = (whole + each if _is_from_end(each) else each for each in (start, stop))
    if {kind_of(start), kind_of(stop)} != {int}:
        raise Unsupported("the bounds of a range are no integers")
    first, end = Number.of(start), Number.of(stop)
    tracer().assume((first.data >= 0) & (first.data <= end.data) & (end.data <= Number.of(whole).data))
    return first, end - first


def _narrow(x: Batched, axis: int, item: slice) -> Batched:
    size, trace = x.sizes[axis], tracer()
    if item.start is item.stop is item.step is None:
        return x
    if not is_range(item) and not is_ragged(size):
        return Batched(x.data[(*[slice(None)] * (axis + 1), item)], x.sizes)
    is_capped = item.start is item.step is None and type(item.stop) is int and item.stop > 0
    if is_capped and x.coordinate and isinstance(size, Dim):  # as an expert's capacity, which it need not reach
        kept = Batched(x.data, replaced(x.sizes, axis, size.cut(extreme(operator.lt, [size.length, item.stop]))))
        kept.coordinate = x.coordinate
        return kept
    start, length = bounds(item, size)
    if (terms := dict(length.form)).keys() == {None} and terms[None] > 0:
        places = pointwise(torch.add, trace.arange(terms[None]), start)
    elif isinstance(size, Dim) and not start.form and len(x.ragged) == 1 and not known_dim(length):
        return Batched(x.data, replaced(x.sizes, axis, size.cut(length)))
    else:
        limit: Any = dim_of(size).limit if is_ragged(size) else size
        is_shared = x.data.shape[0] == 1 and not x.ragged and bool(start.form) and trace.scope.count > 1
        if not (dim := known_dim(length)):
            dim = Dim.dense(length, limit, limit if is_shared else None)
            if is_shared:
                trace.assume(dim.counts.sum() <= limit, is_masked=True)
        elif dim.origin is not None and not x.ragged:
            for number in (dim.origin, ~dim.origin)[: 1 + is_shared]:
                trace.note_limit(number, limit)
        if not start.form and not x.ragged and dim.owner is None and dim.first is not None and dim.rows == size:
            return Batched(x.data, replaced(x.sizes, axis, dim))
        places = pointwise(torch.add, positions(dim), start)
    places = places if is_ragged(size) else Batched(places.data.clamp(0, extent(size) - 1), places.sizes)
    if places.tiled and not x.ragged:
        places.tiled.ranges.append((places.data, start))
    return _placed(looked_up(x, {axis: places}), 1, axis)


@dataclass(eq=False)
class Selection:
    """Where a mask is true."""

    mask: Batched
    shape: tuple[int, ...]
    """The mask's, with the rows of a tile for a ragged dimension."""
    sparse: Dim
    dim: Dim
    """The same, or one without gaps if the iterations select little between them."""
    places: Tensor
    """In the flattened mask, for each row of each tile."""

    def coordinate(self, at: int) -> Batched:
        data = self.places // math.prod(self.shape[at + 1 :])
        result = Batched(data % self.shape[at] if at else data, [self.dim])
        if self.mask.tiled and at in self.mask.ragged:
            position = self.mask.tiled.position
            return Batched(position.repeat_interleave(math.prod(self.shape[1:]), 1), [self.dim])
        result.coordinate = self, at
        return result


def selection_of(mask: Any) -> Selection:
    trace = tracer()
    key = (id(mask), mask.memory.version if isinstance(mask, Batched) else trace.versions[storage_of(mask)])
    scopes = (each for each in trace.scopes if each.loop is trace.scope.loop)
    if found := next((each.dims[key] for each in scopes if key in each.dims), None):
        return found
    trace.kept.append(mask)
    flags = lifted(mask) if is_mask(mask) else pointwise(torch.ne, mask, 0)
    if flags.ragged not in ([], [0]) or not flags.ndim:
        raise Unsupported("a mask is ragged after its first dimension")
    valid, count = flags.filled(False).flatten(1).clone(), trace.scope.count
    size = valid.shape[1]
    dim = sparse = Dim.masked(valid if flags.tiled else valid.expand(count, size), flags.tiled)
    places, capacity = trace.arange(size)[None], size if flags.is_exclusive else trace.routes
    if count > 1 and not flags.tiled and 0 < capacity < count * size:
        if not flags.is_exclusive:
            trace.assume(sparse.counts.sum() <= capacity, is_masked=True)
        dim = Dim.dense(sparse.length, size, capacity, least_tile=1)
        places = sparse.slots(dim.iteration[:, None], dim.position) % size
    trace.scope.dims[key] = found = Selection(flags, tuple(flags.data.shape[1:]), sparse, dim, places)
    return found


def _under_mask(x: Batched, axis: int, mask: Any) -> Batched:
    selection, rank = selection_of(mask), mask.ndim
    front = permute(None, x, [*range(axis, axis + rank), *range(axis), *range(axis + rank, x.ndim)])
    if selection.mask.tiled:
        front = retiled(front, 0, selection.mask.tiled)
    if front.ragged != selection.mask.ragged or front.data.shape[1 : rank + 1] != selection.shape:
        raise Unsupported("a mask has other sizes than its tensor")
    flat = front.data.flatten(1, rank)
    if selection.dim is selection.sparse:
        return _placed(Batched(flat, [selection.dim, *front.sizes[rank:]]), 1, axis)
    return _placed(looked_up(Batched(flat), {0: Batched(selection.places, [selection.dim])}), 1, axis)


def without_basic(x: Batched, items: Sequence[Any]) -> tuple[Batched, dict[int, Any]]:
    """After numbers, ranges and new axes; and the tensors that are left, by their axes."""
    axis, left = 0, {}
    for item in items:
        if isinstance(item, Tensor | Batched):
            left[axis] = item
        elif item is None:
            x = unsqueeze(None, x, axis)
        else:
            x = _narrow(x, axis, item) if isinstance(item, slice) else _select(x, axis, item)
        axis += item.ndim if is_mask(item) else not kind_of(item)
    return x, left


def _as_index(item: Any, x: Batched, axis: int, wraps: bool = True) -> Batched:
    return checked(lifted(item), x.sizes[axis], wraps)


@rule("__getitem__")
def getitem(func: Any, source: Any, index: Any) -> Batched:
    x, left = without_basic(lifted(source), items_of(index, source.ndim))
    if not left:
        keeps = isinstance(source, Batched) and all(size == 1 for size in source.sizes if not is_ragged(size))
        view = viewing(source, Batched(x.data, x.sizes), keeps and x.tiled is source.tiled)
        view.coordinate = x.coordinate if x is not source and x.coordinate else view.coordinate
        if view.form is None and not view.ndim and not view.dtype.is_floating_point:
            view.form = element_form(source, index)
        return view
    if any(map(is_mask, left.values())):
        if len(left) > 1:
            raise Unsupported("it indexes with a mask and another tensor")
        result = _under_mask(x, *next(iter(left.items())))
    else:
        found = looked_up(x, {axis: _as_index(item, x, axis) for axis, item in left.items()})
        first = min(left) if max(left) - min(left) + 1 == len(left) else 0
        result = _placed(found, found.ndim - x.ndim + len(left), first)
    return Batched(result.data.clone(), result.sizes)


@rule("index_select")
def index_select(func: Any, x: Any, dim: int, index: Any) -> Batched:
    axis = axis_of(x := lifted(x), dim)
    found = _placed(looked_up(x, {axis: with_rank(_as_index(index, x, axis, wraps=False), 1)}), 1, axis)
    return Batched(found.data, found.sizes)


@rule("embedding")
def embedding(
    func: Any,
    ids: Any,
    table: Any,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: Any = 2,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Batched:
    shapes_gradient = needs_gradient(table) and (padding_idx is not None or scale_grad_by_freq or sparse)
    if func is not torch.nn.functional.embedding or max_norm is not None or shapes_gradient:
        raise Unsupported("it is an embedding with options")
    return looked_up(lifted(table), {0: _as_index(ids, lifted(table), 0, wraps=False)})


@rule("gather")
def gather(func: Any, x: Any, dim: int, index: Any) -> Batched:
    x, index = lifted(x), lifted(index)
    axis = axis_of(x, dim)
    if x.ragged and axis not in x.ragged and len(x.ragged) == 1 and x.tiled:
        places = checked(retiled(index, x.ragged[0], x.tiled), x.sizes[axis], wraps=False)
        return Batched(x.data.gather(axis + 1, places.data.long()), x.sizes)
    every = {at: movedim(None, with_rank(positions(size), x.ndim), -1, at) for at, size in enumerate(index.sizes)}
    return looked_up(x, {at: checked(index if at == axis else each, x.sizes[at], False) for at, each in every.items()})


@rule("narrow")
def narrow(func: Any, x: Any, dim: int, start: Any, length: Any) -> Batched:
    start, length = as_number(start), as_number(length)
    return getitem(None, x, (*[slice(None)] * axis_of(x, dim), slice(start, start + length)))


rule("select")(lambda func, x, dim, index: getitem(None, x, (*[slice(None)] * axis_of(x, dim), index)))


@rule("nonzero argwhere")
def nonzero(func: Any, x: Any, *, as_tuple: bool = False) -> Any:
    selection = selection_of(x)
    columns = tuple(selection.coordinate(at) for at in range(x.ndim))
    if as_tuple or x.ndim == 1:
        return columns if as_tuple else unsqueeze(None, columns[0], 1)
    result = stack(columns, 1)
    result.is_transposed = True
    return result


@rule("where")
def where(func: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs:
        return nonzero(None, args[0], as_tuple=True)
    return pointwise(torch.where, *((args[1], args[0], *args[2:]) if func is Tensor.where else args), **kwargs)


@rule("masked_select")
def masked_select(func: Any, x: Any, mask: Any) -> Batched:
    if x.ndim != mask.ndim or any(a is not b and (is_ragged(a) or a != b) for a, b in _pairs(x, mask)):
        shape = pointwise(torch.logical_and, x, mask).shape
        x, mask = expand(None, x, shape), expand(None, mask, shape)
    return getitem(None, x, mask)


def _pairs(first: Any, second: Any) -> Any:
    return zip(lifted(first).sizes, lifted(second).sizes, strict=True)


def laid_out_as(value: Any, sizes: Sequence[Size]) -> Batched:
    """A value that is assigned to a tensor of these sizes, with its rank and in its tiles."""
    x = lifted(value)
    while x.ndim > len(sizes) and x.sizes[0] == 1:
        x = Batched(x.data[:, 0], x.sizes[1:])
    x = with_rank(x, len(sizes))
    for own, size in zip(x.sizes, sizes, strict=True):
        if is_ragged(own) and not is_ragged(size):
            raise Unsupported("it assigns a ragged tensor to one of a fixed size")
        if is_ragged(size) and own != 1:
            assume_equal(own, size)
    return x
