"""Monotone ops moved behind the maximum or minimum that follows them, and pools of pools merged."""

import math

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.graph import Constant, Graph, Map, Node, Reduce, Reindex, own_index
from kernelwright.compiler.ir.rebuild import Rebuilder, viewed
from kernelwright.compiler.passes.base import Context, graph_pass

RISING = ("copy", "exp", "tanh", "erf", "atan", "sinh", "asinh")
OPPOSITE = {"max": "min", "min": "max"}
MOVED, MERGED = "a monotone op was moved behind the maximum or minimum that followed it", "two pools were merged"
MAX_DEPTH = 12


@graph_pass("pools", algebraic=True)
def shorten_pools(graph: Graph, context: Context) -> Graph:
    applies = any(isinstance(node, Reduce) and node.window for node in graph.nodes())
    return _Shortener(graph).run() if applies else graph


def _is_positive(node: Node) -> bool:
    match node:
        case Map(op="add", arguments=(Constant(number=number), Map(op="exp"))):
            return number > 0
    return False


def _slope(node: Map) -> tuple[int, int]:
    """Which operand it is a monotone function of, and whether it rises (1) or falls (-1) with that; or (0, 0)."""
    if node.op in RISING:
        return 0, int(node.dtype.is_floating_point)
    numbers = [
        each.number if isinstance(each, Constant) and math.isfinite(each.number) else None for each in node.arguments
    ]
    if len(numbers) != 2 or numbers.count(None) != 1 or not node.dtype.is_floating_point:
        return 0, 0
    at = numbers.index(None)
    number = numbers[1 - at] or 0
    sign = (number > 0) - (number < 0)
    by_op = {"add": 1, "maximum": 1, "minimum": 1, "sub": 1 - 2 * at, "mul": sign}
    return at, (by_op | {"div": -sign * _is_positive(node.arguments[1]) if at else sign}).get(node.op, 0)


class _Shortener(Rebuilder):
    def __init__(self, old: Graph) -> None:
        super().__init__(old)
        self.readers = old.readers()
        self.shared: set[Node] = set()

    def replace(self, old: Node, copy: Node) -> Node:
        if isinstance(old, Reduce) and isinstance(copy, Reduce) and copy.window and not copy.positions:
            copy = self.shortened(copy.kind, copy.source, copy.dims, MAX_DEPTH) or copy
        if len(self.readers[old]) > 1:
            self.shared.add(viewed(copy)[0])
        return copy

    def shortened(self, kind: str, taps: Node, dims: tuple[int, ...], depth: int) -> Node | None:
        source, index = viewed(taps)
        if source in self.shared or not depth:
            return None
        if isinstance(source, Reduce):
            return self.merged(kind, taps, dims, source)
        at, slope = _slope(source) if isinstance(source, Map) else (0, 0)
        if not isinstance(source, Map) or not slope or (kind not in OPPOSITE and source.op != "copy"):
            return None
        kind, inner = kind if slope > 0 else OPPOSITE[kind], build.reindex(source.arguments[at], taps.shape, index)
        pooled = self.shortened(kind, inner, dims, depth - 1)
        if source.op == "copy":
            return pooled
        self.note(MOVED)
        operands = [
            build.full((), each.number, each.dtype) if isinstance(each, Constant) else each for each in source.arguments
        ]
        operands[at] = pooled or build.reduce(kind, inner, dims, window=True)
        return build.apply(source.op, *operands)

    def merged(self, kind: str, taps: Node, dims: tuple[int, ...], inner: Reduce) -> Node | None:
        """Only if each result of the first pool is read once."""
        if (
            not isinstance(taps, Reindex)
            or (inner.kind, inner.window, inner.positions) != (kind, True, None)
            or taps.numel > inner.numel
        ):
            return None
        self.note(MERGED)
        rank, space = len(taps.shape), (*taps.shape, *(inner.source.shape[dim] for dim in inner.dims))
        further = dict(zip(inner.dims, own_index(space)[rank:], strict=True))
        terms = build.reindex(inner.source, space, [further.get(dim, at) for dim, at in enumerate(taps.index)])
        total = build.reduce(kind, terms, [*dims, *range(rank, len(space))], window=True)
        return build.reshape(total, total.shape[:rank])
