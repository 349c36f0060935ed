"""The pointwise ops that end the reference, replayed at a few elements over all that rounding could feed them.

A run with moved inputs shows one point of that range. The sweep finds a peak too narrow for such runs to hit, and shows
that a step has no values between its two sides.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakTensorKeyDictionary

from kernelwright.referee.calls.inputs import same_values
from kernelwright.referee.reference.modes import OpMode, tensors_in
from kernelwright.referee.reference.traits import is_pointwise

KEEP_ORDER = {"view", "_unsafe_view", "squeeze", "unsqueeze", "detach", "alias", "clone", "_to_copy"}
COMPARISONS = {"gt", "ge", "lt", "le", "eq", "ne", "sign", "sgn"}
MOST_OPS = 64
REACH = 3.0
"""The sweep goes this many times as far as the two runs moved."""
CPU_POINTS, GPU_POINTS, POINTS_AT_ONCE = 1 << 21, 1 << 24, 1 << 18


@dataclass(frozen=True, eq=False)
class Node:
    """A tensor's values at the chosen elements. Without an op, they are an input of the epilogue."""

    values: Tensor
    op: Any = None
    arguments: Any = ()

    def in_order(self) -> list["Node"]:
        """It and all that it is computed from, operands first."""
        order: dict[Node, None] = {}

        def visit(node: Node) -> None:
            if node not in order:
                for operand in pytree.tree_leaves(node.arguments):
                    if isinstance(operand, Node):
                        visit(operand)
                order[node] = None

        visit(self)
        return list(order)


class Recorder(OpMode):
    """Follows these flat positions through the pointwise ops whose results have `size` elements."""

    def __init__(self, positions: Tensor, size: int) -> None:
        super().__init__()
        self._positions, self._size = positions, size
        self._nodes = WeakTensorKeyDictionary()

    def node_of(self, tensor: Tensor) -> Node:
        values = tensor.take(self._positions)
        node, _ = self._nodes.get(tensor, (None, 0))
        is_current = node is not None and same_values(node.values.to(values.dtype), values).all()
        return node if is_current else Node(values)

    def on_op(self, name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operands = tensors_in(args, kwargs)
        is_plain = all(each.layout == torch.strided and not (each.is_nested or each.is_complex()) for each in operands)
        if not operands or not is_plain or "out" in kwargs or operands[0].device != self._positions.device:
            return op(*args, **kwargs)
        first = operands[0]
        overwritten = self.node_of(first) if op._schema.is_mutable and first.numel() == self._size else None
        result = op(*args, **kwargs)
        if not isinstance(result, Tensor) or result.numel() != self._size or result.device != first.device:
            return result
        is_cast = name == "_to_copy" and not (first.is_floating_point() and result.is_floating_point())
        depth = max(self._nodes.get(each, (None, 0))[1] for each in operands)
        if name in KEEP_ORDER and not is_cast:
            if first in self._nodes:
                self._nodes[result] = self._nodes[first]
        elif (is_cast or is_pointwise(name, op)) and depth < MOST_OPS:

            def operand(tensor: Tensor) -> Node | Tensor:
                if overwritten and tensor is first:
                    return overwritten
                if tensor.shape == result.shape and tensor.device == result.device:
                    return self.node_of(tensor)
                return Node(tensor.expand(result.shape).take(self._positions)) if tensor.dim() else tensor.clone()

            arguments = pytree.tree_map_only(Tensor, operand, (args, kwargs))
            self._nodes[result] = Node(result.take(self._positions), op, arguments), depth + 1
        elif overwritten:
            self._nodes.pop(result, None)
        return result


def reaches(first: Node, second: Node, wanted: Tensor, allowed: Tensor) -> Tensor | None:
    """Whether the epilogue gives each wanted value, somewhere on the line through its inputs in two runs.

    None if the runs end in no pointwise op, in different ones, or in one that cannot be replayed.
    """
    nodes, others = first.in_order(), second.in_order()
    if first.op is None or [node.op for node in nodes] != [node.op for node in others]:
        return None
    points = (GPU_POINTS if wanted.is_cuda else CPU_POINTS) // len(wanted)
    line = torch.linspace(0.5 - REACH / 2, 0.5 + REACH / 2, points, dtype=torch.float64, device=wanted.device)
    found, step = torch.zeros_like(wanted, dtype=torch.bool), max(1, POINTS_AT_ONCE // len(wanted))
    for start in range(0, points - 2, step):
        try:
            curve = _evaluate(nodes, others, line[start : start + step + 2, None])
        except RuntimeError:  # an op insists on its own dtype or memory format
            return None
        slopes = curve.diff(dim=0).abs_().nan_to_num_(0.0, 0.0)
        spacing = torch.minimum(slopes[1:], slopes[:-1])  # a step is steep on one side of a point only
        found |= ((curve[1:-1] - wanted).abs_() <= allowed + spacing).any(0)
    return found


def _evaluate(nodes: list[Node], others: list[Node], line: Tensor) -> Tensor:
    values: dict[Node, Tensor] = {}
    for node, other in zip(nodes, others, strict=True):
        if node.op is not None:
            fetch = (lambda operand: values[operand].clone()) if node.op._schema.is_mutable else values.__getitem__
            args, kwargs = pytree.tree_map_only(Node, fetch, node.arguments)
            if node.op.overloadpacket.__name__.removesuffix("_") in COMPARISONS and isinstance(
                node.arguments[0][0], Node
            ):
                args = (_with_ties(*args[:2]), *args[1:])
            result = node.op(*args, **kwargs)
        elif node.values.is_floating_point():
            start, end = node.values.double(), other.values.double()
            result = start + line * (end - start).nan_to_num(0.0, 0.0, 0.0)
        else:
            result = torch.where(line < 0.5, node.values, other.values)
        values[node] = result.double() if result.is_floating_point() else result
    return values[nodes[-1]]


def _with_ties(values: Tensor, threshold: Tensor | float = 0.0) -> Tensor:
    """Where values cross a threshold, one of them meets it, as a rounded value can."""
    if not values.is_floating_point():
        return values
    side = (values - threshold).sign()
    crosses = side * side.roll(1, 0) < 0
    crosses[0] = False
    return torch.where(crosses, threshold, values)
