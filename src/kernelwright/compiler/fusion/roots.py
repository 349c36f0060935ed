"""Which nodes get a kernel of their own before kernels are merged. All others are computed where they are read."""

import bisect
import math
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any

from kernelwright.compiler.fusion.choices import Choices
from kernelwright.compiler.fusion.expansions import Expansions
from kernelwright.compiler.ir.build import copy, reindex, uncopied
from kernelwright.compiler.ir.contractions import Scores, TiledContraction
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.graph import (
    Assemble,
    Call,
    Dots,
    Gather,
    Graph,
    Input,
    Map,
    Node,
    Reduce,
    Reindex,
    Scan,
    Scatter,
    Segments,
    Sort,
    Unrolled,
    dim_axes,
    nodes_in,
    reachable,
)
from kernelwright.compiler.ir.index import dense_strides, expr, is_dense, ravel
from kernelwright.compiler.ir.loops import Stepped
from kernelwright.compiler.ir.ops import HEAVY, OPS
from kernelwright.compiler.ir.rebuild import viewed
from kernelwright.compiler.ir.sizes import at_most, guessing, size_hint, varies

LOAD_COST = 3
MAX_INLINE_COST = 400
MAX_UNROLLED_COST = 3200
"""Of all the copies of a node that a window writes out. Far beyond this, a build takes minutes."""
MAX_INLINE_DEPTH = 60
MAX_INLINE_PIECES = 3
MAX_UNROLLED_REDUCTION = 8
_ALWAYS_STORED = Input | Call | Scan | Sort | Segments | TiledContraction | Dots | Scatter | Unrolled | Stepped
REPEATED = "it would be computed too often"


@dataclass(frozen=True)
class Placed:
    """A node as a strided view of a stored one."""

    base: Node
    strides: tuple[int, ...]
    offset: int = 0


def place(graph: Graph, node: Node, may_share: bool) -> Placed:
    """Where a tensor that leaves the kernels lies. Only if it `may_share` memory are copies skipped."""
    if isinstance(node, Reindex):
        base = place(graph, node.source, may_share)
        offset = ravel(node.index, base.strides) + base.offset
        hints = graph.layouts.get(node) or dense_strides(node.shape)
        axes = dim_axes(node.shape)
        steps = [offset.stride(axis) if axis.extent != 1 else hint for axis, hint in zip(axes, hints, strict=True)]
        strides = tuple(step for step in steps if step is not None and at_most(0, step))
        if len(strides) == len(steps) and offset == ravel([expr(axis) for axis in axes], strides) + offset.constant:
            return Placed(base.base, strides, offset.constant)
    elif may_share and (original := uncopied(node)) is not node:
        found = place(graph, original, may_share)
        pairs = zip(node.shape, found.strides, graph.strides(node), strict=True)
        if found.base.numel == node.numel and all(size == 1 or ours == theirs for size, ours, theirs in pairs):
            return Placed(found.base, graph.strides(node), found.offset)
    return Placed(node, graph.strides(node))


def exported(graph: Graph, value: Any, may_share: bool) -> set[Node]:
    return {place(graph, node, may_share).base for node in nodes_in(value)}


