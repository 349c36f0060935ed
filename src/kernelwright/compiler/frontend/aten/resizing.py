"""Interpolation, one dimension at a time. Positions are exact fractions, so addresses need no table."""

import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import reduce

import numpy

from kernelwright.compiler.frontend.aten.registry import Result, Unsupported, known, lowers
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.build import add, mul, sub
from kernelwright.compiler.ir.graph import Node, own_index
from kernelwright.compiler.ir.index import Expr
from kernelwright.compiler.ir.sizes import size_hint, varies

MAX_DENOMINATOR = 1000
CUBIC = -0.75
"""The parameter of PyTorch's cubic convolution."""


def _steps(out: Result, x: Node, factors: Sequence[float] | None) -> Iterator[tuple[int, int, Fraction]]:
    """From the last dimension: each one that changes, its new size, and how far an output is from the next."""
    known(*(factors or ()))
    for dim in reversed(range(2, len(x.shape))):
        old, new = x.shape[dim], out.shape[dim]
        factor = Fraction(factors[dim - 2]).limit_denominator(MAX_DENOMINATOR) if factors else None
        if varies(old, new) and not (factor and factor.denominator == 1):
            raise Unsupported("it resizes a dynamic size by other than a whole factor")
        is_special = size_hint(new) in (
            size_hint(old),
            2 * size_hint(old),
        )  # some of PyTorch's kernels then ignore the factor
        if factors and factor and (float(factor) != factors[dim - 2] or (is_special and factor not in (1, 2))):
            raise Unsupported("its scale factor is no simple fraction")
        if (step := 1 / factor if factor else Fraction(old, new)) != 1:
            yield dim, new, step


def _resized(x: Node, dim: int, size: int) -> tuple[int, ...]:
    return (*x.shape[:dim], size, *x.shape[dim + 1 :])


def _from_zero(at: Expr) -> Expr:
    return 0 - (0 - at).capped(0)


def _taken(x: Node, dim: int, shape: Sequence[int], at: Expr) -> Node:
    """Positions past either edge take the edge's value."""
    index = own_index(shape)
    index[dim] = _from_zero(at).capped(x.shape[dim] - 1)
    return build.reindex(x, shape, index)


def _nearest(halves: int) -> Callable[..., Node]:
    def lower(out: Result, x: Node, size: object, factors: Sequence[float] | None) -> Node:
        for dim, new, step in list(_steps(out, x, factors)):
            places, above, below = numpy.arange(size_hint(new)), step.numerator, 2 * step.denominator
            theirs = (places + halves / 2).astype("float32") * numpy.float32(step)
            if (theirs.astype(int) != (2 * places + halves) * above // below).any():
                raise Unsupported("rounding decides which element it takes")
            shape = _resized(x, dim, new)
            at = own_index(shape)[dim]
            x = _taken(x, dim, shape, (at * 2 + 1) * above // below if halves else at * above // step.denominator)
        return x

    return lower


def _linear(x: Node, dim: int, shape: Sequence[int], before: Expr, share: Node) -> Node:
    """Short of the first element PyTorch takes the first two, and gives the second no weight."""
    share = build.where(build.less(build.position(shape, before), 0), 0, share) if before.low < 0 else share
    first, second = (_taken(x, dim, shape, _from_zero(before) + offset) for offset in (0, 1))
    return add(mul(first, sub(1, share)), mul(second, share))


def _cubic(x: Node, dim: int, shape: Sequence[int], before: Expr, share: Node) -> Node:
    def near(t: Node) -> Node:
        return add(mul(mul(sub(mul(t, CUBIC + 2), CUBIC + 3), t), t), 1)

    def far(t: Node) -> Node:
        return mul(mul(mul(t, CUBIC), sub(1, t)), sub(1, t))

    weights = enumerate((far(share), near(share), near(rest := sub(1, share)), far(rest)), -1)
    return reduce(add, (mul(_taken(x, dim, shape, before + offset), weight) for offset, weight in weights))


def _blended(blend: Callable[[Node, int, Sequence[int], Expr, Node], Node]) -> Callable[..., Node]:
    def along(x: Node, dim: int, new: int, step: Fraction, aligned: bool) -> Node:
        """Output i lies at (slope * i + start) / unit."""
        slope, start, unit = 2 * step.numerator, step.numerator - step.denominator, 2 * step.denominator
        if aligned:
            step = Fraction(x.shape[dim] - 1, new - 1) if new > 1 else Fraction(0)
            slope, start, unit = step.numerator, 0, step.denominator
        shape = _resized(x, dim, new)
        place = own_index(shape)[dim] * slope + start
        share = build.div(build.cast(build.position(shape, place % unit), x.dtype), unit)
        blended = blend(x, dim, shape, place // unit, share)
        if unit.bit_count() == 1 or start % math.gcd(slope, unit):
            return blended
        # Right on an element, rounding decides which neighbour PyTorch gives no weight. A NaN in either stays out.
        is_between = build.apply("or", build.less(0, share), build.less(build.position(shape, place), int(aligned)))
        return build.where(is_between, blended, _taken(x, dim, shape, place // unit))

    def lower(out: Result, x: Node, size: object, aligned: bool, factors: Sequence[float] | None) -> Node:
        if not x.dtype.is_floating_point:
            raise Unsupported("it blends integers")
        if aligned and varies(*x.shape[2:], *out.shape[2:]):
            raise Unsupported("it aligns the corners of a dynamic size")
        for dim, new, step in list(_steps(out, x, None if aligned else factors)):
            x = along(build.widen(x), dim, new, step, aligned)
        return x

    return lower


for _rank in (1, 2, 3):
    lowers(f"upsample_nearest{_rank}d.vec")(_nearest(0))
    lowers(f"_upsample_nearest_exact{_rank}d.vec")(_nearest(1))
lowers("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec")(_blended(_linear))
lowers("upsample_bicubic2d.vec")(_blended(_cubic))
