"""Special functions in float32. Each is a simple form that has its poles and its growth, times or plus a smooth rest.

The rest is a Chebyshev series, fitted here to PyTorch's float64 function.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, special

from kernelwright.compiler.frontend.aten.pointwise import negative, power
from kernelwright.compiler.frontend.aten.registry import Result, Unsupported, known, lowers
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.build import add, apply, clamp, div, less, mul, sub, where
from kernelwright.compiler.ir.dtypes import compute_type
from kernelwright.compiler.ir.graph import Node

NODES, TOLERANCE = 48, 2e-8
MOST_DERIVATIVES = 6
Smooth = Callable[[Tensor], Tensor]


def _series(function: Smooth, t: Node) -> Node:
    """Of a function on [-1, 1], by Clenshaw's recurrence."""
    steps = torch.arange(NODES, dtype=torch.float64, device="cpu")
    angles = (steps + 0.5) * math.pi / NODES
    samples = function(angles.cos())
    terms = ((steps[:, None] * angles).cos() @ samples * 2 / NODES).tolist()
    least = TOLERANCE * samples.abs().max().item()
    first, *others, last = terms[: max(at for at, each in enumerate(terms) if abs(each) > least) + 1]
    twice, now, before = add(t, t), build.full((), last, t.dtype), build.full((), 0, t.dtype)
    for term in reversed(others):
        now, before = apply("fma", twice, now, sub(term, before)), now
    return apply("fma", t, now, sub(first / 2, before))


def _on_half_line(function: Smooth, x: Node, middle: float) -> Node:
    """For x from 0 to infinity."""
    return _series(lambda t: function(middle * (1 + t) / (1 - t)), sub(1, div(2 * middle, add(x, middle))))


def _up_to(function: Smooth, x: Node, end: float) -> Node:
    return _series(lambda t: function((t + 1) * end / 2), sub(mul(x, 2 / end), 1))


def in_float32(names: str) -> Callable[[Callable[[Node], Node]], Callable[[Node], Node]]:
    def register(formula: Callable[[Node], Node]) -> Callable[[Node], Node]:
        lowers(names)(lambda out, x: formula(_narrow(out, x)))
        return formula

    return register


def _narrow(out: Result, x: Node) -> Node:
    if compute_type(out.dtype) != torch.float32:
        raise Unsupported("its series is for float32")
    return build.cast(x, torch.float32)


def _exp_abs(x: Node) -> Node:
    return apply("exp", apply("abs", x))


@in_float32("special_i0e")
def scaled_i0(x: Node) -> Node:
    size = apply("abs", x)
    return div(_on_half_line(lambda x: special.i0e(x) * (1 + x).sqrt(), size, 4), apply("sqrt", add(size, 1)))


@in_float32("special_i1e")
def scaled_i1(x: Node) -> Node:
    size, finite = apply("abs", x), clamp(x, -1e30, 1e30)
    rest = _on_half_line(lambda x: special.i1e(x) * (2 + x) ** 1.5 / x, size, 4)
    return div(mul(rest, div(finite, add(apply("abs", finite), 2))), apply("sqrt", add(size, 2)))


i0 = in_float32("i0 special_modified_bessel_i0")(lambda x: mul(_exp_abs(x), scaled_i0(x)))
i1 = in_float32("special_i1 special_modified_bessel_i1")(lambda x: mul(_exp_abs(x), scaled_i1(x)))


def _second_kind(order: int, is_scaled: bool, x: Node) -> Node:
    """The modified Bessel function K."""
    k, i = (getattr(special, f"modified_bessel_{each}{order}") for each in "ki")
    scaled, sign = getattr(special, f"scaled_modified_bessel_k{order}"), 2 * order - 1
    square, logarithm = mul(x, x), apply("log", x)
    growing = _up_to(lambda s: i(s.sqrt()) / s ** (order / 2) * sign, square, 1)
    rest = _up_to(lambda s: (k(x := s.sqrt()) - sign * x.log() * i(x)) * x**order, square, 1)
    near = add(mul(mul(logarithm, growing), x), div(rest, x)) if order else add(mul(logarithm, growing), rest)
    far = div(_on_half_line(lambda y: scaled(y + 1) * (y + 1).sqrt(), sub(x, 1), 2), apply("sqrt", x))
    near, far = (mul(near, apply("exp", x)), far) if is_scaled else (near, mul(far, apply("exp", negative(x))))
    return where(apply("eq", x, 0), math.inf, where(less(x, 1), near, far))


