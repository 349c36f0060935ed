"""A sum of scaled matmuls over blocks of K is one matmul of scaled operands."""

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Matmul
from kernelwright.compiler.ir.folding import operands_of
from kernelwright.compiler.ir.graph import Graph, Node, Reduce, dim_axes, own_index
from kernelwright.compiler.ir.index import dense_strides, expr, ravel, unravel
from kernelwright.compiler.ir.rebuild import Rebuilder, viewed
from kernelwright.compiler.passes.base import Context, graph_pass
from kernelwright.compiler.passes.sums import is_constant_along

NOTE = "a sum of matmuls over blocks runs as one matmul"


@graph_pass("block scales", algebraic=True)
def join_blocks(graph: Graph, context: Context) -> Graph:
    sums = (node for node in graph.nodes() if isinstance(node, Reduce) and node.kind == "sum")
    found = {node for node in sums if _joined(node)}
    readers = graph.readers() if found else {}
    found = {node for node in found if _is_only_reader(node, readers)}
    return _Joiner(graph, found).run() if found else graph


class _Joiner(Rebuilder):
    def __init__(self, old: Graph, sums: set[Reduce]) -> None:
        super().__init__(old)
        self.sums = sums

    def replace(self, old: Node, copy: Node) -> Node:
        if old in self.sums and isinstance(copy, Reduce) and (joined := _joined(copy)):
            self.note(NOTE)
            return build.copy(joined)
        return copy


def _factors(terms: Node, depth: int = 6) -> list[Node]:
    op, parts = operands_of(terms, "mul", "copy")
    is_plain = op and depth and terms.dtype == torch.float32
    return [each for part in parts for each in _factors(part, depth - 1)] if is_plain else [terms]


def _product(factors: list[Node]) -> Node | None:
    return next((each for each in factors if isinstance(viewed(each)[0], Matmul)), None)


def _is_only_reader(total: Reduce, readers: dict[Node, set[Node | None]]) -> bool:
    product = _product(_factors(total.source))
    node: Node | None = product and viewed(product)[0]
    while node and node is not total and len(readers[node]) == 1:
        (node,) = readers[node]
    return node is total


def _joined(total: Reduce) -> Node | None:
    factors, space = _factors(total.source), total.source.shape
    if not (view := _product(factors)) or view.dtype != torch.float32 or len(total.dims) != 1:
        return None
    (product, index), axes = viewed(view), dim_axes(space)
    assert isinstance(product, Matmul)
    if product.bias or product.hidden or product.numel != view.numel:
        return None
    batch, *free = unravel(ravel(index, dense_strides(product.shape)), product.flat_shape)
    lines = [[axis for axis in axes if axis in each.axes] for each in free]
    flat = [ravel(list(map(expr, line)), dense_strides([axis.extent for axis in line])) for line in lines]
    if batch != expr(block := axes[total.dims[0]]) or flat != free or not {block, *lines[0]}.isdisjoint(lines[1]):
        return None
    sides = [product.a, product.b]
    for factor in (each for each in factors if each is not view):
        side = next((at for at in (0, 1) if is_constant_along(factor, set(lines[1 - at]))), None)
        if side is None:
            return None
        group, line, _ = own_index(shape := (*sides[side].shape[:2], 1))
        places = dict(zip(lines[side], unravel(line, [axis.extent for axis in lines[side]]), strict=True))
        scale = build.reindex(factor, shape, [group if axis == block else places.get(axis, expr(0)) for axis in axes])
        sides[side] = build.mul(sides[side], scale)
    a, b = (build.reshape(build.permute(x, [1, 0, 2]), (1, x.shape[1], x.shape[0] * x.shape[2])) for x in sides)
    joined = Matmul(product.flat_shape[1:], torch.float32, a, b, None)
    kept = {axis: expr(new) for axis, new in zip(axes, dim_axes(total.shape), strict=True)}
    return build.reindex(joined, total.shape, [each.substitute(kept) for each in flat])
