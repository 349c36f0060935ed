"""Integer arithmetic, simplified by the range of each value.

PyTorch counts and indexes in 64 bits, which takes twice the registers, lanes and memory. Most of it fits in 32.
"""

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Contraction, Convolution, Matmul
from kernelwright.compiler.ir.graph import (
    Assemble,
    Call,
    Constant,
    Gather,
    Graph,
    Map,
    Node,
    Position,
    Reduce,
    Reindex,
    Scan,
    Scatter,
    changed,
    nodes_in,
    reachable,
)
from kernelwright.compiler.ir.intervals import Range, fits, held_in, index_range, op_range, union
from kernelwright.compiler.ir.ops import OPS
from kernelwright.compiler.ir.rebuild import Rebuilder, viewed
from kernelwright.compiler.ir.sizes import varies
from kernelwright.compiler.passes.base import Context, graph_pass

INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
NARROWED = "add sub mul quotient remainder and or xor minimum maximum where eq ne lt le shift_left shift_right".split()  # noqa: SIM905


@graph_pass("integers")
def narrow_integers(graph: Graph, context: Context) -> Graph:
    nodes = graph.nodes()
    if context.generates or not any(isinstance(x, Map) and x.dtype == torch.int64 for x in nodes):
        return graph
    new = (narrower := _Narrower(graph, nodes)).run()
    lookups = [sum(isinstance(x, Gather) for x in each) for each in (nodes, new.nodes())]
    return new if narrower.has_changed and lookups[0] == lookups[1] else graph  # each lookup may raise


def _narrow(node: Node) -> Node:
    """In 32 bits, where it is known to fit."""
    if isinstance(node, Constant) and node.dtype == torch.int64:
        return build.full(node.shape, node.number, torch.int32)
    if isinstance(node, Reindex):
        return build.reindex(_narrow(node.source), node.shape, node.index)
    if isinstance(node, Map) and node.op in ("cast", "copy") and node.dtype == torch.int64:
        return _narrow(source) if (source := node.arguments[0]).dtype in INTEGERS else build.cast(node, torch.int32)
    return build.cast(node, torch.int32)


class _Narrower(Rebuilder):
    def __init__(self, old: Graph, nodes: list[Node]) -> None:
        super().__init__(old)
        self.ranges: dict[Node, Range] = {}
        self.has_changed = False
        calls = [node for node in nodes if isinstance(node, Call)]
        self.pinned = {viewed(x)[0] for x in nodes_in([old.outputs, old.updates, [x.operands for x in calls]])}
        """Nodes that must stay tensors of their own."""
        products = [node for node in nodes if isinstance(node, Contraction)]
        parts = (x for each in products if not isinstance(each, Matmul | Convolution) for x in each.operands)
        self.matched = set(reachable(parts, {*products, *calls}))
        """Templates look for patterns in these."""

    def range(self, root: Node) -> Range:
        for node in reachable([root], self.ranges):
            self.ranges[node] = held_in(self._found(node), node.dtype) if node.dtype in INTEGERS else (0, 0)
        return self.ranges[root]

    def _found(self, node: Node) -> Range | None:
        if isinstance(node, Reindex | Gather):
            return self.ranges[node.source]
        if any(each.dtype not in INTEGERS for each in node.operands):
            return None
        operands = [self.ranges[each] for each in node.operands]
        match node:
            case Constant():
                return int(node.number), int(node.number)
            case Position():
                return index_range(node.index)
            case Assemble() | Reduce(kind="min" | "max") | Scan(kind="min" | "max"):
                return union(operands)
            case Map():
                return op_range(node.op, operands, node.dtype) if node.op in OPS else operands[0]
            case Reduce(kind="sum") | Scan(kind="sum"):
                terms = node.extent if isinstance(node, Reduce) else node.shape[node.dim]
                return None if varies(terms) else (terms * min(operands[0][0], 0), terms * max(operands[0][1], 0))
        return None

    def is_narrow(self, node: Node) -> bool:
        return node.dtype == torch.int64 and fits(self.range(node), torch.int32)

    def replace(self, old: Node, copy: Node) -> Node:
        if old in self.matched:
            return copy
        new = copy
        if isinstance(copy, Gather | Scatter):
            if any(isinstance(at, Node) and self.is_narrow(at) for at in copy.index):
                index = (_narrow(at) if isinstance(at, Node) and self.is_narrow(at) else at for at in copy.index)
                new = changed(copy, index=tuple(index))
        elif isinstance(copy, Reduce | Scan):
            if copy.kind in ("sum", "min", "max") and self.is_narrow(copy) and self.is_narrow(copy.source):
                new = build.cast(changed(copy, source=_narrow(copy.source), dtype=torch.int32), torch.int64)
        elif isinstance(copy, Map) and copy.op in OPS and all(each.dtype in INTEGERS for each in copy.arguments):
            if (known := self.simplified(copy)) and known.dtype == copy.dtype:
                new = build.copy(known) if old in self.pinned else known
            elif self.is_narrow_op(copy):
                operands = (each if each.dtype == torch.bool else _narrow(each) for each in copy.arguments)
                new = build.cast(build.apply(copy.op, *operands), copy.dtype)
        self.has_changed |= new is not copy
        return new

    def is_narrow_op(self, node: Map) -> bool:
        if node.op not in NARROWED or not all(map(self.is_narrow, node.arguments[node.op == "where" :])):
            return False
        found = op_range(node.op, list(map(self.range, node.arguments)), torch.int32)
        return node.dtype == torch.bool or (found is not None and fits(found, torch.int32))

    def simplified(self, node: Map) -> Node | None:
        """A constant or an operand that it equals."""
        if node.dtype not in INTEGERS:
            return None
        (low, high), ranges = self.range(node), list(map(self.range, node.arguments))
        if low == high:
            return build.full(node.shape, low, node.dtype)
        if node.op == "where":
            return node.arguments[2 - ranges[0][0]] if ranges[0][0] == ranges[0][1] else None
        for at, (ours, other) in enumerate(zip(ranges, ranges[::-1], strict=True)) if len(ranges) == 2 else ():
            is_idle = {
                **dict.fromkeys(["add", "or", "xor"], other == (0, 0)),
                "and": node.dtype == torch.bool and other == (1, 1),
                "minimum": ours[1] <= other[0],
                "maximum": other[1] <= ours[0],
            }
            if is_idle.get(node.op):
                return node.arguments[at]
        return None