@guessing()
def find_roots(graph: Graph, choices: Choices) -> dict[Node, str]:
    """Each with the reason."""
    nodes = graph.nodes()
    roots: dict[Node, str] = {
        node: "it is a kernel of its own kind" for node in nodes if isinstance(node, _ALWAYS_STORED)
    }
    for node in nodes:
        if isinstance(node, TiledContraction):
            roots |= dict.fromkeys((read.node for read in node.stored), "a template reads it from memory")
        elif isinstance(node, Dots):
            roots.setdefault(viewed(node.a)[0], "a template reads it from memory")
        elif isinstance(node, Call):
            roots |= dict.fromkeys(exported(graph, node.operands, may_share=not node.aliases), "PyTorch reads it")
        elif isinstance(node, Map) and node.op == "stored":
            roots[node] = "a pass asked for that"
    roots |= dict.fromkeys(exported(graph, [graph.outputs, graph.updates], may_share=False), "the caller gets it")
    usage, expansions = _Usage(nodes, choices), Expansions(graph)
    call_serials = [
        node.serial for node in nodes if isinstance(node, TiledContraction) or (node in roots and _is_work(node))
    ]
    cost: dict[Node, int] = {}
    depth: dict[Node, int] = {}
    leaves: dict[Node, frozenset[Node]] = {}
    of_scores: set[Node] = set()
    in_matrices = {each for node in nodes if isinstance(node, Dots) for each in _large_parts(node.b, roots)}
    for node in nodes:
        if node not in roots:
            operands = set(node.operands)
            if isinstance(node, Scores) or not of_scores.isdisjoint(operands):
                of_scores.add(node)
            cost[node] = _own_cost(node) + sum(cost[each] for each in operands) * _repeats(node)
            depth[node] = 1 + max((depth[each] for each in operands), default=0)
            leaves[node] = frozenset().union(*(leaves[each] for each in operands))
            after, before = (bisect.bisect(call_serials, serial) for serial in (node.serial, usage.last[node]))
            too_big = cost[node] > MAX_INLINE_COST or depth[node] > MAX_INLINE_DEPTH
            too_big |= cost[node] * usage.copies[node] > MAX_UNROLLED_COST
            can_be_stored = not isinstance(node, Reindex) and node not in of_scores and node not in in_matrices
            streams = choices.streams and not too_big and expansions.streams(node, leaves[node])
            if not can_be_stored or streams:
                continue
            if _needs_own_loop(node, choices, usage):
                roots[node] = "it needs a loop of its own"
            elif too_big and node not in usage.in_window:
                roots[node] = "it is too much code to inline"
            elif _repeated_too_often(node, cost[node], leaves[node], choices, usage):
                roots[node] = REPEATED
            elif _narrows_a_gemm(node, leaves[node], usage):
                roots[node] = "it takes fewer bytes than the GEMM result that it comes from"
            elif node in usage.in_epilogues and node in usage.pieces and node.dtype in HALVES:
                roots[node] = "a GEMM's epilogue can compute it, but not what it is a piece of"
            elif after < before and _holds_more_memory(node, leaves[node]):
                roots[node] = "putting it off would keep more memory alive"
        if node in roots:
            cost[node], depth[node], leaves[node] = LOAD_COST, 0, frozenset([node])
    inlined = [read for node in nodes if isinstance(node, TiledContraction) for read in node.inlined]
    inlined += [read for node in nodes if isinstance(node, Stepped) for read in node.reads]
    in_templates = reachable((read.node for read in inlined), roots)
    return roots | {node: "a tiled kernel cannot check an index" for node in in_templates if isinstance(node, Gather)}


def _large_parts(matrix: Node, roots: Container[Node]) -> list[Node]:
    """What a GEMV's matrix is computed from, except for scales and other small tensors."""
    return [each for each in reachable([matrix], roots) if 16 * size_hint(each.numel) >= size_hint(matrix.numel)]


def _is_work(node: Node) -> bool:
    return isinstance(node, Call) and bool(node.reason)


class _Usage:
    """How each node is read, looking through views."""

    def __init__(self, nodes: list[Node], choices: Choices) -> None:
        self.reads: dict[Node, float] = defaultdict(float)
        """How many times each element is read. A broadcast counts once, since its value can be hoisted."""
        self.broadcast: set[Node] = set()
        self.feeds_broadcast: set[Node] = set()
        """Nodes that are broadcast, perhaps after some arithmetic."""
        self.last: dict[Node, int] = defaultdict(int)
        self.in_window: set[Node] = set()
        """Nodes that have the shape of all a window's taps, and are therefore far too large to store."""
        self.copies: dict[Node, int] = defaultdict(int)
        """How many times an unrolled window that reads the node would write it out."""
        self.slices: dict[Node, int] = defaultdict(int)
        self.pieces = {each.node for node in nodes if isinstance(node, Assemble) for each in node.pieces}
        self.in_epilogues: set[Node] = set()
        """What follows element by element from a GEMM whose kernel can take no reduction of whole rows."""
        for node in nodes:
            follows = isinstance(node, Map | Reindex) and any(
                each in self.in_epilogues and each.numel == node.numel for each in node.operands
            )
            if follows or (isinstance(node, TiledContraction) and node.tiling.column_dim is None):
                self.in_epilogues.add(node)
        for node in reversed(nodes):
            for operand in set(node.operands):
                share = 1.0
                if isinstance(node, Reindex):
                    distinct = math.prod(axis.extent for axis in {axis for at in node.index for axis in at.axes})
                    share = self.reads[node] * distinct / operand.numel
                    self.slices[operand] += distinct < operand.numel
                    if distinct < node.numel or node in self.broadcast:
                        self.broadcast.add(operand)
                elif isinstance(node, Gather) and operand is node.source:
                    share = node.numel / operand.numel
                elif isinstance(node, TiledContraction | Stepped):
                    share = 0.0  # what it computes in place is for the rare exact path, or is read once
                if operand in self.broadcast or (node in self.feeds_broadcast and isinstance(node, Map | Reindex)):
                    self.feeds_broadcast.add(operand)
                self.reads[operand] += share
                self.last[operand] = max(
                    self.last[operand], self.last[node] if isinstance(node, Reindex) else node.serial
                )
                if (isinstance(node, Reduce) and node.window) or (node in self.in_window and isinstance(node, Map)):
                    self.in_window.add(operand)
                if isinstance(node, Reduce) and node.window and is_unrolled(node, choices):
                    self.copies[operand] = max(self.copies[operand], node.extent)
                elif node in self.in_window:
                    self.copies[operand] = max(self.copies[operand], self.copies[node])


