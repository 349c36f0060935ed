"""A sum over a convolution's result as a smaller convolution: of summed channels, summed inputs or summed taps."""

from collections.abc import Sequence

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.blocking import block_dimension
from kernelwright.compiler.ir.contractions import Convolution, Slide
from kernelwright.compiler.ir.graph import Node, Piece, changed, own_index
from kernelwright.compiler.ir.index import Axis, Expr, Within, dense_strides, expr, ravel

GAIN = 0.75
"""The new product must have at most this share of the multiplications."""


def sum_convolution(node: Convolution, index: Sequence[Expr], axes: set[Axis], kept: Sequence[int]) -> Node | None:
    """`node[index]` summed over `axes`, if each position in it is `start * window + tap` and the sum is over taps."""
    starts = [position.substitute(dict.fromkeys(axes, expr(0))) for position in index]
    taps = [position - start for position, start in zip(index, starts, strict=True)]
    windows = [tap.high + 1 for tap in taps]
    summed = sorted(axes, key=lambda axis: int(axis.name[1:]))
    each_once = ravel([expr(axis) for axis in summed], dense_strides([axis.extent for axis in summed]))
    if any(tap.low for tap in taps) or ravel(taps, dense_strides(windows)) != each_once:
        return None
    if any(start % window != Expr() for start, window in zip(starts, windows, strict=True)):
        return None
    if windows[0] > 1 or windows[1] not in (1, node.shape[1] * (node.groups == 1)):
        return None
    new = _sum_channels(node) if windows[1] > 1 else node
    pools = windows[2:]
    for dim, window in enumerate(windows[2:], 2):
        if window == node.shape[dim] > 1:
            new, pools[dim - 2] = _sum_inputs(new, dim), 1
    is_pointwise = set(new.filter_shape) == {1} and set(new.slides) == {Slide()}
    pooled = new if max(pools) == 1 else _pool_inputs(new, pools) if is_pointwise else _sum_taps(new, pools)
    if pooled is None or pooled.multiplications > GAIN * node.multiplications:
        return None
    bias = pooled.bias and build.mul(pooled.bias, (each_once.high + 1) // windows[1])
    at = [start // window for start, window in zip(starts, windows, strict=True)]
    return build.reindex(changed(pooled, bias=bias), kept, at)


def _resized(shape: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def _sum_channels(node: Convolution) -> Convolution:
    weight = build.reduce("sum", node.b, [int(node.transposed)])
    bias = node.bias and build.reduce("sum", node.bias, [0])
    return changed(node, shape=_resized(node.shape, 1, 1), b=weight, bias=bias)


def _inputs_met(node: Convolution, dim: int, tap: int) -> range:
    slide, inputs, outputs = node.slides[dim - 2], node.a.shape[dim], node.shape[dim]
    stride, shift = slide.stride, tap * slide.dilation - slide.padding
    steps, bound = (inputs, outputs) if node.transposed else (outputs, inputs)
    first, end = max(-(shift // stride), 0), min(-((shift - bound) // stride), steps)
    return range(first, end) if node.transposed else range(first * stride + shift, end * stride + shift, stride)


def _range_sum(x: Node, dim: int, met: range) -> Node:
    """Masked rather than sliced, so that all the ranges share one pass over `x`."""
    place = own_index(x.shape)[dim] - met.start
    terms = build.masked(x, [Within(place, len(met) * met.step), Within(place % met.step, 1)])
    return build.reduce("sum", terms, [dim])


def _sum_inputs(node: Convolution, dim: int) -> Convolution:
    """For each tap, the sum of the inputs that it meets. The taps then become channels."""
    x, taps = node.a, node.b.shape[dim]
    ranges = [_inputs_met(node, dim, tap) for tap in range(taps)]
    sums = {met: _range_sum(x, dim, met) for met in dict.fromkeys(ranges)}
    batch, channels, *rest = _resized(x.shape, dim, 1)
    pieces = [
        Piece(build.reshape(sums[met], (batch, channels, 1, *rest)), (0, 0, tap, *[0] * len(rest)))
        for tap, met in enumerate(ranges)
    ]
    x = build.reshape(build.assemble((batch, channels, taps, *rest), pieces), (batch, channels * taps, *rest))
    inner = int(not node.transposed)
    filters = _resized(_resized(node.b.shape, dim, 1), inner, node.b.shape[inner] * taps)
    index = own_index(filters)
    index[inner], index[dim] = index[inner] // taps, index[inner] % taps
    slides = tuple(Slide() if at == dim else each for at, each in enumerate(node.slides, 2))
    weight = build.reindex(node.b, filters, index)
    return changed(node, shape=_resized(node.shape, dim, 1), a=x, b=weight, slides=slides)


def _pool_inputs(node: Convolution, windows: Sequence[int]) -> Convolution:
    """A pool commutes with a convolution that only mixes channels."""
    rank, counts = len(node.shape), [size // window for size, window in zip(node.shape[2:], windows, strict=True)]
    index = own_index(space := (*node.a.shape[:2], *counts, *windows))
    spots = [at * window + tap for at, window, tap in zip(index[2:rank], windows, index[rank:], strict=True)]
    sums = build.reduce("sum", build.reindex(node.a, space, index[:2] + spots), range(rank, len(space)), window=True)
    return changed(node, shape=(*node.shape[:2], *counts), a=build.reshape(sums, space[:rank]))


def _sum_taps(node: Convolution, windows: Sequence[int]) -> Convolution | None:
    """A pool of neighbouring outputs is one output of a plain convolution, with a longer filter and stride."""
    if node.transposed and any(window % slide.stride for window, slide in zip(windows, node.slides, strict=True)):
        return None
    geometry = zip(node.slides, node.filter_shape, node.shape[2:], windows, strict=True)
    dims = [block_dimension(slide, node.transposed, *rest) for slide, *rest in geometry]
    if any(each.has_holes for each in dims):  # a zero there would pass on a NaN that no output sees
        return None
    filters = (node.shape[1], node.inputs_per_group, *(each.taps for each in dims))
    space = (*filters, *windows)
    output, channel, *rest = own_index(space)
    spots = [each.weight(*pair) for each, *pair in zip(dims, rest[len(dims) :], rest, strict=False)]
    group, column = output // node.outputs_per_group, output % node.outputs_per_group
    channels = (group * node.inputs_per_group + channel, column) if node.transposed else (output, channel)
    conditions = [Within(spot, length) for (spot, _), length in zip(spots, node.filter_shape, strict=True)]
    terms = build.reindex(node.b, space, [*channels, *(spot for spot, _ in spots)])
    terms = build.masked(terms, conditions + [Within(remainder, 1) for _, remainder in spots])
    weight = build.reshape(build.reduce("sum", terms, range(len(filters), len(space)), window=True), filters)
    shape = (*node.shape[:2], *(size // window for size, window in zip(node.shape[2:], windows, strict=True)))
    slides = tuple(Slide(each.step, -each.first, each.gap) for each in dims)
    return changed(node, shape=shape, b=weight, slides=slides, transposed=False)
