"""Element-wise arithmetic, comparisons and conversions."""

import math
from collections.abc import Callable
from typing import Any

import torch

from kernelwright.compiler.frontend.aten.registry import Result, Unsupported, lowers
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.build import Operand, add, apply, cast, div, less, mul, sub, where
from kernelwright.compiler.ir.dtypes import HALVES, NARROW_INTEGERS, coerce, compute_type
from kernelwright.compiler.ir.folding import index_of
from kernelwright.compiler.ir.graph import Constant, Node, Scalar
from kernelwright.compiler.ir.index import Within
from kernelwright.compiler.ir.ops import OPS
from kernelwright.compiler.ir.sizes import is_size, size_hint, varies

Formula = Callable[..., Node]


def pointwise(names: str) -> Callable[[Formula], Formula]:
    """Register a formula. Its tensors and numbers arrive as nodes of the result's compute type."""

    def register(formula: Formula) -> Formula:
        def lower(out: Result, *args: Any, **kwargs: Any) -> Node:
            def promote(value: Any) -> Any:
                if not (isinstance(value, Node | float) or is_size(value)):
                    return value
                if out.dtype in NARROW_INTEGERS and not varies(value):  # it wraps first, as in PyTorch
                    value = cast(value, out.dtype) if isinstance(value, Node) else coerce(value, out.dtype)
                return cast(value, compute_type(out.dtype))

            return formula(*map(promote, args), **{key: promote(value) for key, value in kwargs.items()})

        lowers(names)(lower)
        return formula

    return register


def number_of(node: Operand | None) -> Any:
    """The operand's value if that is fixed, else None."""
    return node.number if isinstance(node, Constant) else None if isinstance(node, Node) else node


def scaled(value: Node, factor: Operand) -> Node:
    return value if number_of(factor) == 1 else mul(value, factor)


def negative(x: Node) -> Node:
    return mul(x, -1)


def is_infinite(x: Node) -> Node:
    return apply("eq", apply("abs", x), math.inf)


def _direct(op: str) -> Formula:
    return lambda *operands: apply(op, *operands)


for _name, _op in OPS.items():
    if _op.triton.startswith("libdevice") and _name not in ("pow", "fmod", "floor", "ceil", "trunc", "nearbyint"):
        pointwise(_name)(_direct(_name))
for _name in ("mul", "sqrt", "abs", "maximum", "minimum"):
    pointwise(_name)(_direct(_name))
for _name in ("and", "or", "xor"):
    pointwise(f"bitwise_{_name} logical_{_name} __{_name}__")(_direct(_name))


def _rounding(op: str) -> Formula:
    return lambda x: apply(op, x) if x.dtype.is_floating_point else x


for _name, _rounder in (("floor", "floor"), ("ceil", "ceil"), ("trunc", "trunc"), ("round.default", "nearbyint")):
    pointwise(_name)(_rounding(_rounder))

pointwise("add")(lambda a, b, alpha=1: add(a, scaled(b, alpha)))
pointwise("sub")(lambda a, b, alpha=1: sub(a, scaled(b, alpha)))
pointwise("rsub")(lambda a, b, alpha=1: sub(b, scaled(a, alpha)))
pointwise("neg _neg_view")(negative)
pointwise("reciprocal")(lambda x: div(1, x))
pointwise("clamp")(lambda x, min=None, max=None: build.clamp(x, min, max))
pointwise("clamp_min")(lambda x, least: build.clamp(x, least, None))
pointwise("clamp_max")(lambda x, most: build.clamp(x, None, most))
pointwise("addcmul")(lambda x, a, b, value=1: add(x, mul(scaled(a, value), b)))
pointwise("addcdiv")(lambda x, a, b, value=1: add(x, div(scaled(a, value), b)))
pointwise("sign sgn")(lambda x: sub(cast(less(0, x), x.dtype), cast(less(x, 0), x.dtype)) if _numeric(x) else x)
pointwise("bitwise_not logical_not")(lambda x: apply("xor", x, -1) if _numeric(x) else apply("not", x))
pointwise("fmax")(lambda a, b: _ignoring_nan("maximum", a, b))
pointwise("fmin")(lambda a, b: _ignoring_nan("minimum", a, b))


def _ignoring_nan(op: str, a: Node, b: Node) -> Node:
    if not a.dtype.is_floating_point:
        return apply(op, a, b)
    return where(apply("ne", a, a), b, where(less(a, b) if op == "maximum" else less(b, a), b, a))


def _numeric(x: Node) -> bool:
    return x.dtype != torch.bool


@pointwise("lerp")
def lerp(start: Node, end: Node, weight: Node) -> Node:
    gap = sub(end, start)
    return where(less(apply("abs", weight), 0.5), add(start, mul(weight, gap)), sub(end, mul(gap, sub(1, weight))))


@pointwise("xlogy")
def xlogy(x: Node, y: Node) -> Node:
    return where(apply("and", apply("eq", x, 0), apply("eq", y, y)), 0, mul(x, apply("log", y)))


