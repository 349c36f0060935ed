"""Sliding windows: pools and their gradients, and patches that are laid out or added up."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kernelwright.compiler.frontend.aten.registry import Result, Unsupported, lowers
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.dtypes import Number, extreme
from kernelwright.compiler.ir.graph import Node, Shape, own_index
from kernelwright.compiler.ir.index import Expr, dense_strides, ravel
from kernelwright.compiler.ir.sizes import varies

LEAST_OVERLAP = 5


@dataclass(frozen=True)
class Window:
    """A window that slides over the trailing dimensions to give an output of shape `out`."""

    out: Shape
    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    @staticmethod
    def over(out: Shape, rank: int, size: Any, stride: Any, padding: Any, dilation: Any = 1) -> "Window":
        def each(setting: Any) -> Shape:
            listed = tuple(setting) if isinstance(setting, Sequence) else (setting,)
            return listed * (rank // len(listed))

        return Window(out, each(size), each(stride or size), each(padding), each(dilation))

    @property
    def shape(self) -> Shape:
        return self.out + self.size

    @property
    def dims(self) -> range:
        return range(len(self.out), len(self.shape))

    def positions(self) -> list[Expr]:
        """Where each tap falls in the padded input."""
        index, rank = own_index(self.shape), len(self.size)
        slides = zip(index[-2 * rank : -rank], self.stride, index[-rank:], self.dilation, strict=True)
        return index[: -2 * rank] + [at * stride + tap * dilation for at, stride, tap, dilation in slides]

    def taps(self, x: Node, fill: Number) -> Node:
        index = self.positions()
        before = [0] * (len(x.shape) - len(self.size)) + list(self.padding)
        after = [max(at.high + 1 - first - size, 0) for at, first, size in zip(index, before, x.shape, strict=True)]
        return build.reindex(build.pad(x, before, after, fill), self.shape, index)

    def pooled(self, kind: str, x: Node, fill: Number) -> Node:
        """Windows that overlap much are reduced along one dimension at a time."""
        rank = len(self.size)
        if rank == 1 or any(size < LEAST_OVERLAP * step for size, step in zip(self.size, self.stride, strict=True)):
            return self.reduce(kind, self.taps(x, fill))
        for dim in range(rank):
            settings = ((self.size, 1), (self.stride, 1), (self.padding, 0), (self.dilation, 1))
            alone = (tuple(each[at] if at == dim else plain for at in range(rank)) for each, plain in settings)
            done = len(x.shape) - rank + dim + 1
            line = Window((*self.out[:done], *x.shape[done:]), *alone)
            x = line.reduce(kind, line.taps(x, fill))
        return x

    def reduce(self, kind: str, taps: Node, positions: Node | None = None) -> Node:
        return build.reshape(build.reduce(kind, taps, self.dims, positions, window=True), self.out)


def max_pool(x: Node, window: Window) -> tuple[Node, Node]:
    rank = len(window.size)
    taps = window.taps(x, extreme(x.dtype, largest=False))
    spatial = [at - padding for at, padding in zip(window.positions()[-rank:], window.padding, strict=True)]
    positions = build.position(window.shape, ravel(spatial, dense_strides(x.shape[-rank:])))
    inside = []
    for at, size in zip(spatial, x.shape[-rank:], strict=True):
        if at.low < 0 or at.high >= size:
            place = build.position(window.shape, at)
            inside.append(build.apply("and", build.less(-1, place), build.less(place, size)))
    return window.pooled("max", x, extreme(x.dtype, largest=False)), _winners(window, taps, positions, inside)


def _winners(window: Window, taps: Node, positions: Node, inside: Sequence[Node] = ()) -> Node:
    """PyTorch reports the first of equal values but the last NaN, and never a padded position."""
    wins = build.apply("eq", taps, build.reduce("max", taps, window.dims, window=True))
    for each in inside:
        wins = build.apply("and", wins, each)
    first = window.reduce("min", build.where(wins, positions, extreme(positions.dtype, largest=True)))
    last_nan = window.reduce("max", build.where(build.apply("ne", taps, taps), positions, -1))
    return build.where(build.less(last_nan, 0), first, last_nan)


def _max_pool(rank: int) -> Callable[..., tuple[Node, Node]]:
    def lower(out: Result, x: Node, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, *_: Any) -> Any:
        return max_pool(x, Window.over(out.shape, rank, size, stride, padding, dilation))

    return lower


def _counted_taps(x: Node, window: Window, include_padding: bool) -> build.Operand:
    """How many taps each average divides by."""
    rank, count, varying = len(window.size), 1, []
    geometry = (own_index(window.out)[-rank:], x.shape[-rank:], window.size, window.stride, window.padding)
    for at, length, size, stride, padding in zip(*geometry, strict=True):
        start, margin = at * stride - padding, padding * include_padding
        covered = (start + size).capped(length + margin) + (0 - start).capped(margin)
        if start.low >= -margin and start.high + size <= length + margin:
            count *= size
        else:
            varying.append(build.cast(build.position(window.out, covered), build.widen(x).dtype))
    total: build.Operand = count
    for factor in varying:
        total = build.mul(factor, total)
    return total


def _average_pool(rank: int) -> Callable[..., Node]:
    def lower(
        out: Result,
        x: Node,
        size: Any,
        stride: Any = (),
        padding: Any = 0,
        ceil_mode: bool = False,
        include_padding: bool = True,
        divisor: int | None = None,
    ) -> Node:
        if not x.dtype.is_floating_point:
            raise Unsupported("it averages integers")
        window = Window.over(out.shape, rank, size, stride, padding)
        return build.div(window.pooled("sum", x, 0), divisor or _counted_taps(x, window, include_padding))

    return lower


def _adaptive_window(out: Result, x: Node, rank: int) -> Window | None:
    """None if the windows differ in size."""
    pairs = list(zip(x.shape[-rank:], out.shape[-rank:], strict=True))
    if any(length % count for length, count in pairs):
        return None
    return Window.over(out.shape, rank, [length // count for length, count in pairs], (), 0)


def _uneven_windows(out: Result, x: Node, rank: int) -> tuple[Window, list[Expr], list[Expr]]:
    """One as large as any, whose spare taps repeat the last. Also where the taps fall, and each window's lengths."""
    pairs = list(zip(x.shape[-rank:], out.shape[-rank:], strict=True))
    if varies(*itertools.chain(*pairs)):
        raise Unsupported("its windows differ in size, which is dynamic")
    most = [
        max(-(-(at + 1) * length // count) - at * length // count for at in range(count)) for length, count in pairs
    ]
    window = Window.over(out.shape, rank, most, (), 0)
    index, places, lengths = own_index(window.shape), [], []
    for (length, count), at, tap in zip(pairs, index[-2 * rank : -rank], index[-rank:], strict=True):
        start, last = at * length // count, ((at + 1) * length - 1) // count
        places.append(last + (start + tap - last).capped(0))
        lengths.append(last + 1 - start)
    return window, [*index[: -2 * rank], *places], lengths


@lowers("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def adaptive_average_pool(out: Result, x: Node, counts: Sequence[int]) -> Node:
    if window := _adaptive_window(out, x, len(counts)):
        return build.div(window.reduce("sum", window.taps(x, 0)), math.prod(window.size))
    window, places, lengths = _uneven_windows(out, x, len(counts))
    taps, count = build.reindex(x, window.shape, places), build.full((), 1, torch.int32)
    for tap, length in zip(own_index(window.shape)[-len(counts) :], lengths, strict=True):
        taps = build.where(build.less(build.position(window.shape, tap - length), 0), taps, 0)
        count = build.mul(count, build.position(out.shape, length))
    return build.div(window.reduce("sum", taps), build.cast(count, taps.dtype))


@lowers("adaptive_max_pool2d adaptive_max_pool3d")
def adaptive_max_pool(out: Result, x: Node, counts: Sequence[int]) -> tuple[Node, Node]:
    rank = len(counts)
    if window := _adaptive_window(out, x, rank):
        return max_pool(x, window)
    window, places, _ = _uneven_windows(out, x, rank)
    taps = build.reindex(x, window.shape, places)
    positions = build.position(window.shape, ravel(places[-rank:], dense_strides(x.shape[-rank:])))
    return window.reduce("max", taps), _winners(window, taps, positions)


def _patches(image: Shape, size: Any, dilation: Any, padding: Any, stride: Any) -> Window:
    window = Window.over((), 2, size, stride, padding, dilation)
    settings = zip(image[-2:], window.size, window.stride, window.padding, window.dilation, strict=True)
    counts = [(length + 2 * pad - gap * (taps - 1) - 1) // step + 1 for length, taps, step, pad, gap in settings]
    return replace(window, out=(*image[:-2], *counts))


@lowers("im2col")
def unfold_patches(out: Result, x: Node, *settings: Any) -> Node:
    taps, lead = _patches(x.shape, *settings).taps(x, 0), len(x.shape) - 2
    return build.permute(taps, [*range(lead), lead + 2, lead + 3, lead, lead + 1])


@lowers("col2im")
def fold_patches(out: Result, x: Node, _: Any, *settings: Any) -> Node:
    window = _patches(out.shape, *settings)
    if not x.dtype.is_floating_point or any(min(pair) > 1 for pair in zip(window.stride, window.dilation, strict=True)):
        raise Unsupported("its patches are not floats, or are both strided and dilated")
    x = build.reshape(x, (*out.shape[:-2], *window.size, *window.out[-2:]))
    shape = (*out.shape, *(-(-taps // step) for taps, step in zip(window.size, window.stride, strict=True)))
    *lead, row, column, rows_back, columns_back = own_index(shape)
    taps, patches = [], []
    for dim, (at, back) in enumerate([(row, rows_back), (column, columns_back)]):
        at, step = at + window.padding[dim], window.stride[dim]
        taps.append(at % step + back * step)
        patches.append(at // step - back * window.dilation[dim])
    return _gathered(_read_padded(x, shape, [*lead, *taps, *patches], 0), out.shape)


def _covering(window: Window, image: Shape, x: Node, fill: Number) -> tuple[Node, list[Expr]]:
    """For each element of the image, `x` at the windows that may cover it; and how far into each of those it lies."""
    rank = len(window.size)
    settings = zip(window.size, window.stride, window.dilation, strict=True)
    shape = (*image, *(-(-((taps - 1) * gap + 1) // step) for taps, step, gap in settings))
    index = own_index(shape)
    places = [at + padding for at, padding in zip(index[-2 * rank : -rank], window.padding, strict=True)]
    steps = list(zip(places, window.stride, index[-rank:], strict=True))
    windows = [*index[: -2 * rank], *(at // step - back for at, step, back in steps)]
    return _read_padded(x, shape, windows, fill), [at % step + back * step for at, step, back in steps]


def _read_padded(x: Node, shape: Shape, index: Sequence[Expr], fill: Number) -> Node:
    before = [max(-at.low, 0) for at in index]
    after = [max(at.high + 1 - size, 0) for at, size in zip(index, x.shape, strict=True)]
    return build.reindex(build.pad(x, before, after, fill), shape, list(map(operator.add, index, before)))


def _gathered(shares: Node, image: Shape) -> Node:
    """Each element adds up its own shares, so that nothing is scattered."""
    return build.reduce("sum", shares, range(len(image), len(shares.shape)), window=True)


def _max_pool_gradient(rank: int) -> Callable[..., Node]:
    def lower(out: Result, gradient: Node, _: Node, *settings: Any) -> Node:
        window, winners = Window.over(gradient.shape, rank, *settings[:4]), settings[-1]
        shares, chosen = (_covering(window, out.shape, each, 0)[0] for each in (gradient, winners))
        own = ravel(own_index(shares.shape)[-2 * rank : -rank], dense_strides(out.shape[-rank:]))
        has_won = build.apply("eq", chosen, build.cast(build.position(shares.shape, own), chosen.dtype))
        return _gathered(build.where(has_won, shares, 0), out.shape)

    return lower


def _average_pool_gradient(rank: int) -> Callable[..., Node]:
    def lower(out: Result, gradient: Node, x: Node, *settings: Any) -> Node:
        window, (include_padding, divisor) = Window.over(gradient.shape, rank, *settings[:3]), settings[-2:]
        averaged = build.div(build.widen(gradient), divisor or _counted_taps(x, window, include_padding))
        shares, taps = _covering(window, out.shape, averaged, 0)
        for tap, size in zip(taps, window.size, strict=True):
            if tap.high >= size:
                shares = build.where(build.less(build.position(shares.shape, tap), size), shares, 0)
        return _gathered(shares, out.shape)

    return lower


for _rank in (2, 3):
    lowers(f"max_pool{_rank}d_with_indices")(_max_pool(_rank))
    lowers(f"avg_pool{_rank}d")(_average_pool(_rank))
    lowers(f"max_pool{_rank}d_with_indices_backward")(_max_pool_gradient(_rank))
    lowers(f"avg_pool{_rank}d_backward")(_average_pool_gradient(_rank))
