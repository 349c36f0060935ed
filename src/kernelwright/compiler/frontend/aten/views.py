"""Views, and the ops that move elements without changing them."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from kernelwright.compiler.frontend.aten.registry import Result, Unsupported, known, lowers, wrap_dims
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.dtypes import compute_type
from kernelwright.compiler.ir.graph import Assemble, Node, Piece, Reindex, dim_axes, own_index
from kernelwright.compiler.ir.index import expr, ravel
from kernelwright.compiler.ir.sizes import is_size, size_hint, varies

lowers("view.default _unsafe_view squeeze unsqueeze alias detach")(lambda out, x, *_: build.reshape(x, out.shape))
lowers("expand")(lambda out, x, *_, **__: build.expand(x, out.shape))
lowers("permute")(lambda out, x, dims: build.permute(x, [dim % len(dims) for dim in dims]))
lowers("t")(lambda out, x: transpose(out, x, 0, -1))


@lowers("transpose")
def transpose(out: Result, x: Node, first: int, second: int) -> Node:
    dims = list(range(len(x.shape)))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return build.permute(x, dims)


def past_assembly(view: Node) -> Node:
    """Read a whole piece, or the background, directly, so that loops that fill a tensor stay linear."""
    while isinstance(view, Reindex) and isinstance(whole := build.uncopied(view.source), Assemble):
        start, shape = [at.low for at in view.index], [at.high - at.low + 1 for at in view.index]
        touched = [piece for piece in whole.pieces if piece.overlaps(start, shape)]
        if not touched and whole.background:
            view = build.reindex(whole.background, view.shape, view.index)
        elif len(whole.pieces) > 1 and [(p.start, p.node.shape) for p in touched] == [(tuple(start), tuple(shape))]:
            view = build.reindex(touched[0].node, view.shape, [at - at.low for at in view.index])
        else:
            break
    return view


def _place(x: Node, dim: int, at: Any) -> int:
    """Counted from the front."""
    known(size_hint(at))
    return at + x.shape[dim] if size_hint(at) < 0 else at


def _start(x: Node, dim: int, start: Any) -> int:
    """Of a slice that is not empty. Where sizes vary, PyTorch's guards keep it on the same side of each end."""
    first = _place(x, dim, start or 0)
    return first if size_hint(first) >= 0 else 0


