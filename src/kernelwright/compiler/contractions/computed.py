"""Matmuls that compute one operand as they go, such as weights that are unpacked and scaled, and never store it."""

from kernelwright.compiler.contractions import packing
from kernelwright.compiler.contractions.methods import Method, padded_depth
from kernelwright.compiler.contractions.nodes import Matmul, Read
from kernelwright.compiler.contractions.tiled import Nest, Tiler
from kernelwright.compiler.dtypes import HALVES
from kernelwright.compiler.graph import Assemble, Constant, Gather, Input, Map, Node, Position, Reduce, Reindex, Scalar
from kernelwright.compiler.index import dense_strides, ravel, unravel
from kernelwright.compiler.sizes import at_most, usual, varies

GROWTH = 1.5
MAX_PARTNER = 128
"""Rows on the other side. With more, the operand would be computed for several tiles, and storing it costs little."""
MAX_RUN_PARTNER = 32
MAX_NODES, SHORT = 100, 8
LEAST_STRETCH, MAX_STRETCH = 32, 2048


def stretches(depth: int) -> list[int]:
    """The lengths in which a CPU can compute a row."""
    return [size for size in range(min(depth, LEAST_STRETCH), min(depth, MAX_STRETCH) + 1) if depth % size == 0]


def _sources(operand: Node) -> list[Node]:
    """The tensors from which it follows by views and arithmetic."""
    seen, stack, found = {operand}, [operand], []
    while stack:
        node = stack.pop()
        is_short_sum = isinstance(node, Reduce) and at_most(node.extent, SHORT) and not node.positions
        if (is_short_sum or isinstance(node, Map | Reindex | Assemble)) and len(seen) < MAX_NODES:
            stack += (fresh := set(node.operands) - seen)
            seen |= fresh
        elif not isinstance(node, Constant | Position | Scalar):
            found.append(node)
    return found


def _sides(node: Matmul) -> tuple[Node, Node, int]:
    """The larger operand, the other, and -1 if that turns the product round."""
    large, small = (node.left, node.right)[:: node.larger_first]
    return large, small, node.larger_first


def _made(operand: Node) -> Node:
    return operand.source if isinstance(operand, Reindex) else operand


def is_expanded(operand: Node) -> bool:
    """Whether it is computed from tensors that are much smaller."""
    made = _made(operand)
    return isinstance(made, Map | Assemble) and made.nbytes >= GROWTH * sum(each.nbytes for each in _sources(made))


def _is_rescaled(operand: Node) -> bool:
    """Whether it is 16-bit arithmetic on one argument of its own size and some small tensors, as in `x * gate`."""
    made = _made(operand)
    if made.dtype not in HALVES or not isinstance(made, Map) or varies(*made.shape):
        return False
    sources = sorted(_sources(made), key=lambda each: usual(each.nbytes))
    is_main = bool(sources) and isinstance(sources[-1], Input) and sources[-1].nbytes == made.nbytes
    return is_main and sum(usual(each.nbytes) for each in sources) < GROWTH * made.nbytes


def _needs_one_pass(node: Matmul) -> bool:
    """Over its larger operand."""
    large, small, _ = _sides(node)
    return usual(small.shape[1]) <= MAX_PARTNER and bool(stretches(large.shape[2])) and not node.hidden


def can_compute_operand(node: Matmul) -> bool:
    return is_expanded(_sides(node)[0]) and _needs_one_pass(node)


def has_rescaled_operand(node: Node) -> bool:
    return isinstance(node, Matmul) and _is_rescaled(_sides(node)[0]) and _needs_one_pass(node)


def spared_operands(node: Matmul) -> list[Node]:
    """Those whose kernel some method may spare, and which therefore count towards the matmul's time."""
    large, small = map(_made, _sides(node)[:2])
    return [x for x in (large, small) if isinstance(x, Gather) or is_expanded(x) or (node.rescaled and x is large)]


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
