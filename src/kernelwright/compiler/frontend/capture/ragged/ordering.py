"""Rules for sorts and selections along a ragged dimension, and for the distinct values of a tensor."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from kernelwright.compiler.frontend.capture.ragged.batched import Batched, lifted, positions, rule
from kernelwright.compiler.frontend.capture.ragged.context import Unsupported, tracer
from kernelwright.compiler.frontend.capture.ragged.dims import Dim
from kernelwright.compiler.frontend.capture.ragged.indexing import getitem, index_select, narrow, selection_of
from kernelwright.compiler.frontend.capture.ragged.numbers import Number, Symbolic
from kernelwright.compiler.frontend.capture.ragged.pointwise import pointwise
from kernelwright.compiler.frontend.capture.ragged.shapes import axis_of, flatten


def _sorted(x: Batched, axis: int, descending: bool) -> tuple[Batched, Batched]:
    """Along a ragged dimension, all rows are sorted by value, and then by their iteration."""
    if axis not in x.ragged:
        values, places = x.data.sort(dim=axis + 1, descending=descending, stable=True)
        return Batched(values, x.sizes), Batched(places, x.sizes)
    if not (dim := x.tiled) or x.ragged != [axis] or not tracer().is_conditional:  # else PyTorch sorts fewer rows
        raise Unsupported("it sorts along a ragged dimension")
    rows, owners = x.rows(), torch.where(dim.valid, dim.iteration[:, None], len(dim.counts)).flatten().int()
    order = rows.detach().argsort(dim=0, descending=descending, stable=True)
    order = order.gather(0, owners[order].argsort(dim=0, stable=True))
    position = dim.position.expand(dim.tiles, dim.rows).long()
    order = order.index_select(0, (dim.by_tile(dim.before)[:, None] + position).clamp(0, len(rows) - 1).flatten())
    values, places = (
        each.unflatten(0, (dim.tiles, dim.rows)).movedim(1, axis + 1)
        for each in (rows.gather(0, order), position.flatten()[order])
    )
    return Batched(values, x.sizes), Batched(places, x.sizes)


@rule("sort argsort")
def sort(func: Any, x: Batched, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Any:
    pair: Any = _sorted(x, axis_of(x, dim), descending)
    return pair[1] if func.__name__ == "argsort" else torch.return_types.sort(pair)


@rule("topk")
def topk(func: Any, x: Any, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    axis = axis_of(x := lifted(x), dim)
    if axis not in x.ragged and not isinstance(k, Symbolic):
        pair: Any = [Batched(each, x.sizes) for each in x.data.topk(k, axis + 1, largest, sorted)]
    else:
        tracer().assume(Number.of(k).data >= 0)
        pair = [narrow(None, each, axis, 0, k) for each in _sorted(x, axis, largest)]
    return torch.return_types.topk(pair)


@rule("median")
def median(func: Any, x: Batched, *args: Any, **kwargs: Any) -> Batched:
    if args or kwargs or not x.ragged:
        raise Unsupported("it is a median along a dimension")
    values = _sorted(flatten(None, x), 0, False)[0]
    tracer().assume((count := values.shape[0]).data > 0)
    middle, last = (getitem(None, values, at) for at in ((count - 1) // 2, count - 1))
    return pointwise(torch.where, pointwise(torch.isnan, last), last, middle)


@rule("flip")
def flip(func: Any, x: Batched, *given: Any, dims: Any = None) -> Batched:
    for axis in (axis_of(x, each) for each in dims or (given[0] if isinstance(given[0], tuple | list) else given)):
        if axis in x.ragged:
            x = index_select(None, x, axis, pointwise(torch.sub, x.shape[axis] - 1, positions(x.sizes[axis])))
        else:
            x = Batched(x.data.flip(axis + 1), x.sizes)
    return x


@rule("unique")
def unique(
    func: Any, x: Any, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False, dim: Any = None
) -> Any:
    flat = _elements(x, dim)
    if x.dtype in (torch.int32, torch.int64) and not return_inverse:
        with contextlib.suppress(Unsupported):
            found = _places_that_occur(flat)
            return found if return_counts else found[0]
    ordered, order = flat.sort(stable=True)
    values, runs, counts = _runs(ordered)
    return _asked(
        values, return_inverse and lifted(runs.scatter(0, order, runs).view(x.shape)), return_counts and counts
    )


@rule("unique_consecutive")
def unique_consecutive(
    func: Any, x: Any, return_inverse: bool = False, return_counts: bool = False, dim: Any = None
) -> Any:
    values, runs, counts = _runs(_elements(x, dim))
    return _asked(values, return_inverse and lifted(runs.view(x.shape)), return_counts and counts)


def _elements(x: Any, dim: Any) -> Tensor:
    is_plain = isinstance(x, Tensor) and not (x.requires_grad or x.is_complex() or x.dtype == torch.bool)
    if not is_plain or dim is not None or tracer().is_conditional or not x.dim() or not math.prod(x.shape):
        raise Unsupported("it asks for distinct rows, or for distinct values under a condition")
    return x.flatten()


def _asked(*results: Any) -> Any:
    wanted = tuple(each for each in results if each is not False)
    return wanted if wanted[1:] else wanted[0]


def _places_that_occur(indices: Tensor) -> tuple[Batched, Batched]:
    """Of as many as the tensor that they index has; and how often each does."""
    trace, flat = tracer(), indices.long()
    number, limit = trace.next_limit()
    trace.assume(((flat >= 0) & (flat < limit)).all())
    counts = flat.new_zeros(limit).index_add(0, flat.clamp(0, limit - 1), torch.ones_like(flat))
    places, trace.routes = selection_of(counts).coordinate(0), flat.numel()
    values = Batched(places.data.to(indices.dtype), places.sizes)
    values.coordinate, values.origin = places.coordinate, (number, 1)
    return values, Batched(counts[None], places.sizes)


def _runs(flat: Tensor) -> tuple[Batched, Tensor, Batched]:
    """Of equal neighbours: the value of each run, the run of each element, and the length of each run."""
    own = tracer().arange(flat.shape[0])
    runs = ((flat != flat.roll(1)) & (own > 0)).cumsum(0)
    starts, ends = (torch.searchsorted(runs, own, right=right) for right in (False, True))
    dim = Dim.dense(Number(runs[-1:] + 1), flat.shape[0])
    return Batched(flat[starts.clamp(max=flat.shape[0] - 1)][None], [dim]), runs, Batched((ends - starts)[None], [dim])