def _own_cost(node: Node) -> int:
    if isinstance(node, Map):
        return OPS[node.op].cost if node.op in OPS else 0
    if isinstance(node, Assemble):
        return len(node.pieces) - 1
    return size_hint(node.extent) if isinstance(node, Reduce) else 2 * LOAD_COST * isinstance(node, Gather)


def _repeats(node: Node) -> int:
    return size_hint(node.extent) if isinstance(node, Reduce) else 1


def is_unrolled(node: Reduce, choices: Choices) -> bool:
    limit = choices.unrolled_taps if node.window else min(choices.unrolled_taps, MAX_UNROLLED_REDUCTION)
    return node.positions is None and not node.swept and not varies(node.extent) and node.extent <= limit


def _needs_own_loop(node: Node, choices: Choices, usage: _Usage) -> bool:
    if isinstance(node, Reduce):
        return not is_unrolled(node, choices) or (
            node in usage.feeds_broadcast and not (node.window or choices.generates)
        )
    return isinstance(node, Assemble) and len(node.pieces) > MAX_INLINE_PIECES


def _repeated_too_often(node: Node, cost: int, leaves: frozenset[Node], choices: Choices, usage: _Usage) -> bool:
    if node in usage.in_window or not leaves:
        return False
    if node in usage.broadcast:
        return cost > (HEAVY if choices.generates else 2 * choices.recompute) + 2 * LOAD_COST  # all layers may read it
    repeats = usage.reads[node] - 1
    large = [leaf for leaf in leaves if 2 * leaf.numel >= node.numel]
    return repeats > 0.25 and (
        repeats * (cost - LOAD_COST) > choices.recompute or (len(large) > 1 and choices.recompute < 50)
    )


def _narrows_a_gemm(node: Node, leaves: frozenset[Node], usage: _Usage) -> bool:
    """If what follows a GEMM cannot join its kernel, as what reads several slices cannot, store the fewest bytes."""
    wider = [each for each in leaves if each.numel == node.numel and each.nbytes > node.nbytes]
    products = [each for each in wider if any(isinstance(x, TiledContraction) for x in (each, *each.operands))]
    is_last = usage.slices[node] > 1 or (
        node in usage.in_epilogues and node.dtype in HALVES and usage.reads[node] > 1.25
    )
    return bool(products) and (is_last or isinstance(node.operands[0], TiledContraction))


def _holds_more_memory(node: Node, leaves: frozenset[Node]) -> bool:
    """Whether putting the node off keeps more alive than storing it would."""
    return sum(leaf.nbytes for leaf in leaves if not isinstance(leaf, Input)) > 1.25 * node.nbytes


def with_eager_placements(graph: Graph) -> Graph:
    """Copies each output that rewrites have left with other strides than eager's, or in memory that is not its own."""
    outputs, layouts, owners = list(graph.outputs), dict(graph.layouts), dict[int, Node]()
    taken = {*graph.inputs, *exported(graph, graph.updates, may_share=False)}
    for at, placement in graph.placements.items():
        node = outputs[at]
        if placement.order is None or (isinstance(node, Call) and node.strides is None):
            continue
        if placement.owner not in owners:
            found, wanted = place(graph, node, may_share=False), dense_strides(node.shape, placement.order)
            pairs = zip(node.shape, found.strides, wanted, strict=True)
            if found.base in taken or any(size != 1 and ours != theirs for size, ours, theirs in pairs):
                layouts[node := copy(node)] = wanted
            else:
                taken.add(found.base)
            owners[placement.owner] = node
        outputs[at] = owners[placement.owner]
    return replace(graph, outputs=outputs, layouts=layouts)


def update_layout(graph: Graph, target: Input, value: Node) -> None:
    """Lay a new value out as the input that it updates, so that a kernel can write it there."""
    if target.strides is not None and is_dense(target.shape, target.strides) and not isinstance(value, Reindex):
        graph.layouts[value] = target.strides


def as_updated_input(graph: Graph, output: Any) -> Any:
    """An input with gaps gets its new value by a copy. A result that views that value must view the input."""
    source = output.source if isinstance(output, Reindex) else output
    for target, value in graph.updates.items():
        if value is source and not is_dense(target.shape, target.strides or ()):
            view = reindex(target, output.shape, output.index) if output is not source else target
            return view if place(graph, view, may_share=False).base is target else output
    return output