@lowers("slice.Tensor")
def take_slice(out: Result, x: Node, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Node:
    known(step)
    return build.narrow(x, dim % len(x.shape), _start(x, dim, start), out.shape[dim], step)


@lowers("select.int")
def select(out: Result, x: Node, dim: int, at: Any) -> Node:
    return build.reshape(build.narrow(x, dim % len(x.shape), _place(x, dim, at), 1), out.shape)


@lowers("split_with_sizes unsafe_split_with_sizes")
def split_with_sizes(out: Result, x: Node, sizes: Sequence[int], dim: int = 0) -> list[Node]:
    starts = itertools.accumulate(sizes, initial=0)
    return [build.narrow(x, dim % len(x.shape), start, size) for start, size in zip(starts, sizes, strict=False)]


@lowers("split.Tensor unsafe_split.Tensor")
def split(out: Result, x: Node, size: int, dim: int = 0) -> list[Node]:
    return split_with_sizes(out, x, [min(size, x.shape[dim] - start) for start in range(0, x.shape[dim], size)], dim)


lowers("unbind.int")(lambda out, x, dim=0: [select(out, x, dim, at) for at in range(x.shape[dim])])


@lowers("diagonal")
def diagonal(out: Result, x: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    *others, step = own_index(out.shape)
    chosen = {dim1 % len(x.shape): step + max(-offset, 0), dim2 % len(x.shape): step + max(offset, 0)}
    return build.reindex(x, out.shape, [chosen[dim] if dim in chosen else others.pop(0) for dim in range(len(x.shape))])


@lowers("diagonal_scatter")
def assign_diagonal(out: Result, x: Node, new: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    known(offset)
    if varies(new.shape[-1]):
        raise Unsupported("its diagonal has a dynamic length")
    index, dims = own_index(x.shape), (dim1 % len(x.shape), dim2 % len(x.shape))
    row, column = (index[dim] for dim in dims)
    step = (row if offset >= 0 else column).capped(new.shape[-1] - 1)
    spread = build.reindex(new, x.shape, [*(at for dim, at in enumerate(index) if dim not in dims), step])
    return build.where(build.apply("eq", build.position(x.shape, column - row), offset), build.cast(spread, x.dtype), x)


@lowers("as_strided")
def window(out: Result, x: Node, size: Sequence[int], strides: Sequence[int], offset: Any = None) -> Node:
    """Capture puts a user's as_strided in this form."""
    known(*map(size_hint, strides))
    at = ravel(own_index(out.shape), strides)
    if len(x.shape) != 1 or offset is not None or at.high + 1 != x.numel:
        raise Unsupported("it addresses memory")
    return build.reindex(x, out.shape, [at])


@lowers("unfold")
def unfold(out: Result, x: Node, dim: int, size: int, step: int) -> Node:
    *index, within = own_index(out.shape)
    if index:
        index[dim] = index[dim] * step + within
    return build.reindex(x, out.shape, index)


@lowers("flip")
def flip(out: Result, x: Node, dims: Sequence[int]) -> Node:
    flipped = wrap_dims(dims, len(x.shape)) if dims else []
    index = [x.shape[dim] - 1 - at if dim in flipped else at for dim, at in enumerate(own_index(x.shape))]
    return build.reindex(x, x.shape, index)


@lowers("repeat")
def repeat(out: Result, x: Node, counts: Sequence[int]) -> Node:
    trailing = own_index(out.shape)[len(out.shape) - len(x.shape) :]
    return build.reindex(x, out.shape, [at % size for at, size in zip(trailing, x.shape, strict=True)])


@lowers("cat")
def concatenate(out: Result, parts: Sequence[Node], dim: int = 0) -> Node:
    dim %= len(out.shape)
    starts = itertools.accumulate((part.shape[dim] for part in parts), initial=0)
    pieces = [
        Piece(build.cast(part, out.dtype), tuple(start * (each == dim) for each in range(len(out.shape))))
        for part, start in zip(parts, starts, strict=False)
    ]
    return build.assemble(out.shape, pieces)


@lowers("stack")
def stack(out: Result, parts: Sequence[Node], dim: int = 0) -> Node:
    shape = [1 if each == dim % len(out.shape) else size for each, size in enumerate(out.shape)]
    return concatenate(out, [build.reshape(part, shape) for part in parts], dim)


@lowers("roll")
def roll(out: Result, x: Node, shifts: Sequence[int], dims: Sequence[int] = ()) -> Node:
    known(*shifts)
    x = x if dims else build.reshape(x, [x.numel])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        dim %= len(x.shape)
        size = x.shape[dim]
        if shift := shift % size:
            parts = [build.narrow(x, dim, size - shift, shift), build.narrow(x, dim, 0, size - shift)]
            x = concatenate(Result(x.shape, x.dtype), parts, dim)
    return build.reshape(x, out.shape)


@lowers("constant_pad_nd")
def constant_pad(out: Result, x: Node, amounts: Sequence[int], fill: Any = 0) -> Node:
    known(fill, *amounts)
    amounts = [*amounts, *[0] * (2 * len(x.shape) - len(amounts))]
    before, after = amounts[-2::-2], amounts[::-2]
    if any(size + min(first, 0) + min(last, 0) <= 0 for size, first, last in zip(x.shape, before, after, strict=True)):
        raise Unsupported("it crops the whole input away")
    return build.pad(x, before, after, fill)


@lowers("slice_scatter")
def assign_slice(
    out: Result, x: Node, new: Node, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Node:
    dim %= len(x.shape)
    known(step)
    first, count = _start(x, dim, start), new.shape[dim]
    new = build.cast(new, x.dtype)
    if step != 1:
        span = build.narrow(x, dim, first, (count - 1) * step + 1)
        index = own_index(span.shape)
        on_step = build.apply("eq", build.position(span.shape, index[dim] % step), 0)
        index[dim] //= step
        new = build.copy(build.where(on_step, build.reindex(new, span.shape, index), span), x.dtype)
    piece = Piece(new, tuple(first * (each == dim) for each in range(len(x.shape))))
    x = build.uncopied(x)
    if isinstance(x, Assemble) and x.background and not any(old.overlaps(piece.start, new.shape) for old in x.pieces):
        return build.assemble(x.shape, [*x.pieces, piece], x.background)
    return build.assemble(x.shape, [piece], x)


@lowers("select_scatter")
def assign_selection(out: Result, x: Node, new: Node, dim: int, at: Any) -> Node:
    dim, at = dim % len(x.shape), _place(x, dim, at)
    return assign_slice(out, x, build.reshape(new, (*x.shape[:dim], 1, *x.shape[dim + 1 :])), dim, at, at + 1)


def _triangle(x: Node, offset: Any, upper: bool) -> Node:
    known(size_hint(offset))
    *_, row, column = own_index(x.shape)
    distance = build.position(x.shape, column - row)
    offset = offset if varies(offset) else max(-(2**31), min(offset, 2**31 - 1))
    return build.where(build.apply("le", *((offset, distance) if upper else (distance, offset))), x, 0)


lowers("triu")(lambda out, x, offset=0: _triangle(x, offset, upper=True))
lowers("tril")(lambda out, x, offset=0: _triangle(x, offset, upper=False))


def _filled(out: Result, value: Any) -> Node:
    return build.expand(build.cast(build.cast(value, compute_type(out.dtype)), out.dtype), out.shape)


_BLANK = "zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided"
lowers(_BLANK)(lambda out, *_, **__: build.full(out.shape, 0, out.dtype))
lowers("ones ones_like new_ones")(lambda out, *_, **__: build.full(out.shape, 1, out.dtype))
lowers("scalar_tensor full full_like new_full fill")(lambda out, *args, **_: _filled(out, args[-1]))


@lowers("arange")
def arange(out: Result, *bounds: Any, **options: Any) -> Node:
    known(*map(size_hint, bounds))
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    count = expr(dim_axes(out.shape)[0])
    if is_size(start) and is_size(step):
        return build.cast(build.position(out.shape, count * step + start), out.dtype)
    if not out.dtype.is_floating_point and (start % 1 or step % 1):
        raise Unsupported("a CPU and a GPU round its fractional steps differently")
    exact = build.cast(build.position(out.shape, count), torch.float64)
    return build.cast(build.add(build.mul(exact, step), start), out.dtype)


@lowers("eye")
def eye(out: Result, *_: Any, **__: Any) -> Node:
    row, column = own_index(out.shape)
    return build.cast(build.apply("eq", build.position(out.shape, column - row), 0), out.dtype)
