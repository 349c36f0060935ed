"""Rules for writes to ordinary tensors: in ranges, under masks and predicates, and from all iterations at once."""

import math
from typing import Any

import torch
from torch import Tensor

from kernelwright.compiler.frontend.capture.ragged.batched import (
    RULES,
    Batched,
    aligned,
    along,
    assume_equal,
    extent,
    is_ragged,
    lifted,
    live,
    needs_gradient,
    positions,
    rule,
    shielded,
)
from kernelwright.compiler.frontend.capture.ragged.context import Unsupported, refuse, spread, storage_of, tracer
from kernelwright.compiler.frontend.capture.ragged.dims import Dim, known_dim
from kernelwright.compiler.frontend.capture.ragged.indexing import (
    bounds,
    by_iteration,
    checked,
    getitem,
    is_indices,
    is_mask,
    is_range,
    items_of,
    laid_out_as,
    selection_of,
)
from kernelwright.compiler.frontend.capture.ragged.numbers import Number, kind_of
from kernelwright.compiler.frontend.capture.ragged.pointwise import cast, pointwise
from kernelwright.compiler.frontend.capture.ragged.shapes import axis_of, movedim, permute

ADDED = "added"


def may_write(target: Tensor, key: Any = None) -> bool:
    """Notes a write. False in a dry run."""
    trace, storage = tracer(), storage_of(target)
    if storage in trace.frozen:
        refuse("it writes to a tensor that a branch may have given another name")
    if loop := trace.scope.loop:
        if any(storage in each.fresh for each in trace.scopes if each.loop):
            refuse("each iteration writes to a tensor of its own")
        if storage in loop.written and (key is None or loop.written[storage] != key):
            refuse("a loop's writes to a tensor must keep their order")
        loop.written[storage] = key
    trace.versions[storage] += 1
    return not (loop and loop.is_dry)


def _typed(value: Any, target: Tensor) -> Batched:
    if kind_of(value) and not isinstance(value, Number):
        return lifted(target.new_full((), value))
    x = lifted(value)
    return Batched(x.data.to(target.dtype), x.sizes)


def _destination(target: Tensor, index: Any) -> tuple[Tensor, dict[int, Any], Any]:
    """A view with a first dimension for the iterations or of size 1, the items that depend on data, and a key."""
    view, axis, left, key = target[None], 0, {}, None
    for item in items_of(index, target.ndim):
        if isinstance(item, Number) and (own := by_iteration(Batched(view), axis, item)) is not None:
            view, key = own, (id(target), axis, item.form, *map(repr, view.shape))
        elif isinstance(item, slice) and item.start is item.stop is item.step is None:
            axis += 1
        elif isinstance(item, Tensor | Batched | Number) or is_range(item):
            left[axis] = item
            axis += item.ndim if is_mask(item) else 1
        else:
            view = view[(*[slice(None)] * (axis + 1), item)]
            axis += not kind_of(item)
    return view, left, key


def _by_gathering(view: Tensor, axis: int, item: Any, value: Batched) -> None:
    """Each place looks for the last iteration that writes it, and takes the value from that."""
    trace, rank = tracer(), item.ndim if is_mask(item) else 1
    view = view.permute(0, *range(axis + 1, axis + rank + 1), *range(1, axis + 1), *range(axis + rank + 1, view.dim()))
    places, size = trace.arange(math.prod(view.shape[1 : rank + 1])), view.shape[1]
    if is_mask(item):
        selection = selection_of(item)
        if selection.mask.ragged or selection.shape != view.shape[1 : rank + 1]:
            raise Unsupported("a mask has other sizes than its tensor")
        dim, hits = selection.dim, selection.sparse.valid
    else:
        start, length = bounds(item, size)
        offsets = places - start.data[:, None]
        hits, dim = (offsets >= 0) & (offsets < length.data[:, None]), known_dim(length) or Dim.dense(length, size)
    hits = hits if trace.scope.active is None else hits & trace.scope.active[:, None]
    rest = list(view.shape[rank + 1 :])
    value = movedim(None, laid_out_as(value, [*rest[:axis], dim, *rest[axis:]]), axis, 0)
    iteration = trace.arange(trace.scope.count)[:, None]
    if view.shape[0] < trace.scope.count:
        iteration = torch.where(hits, iteration, -1).amax(0, keepdim=True)
        hits, iteration = iteration >= 0, iteration.clamp(min=0)
    if is_mask(item) and value.tiled is selection.sparse and view.shape[0] == trace.scope.count:
        new = value.data
    elif not value.tiled and value.sizes[0] == 1:
        new = value.data[iteration * (value.data.shape[0] > 1), 0]
    else:
        position = (
            selection.sparse.position[iteration, places]
            if is_mask(item)
            else places - start.data[iteration * (len(start.data) > 1)]
        )
        new = value.at(iteration, position)
    new = new.expand(view.shape[0], places.shape[0], *rest).reshape(view.shape)
    hits = hits.expand(view.shape[0], -1).reshape(view.shape[: rank + 1])
    view.copy_(torch.where(spread(hits, view.dim()), new, view))