for _order in (0, 1):
    in_float32(f"special_modified_bessel_k{_order}")(functools.partial(_second_kind, _order, False))
    in_float32(f"special_scaled_modified_bessel_k{_order}")(functools.partial(_second_kind, _order, True))


@in_float32("special_spherical_bessel_j0")
def spherical_j0(x: Node) -> Node:
    ratio = where(less(apply("abs", x), 1e-4), 1, div(apply("sin", x), x))
    return where(apply("eq", apply("abs", x), math.inf), 0, ratio)


@in_float32("special_erfcx")
def scaled_erfc(x: Node) -> Node:
    size = apply("abs", x)
    right = div(_on_half_line(lambda x: special.erfcx(x) * (0.5 + x), size, 3), add(size, 0.5))
    return where(less(x, 0), sub(mul(apply("exp", mul(x, x)), 2), right), right)


@in_float32("special_log_ndtr")
def log_normal_cdf(x: Node) -> Node:
    t = mul(x, math.sqrt(0.5))
    tail = sub(apply("log", mul(scaled_erfc(apply("abs", t)), 0.5)), mul(t, t))
    return where(less(x, -1), tail, apply("log1p", mul(apply("erfc", t), -0.5)))


def _quantile(q: Node, product: Node) -> Node:
    """Of the normal distribution, at (1 + q) / 2. `product` is 1 - q * q, without cancellation."""

    def rest(v: Tensor) -> Tensor:
        q = (-(-v.expm1()).expm1()).sqrt()
        return -special.ndtri((-v.expm1()).exp() / (2 + 2 * q)) / q / (v / 2).exp()

    w = sub(1, apply("log", product))
    found = mul(mul(q, apply("sqrt", w)), _up_to(rest, apply("log", w), math.log(104)))
    return where(apply("eq", product, 0), mul(q, math.inf), found)


in_float32("erfinv")(lambda x: mul(_quantile(x, mul(sub(1, x), add(1, x))), math.sqrt(0.5)))
in_float32("special_ndtri")(lambda p: _quantile(sub(mul(p, 2), 1), mul(mul(p, 4), sub(1, p))))


@in_float32("digamma")
def digamma(x: Node) -> Node:
    is_reflected = less(x, 0)
    y, offset = where(is_reflected, sub(1, x), x), sub(x, apply("nearbyint", x))
    rest = _on_half_line(lambda y: (y + 1).digamma() - y.log1p(), y, 2)
    right, angle = sub(add(apply("log1p", y), rest), div(1, y)), mul(offset, math.pi)
    left = sub(right, div(mul(apply("cos", angle), math.pi), apply("sin", angle)))
    return where(is_reflected, where(apply("eq", offset, 0), math.nan, left), right)


def _hurwitz(s: int, x: Node) -> Node:
    """The sum of (x + k) ** -s over all k from 0, for x that is not negative."""
    rest = _on_half_line(lambda x: special.zeta(s, x + 1) * (x + 1) ** (s - 1), x, 2)
    pole, fall = (power(div(1, y), build.full((), n, x.dtype)) for y, n in ((x, s), (add(x, 1), s - 1)))
    return apply("fma", rest, fall, pole)


@lowers("polygamma")
def polygamma(out: Result, n: Any, x: Node) -> Node:
    known(n)
    if n > MOST_DERIVATIVES:
        raise Unsupported("its order is too high")
    x = _narrow(out, x)
    if n == 0:
        return digamma(x)
    is_reflected, sign = less(x, 0), (-1) ** (n + 1)
    right = _hurwitz(n + 1, where(is_reflected, sub(1, x), apply("abs", x)))
    if n == 1:
        sine = apply("sin", mul(x, math.pi))
        return where(is_reflected, sub(div(math.pi**2, mul(sine, sine)), right), right)
    above, below = sub(x, apply("floor", x)), sub(apply("ceil", x), x)
    left = add(_hurwitz(n + 1, above), mul(sub(_hurwitz(n + 1, below), right), sign))
    left = where(apply("eq", x, apply("floor", x)), math.inf, left)
    return mul(where(is_reflected, left, right), sign * math.factorial(n))


@lowers("mvlgamma")
def multivariate_lgamma(out: Result, x: Node, p: Any) -> Node:
    known(p)
    x = build.cast(x, compute_type(out.dtype))
    terms = (apply("lgamma", sub(x, step / 2)) for step in reversed(range(p)))
    return add(functools.reduce(add, terms), p * (p - 1) * math.log(math.pi) / 4)
