"""A matmul with a product of two thin factors becomes two thin matmuls. This only reassociates.

x (W + B A)' is x W' + (x A') B', and (Q K') V is Q (K' V). The factors are found through sums, and through scales
that are constant along the depth.
"""

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Matmul
from kernelwright.compiler.ir.folding import operands_of, past_copies
from kernelwright.compiler.ir.graph import Graph, Map, Node, dim_axes, own_index
from kernelwright.compiler.ir.index import dense_strides, ravel, unravel
from kernelwright.compiler.ir.rebuild import Rebuilder, viewed
from kernelwright.compiler.passes.base import Context, graph_pass
from kernelwright.compiler.passes.sums import is_constant_along

NOTE = "a chain of matmuls was reassociated"
GAIN, SLACK, WIDE = 0.6, 1.25, 8
"""It must leave that share of the multiplications; or add few, and spare an operand that many times the rest."""
MAX_DEPTH = 8


@graph_pass("chains", algebraic=True, measured=True, fixed_sizes=True)
def reassociate_chains(graph: Graph, context: Context) -> Graph:
    return _Chains(graph).run() if sum(isinstance(node, Matmul) for node in graph.nodes()) > 1 else graph


class _Chains(Rebuilder):
    def __init__(self, old: Graph) -> None:
        super().__init__(old)
        self.readers = old.readers()
        self.shared: set[Node] = set()
        """New nodes that something else needs too."""

    def replace(self, old: Node, copy: Node) -> Node:
        if isinstance(copy, Matmul) and not copy.hidden and copy.dtype != torch.float16:  # whose range is too small
            copy = self.reassociated(copy, 1) or self.reassociated(copy, -1) or copy
        if len(self.readers[old]) > 1:
            self.shared.add(viewed(copy)[0])
        return copy

    def reassociated(self, node: Matmul, order: int) -> Node | None:
        operand, other = (node.a, node.b)[::order]
        trial = _Trial(other, order, self.shared)
        if not (total := trial.times(operand, MAX_DEPTH, True)):
            return None
        share = trial.spent / (node.multiplications + trial.saved)
        if share > GAIN and (share > SLACK or operand.numel < WIDE * (other.numel + node.numel)):
            return None
        self.note(NOTE)
        return build.copy(build.reshape(build.add(total, node.bias) if node.bias else total, node.shape), node.dtype)


class _Trial:
    """Multiplies the parts of one operand by the other. `order` is -1 if that one is on the left."""

    def __init__(self, other: Node, order: int, shared: set[Node]) -> None:
        self.other, self.order, self.shared = other, order, shared
        self.spent = self.saved = 0

    def matmul(self, ours: Node, other: Node, order: int) -> Node:
        left, right = (ours, other)[::order]
        product = Matmul((*left.shape[:2], right.shape[1]), other.dtype, left, right, None)
        self.spent += product.multiplications
        return product

    def times(self, operand: Node, depth: int, is_private: bool) -> Node | None:
        """None if there is no product in the operand to go round."""
        source = viewed(operand)[0]
        is_private &= source not in self.shared
        if isinstance(source, Matmul):
            return self.by_factors(operand, source, is_private)
        if not depth or not isinstance(source, Map) or not all(x.dtype.is_floating_point for x in source.arguments):
            return None
        op, parts = operands_of(operand, "copy", "cast", "add", "sub", "mul", "div")
        if op in ("copy", "cast"):
            return self.times(parts[0], depth - 1, is_private)
        if op in ("add", "sub"):
            return self.distributed(op, parts, depth, is_private)
        for part, scale in (parts, parts[::-1])[: 1 + (op == "mul")] if op else ():
            if is_constant_along(scale, {dim_axes(scale.shape)[2]}) and scale.dtype == build.widen(self.other).dtype:
                scale, total = build.narrow(scale, 2, 0, 1), self.times(part, depth - 1, is_private)
                return total and build.apply(op, total, build.permute(scale, [0, *(1, 2)[:: self.order]]))
        return None

    def distributed(self, op: str, parts: list[Node], depth: int, is_private: bool) -> Node | None:
        found = [self.times(each, depth - 1, is_private) for each in parts]
        plain = [past_copies(each, casts=True) for each, total in zip(parts, found, strict=True) if not total]
        if not any(found) or any(each.dtype != self.other.dtype for each in plain):
            return None
        return build.apply(op, *(total or self.matmul(plain[0], self.other, self.order) for total in found))

    def by_factors(self, operand: Node, product: Matmul, is_private: bool) -> Node | None:
        batch, *spots = unravel(ravel(viewed(operand)[1], dense_strides(product.shape)), product.flat_shape)
        (_, free, deep), rank = dim_axes(operand.shape), product.a.shape[2]
        sides = sorted(zip(spots, (product.a, product.b), strict=True), key=lambda side: deep in side[0].axes)
        (outer_at, outer), (inner_at, inner) = sides
        is_separate = batch.axes.isdisjoint({free, deep}) and deep not in outer_at.axes and free not in inner_at.axes
        if not is_separate or product.bias or product.hidden or product.dtype != self.other.dtype:
            return None
        shapes = (operand.shape[0], free.extent, rank), (operand.shape[0], rank, deep.extent)
        outer = build.reindex(outer, shapes[0], [batch, outer_at, own_index(shapes[0])[2]])
        inner = build.reindex(inner, shapes[1], [batch, inner_at, own_index(shapes[1])[1]])
        self.saved += product.multiplications * is_private
        return self.matmul(outer, self.matmul(inner, self.other, -1), self.order)
