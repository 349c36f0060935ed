"""An fp32 operand as 16-bit tensors that lose nothing of it."""

from dataclasses import dataclass

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.folding import number_in, operands_of, past_copies
from kernelwright.compiler.ir.graph import Constant, Input, Map, Node, reachable
from kernelwright.compiler.ir.index import Axis, Expr, expr
from kernelwright.compiler.ir.ranges import exact_halves
from kernelwright.compiler.ir.rebuild import viewed
from kernelwright.compiler.ir.sizes import size_hint
from kernelwright.compiler.templates.gemm.tiler import read_through_view

GROUPS = (128, 64, 32)
"""Terms that may share a scale."""


@dataclass(frozen=True)
class Operand:
    """`values[index] * scale[index]`, where the scale changes only from one group of terms to the next."""

    values: Node
    index: tuple[Expr, ...]
    halves: set[torch.dtype]
    """The types that hold the values exactly."""
    scale: Node | None = None
    group: int = GROUPS[0]

    @classmethod
    def of(cls, node: Node, index: tuple[Expr, ...], k: Axis) -> "Operand":
        factors = [] if exact_halves(node) else list(map(past_copies, operands_of(past_copies(node), "mul")[1]))
        for values, scale in (factors, factors[::-1]) if factors else ():
            # Such values or such a scale are moderate, so leaving the scale for later lets no sum underflow.
            is_moderate = torch.float16 in exact_halves(values) or 1e-6 < abs(number_in(scale) or 0) < 1e6
            at = () if isinstance(scale, Constant) else read_through_view("", scale, index).index
            if is_moderate and exact_halves(values) and (group := group_of(at, k)):
                return cls(values, index, exact_halves(values), scale, group)
        return cls(node, index, exact_halves(node))


def group_of(index: tuple[Expr, ...], k: Axis) -> int:
    """The most of `GROUPS` for which the index stays the same along `k`; or 0."""
    for size in GROUPS:
        within = Axis("within", size)
        split = {k: expr(Axis("groups", -(-k.extent // size))) * size + expr(within)}
        if all(within not in each.substitute(split).axes for each in index):
            return size
    return 0


def before_widening(node: Node) -> Node | None:
    """The view of a 16-bit tensor that it was cast from."""
    while node.dtype not in HALVES and (inner := operands_of(node, "cast", "copy")[1]):
        node = inner[0]
    return past_copies(node) if node.dtype in HALVES else None


def is_decoded(node: Node) -> bool:
    """Whether it is computed from arguments that take fewer bytes than it would in 16 bits."""
    made = viewed(past_copies(node))[0]
    inputs = [each for each in reachable([made]) if isinstance(each, Input)]
    return isinstance(made, Map) and sum(each.nbytes for each in inputs) < 2 * size_hint(made.numel)


def bf16_parts(node: Node) -> list[Node]:
    """Three that add up to it exactly. The first keeps an infinity or a NaN."""

    def truncated(x: Node) -> Node:
        return build.bit_cast(build.apply("and", build.bit_cast(x), -1 << 16))

    is_finite = build.less(build.apply("abs", node), float("inf"))
    high = build.where(is_finite, truncated(node), node)
    rest = build.where(is_finite, build.sub(node, high), 0)
    return [build.copy(each, torch.bfloat16) for each in (high, truncated(rest), build.sub(rest, truncated(rest)))]