def _as_indices(view: Tensor, left: dict[int, Any], wraps: bool) -> tuple[dict[int, Batched], int]:
    """By axis; and where their dimensions lie in the value."""
    indices: dict[int, Batched] = {}
    for axis, item in left.items():
        size = view.shape[axis + 1]
        if is_mask(item):
            selection = selection_of(item)
            if selection.mask.ragged or selection.shape != view.shape[axis + 1 : axis + 1 + item.ndim]:
                raise Unsupported("a mask has other sizes than its tensor")
            indices |= {axis + at: selection.coordinate(at) for at in range(item.ndim)}
        elif isinstance(item, slice):
            if sum(not isinstance(each, Number) for each in left.values()) > 1:
                raise Unsupported("it writes to a range that depends on data, and at other such places")
            start, length = bounds(item, size)
            found = getitem(None, tracer().arange(size), slice(start, start + length))
            indices[axis] = found
        else:
            indices[axis] = checked(lifted(item), size, wraps)
    numbers = [axis for axis, item in left.items() if isinstance(item, Number)]
    wide = [axis - sum(each < axis for each in numbers) for axis in indices if axis not in numbers]
    return indices, wide[0] if wide and wide[-1] - wide[0] + 1 == len(wide) else 0


def _by_scattering(view: Tensor, left: dict[int, Any], value: Batched, adds: bool, wraps: bool = True) -> None:
    trace, (indices, first) = tracer(), _as_indices(view, left, wraps)
    rest = [at for at in range(view.dim() - 1) if at not in indices]
    view = view.permute(0, *(at + 1 for at in (*indices, *rest)))
    tensors, sizes = aligned(list(indices.values()))
    tail, rank = list(view.shape[len(indices) + 1 :]), len(sizes)
    value = laid_out_as(value, [*tail[:first], *sizes, *tail[first:]])
    order = [*range(first, first + rank), *range(first), *range(first + rank, value.ndim)]
    like = Batched(spread(tensors[0], value.ndim + 1), [*sizes, *[1] * len(tail)])
    (_, data), _ = aligned([like, permute(None, value, order) if order else value])
    tiled = like.tiled
    shape = (tiled.tiles if tiled else trace.scope.count, *map(extent, sizes))
    if view.shape[0] > 1:
        tensors.insert(0, spread(tiled.iteration if tiled else trace.arange(shape[0]), rank + 1))
    else:
        view = view.squeeze(0)
    places = [each.expand(shape).flatten() for each in tensors]
    data, mask = data.expand(*shape, *tail).reshape(-1, *tail), live(sizes)
    mask = None if mask is None else mask.expand(shape).flatten()
    if not adds and trace.scope.loop:
        iteration = spread(tiled.iteration if tiled else trace.arange(shape[0]), rank + 1)
        _assume_apart(view, places, iteration.expand(shape).flatten(), mask)
    if mask is not None and not (adds or tiled or trace.scope.loop) and needs_gradient(view):
        view.copy_(torch.where(mask[0], view.index_put(tuple(places), data), view))
        return
    if mask is not None:
        if adds:
            data = torch.where(spread(mask, data.dim()), data, -0.0 if data.is_floating_point() else 0)
        else:
            places, data = _with_idle_writes(view, places, data, mask)
    if adds and len(places) == 1:
        view.index_add_(0, places[0], data)
    else:
        view.index_put_(tuple(places), data, accumulate=adds)


def _assume_apart(view: Tensor, places: list[Tensor], iteration: Tensor, mask: Tensor | None) -> None:
    """No two iterations write one place, where the later would have to win."""
    size, flat = math.prod(view.shape[: len(places)]), places[0].long()
    for each, count in zip(places[1:], view.shape[1:], strict=False):
        flat = flat * count + each
    flat = flat if mask is None else torch.where(mask, flat, size)
    writers = iteration.new_zeros(size + 1).index_put((flat,), iteration)
    tracer().assume((writers[flat] == iteration) | (flat == size), is_masked=True)


