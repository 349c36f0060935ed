"""Gives each dimension in a loop's body an axis, so that a step moves no element of a state to another place.

A dimension that a reshape cuts has an axis for each part. Axes of the state that nothing sums over are independent.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Matmul
from kernelwright.compiler.ir.dtypes import HALVES, compute_type
from kernelwright.compiler.ir.graph import Map, Node, Reduce, Reindex, dim_axes, own_index, reachable
from kernelwright.compiler.ir.index import Axis, Digit, Expr, expr
from kernelwright.compiler.ir.loop_body import Body
from kernelwright.compiler.ir.loops import Carried

MAX_HELD, MAX_NODES = 16384, 600
"""Elements of one tensor that depend on each other, and nodes in a step."""
MAX_OPERAND_BYTES = 96 << 10
Dim = tuple[Node, int]
Part = tuple[Dim, int]
"""Of a dimension, by how far one step along it moves the index."""


class Tangled(Exception):
    """The steps do not fit one kernel."""


def _as_sum(node: Matmul) -> Node:
    space = (*node.flat_shape, node.a.shape[2])
    batch, row, column, k = own_index(space)
    a, b = (build.reindex(build.rounded(x), space, [batch, at, k]) for x, at in ((node.a, row), (node.b, column)))
    total = build.reshape(build.reduce("sum", build.mul(a, b), [3]), node.flat_shape)
    return build.reshape(build.add(total, node.bias) if node.bias else total, node.shape)


class Axes:
    """Raises Tangled."""

    def __init__(self, body: Body, outputs: tuple[Node, ...]) -> None:
        self.body, self.loop = body, body.loop
        self.sums: dict[Matmul, Node] = {}
        """Each matmul, as a sum of products."""
        self.nodes: list[Node] = []
        self.links: list[tuple[Part, Part, int]] = []
        """Parts that go together, and their extent."""
        for node in reachable([*self.loop.states, *self.loop.nexts, *outputs]):
            self.take(node) if node in body.serial else None
        if not self.loop.states or len(self.nodes) > MAX_NODES:
            raise Tangled
        for state, new in zip(self.loop.states, self.loop.nexts, strict=True):
            self.join(state, new)
        self.parts = self.cut()
        self.name_axes()

    def take(self, node: Node) -> None:
        if isinstance(node, Matmul) and not node.hidden and node.a.shape[2] > 1:
            self.sums[node] = total = _as_sum(node)
            for each in (each for each in reachable([total]) if each.serial > self.loop.serial):
                if each not in self.body.serial and self.is_serial(each):
                    self.body.serial[each] = None
                    self.take(each)
                elif not self.body.varying.keys().isdisjoint(each.operands):
                    self.body.varying[each] = None
            self.join(node, total)
        elif isinstance(node, Map):
            for each in node.arguments:
                self.join(node, each)
        elif isinstance(node, Reduce) and not node.positions and node.source in self.body.serial:
            self.join(node, node.source)
        elif isinstance(node, Reindex):
            self.links += self.viewed_parts(node)
        elif not isinstance(node, Carried):
            raise Tangled
        if isinstance(node, Carried | Reduce | Matmul) and compute_type(node.dtype) != torch.float32:
            raise Tangled
        self.nodes.append(node)

    def is_serial(self, node: Node) -> bool:
        is_product = isinstance(node, Map) and node.op == "mul"
        return is_product or not self.body.serial.keys().isdisjoint(node.operands)

    def join(self, node: Node, other: Node) -> None:
        sizes = enumerate(node.shape if other in self.body.serial else ())
        self.links += [(((node, dim), 1), ((other, dim), 1), size) for dim, size in sizes if size > 1]

    @staticmethod
    def viewed_parts(view: Reindex) -> Iterator[tuple[Part, Part, int]]:
        """A view must show all of its source."""
        dims = {expr(axis): dim for dim, axis in enumerate(dim_axes(view.shape))}
        for dim, index in enumerate(view.index):
            covered = 1
            for atom, factor in reversed(index.terms):
                axis, step = (atom.inner, atom.divisor) if isinstance(atom, Digit) else (expr(atom), 1)
                extent = expr(atom).high + 1
                if axis not in dims or factor != covered or view.shape[dims[axis]] % (step * extent):
                    raise Tangled
                yield ((view, dims[axis]), step), ((view.source, dim), factor), extent
                covered *= extent
            if index.constant or covered != view.source.shape[dim]:
                raise Tangled

    def cut(self) -> dict[Part, int]:
        """The finest parts, with their extents."""
        cuts = {(node, dim): {1, size} for node in self.nodes for dim, size in enumerate(node.shape)}
        both_ways = [*self.links, *((second, first, extent) for first, second, extent in self.links)]
        count = 0
        while count < (count := sum(map(len, cuts.values()))):
            for (dim, step), (other, their_step), extent in both_ways:
                within = [each for each in (*cuts[dim], step, step * extent) if step <= each <= step * extent]
                cuts[other] |= {each // step * their_step for each in within}
        pairs = [(dim, *pair) for dim, steps in cuts.items() for pair in itertools.pairwise(sorted(steps))]
        if any(upper % lower for _, lower, upper in pairs):
            raise Tangled
        return {(dim, lower): upper // lower for dim, lower, upper in pairs}

    def name_axes(self) -> None:
        steps, leaders = defaultdict(list), {each: each for each in self.parts}
        for dim, step in self.parts:
            steps[dim].append(step)

        def leader(part: Part) -> Part:
            while leaders[part] != part:
                leaders[part] = part = leaders[leaders[part]]
            return part

        for (dim, step), (other, their_step), extent in self.links:
            for each in (each for each in steps[dim] if step <= each < step * extent):
                leaders[leader((dim, each))] = leader((other, each // step * their_step))

        def parts_of(node: Node, dims: tuple[int, ...] | None = None) -> list[Part]:
            wanted = range(len(node.shape)) if dims is None else dims
            return [leader(((node, dim), step)) for dim in wanted for step in steps[node, dim][::-1]]

        if any(len(set(parts := parts_of(node))) < len(parts) for node in self.nodes):
            raise Tangled
        sums = [each for each in self.nodes if isinstance(each, Reduce)]
        summed = {part for each in sums for part in parts_of(each.source, each.dims)}
        own = parts_of(max(self.loop.states, key=lambda each: each.numel))
        others = [x for x in dict.fromkeys(x for node in self.nodes for x in parts_of(node)) if x not in own]
        outer, inner = [x for x in own if x not in summed], [*others, *(x for x in own if x in summed)]
        axes = {
            part: Axis(f"{letter}{at}", self.parts[part])
            for letter, group in (("i", outer), ("r", inner))
            for at, part in enumerate(group)
        }
        self.outer, self.inner = (tuple(axes[each] for each in group) for group in (outer, inner))
        self.index: dict[Node, tuple[Expr, ...]] = {
            node: tuple(
                sum((expr(axes[leader(((node, dim), step))]) * step for step in steps[node, dim]), Expr())
                for dim in range(len(node.shape))
            )
            for node in self.nodes
        }
        if any(self.held(node) > MAX_HELD for node in self.nodes) or self.operand_bytes() > MAX_OPERAND_BYTES:
            raise Tangled

    def operand_bytes(self) -> int:
        """On a GPU's chip: the fixed matrices, and one other. Float32 ones lie in registers too, and count twice."""
        fixed, others = 0, [0]
        for matmul, total in self.sums.items():
            product = next(each for each in reachable([total])[::-1] if isinstance(each, Reduce))
            _, *sides, k = (each.axes.intersection(self.inner) for each in self.index[product.operands[0]])
            for operand, side in zip(matmul.operands, sides, strict=False):
                is_wide = operand.dtype == torch.float32 and not _is_widened(operand)
                nbytes = _padded(side | k) * (8 if is_wide else 2) * (1 not in matmul.flat_shape[1:])
                if operand in self.body.varying:
                    others.append(nbytes)
                else:
                    fixed += nbytes
        return fixed + max(others)

    def held(self, node: Node) -> int:
        """Its elements in one program. A product of two matrices is never held."""
        if isinstance(node, Reindex):
            return 0
        axes = [each.axes.intersection(self.inner) for each in self.index[node]]
        is_product = isinstance(node, Map) and node.op == "mul" and node.serial > self.loop.serial
        if is_product and not axes[0] and all(len(each) <= 1 for each in axes):
            return max(_padded(axes[side] | axes[3]) for side in (1, 2))
        return _padded(frozenset[Axis]().union(*axes))


def _is_widened(node: Node) -> bool:
    while isinstance(node, Reindex) or (isinstance(node, Map) and node.op in ("cast", "copy")):
        if (node := node.operands[0]).dtype in HALVES:
            return True
    return False


def _padded(axes: frozenset[Axis]) -> int:
    return math.prod(1 << (axis.extent - 1).bit_length() for axis in axes)
