"""Scatters into an input that the call updates, such as a cache, done in that input's own memory."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kernelwright.compiler.frontend.aten import fp8
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.graph import (
    Assemble,
    Call,
    Graph,
    Input,
    Map,
    Node,
    Reindex,
    Scatter,
    changed,
    dim_axes,
    nodes_in,
    own_index,
    reachable,
)
from kernelwright.compiler.ir.index import Expr, dense_strides, is_dense, ravel
from kernelwright.compiler.ir.program import CHEAP_COPY
from kernelwright.compiler.ir.rebuild import Rebuilder
from kernelwright.compiler.ir.sizes import at_most, size_hint
from kernelwright.compiler.passes.base import Context, graph_pass

At = tuple[Expr, ...]
MOST_STEPS = 200


@graph_pass("scatters in place", exact=True)
def scatter_in_place(graph: Graph, context: Context) -> Graph:
    if not any(isinstance(node, Scatter) and not node.is_distinct for node in graph.nodes()):
        return graph
    for updated in list(graph.updates):
        if context.target.is_cpu and len(graph.updates) > 1 and size_hint(updated.nbytes) <= CHEAP_COPY:
            continue
        target, value = _as_kernels_see(graph, updated)
        if is_dense(updated.shape, updated.strides or ()) and (states := _states(target, value)):
            writer = _Writer(graph, target, value, states)
            graph = new if writer.keeps_what_is_read(new := writer.run(), updated) else graph
    return graph


def _as_kernels_see(graph: Graph, updated: Input) -> tuple[Node, Node]:
    """An input and its new value. Of an fp8 tensor, their codes."""
    value = graph.updates[updated]
    if updated.dtype in fp8.DTYPES and (codes := fp8.codes_in(value)):
        views = [x for x in graph.readers()[updated] if isinstance(x, Call) and x.args == (updated, torch.uint8)]
        return views[0] if views else updated, codes
    return updated, value


@dataclass(frozen=True)
class _State:
    """A node as `target[at]`, once these scatters have been done in the target."""

    at: At
    writes: frozenset[Node] = frozenset()


def _are_apart(first: At, second: At) -> bool:
    return any(at_most(a.high + 1, b.low) or at_most(b.high + 1, a.low) for a, b in zip(first, second, strict=True))


def _encloses(outer: At, numel: int, inner: At) -> bool:
    is_box = math.prod(at.high - at.low + 1 for at in outer) == numel
    return is_box and all(at_most(a.low, b.low) and at_most(b.high, a.high) for a, b in zip(outer, inner, strict=True))


def _is_one_to_one(at: At, node: Node, target: Node) -> bool:
    offset, reach = ravel(at, dense_strides(target.shape)), 0
    steps = [(offset.stride(axis), axis.extent) for axis in dim_axes(node.shape) if axis.extent != 1]
    for step, extent in sorted(steps, key=lambda pair: size_hint(pair[0] or 0)):
        if step is None or not at_most(reach + 1, step):
            return False
        reach += step * (extent - 1)
    return True


def _moved(at: At, shape: Sequence[int], index: Sequence[Expr]) -> At:
    return tuple(each.substitute(dict(zip(dim_axes(shape), index, strict=True))) for each in at)


def _states(target: Node, value: Node) -> dict[Node, _State]:
    """Of the nodes from an input to its new value. Empty unless only scatters make the one of the other."""
    states: dict[Node, _State] = {target: _State(tuple(own_index(target.shape)))}

    def assembled(node: Assemble) -> _State | None:
        at = states[node.background].at if node.background else states[target].at
        if not node.background and node.shape != target.shape:
            return None
        writes = frozenset().union(*(states[each].writes for each in node.operands))
        outside = set(writes - states[node.background].writes) if node.background else set()
        for piece in node.pieces:
            own, index = states[piece.node], zip(own_index(piece.node.shape), piece.start, strict=True)
            if own.at != _moved(at, node.shape, [position + start for position, start in index]):
                return None
            if not all(_are_apart(own.at, states[each].at) for each in writes - own.writes):
                return None
            outside -= {each for each in outside if _encloses(own.at, piece.node.numel, states[each].at)}
        return None if outside or not _is_one_to_one(at, node, target) else _State(at, writes)

    def follows(node: Node, depth: int = 0) -> bool:
        if node not in states:
            sources = node.operands if isinstance(node, Assemble) else node.operands[:1]
            if node.dtype != target.dtype or depth > MOST_STEPS or not _only_moves(node):
                return False
            if not all(follows(each, depth + 1) for each in sources):
                return False
            state: _State | None = (first := states[sources[0]])
            if isinstance(node, Reindex):
                state = _State(_moved(first.at, node.source.shape, node.index), first.writes)
            elif isinstance(node, Scatter):
                state = _State(first.at, first.writes | {node}) if _is_one_to_one(first.at, node, target) else None
            elif isinstance(node, Assemble):
                state = assembled(node)
            states.update({node: state} if state else {})
        return node in states

    if not follows(value) or states[value].at != states[target].at or not states[value].writes:
        return {}
    pairs = itertools.combinations(sorted(states[value].writes, key=lambda node: node.serial), 2)
    return states if all(a in states[b].writes or _are_apart(states[a].at, states[b].at) for a, b in pairs) else {}


def _only_moves(node: Node) -> bool:
    if isinstance(node, Scatter):
        return not node.view and not node.is_distinct
    return node.op in ("copy", "stored") if isinstance(node, Map) else isinstance(node, Reindex | Assemble)


class _Writer(Rebuilder):
    def __init__(self, old: Graph, target: Node, value: Node, states: dict[Node, _State]) -> None:
        super().__init__(old)
        self.states, self.value = states, value
        self.target = target
        self.versions: list[Node] = []
        """Of the target's memory, after each scatter."""
        self.regions: list[At] = []
        self.version_of: dict[Node, int] = {}

    def replace(self, old: Node, copy: Node) -> Node:
        if old is self.target:
            self.versions.append(copy)
        if old not in self.states:
            return copy
        at, writes, latest = self.states[old].at, self.states[old].writes, self.versions[-1]
        if isinstance(old, Scatter) and isinstance(copy, Scatter):

            def read_first(node: Node) -> Node:
                return build.stored(node) if self.versions[0] in reachable([node]) else node

            index = tuple(read_first(each) if isinstance(each, Node) else each for each in copy.index)
            values, mask = read_first(copy.values), copy.mask and read_first(copy.mask)
            parts = {"base": latest, "values": values, "index": index, "mask": mask, "view": (copy.shape, at)}
            self.versions.append(latest := changed(copy, shape=latest.shape, **parts))
            self.graph.layouts[latest] = self.old.strides(self.target)
            self.regions.append(at)
            self.version_of[old] = len(self.regions)
        if old is self.value:
            return latest
        if isinstance(old, Scatter | Assemble):
            version = max((self.version_of[each] for each in writes), default=0)
            return build.reindex(self.versions[version], old.shape, at)
        return copy

    def keeps_what_is_read(self, graph: Graph, updated: Input) -> bool:
        """Whether all that a scatter overwrites is read only for its own operands, which are stored before it runs."""
        ends = [*nodes_in(graph.outputs), *graph.updates.values(), *graph.effects]
        if self.versions[0] is not updated and updated in reachable(ends, {self.versions[1]}):
            return False
        for at, (before, after) in enumerate(itertools.pairwise(self.versions)):
            for reader in (each for each in reachable(ends, {after}) if before in each.operands):
                if not isinstance(reader, Reindex) or not all(_are_apart(reader.index, x) for x in self.regions[at:]):
                    return False
        return not any(each in ends for each in self.versions[:-1])