@pointwise("pow")
def power(base: Node, exponent: Node) -> Node:
    number = number_of(exponent)
    if number in (0.5, -0.5):
        return apply("sqrt" if number > 0 else "rsqrt", base)
    if number is None and number_of(base) == 2 and base.dtype.is_floating_point:
        return apply("exp2", exponent)
    if number == 0:
        return build.full(base.shape, 1, base.dtype)
    if number in range(1, 9):
        half = power(base, build.full((), number // 2, base.dtype))
        return base if number == 1 else mul(mul(half, half), base) if number % 2 else mul(half, half)
    if not base.dtype.is_floating_point:
        raise Unsupported("it raises integers to a large or varying power")
    return (
        div(1, power(base, build.full((), -number, base.dtype))) if number in (-1, -2) else apply("pow", base, exponent)
    )


@pointwise("fmod")
def truncated_remainder(a: Node, b: Node) -> Node:
    if a.dtype.is_floating_point:
        return apply("fmod", a, b)
    if number_of(b) in (None, 0, -1):
        raise Unsupported("an integer divisor might be zero, which must raise")
    return apply("remainder", a, b)


def _rounded_up(rest: Node, divisor: Node) -> Node:
    """Whether division toward zero ended above the floor."""
    return apply("and", apply("ne", rest, 0), apply("xor", less(rest, 0), less(divisor, 0)))


def _positive_integer(divisor: Node) -> int:
    """0 if it is not known to be one."""
    return 0 if divisor.dtype.is_floating_point else max(number_of(divisor) or 0, 0)


@pointwise("remainder")
def floored_remainder(a: Node, b: Node) -> Node:
    if (count := _positive_integer(b)).bit_count() == 1:
        return apply("and", a, count - 1)
    rest = truncated_remainder(a, b)
    if count:  # the clamp changes nothing, but shows the range
        return build.clamp(where(less(rest, 0), add(rest, b), rest), 0, count - 1)
    return where(_rounded_up(rest, b), add(rest, b), rest)


@pointwise("floor_divide")
def floor_divide(a: Node, b: Node) -> Node:
    if (count := _positive_integer(b)).bit_count() == 1:
        return apply("shift_right", a, count.bit_length() - 1)
    rest = truncated_remainder(a, b)
    correction = cast(less(rest, 0) if count else _rounded_up(rest, b), a.dtype)
    if not a.dtype.is_floating_point:
        return sub(apply("quotient", a, b), correction)
    near, ratio = sub(div(sub(a, rest), b), correction), div(a, b)
    below = apply("floor", near)
    whole = where(less(0.5, sub(near, below)), add(below, 1), below)
    return where(apply("eq", b, 0), ratio, where(apply("eq", near, 0), apply("copysign", 0, ratio), whole))


@pointwise("div")
def divide(a: Node, b: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":
        return floor_divide(a, b)
    if rounding_mode is None:
        return div(a, b)
    if a.dtype.is_floating_point:
        return apply("trunc", div(a, b))
    return apply("quotient", sub(a, truncated_remainder(a, b)), b)


def _shift(op: str) -> Formula:
    def shift(x: Node, count: Node) -> Node:
        bits = 8 * x.dtype.itemsize
        if (known := index_of(count)) and Within(known, bits).always:
            return apply(op, x, count)
        in_range = apply("and", apply("le", 0, count), less(count, bits))
        shifted = apply(op, x, where(in_range, count, bits - 1))
        return where(in_range, shifted, 0) if op == "shift_left" else shifted

    return shift


pointwise("bitwise_left_shift __lshift__")(_shift("shift_left"))
pointwise("bitwise_right_shift __rshift__")(_shift("shift_right"))


def _common_type(*operands: Operand) -> torch.dtype:
    def stand_in(operand: Operand) -> Any:
        if isinstance(operand, Scalar) and not operand.shape:
            return 1.0 if operand.dtype.is_floating_point else 1
        if isinstance(operand, Node):
            return torch.empty((1,) * bool(operand.shape), dtype=operand.dtype, device="meta")
        return size_hint(operand)

    return torch.result_type(*map(stand_in, operands))


def _comparison(op: str, swap: bool) -> Callable[..., Node]:
    def compare(out: Result, left: Operand, right: Operand) -> Node:
        common = _common_type(left, right)
        common = torch.int32 if common == torch.bool else common
        # A number is rounded to the tensor's half precision first, as PyTorch does.
        operands = [
            cast(cast(each, torch.float32) if common in HALVES and not isinstance(each, Node) else each, common)
            for each in (left, right)
        ]
        return apply(op, *(reversed(operands) if swap else operands))

    return compare


for _name, _base in {"eq": "eq", "ne": "ne", "lt": "lt", "le": "le", "gt": "lt", "ge": "le"}.items():
    lowers(_name)(_comparison(_base, swap=_name != _base))

lowers("isnan")(lambda out, x: apply("ne", x, x))
lowers("isinf")(lambda out, x: is_infinite(x) if x.dtype.is_floating_point else build.full(x.shape, False, torch.bool))


@lowers("where.self")
def choose(out: Result, condition: Node, chosen: Operand, otherwise: Operand) -> Node:
    dtype = compute_type(out.dtype)
    return where(cast(condition, torch.bool), cast(chosen, dtype), cast(otherwise, dtype))


lowers("masked_fill")(lambda out, x, mask, value: choose(out, mask, value, x))
lowers("_to_copy clone lift_fresh_copy")(lambda out, x, **options: cast(x, out.dtype))
lowers("copy")(lambda out, target, source, non_blocking=False: cast(source, out.dtype))


@lowers("nan_to_num")
def nan_to_num(out: Result, x: Node, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Node:
    if not x.dtype.is_floating_point:
        return x
    largest = torch.finfo(x.dtype).max
    result = where(apply("ne", x, x), nan or 0, x)
    result = where(apply("eq", x, math.inf), largest if posinf is None else posinf, result)
    return where(apply("eq", x, -math.inf), -largest if neginf is None else neginf, result)
