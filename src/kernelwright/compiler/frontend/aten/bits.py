"""Ops on a float's sign, exponent and last place."""

import math
from typing import Any

import torch

from kernelwright.compiler.frontend.aten.pointwise import pointwise, power
from kernelwright.compiler.frontend.aten.registry import Result, Unsupported, known, lowers
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.build import add, apply, bit_cast, cast, div, less, mul, sub, where
from kernelwright.compiler.ir.dtypes import HALVES, compute_type
from kernelwright.compiler.ir.graph import Node

pointwise("angle")(lambda x: where(apply("ne", x, x), x, mul(cast(less(x, 0), x.dtype), math.pi)))


@lowers("signbit")
def sign_bit(out: Result, x: Node) -> Node:
    return less(bit_cast(x) if x.dtype.is_floating_point else cast(x, torch.int64), 0)


@lowers("nextafter")
def next_after(out: Result, x: Node, goal: Node) -> Node:
    if out.dtype in HALVES:
        raise Unsupported("kernels hold its numbers in float32")
    x, goal = cast(x, out.dtype), cast(goal, out.dtype)
    bits = bit_cast(where(apply("eq", x, 0), apply("copysign", 0, goal), x))
    grows = apply("xor", less(x, goal), less(bits, 0))
    moved = where(apply("eq", x, goal), goal, bit_cast(where(grows, add(bits, 1), sub(bits, 1))))
    return where(apply("or", apply("ne", x, x), apply("ne", goal, goal)), math.nan, moved)


@lowers("frexp.Tensor")
def fraction_and_exponent(out: Result, x: Node) -> tuple[Node, Node]:
    x = build.rounded(x)
    digits, half = (23, 126) if x.dtype == torch.float32 else (52, 1022)
    is_tiny, field = less(apply("abs", x), torch.finfo(x.dtype).tiny), (2 * half + 3) << digits
    bits = bit_cast(where(is_tiny, mul(x, 2.0**64), x))
    exponent = cast(apply("shift_right", apply("and", bits, field), digits), torch.int32)
    exponent = where(is_tiny, sub(exponent, half + 64), sub(exponent, half))
    fraction = bit_cast(apply("or", apply("and", bits, ~field), half << digits))
    is_plain = apply("and", apply("ne", x, 0), less(apply("abs", x), math.inf))
    return where(is_plain, fraction, x), where(is_plain, exponent, 0)


@lowers("ldexp.Tensor")
def times_power_of_two(out: Result, x: Node, exponent: Node) -> Node:
    dtype = compute_type(out.dtype)
    if exponent.dtype.is_floating_point and exponent.dtype == out.dtype:
        return mul(cast(x, dtype), cast(power(cast(2, dtype), cast(exponent, dtype)), out.dtype))
    if exponent.dtype.is_floating_point or not x.dtype.is_floating_point or dtype == torch.float64:
        raise Unsupported("PyTorch rounds its power in a type of its own")
    factor = apply("exp2", build.clamp(cast(exponent, torch.float64), -400, 400))
    return cast(mul(cast(x, torch.float64), factor), dtype)


@lowers("round.decimals")
def round_to_decimals(out: Result, x: Node, decimals: Any) -> Node:
    known(decimals)
    if not x.dtype.is_floating_point or x.dtype in HALVES:
        raise Unsupported("a CPU and a GPU round its steps differently")
    there, back = (mul, div) if decimals >= 0 else (div, mul)
    return back(apply("nearbyint", there(x, 10.0 ** abs(decimals))), 10.0 ** abs(decimals))


@lowers("view.dtype")
def same_bits(out: Result, x: Node, dtype: torch.dtype) -> Node:
    """The importer leaves it a view if the caller may get it."""
    pair = {x.dtype, dtype}
    if pair in ({torch.float32, torch.int32}, {torch.float64, torch.int64}):
        return bit_cast(x)
    if pair == {torch.bfloat16, torch.int16}:
        is_float = dtype == torch.bfloat16
        return bit_cast(apply("shift_left", x, 16)) if is_float else apply("shift_right", bit_cast(x), 16)
    if len(pair) > 1 and pair != {torch.int8, torch.uint8}:
        raise Unsupported("it reads memory as another type")
    return cast(x, dtype)
