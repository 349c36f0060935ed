"""Sums, means and average pools that follow a product, moved in front of it. This only reassociates.

A sum passes through additions, and through factors that are constant along it. In a matmul it then adds up rows of
an operand.
"""

import math
from collections import Counter
from collections.abc import Sequence

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Contraction, Convolution, Matmul
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.graph import Constant, Graph, Map, Node, Reduce, Scalar, dim_axes, nodes_in, own_index
from kernelwright.compiler.ir.index import Axis, Expr, dense_strides, expr, ravel, unravel
from kernelwright.compiler.ir.rebuild import Rebuilder, viewed
from kernelwright.compiler.passes.base import Context, graph_pass
from kernelwright.compiler.passes.summed_convolutions import GAIN, sum_convolution

NOTE = "a sum or average was moved in front of the matmul or convolution that it followed"
MAX_DEPTH = 24


@graph_pass("sums", algebraic=True)
def move_sums(graph: Graph, context: Context) -> Graph:
    nodes = graph.nodes()
    if not any(isinstance(node, Contraction) for node in nodes) or not any(isinstance(node, Reduce) for node in nodes):
        return graph
    return _Mover(graph, nodes).run()


def is_constant_along(node: Node, axes: set[Axis], depth: int = 4) -> bool:
    source, index = viewed(node)
    if isinstance(source, Constant | Scalar) or all(axes.isdisjoint(at.axes) for at in index):
        return True
    inner = [build.reindex(each, node.shape, index) for each in source.operands] if isinstance(source, Map) else []
    return bool(inner and depth) and all(is_constant_along(each, axes, depth - 1) for each in inner)


class _Mover(Rebuilder):
    def __init__(self, old: Graph, nodes: list[Node]) -> None:
        super().__init__(old)
        self.readers = Counter(operand for node in nodes for operand in set(node.operands))
        self.readers.update(nodes_in([old.outputs, old.updates]))
        self.shared: set[Node] = set()
        """New nodes that something else needs too, so that nothing is saved by going round them."""

    def replace(self, old: Node, copy: Node) -> Node:
        if isinstance(copy, Reduce) and copy.kind == "sum" and (moved := self.total(copy.source, copy.dims, MAX_DEPTH)):
            copy = build.copy(moved)
            self.note(NOTE)
        if self.readers[old] > 1:
            self.shared.add(viewed(copy)[0])
        return copy

    def total(self, terms: Node, dims: Sequence[int], depth: int) -> Node | None:
        """The sum of `terms` over `dims`, if a product can take it."""
        source, index = viewed(terms)
        if source in self.shared or not depth or source.dtype in HALVES:
            return None
        axes = {dim_axes(terms.shape)[dim] for dim in dims}
        kept = [1 if dim in dims else size for dim, size in enumerate(terms.shape)]
        if isinstance(source, Matmul):
            return _into_matmul(source, index, terms.shape, dims)
        if isinstance(source, Convolution):
            return sum_convolution(source, index, axes, kept)
        if not isinstance(source, Map) or source.op not in ("copy", "add", "sub", "mul", "div"):
            return None
        operands = [build.reindex(each, terms.shape, index) for each in source.arguments]
        is_factor = [is_constant_along(each, axes) for each in operands]
        if (source.op == "mul" and not any(is_factor)) or (source.op == "div" and not is_factor[1]):
            return None
        moved = [
            None if flat else self.total(each, dims, depth - 1) for each, flat in zip(operands, is_factor, strict=True)
        ]
        if not any(moved):
            return None

        def plainly(each: Node, flat: bool) -> Node:
            if not flat:
                return build.reduce("sum", each, dims)
            once = build.reindex(each, kept, own_index(kept))
            return once if source.op in ("mul", "div") else build.mul(once, terms.numel // math.prod(kept))

        sums = [found or plainly(each, flat) for found, each, flat in zip(moved, operands, is_factor, strict=True)]
        return sums[0] if source.op == "copy" else build.apply(source.op, *sums)


def _into_matmul(node: Matmul, index: Sequence[Expr], space: Sequence[int], dims: Sequence[int]) -> Node | None:
    batch, *free = unravel(ravel(index, dense_strides(node.shape)), node.flat_shape)
    axes = dim_axes(space)
    summed = {axes[dim] for dim in dims if space[dim] > 1}
    disjoint = free[0].axes.isdisjoint(free[1].axes) and batch.axes.isdisjoint(summed | free[0].axes | free[1].axes)
    if not disjoint or not summed <= free[0].axes | free[1].axes:
        return None
    order = [[axis for axis in axes if axis in each.axes and axis not in summed] for each in (batch, *free)]
    sizes = [math.prod(axis.extent for axis in group) for group in order]
    if math.prod(sizes) > GAIN * node.numel:
        return None

    def side(operand: Node, at: Sequence[Expr], outer: list[Axis], inner: list[Axis], last: int) -> Node:
        """`operand[at]`, summed over `inner`, as a row for each position along `outer`."""
        shape = [*(axis.extent for axis in outer + inner), last]
        *moved, depth = own_index(shape)
        mapping = dict(zip(outer + inner, moved, strict=True))
        terms = build.reindex(operand, shape, [*(each.substitute(mapping) for each in at), depth][: len(operand.shape)])
        return build.reduce("sum", terms, range(len(outer), len(shape) - 1))

    inner = [[axis for axis in axes if axis in each.axes & summed] for each in free]
    depth = node.a.shape[2]
    left, right = (
        build.reshape(side(operand, [batch, at], order[0] + outer, over, depth), (sizes[0], size, depth))
        for operand, at, outer, over, size in zip((node.a, node.b), free, order[1:], inner, sizes[1:], strict=True)
    )
    bias = node.bias and build.reshape(side(node.bias, free[1:], order[2], inner[1], 1), sizes[2:])
    bias = bias and build.mul(bias, math.prod(axis.extent for axis in inner[0]))
    at = [ravel([expr(axis) for axis in group], dense_strides([axis.extent for axis in group])) for group in order]
    kept = [1 if dim in dims else size for dim, size in enumerate(space)]
    return build.reindex(Matmul(tuple(sizes), node.dtype, left, right, bias), kept, at)