def _with_idle_writes(view: Tensor, places: list[Tensor], data: Tensor, mask: Tensor) -> tuple[list[Tensor], Tensor]:
    """Each write that does not exist repeats the last that does. If there is none, it puts back what is there."""
    own = tracer().arange(mask.shape[0])
    last = torch.where(mask, own, -1).amax(0, keepdim=True)
    places = [torch.where(mask, each, each[last]) for each in places]
    spare = torch.where(spread(last >= 0, data.dim()), data[last], view[tuple(each[last] for each in places)])
    if view.requires_grad:
        tracer().assume(last >= 0, is_masked=True)
    return places, torch.where(spread(mask, data.dim()), data, spare.detach())


@rule("__setitem__")
def setitem(func: Any, target: Any, index: Any, value: Any) -> None:
    if not isinstance(target, Tensor):
        is_rows = isinstance(index, Tensor) and is_indices(index) and index.ndim == 1 and isinstance(value, Batched)
        if is_rows and value.ndim == target.ndim and value.ragged == [0]:  # PyTorch then gets a fixed size
            assume_equal(value.sizes[0], index.shape[0])
        raise Unsupported("it assigns to a part of a ragged tensor")
    (view, left, key), value = _destination(target, index), _typed(value, target)
    items = list(left.values())
    is_own = view.shape[0] == tracer().scope.count
    if not left and not is_own:
        raise Unsupported("each iteration overwrites the last")
    if len(items) > 1 and all(map(is_range, items)):
        tracer().depends_on_data()
    if not may_write(target, key):
        return
    if not left:
        new, active = laid_out_as(value, view.shape[1:]).data, tracer().scope.active
        view.copy_(new if active is None else torch.where(spread(active, view.dim()), new, view))
    elif len(items) == 1 and (is_mask(items[0]) or isinstance(items[0], slice)):
        _by_gathering(view, *next(iter(left.items())), value)
    elif all(map(is_range, items)) and not value.ndim and len(value.data) == view.shape[0] == 1:
        _fill_block(view[0], left, value.data[0])
    else:
        _by_scattering(view, left, value, adds=False)


def _fill_block(view: Tensor, ranges: dict[int, slice], value: Tensor) -> None:
    """With one value, as for a mask of blocks along the diagonal."""
    hits = live([1] * view.dim())
    for axis, item in ranges.items():
        start, length = bounds(item, view.shape[axis])
        offsets = tracer().arange(view.shape[axis]) - start.data[:, None]
        is_inside = along((offsets >= 0) & (offsets < length.data[:, None]), axis, view.dim())
        hits = is_inside if hits is None else hits & is_inside
    assert hits is not None
    view.copy_(torch.where(hits.any(0), value, view))


def add_at(target: Tensor, index: Any, value: Any) -> None:
    """`target[index] += value`, in which a place that an iteration names twice is added to only once."""
    view, left, _ = _destination(target, index)
    if tensors := [each for each in left.values() if is_indices(each)]:
        known = [getattr(each, "coordinate", None) for each in tensors]
        if not (found := next(filter(None, known), None)) or any(each.ndim != 1 for each in tensors):
            refuse("a loop adds at positions that may repeat")
        selection = found[0]
        named = {each[1] for each in known if each and each[0] is selection}
        if others := [at + 1 for at in range(len(selection.shape)) if at not in named]:
            tracer().assume(selection.mask.filled(False).sum(others) <= 1, is_masked=True)
    if not torch.can_cast(pointwise(torch.add, target.new_zeros([1]), value).dtype, target.dtype):
        refuse("it adds fractions to integers")
    value = _typed(value, target)
    if not may_write(target, ADDED):
        return
    if left:
        return _by_scattering(view, left, value, adds=True)
    terms = laid_out_as(value, view.shape[1:])
    data = terms.filled(0).expand(tracer().scope.count, *view.shape[1:])
    view.add_(data if view.shape[0] == data.shape[0] else data.sum(0, keepdim=True))


@rule("index_add_ index_copy_")
def write_rows(func: Any, target: Any, dim: int, index: Any, source: Any, *, alpha: Any = 1) -> Any:
    if isinstance(target, Batched):
        return _on_all_rows(func, target, dim, index, source, alpha=alpha)
    if source.dtype != target.dtype or index.ndim != 1 or source.ndim != target.ndim:
        raise Unsupported("it writes rows of a ragged tensor")
    adds, axis = func.__name__ == "index_add_", axis_of(target, dim)
    if not is_ragged(lifted(source).sizes[axis]) and is_ragged(lifted(index).sizes[0]):
        tracer().assume(index.shape[0].data == source.shape[axis])
    source = lifted(source) if type(alpha) is int and alpha == 1 else pointwise(torch.mul, source, alpha)
    if may_write(target, ADDED if adds else None):
        _by_scattering(target[None], {axis: index}, source, adds, wraps=False)
    return target


