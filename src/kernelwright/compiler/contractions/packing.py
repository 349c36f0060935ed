"""Operands in the form that tensor cores take."""

import math
from collections.abc import Sequence

import torch

from kernelwright.compiler import build
from kernelwright.compiler.build import apply, where
from kernelwright.compiler.graph import Node
from kernelwright.compiler.sizes import usual, varies
from kernelwright.compiler.tiling import Arithmetic

PEAK = 2.0**14
"""A scaled operand's largest magnitude lies between this and twice this."""
LEAST_HALF = 2.0**-24
LEAST_FLOAT = 2.0**-126


def least_sum(arithmetic: Arithmetic, depth: int) -> int:
    """For a sum of scaled terms above this, what fp16 rounds away near zero is less than one rounding of the sum."""
    return math.ceil(
        (1024 if arithmetic == "split" else 0.25) * math.sqrt(4 * usual(depth) if varies(depth) else depth)
    )


def unit_of(operand: Node, dims: Sequence[int]) -> Node:
    """The power of two that brings the largest finite magnitude along `dims` to the top of fp16's range."""
    size = apply("abs", operand)
    largest = build.reduce("max", where(build.less(size, math.inf), size, 0), dims)
    return apply("maximum", build.mul(apply("binade", largest), 1 / PEAK), LEAST_FLOAT)


def parts_of(operand: Node, arithmetic: Arithmetic, unit: Node | None) -> list[Node]:
    """Each is a tensor of its own."""
    if unit is None:
        return [apply("round_tf32", operand) if arithmetic == "tf32" else build.copy(operand)]
    scaled = build.mul(operand, build.div(1, unit))
    # Nothing may vanish: a kernel knows by a tiny sum that it has to look at the original operands.
    vanishes = apply("and", build.less(apply("abs", scaled), LEAST_HALF), apply("ne", operand, 0))
    scaled = where(vanishes, LEAST_HALF, scaled)  # for the low part too, which would cancel it
    high = build.cast(scaled, torch.float16)
    return [high] if arithmetic == "half" else [high, build.copy(build.sub(scaled, high), torch.float16)]


def padded(node: Node, dim: int, multiple: int) -> Node:
    """A size that varies is left as it is: kernels mask their loads."""
    after = [-size % multiple if each == dim and not varies(size) else 0 for each, size in enumerate(node.shape)]
    return build.pad(node, [0] * len(node.shape), after, 0)


def item_size(dtype: torch.dtype, arithmetic: Arithmetic) -> int:
    return 2 if arithmetic in ("half", "split") else dtype.itemsize
