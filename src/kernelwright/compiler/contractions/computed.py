"""Matmuls that compute one operand as they go, such as weights that are unpacked and scaled, and never store it."""

from kernelwright.compiler.contractions import packing
from kernelwright.compiler.contractions.methods import Method, padded_depth
from kernelwright.compiler.contractions.nodes import Matmul, Read
from kernelwright.compiler.contractions.tiled import Nest, Tiler
from kernelwright.compiler.dtypes import HALVES
from kernelwright.compiler.graph import Assemble, Constant, Map, Node, Position, Reduce, Reindex, Scalar
from kernelwright.compiler.index import dense_strides, ravel, unravel
from kernelwright.compiler.sizes import at_most, usual

GROWTH = 1.5
MAX_PARTNER = 128
"""Rows on the other side. With more, the operand would be computed for several tiles, and storing it costs little."""
MAX_RUN_PARTNER = 32
MAX_NODES, SHORT = 100, 8
LEAST_STRETCH, MAX_STRETCH = 32, 2048


def stretches(depth: int) -> list[int]:
    """The lengths in which a CPU can compute a row."""
    return [size for size in range(min(depth, LEAST_STRETCH), min(depth, MAX_STRETCH) + 1) if depth % size == 0]


def _source_bytes(operand: Node) -> int:
    """Of the tensors from which it follows by views and arithmetic."""
    seen, stack, total = {operand}, [operand], 0
    while stack:
        node = stack.pop()
        is_short_sum = isinstance(node, Reduce) and at_most(node.extent, SHORT) and not node.positions
        if (is_short_sum or isinstance(node, Map | Reindex | Assemble)) and len(seen) < MAX_NODES:
            stack += (fresh := set(node.operands) - seen)
            seen |= fresh
        elif not isinstance(node, Constant | Position | Scalar):
            total += node.nbytes
    return total


def _sides(node: Matmul) -> tuple[Node, Node, int]:
    """The larger operand, the other, and -1 if that turns the product round."""
    is_turned = usual(node.right.numel) > usual(node.left.numel)
    return (node.right, node.left, -1) if is_turned else (node.left, node.right, 1)


def is_expanded(operand: Node) -> bool:
    """Whether it is computed from tensors that are much smaller."""
    made = operand.source if isinstance(operand, Reindex) else operand
    return isinstance(made, Map | Assemble) and made.nbytes >= GROWTH * _source_bytes(made)


def can_compute_operand(node: Matmul) -> bool:
    large, small, _ = _sides(node)
    is_thin = usual(small.shape[1]) <= MAX_PARTNER
    return is_expanded(large) and is_thin and bool(stretches(large.shape[2])) and not node.hidden


def suits_runs(node: Matmul) -> bool:
    large, small, _ = _sides(node)
    return (
        node.dtype in HALVES and large.shape[1] >= 16 and small.shape[1] <= MAX_RUN_PARTNER and large.shape[2] % 32 == 0
    )


def with_computed_operand(tiler: Tiler, node: Matmul, method: Method) -> Node:
    large, small, order = _sides(node)
    large = packing.padded(large, 2, padded_depth(1, method))
    nest = Nest(method, *large.shape[:2], 1, small.shape[1], 1, large.shape[2])
    row, column = ((nest.batch, free, nest.depth) for free in (nest.row, nest.column))
    inlined = [Read("computed", large, row)]
    inlined += [Read("exact_left", large, row), Read("exact_right", small, column)] * method.is_scaled
    flat = ravel((nest.batch, *(nest.row, nest.column)[::order]), dense_strides(node.flat_shape))
    stored = (
        [tiler.as_it_lies("right", small, column)]
        if method.in_runs
        else tiler.reads("right", "right_unit", small, column, method)
    )
    return nest.result(node.shape, unravel(flat, node.shape), stored, inlined, in_runs=method.in_runs)