@rule("scatter_add_")
def scatter_add(func: Any, target: Any, dim: int, index: Any, src: Any) -> Any:
    if isinstance(target, Batched):
        return _on_all_rows(func, target, dim, index, src)
    if src.dtype != target.dtype or index.ndim != target.ndim:
        raise Unsupported("it writes to a ragged tensor")
    axis, index, left = axis_of(target, dim), lifted(index), {}
    for at, size in enumerate(index.sizes):
        places = positions(size)
        sizes = [places.sizes[0] if each == at else 1 for each in range(index.ndim)]
        left[at] = (
            index if at == axis else Batched(places.data.reshape(places.data.shape[0], *map(extent, sizes)), sizes)
        )
    if may_write(target, ADDED):
        _by_scattering(target[None], left, lifted(src), adds=True, wraps=False)
    return target


def _on_all_rows(func: Any, target: Batched, dim: int, index: Any, *args: Any, **kwargs: Any) -> Batched:
    """A scatter along a ragged dimension that has one tile with no gaps, such as that of `unique`."""
    tiled = target.tiled
    if not tiled or tiled.first is None or target.ragged != [axis_of(target, dim)] or tracer().is_conditional:
        raise Unsupported("it writes to a ragged tensor")
    rows = target.data[0].clone(memory_format=torch.contiguous_format)
    RULES[func.__name__](func, rows, dim, checked(lifted(index), tiled, wraps=False), *args, **kwargs)
    return overwrite(target, Batched(rows[None], target.sizes))


@rule("index_add index_copy scatter_add")
def write_copy(func: Any, target: Any, *args: Any, **kwargs: Any) -> Batched:
    if tracer().scope.loop:
        raise Unsupported("each iteration writes to a tensor of its own")
    copy = target.clone() if isinstance(target, Tensor) else pointwise(torch.clone, target)
    return lifted(RULES[name := f"{func.__name__}_"](getattr(Tensor, name), copy, *args, **kwargs))


@rule("bincount")
def bincount(func: Any, x: Any, weights: Any = None, minlength: Any = 0) -> Batched:
    """Nothing is assumed to lie beyond `minlength`."""
    if (
        weights is not None
        or x.dtype.is_floating_point
        or x.dtype == torch.bool
        or type(minlength) is not int
        or minlength < 2
        or tracer().scope.loop
    ):
        raise Unsupported("nothing bounds the size of its result")
    places = cast(Tensor.long, x)
    tracer().assume(pointwise(torch.lt, places, minlength).filled(True), is_masked=True)
    counts = places.data.new_zeros(minlength)
    return lifted(write_rows(Tensor.index_add_, counts, 0, places, pointwise(torch.ones_like, places)))


@rule("index_put_")
def index_put(func: Any, target: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    if not accumulate:
        setitem(None, target, tuple(indices), values)
    elif not isinstance(target, Tensor):
        raise Unsupported("it writes to a ragged tensor")
    elif may_write(target, ADDED):
        _by_scattering(*_destination(target, tuple(indices))[:2], _typed(values, target), adds=True)
    return target


@rule("masked_scatter_")
def masked_scatter(func: Any, target: Any, mask: Any, source: Any) -> Any:
    if not isinstance(target, Tensor) or not isinstance(mask, Tensor) or mask.shape != target.shape:
        raise Unsupported("it scatters under a mask that is broadcast")
    setitem(None, target, mask, source.flatten())
    return target


def overwrite(target: Any, new: Any) -> Any:
    """The effect of an op that works in place, given its result."""
    if isinstance(target, Tensor):
        setitem(None, target, ..., new)
        return target
    if target.memory.storage is not None:
        refuse("it writes through a view that depends on data")
    if tracer().ignores_gradients and target.data.requires_grad:
        refuse("it writes under no_grad to a ragged tensor that has a gradient")
    scopes = tracer().scopes
    if any(
        each.serial is not None for each in scopes[scopes.index(target.scope) + 1 if target.scope in scopes else 0 :]
    ):
        refuse("a loop whose steps depend on data writes to a ragged tensor")
    (old, data), sizes = aligned([target, lifted(new)])
    if [extent(each) for each in sizes] != list(target.data.shape[1:]) or Batched(old, sizes).tiled is not target.tiled:
        raise Unsupported("a write changes a tensor's layout")
    data = data.to(target.dtype)
    if target.scope is not tracer().scope and (mask := live(sizes)) is not None:
        data = torch.where(mask, shielded(data, sizes), old)
    target.data = Batched(data.expand(-1, *target.data.shape[1:]), sizes).data
    target.memory.writes += 1
    target.version = target.memory.writes
    target.forget()
    target.scores = getattr(new, "scores", None) if data is getattr(new, "data", None) else None
    return target
