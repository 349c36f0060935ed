"""Which nodes a loop's steps must compute in turn, and the others for all steps at once."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Matmul
from kernelwright.compiler.ir.graph import (
    Assemble,
    Gather,
    Graph,
    Map,
    Node,
    Piece,
    Reduce,
    Reindex,
    Scan,
    Shape,
    dim_axes,
    own_index,
    reachable,
)
from kernelwright.compiler.ir.loops import Carried, Loop, LoopResult, Sliced
from kernelwright.compiler.ir.rebuild import with_operands

HOISTED_BYTES = 256 << 20
"""A hoisted tensor may take this, or four times the largest that the loop walks."""
_LIFTED = (Map, Reindex, Reduce, Scan, Assemble, Gather, Matmul)


def varying(roots: Sequence[Node]) -> dict[Node, None]:
    """The nodes that `roots` need and that differ from step to step, in running order."""
    found: dict[Node, None] = {}
    for node in reachable(roots):
        if isinstance(node, Carried | Sliced) or not (isinstance(node, Loop) or found.keys().isdisjoint(node.operands)):
            found[node] = None
    stack, own = [each for each in roots if each in found], set[Node]()
    while stack:  # an earlier loop's body is no part of it
        if (node := stack.pop()) not in own:
            own.add(node)
            stack += [] if isinstance(node, Carried | Sliced) else [each for each in node.operands if each in found]
    return {each: None for each in found if each in own}


def _distinct(node: Node) -> int:
    """Its elements, without those that a broadcast repeats."""
    if not isinstance(node, Reindex):
        return node.numel
    return min(math.prod(axis.extent for axis in {x for at in node.index for x in at.axes}), node.source.numel)


def copied(graph: Graph, nodes: Iterable[Node], given: Mapping[Node, Node], into: Graph | None = None) -> dict:
    """New forms of `nodes`, in which the `given` ones are replaced. They keep their labels and layouts."""
    new, into = dict(given), into or graph
    for node in (each for each in nodes if each not in given):
        new[node] = made = with_operands(node, lambda each: new.get(each, each))
        tables: Sequence[tuple[dict, dict]] = [(graph.origins, into.origins), (graph.sources, into.sources)]
        for old, own in (*tables, (graph.layouts, into.layouts)):
            if node in old:
                own.setdefault(made, old[node])
    return new


def stacked(parts: Sequence[Node]) -> Node:
    shape = parts[0].shape
    pieces = [Piece(build.reshape(each, (1, *shape)), (at, *[0] * len(shape))) for at, each in enumerate(parts)]
    return build.assemble((len(parts), *shape), pieces)


def at_step(steps: Node, step: int) -> Node:
    return build.reshape(build.narrow(steps, 0, step, 1), steps.shape[1:])


def unrolled(graph: Graph, loop: Loop) -> list[Node]:
    """Its results, from a copy of the body for each step."""
    body, states, outputs = varying(loop.operands), [each.first for each in loop.states], []
    for step in range(loop.count):
        given: dict[Node, Node] = {each: at_step(each.steps, step) for each in body if isinstance(each, Sliced)}
        new = copied(graph, body, given | dict(zip(loop.states, states, strict=True)))
        states = [new.get(each, each) for each in loop.nexts]
        outputs.append([new.get(each, each) for each in loop.outputs])
    return [*states, *map(stacked, zip(*outputs, strict=True))]


def result_shapes(count: int, states: Sequence[Node], outputs: Sequence[Node]) -> list[tuple[Shape, torch.dtype]]:
    return [*((x.shape, x.dtype) for x in states), *(((count, *x.shape), x.dtype) for x in outputs)]


def results_of(loop: Loop) -> list[Node]:
    return [LoopResult(*each, loop, at) for at, each in enumerate(result_shapes(loop.count, loop.states, loop.outputs))]


class Body:
    """What follows from no state is hoisted, unless that would store far more than it reads."""

    def __init__(self, graph: Graph, loop: Loop) -> None:
        self.graph, self.loop, self.varying = graph, loop, varying(loop.operands)
        self.room = max([HOISTED_BYTES, *(4 * each.steps.nbytes for each in self.varying if isinstance(each, Sliced))])
        self.serial: dict[Node, None] = {}
        """What each step computes."""
        for node in self.varying:
            if not isinstance(node, Sliced) and not self.can_be_hoisted(node):
                self.serial[node] = None
        self.whole: dict[Node, Node] = {each: each.steps for each in self.varying if isinstance(each, Sliced)}
        """With a first dimension for time."""

    def can_be_hoisted(self, node: Node) -> bool:
        if not self.can_be_lifted(node) or not self.serial.keys().isdisjoint(node.operands):
            return False
        if isinstance(node, Map):
            return node.numel <= max(_distinct(each) for each in node.operands if each in self.varying)
        return isinstance(node, Reindex | Reduce | Scan) or self.loop.count * node.nbytes <= self.room

    def can_be_lifted(self, node: Node) -> bool:
        if isinstance(node, Matmul):
            return node.bias not in self.varying and not node.hidden
        return isinstance(node, _LIFTED) and not getattr(node, "window", False)

    def lifted(self, root: Node) -> Node:
        """Its values in all steps. It may follow from a state only through nodes that are in `whole`."""
        if root not in self.varying:
            return build.expand(root, (self.loop.count, *root.shape))
        for node in (each for each in reachable([root], self.whole) if each in self.varying):
            self.whole[node] = made = self.lift(node)
            for labels in (self.graph.origins, self.graph.sources):
                if node in labels:
                    labels.setdefault(made, labels[node])  # type: ignore[arg-type]
        return self.whole[root]

    def lift(self, node: Node) -> Node:
        count, lifted = self.loop.count, self.lifted
        shape = (count, *node.shape)
        time, *rest = own_index(shape)
        moved = dict(zip(dim_axes(node.shape), rest, strict=True))
        match node:
            case Map():
                return Map(shape, node.dtype, node.op, tuple(map(lifted, node.arguments)))
            case Reindex():
                return build.reindex(lifted(node.source), shape, [time, *(x.substitute(moved) for x in node.index)])
            case Reduce():
                dims, positions = tuple(dim + 1 for dim in node.dims), node.positions and lifted(node.positions)
                return Reduce(shape, node.dtype, node.kind, lifted(node.source), dims, positions)
            case Scan():
                return Scan(shape, node.dtype, node.kind, lifted(node.source), node.dim + 1)
            case Assemble():
                pieces = tuple(Piece(lifted(each.node), (0, *each.start)) for each in node.pieces)
                return Assemble(shape, node.dtype, pieces, node.background and lifted(node.background))
            case Gather():
                index = [lifted(x) if isinstance(x, Node) else x.substitute(moved) for x in node.index]
                if node.source in self.varying:
                    return Gather(shape, node.dtype, lifted(node.source), (time, *index))
                return Gather(shape, node.dtype, node.source, tuple(index))
        assert isinstance(node, Matmul)
        batch, rows, depth = node.a.shape
        if node.b in self.varying:
            a, b = (build.reshape(lifted(each), (count * batch, *each.shape[1:])) for each in (node.a, node.b))
            return Matmul(shape, node.dtype, a, b, node.bias)
        a = build.reshape(build.permute(lifted(node.a), [1, 0, 2, 3]), (batch, count * rows, depth))
        product = Matmul((batch, count, rows, node.b.shape[1]), node.dtype, a, node.b, node.bias)
        return build.reshape(build.permute(product, [1, 0, 2, 3]), shape)

    def reached(self, root: Node, stops: Iterable[Node]) -> list[Node]:
        """The serial nodes between `stops` and `root`."""
        return [each for each in reachable([root], set(stops)) if each in self.serial]


def sunk_outputs(body: Body, sinks_all: bool = False) -> tuple[Node, ...]:
    """The outputs that the loop must give, if what can be done afterwards for all steps at once is left out.

    That is views and conversions; and products of states that are not much larger than the output.
    """
    loop, kept = body.loop, list[Node]()
    nexts = [x for each in loop.nexts for x in _passed(each) if x in body.serial]
    for output in loop.outputs:
        between = body.reached(output, nexts)
        read = [x for x in nexts if x is output or any(x in each.operands for each in between)]
        pays = any(isinstance(x, Matmul) for x in between) and sum(x.numel for x in read) <= 4 * output.numel
        if all(map(body.can_be_lifted, between)) and (sinks_all or pays):
            kept += read
        else:
            kept += [each for each in _passed(output)[-1:] if each in body.serial]
    return tuple(dict.fromkeys(kept))


def _passed(node: Node) -> list[Node]:
    """It, and what it is a view or a conversion of."""
    chain = [node]
    while isinstance(node, Reindex) or (isinstance(node, Map) and node.op in ("copy", "cast")):
        if node.operands[0].numel > node.numel:
            break
        chain.append(node := node.operands[0])
    return chain
