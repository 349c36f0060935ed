"""Rules for views, and for joining and cutting along fixed dimensions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelwright.compiler.frontend.capture.ragged.batched import (
    Batched,
    Memory,
    Size,
    aligned,
    assume_equal,
    dim_of,
    extent,
    is_ragged,
    lifted,
    rule,
    with_rank,
)
from kernelwright.compiler.frontend.capture.ragged.context import Unsupported, storage_of, tracer
from kernelwright.compiler.frontend.capture.ragged.dims import Dim, Padded
from kernelwright.compiler.frontend.capture.ragged.pointwise import pointwise, sizes_from


def viewing(source: Any, view: Batched, keeps_elements: bool = True) -> Batched:
    if isinstance(source, Tensor):
        view.memory = Memory(storage_of(source))
        view.version = view.memory.version
        return view
    view.memory, view.version, view.is_zero_padded = source.memory, source.version, source.is_zero_padded
    if keeps_elements:
        view.form, view.coordinate = source.form, source.coordinate
        view.origin, view.is_exclusive = source.origin, source.is_exclusive
    return view


def axis_of(x: Any, dim: Any, rank: int | None = None) -> int:
    rank = x.ndim if rank is None else rank
    if type(dim) is not int or not -rank <= dim < rank:
        raise Unsupported("a dimension is out of range")
    return dim % rank


def fixed_axis(x: Batched, dim: Any) -> int:
    if is_ragged(x.sizes[axis := axis_of(x, dim)]):
        raise Unsupported("it works along a ragged dimension")
    return axis


def replaced(sizes: Sequence[Size], axis: int, *new: Size) -> list[Size]:
    return [*sizes[:axis], *new, *sizes[axis + 1 :]]


rule("dim ndimension")(lambda func, x: x.ndim)
rule("is_floating_point is_complex element_size")(lambda func, x: func(x.data))
rule("size")(lambda func, x, dim=None: x.shape if dim is None else x.shape[dim])


@rule("numel nelement")
def numel(func: Any, x: Batched) -> Any:
    return math.prod(x.shape)


@rule("permute")
def permute(func: Any, x: Batched, *order: Any, dims: Any = None) -> Batched:
    axes = [axis_of(x, each) for each in dims or (order[0] if isinstance(order[0], tuple | list) else order)]
    return viewing(x, Batched(x.data.permute(0, *(at + 1 for at in axes)), [x.sizes[at] for at in axes]))


@rule("transpose swapaxes t")
def transpose(func: Any, x: Batched, dim0: int = 0, dim1: int = -1) -> Batched:
    order, first, second = list(range(x.ndim)), axis_of(x, dim0), axis_of(x, dim1)
    order[first], order[second] = second, first
    return permute(None, x, order)


@rule("movedim")
def movedim(func: Any, x: Batched, source: int, destination: int) -> Batched:
    order = list(range(x.ndim))
    order.insert(axis_of(x, destination), order.pop(axis_of(x, source)))
    return permute(None, x, order)


@rule("unsqueeze")
def unsqueeze(func: Any, x: Batched, dim: int) -> Batched:
    axis = axis_of(x, dim, x.ndim + 1)
    return viewing(x, Batched(x.data.unsqueeze(axis + 1), [*x.sizes[:axis], 1, *x.sizes[axis:]]))


@rule("squeeze")
def squeeze(func: Any, x: Batched, dim: Any = None) -> Batched:
    axes = range(x.ndim) if dim is None or not x.ndim else [axis_of(x, dim)]
    for at in set(axes).intersection(x.ragged):
        tracer().assume(dim_of(x.sizes[at]).length.data != 1)
    gone = [at for at in axes if at not in x.ragged and x.sizes[at] == 1]
    sizes = [size for at, size in enumerate(x.sizes) if at not in gone]
    return viewing(x, Batched(x.data.squeeze([at + 1 for at in gone]) if gone else x.data, sizes))


def _volume(sizes: Sequence[Any]) -> Any:
    return math.prod(size for size in sizes if not is_ragged(size))


@rule("view reshape")
def reshape(func: Any, x: Any, *shape: Any) -> Batched:
    """A ragged dimension stays where it is, though fixed ones that follow may join it."""
    source, wanted = lifted(x), sizes_from(shape)
    if any(isinstance(each, torch.dtype) for each in wanted) or len(source.ragged) > 1:
        raise Unsupported("it reshapes two ragged dimensions")
    places = [at for at, size in enumerate(wanted) if is_ragged(size) or (source.ragged and size == -1)]
    if not source.ragged and not places:
        return viewing(x, Batched(source.data.reshape(source.data.shape[0], *map(extent, wanted))))
    named = [at for at in places if is_ragged(wanted[at])]
    if not (dim := source.tiled) or len(named or places) != 1:
        raise Unsupported("it gives a ragged dimension a fixed size, or the reverse")
    at, axis = (named or places)[0], source.ragged[0]
    if named and (free := [each for each in places if each != at]):
        tracer().assume(dim.length.data > 0)  # else PyTorch cannot tell the size
        wanted[free[0]] = _volume(source.sizes) // -_volume(wanted)
    after, rest = _volume(source.sizes[axis + 1 :]), _volume(wanted[at + 1 :])
    if _volume(source.sizes[:axis]) != _volume(wanted[:at]) or after % rest:
        raise Unsupported("it cuts up a ragged dimension")
    joined = dim if after == rest else dim.scaled(after // rest)
    if named:
        assume_equal(wanted[at], joined)
    wanted[at] = joined
    return viewing(x, Batched(source.data.reshape(dim.tiles, *map(extent, wanted)), wanted), joined is dim)


rule("view_as reshape_as")(lambda func, x, other: reshape(func, x, tuple(other.shape)))


@rule("flatten")
def flatten(func: Any, x: Batched, start_dim: int = 0, end_dim: int = -1) -> Batched:
    if not x.ndim:
        return unsqueeze(None, x, 0)
    first, last = axis_of(x, start_dim), axis_of(x, end_dim)
    joined = -1 if any(first <= at <= last for at in x.ragged) else _volume(x.sizes[first : last + 1])
    return reshape(None, x, (*x.shape[:first], joined, *x.shape[last + 1 :]))


@rule("unflatten")
def unflatten(func: Any, x: Batched, dim: int, sizes: Sequence[int]) -> Batched:
    axis = fixed_axis(x, dim)
    return viewing(x, Batched(x.data.unflatten(axis + 1, sizes), replaced(x.sizes, axis, *sizes)))


@rule("expand broadcast_to")
def expand(func: Any, x: Any, *shape: Any) -> Batched:
    wanted = sizes_from(shape)
    source = with_rank(lifted(x), len(wanted))
    sizes = [
        own if not is_ragged(size) and size == -1 else size for size, own in zip(wanted, source.sizes, strict=True)
    ]
    for at in source.ragged:
        assume_equal(source.sizes[at], sizes[at])
        sizes[at] = source.sizes[at]
    tiled = source.tiled or next((size for size in sizes if isinstance(size, Dim)), None)
    new = [at for at, size in enumerate(sizes) if is_ragged(size) and at not in source.ragged]
    if any(source.sizes[at] != 1 for at in new):
        raise Unsupported("it gives a fixed dimension a ragged size")
    for at in new[not source.ragged :]:
        sizes[at] = Padded(dim_of(sizes[at]))
    data = tiled.by_tile(source.data) if tiled and not source.ragged else source.data
    return viewing(x, Batched(data.expand(-1, *map(extent, sizes)), sizes), False)


rule("expand_as")(lambda func, x, other: expand(func, x, tuple(other.shape)))


@rule("repeat")
def repeat(func: Any, x: Batched, *counts: Any) -> Batched:
    times = sizes_from(counts)
    x = with_rank(lifted(x), len(times))
    if any(map(is_ragged, times)) or any(times[at] != 1 for at in x.ragged):
        raise Unsupported("it repeats a ragged dimension")
    return Batched(x.data.repeat(1, *map(extent, times)), x.sizes)


def repeat_evenly(x: Batched, repeats: int, dim: int) -> Batched:
    axis = fixed_axis(x, dim)
    if x.sizes[axis] == 1:  # a product sees that it is the same throughout
        return Batched(x.data.clone().expand(-1, *map(extent, replaced(x.sizes, axis, repeats))), x.sizes)
    return Batched(x.data.repeat_interleave(repeats, axis + 1), x.sizes)


def split_evenly(func: Any, x: Batched, sections: Any, dim: int = 0) -> tuple[Batched, ...]:
    parts = func(x.data, sections, fixed_axis(x, dim) + 1)
    return tuple(viewing(x, Batched(each, x.sizes), False) for each in parts)


rule("chunk")(lambda func, x, chunks, dim=0: split_evenly(func, x, chunks, dim))


@rule("unbind")
def unbind(func: Any, x: Batched, dim: int = 0) -> tuple[Batched, ...]:
    axis = fixed_axis(x, dim)
    return tuple(viewing(x, Batched(each, replaced(x.sizes, axis)), False) for each in x.data.unbind(axis + 1))


def join(parts: Sequence[Any], dim: int) -> Batched:
    """`cat` along a fixed dimension."""
    values = [lifted(each) for each in parts]
    axis = max(fixed_axis(each, dim) for each in values)
    tensors, sizes = aligned(values)
    for each in values:
        for at in (at for at, size in enumerate(sizes) if is_ragged(size) and at not in each.ragged):
            assume_equal(each.sizes[at], sizes[at])
    first = next((size.tiles for size in sizes if isinstance(size, Dim)), max(each.shape[0] for each in tensors))
    shape = [extent(size) if is_ragged(size) else -1 for size in sizes]
    return Batched(torch.cat([each.expand(first, *shape) for each in tensors], axis + 1), sizes)


def stack(parts: Sequence[Any], dim: int) -> Batched:
    return join([unsqueeze(None, lifted(each), dim) for each in parts], dim)


@rule("roll")
def roll(func: Any, x: Batched, shifts: Any, dims: Any = None) -> Batched:
    if type(shifts) is not int:
        raise Unsupported("it rolls several dimensions, or by a number from data")
    return Batched(x.data.roll(shifts, fixed_axis(x, dims) + 1), x.sizes)


@rule("clone")
def clone(func: Any, x: Batched, **options: Any) -> Batched:
    return pointwise(torch.clone, x)
