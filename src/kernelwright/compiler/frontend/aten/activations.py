"""Activation functions. Each passes NaN on, as PyTorch's does."""

import math

from kernelwright.compiler.frontend.aten.pointwise import negative, pointwise, scaled
from kernelwright.compiler.frontend.aten.registry import Result, lowers
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.build import Operand, add, apply, clamp, div, less, mul, sub, where
from kernelwright.compiler.ir.graph import Node


def _one_plus_exp_of_minus(x: Node) -> Node:
    return add(1, apply("exp", negative(x)))


sigmoid = pointwise("sigmoid")(lambda x: div(1, _one_plus_exp_of_minus(x)))
pointwise("silu")(lambda x: div(x, _one_plus_exp_of_minus(x)))
pointwise("relu")(lambda x: clamp(x, 0, None))
pointwise("hardtanh")(lambda x, least=-1, most=1: clamp(x, least, most))
pointwise("hardsigmoid")(lambda x: div(clamp(add(x, 3), 0, 6), 6))
pointwise("hardswish")(lambda x: div(mul(x, clamp(add(x, 3), 0, 6)), 6))
pointwise("leaky_relu _prelu_kernel")(lambda x, slope=0.01: where(less(0, x), x, mul(x, slope)))
pointwise("threshold")(lambda x, limit, value: where(apply("le", x, limit), value, x))
pointwise("hardshrink")(lambda x, limit=0.5: where(apply("le", apply("abs", x), limit), 0, x))
pointwise("softshrink")(lambda x, limit=0.5: sub(x, clamp(x, negative(build.cast(limit, x.dtype)), limit)))


@pointwise("gelu")
def gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        cubic = add(x, mul(0.044715, mul(mul(x, x), x)))
        # 0.5 * (1 + tanh(u)) is sigmoid(2u), which is cheaper and does not cancel.
        return div(x, add(1, apply("exp", mul(cubic, -2 * math.sqrt(2 / math.pi)))))
    return mul(mul(x, 0.5), add(1, apply("erf", mul(x, math.sqrt(0.5)))))


@pointwise("elu")
def elu(x: Node, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Node:
    return scaled(where(less(0, x), x, scaled(apply("expm1", scaled(x, input_scale)), alpha)), scale)


pointwise("celu")(lambda x, alpha=1: where(less(0, x), x, mul(apply("expm1", div(x, alpha)), alpha)))


@pointwise("softplus")
def softplus(x: Node, beta: Operand = 1, threshold: Operand = 20) -> Node:
    steep = scaled(x, beta)
    smooth = apply("log1p", apply("exp", steep))
    return where(less(threshold, steep), x, smooth if steep is x else div(smooth, beta))


@pointwise("mish")
def mish(x: Node) -> Node:
    # tanh(log(1 + e)) is n / (n + 2) with n = e * (e + 2). From x = 20 on it rounds to 1.
    growth = apply("exp", clamp(x, None, 20))
    numerator = mul(growth, add(growth, 2))
    return mul(x, div(numerator, add(numerator, 2)))


@pointwise("log_sigmoid")
def log_sigmoid(x: Node) -> Node:
    return sub(clamp(x, None, 0), apply("log1p", apply("exp", negative(apply("abs", x)))))


@lowers("glu")
def glu(out: Result, x: Node, dim: int = -1) -> Node:
    dim %= len(x.shape)
    half = out.shape[dim]
    return mul(build.narrow(x, dim, 0, half), sigmoid(build.narrow(x, dim, half, half)))
