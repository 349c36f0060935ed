"""Diagonal and triangular matrices that the graph proves: their zeros are never multiplied."""

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Matmul
from kernelwright.compiler.ir.folding import index_of, operands_of
from kernelwright.compiler.ir.graph import Constant, Graph, Map, Node, Position, changed, dim_axes, own_index
from kernelwright.compiler.ir.index import Expr, Within, expr
from kernelwright.compiler.ir.rebuild import Rebuilder
from kernelwright.compiler.passes.base import Context, graph_pass

NOTE = "a product with a diagonal matrix became a scaling"


@graph_pass("structure", algebraic=True)
def use_structure(graph: Graph, context: Context) -> Graph:
    nodes = graph.nodes()
    applies = all(any(isinstance(node, kind) for node in nodes) for kind in (Matmul, Position))
    return _Structure(graph).run() if applies else graph


def _band(node: Node) -> tuple[Node, bool, Expr] | None:
    """(x, exact, gap) if `node` is zero except where `gap` is at most 0, or (if `exact`) is 0. There it is x."""
    match operands_of(node, "where")[1]:
        case [condition, x, Constant(number=0)]:
            op, sides = operands_of(condition, "eq", "le", "lt")
            match [index_of(side) for side in sides]:
                case [Expr() as first, Expr() as second]:
                    return x, op == "eq", first - second + (op == "lt")
    return None


class _Structure(Rebuilder):
    def __init__(self, old: Graph) -> None:
        super().__init__(old)
        self.readers = old.readers()

    def replace(self, old: Node, copy: Node) -> Node:
        if isinstance(copy, Matmul):
            return self.banded(copy)
        match old, copy:
            case Map(arguments=(_, private, _)), Map(arguments=(shown, Matmul() as product, zero)) if _band(copy):
                if self.readers[private] == {old}:
                    skipped = build.full(product.flat_shape, product.a.shape[2], torch.int32)
                    skipped = build.where(build.reshape(shown, product.flat_shape), 0, skipped)
                    return changed(copy, arguments=(shown, _hiding(product, 0, skipped), zero))
        return copy

    def banded(self, node: Matmul) -> Node:
        batch, *free = own_index(node.flat_shape)
        for side, operand in enumerate((node.a, node.b)):
            axes = dim_axes(operand.shape)
            if not (band := _band(operand)) or (slope := band[2].stride(axes[2])) not in (1, -1):
                continue
            assert slope
            edge = band[2].substitute(dict(zip(axes, (batch, free[side], expr(0)), strict=True))) * -slope
            if band[1]:
                self.note(NOTE)
                pairs = ((band[0], free[side]), ((node.b, node.a)[side], free[1 - side]))
                first, second = (build.reindex(each, node.flat_shape, [batch, at, edge]) for each, at in pairs)
                total = build.masked(build.mul(first, second), [Within(edge, axes[2].extent)])
                return build.copy(
                    build.reshape(build.add(total, node.bias) if node.bias else total, node.shape), node.dtype
                )
            count = edge if slope < 0 else axes[2].extent - 1 - edge
            node = _hiding(node, slope > 0, build.position(node.flat_shape, count))
        return node


def _hiding(node: Matmul, end: int, count: Node) -> Matmul:
    """With at least `count` terms at the start (0) or the end (1) of each sum left out."""
    hidden = list(node.hidden or [build.full(node.flat_shape, 0, torch.int32)] * 2)
    hidden[end] = build.apply("maximum", hidden[end], count)
    return changed(node, hidden=tuple(hidden))
