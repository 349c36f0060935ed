"""Copying a graph with some of its nodes replaced."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Read
from kernelwright.compiler.ir.graph import (
    Call,
    Graph,
    Input,
    Node,
    Piece,
    Reindex,
    Shape,
    changed,
    own_index,
    reachable,
)
from kernelwright.compiler.ir.index import Expr, dense_strides, ravel

LIBRARY_CALL = "it is a library call"


def viewed(node: Node) -> tuple[Node, Sequence[Expr]]:
    """Any node as `source[index]`."""
    return (node.source, node.index) if isinstance(node, Reindex) else (node, own_index(node.shape))


def is_reshape(node: Node) -> bool:
    if not isinstance(node, Reindex) or node.numel != node.source.numel:
        return False
    theirs, ours = dense_strides(node.source.shape), dense_strides(node.shape)
    return ravel(node.index, theirs) == ravel(own_index(node.shape), ours)


def keeps_rows(node: Node) -> bool:
    """Whether it is a reshape that leaves the last dimension alone."""
    return isinstance(node, Reindex) and node.shape[-1:] == node.source.shape[-1:] and is_reshape(node)


def widened_view(node: Node) -> Node:
    """The same view of the widened source, so that a broadcast or a transpose is never stored."""
    source, index = viewed(node)
    return build.reindex(build.widen(source), node.shape, index)


class Rebuilder:
    """Subclasses say what stands in for a node. Order, layouts, origins and sources carry over."""

    def __init__(self, old: Graph) -> None:
        self.old = old
        self.graph = Graph(old.device, old.inputs, rewrites=list(old.rewrites), flags=set(old.flags))
        self.graph.prepared = dict(old.prepared)
        self.new: dict[Node, Node] = {}
        self.labelled: set[Node] = set()
        self.owner = ""

    def replace(self, old: Node, copy: Node) -> Node:
        """`copy` is `old` with new operands."""
        raise NotImplementedError

    def run(self) -> Graph:
        graph = self.graph
        for old in self.old.nodes():
            self.new[old] = new = self.replace(old, with_operands(old, self.new.__getitem__))
            if old in self.old.layouts:
                graph.layouts.setdefault(new, self.old.layouts[old])
            for made in reachable([new], self.labelled):
                self.labelled.add(made)
                graph.owners[made] = self.owner
                if old in self.old.origins:
                    graph.origins.setdefault(made, self.old.origins[old])
                if old in self.old.sources:
                    graph.sources.setdefault(made, self.old.sources[old])
        graph.outputs = _mapped(self.old.outputs, self.new.__getitem__)
        graph.placements = self.old.placements
        graph.updates = {target: self.new[value] for target, value in self.old.updates.items()}
        graph.effects = _mapped(self.old.effects, self.new.__getitem__)
        return graph

    def note(self, text: str) -> None:
        self.graph.rewrites += [text] * (text not in self.graph.rewrites)

    def laid_out(self, node: Node, strides: tuple[int, ...]) -> Node:
        """A tensor of its own with these strides."""
        self.graph.layouts[copy := build.copy(node)] = strides
        return copy

    @staticmethod
    def call(function: str, args: tuple[Any, ...], shape: Shape, like: Node, strides: Shape | None = None) -> Call:
        return Call(shape, like.dtype, function, args, {}, strides or dense_strides(shape), LIBRARY_CALL)


class Hoister(Rebuilder):
    """It can compute a node before the old graph does, or one that was built on the old graph's."""

    def __init__(self, old: Graph) -> None:
        super().__init__(old)
        self.early: dict[Node, Node] = {}

    def hoisted(self, node: Node) -> Node:
        for each in reachable([node], self.early):
            self.early[each] = self.new.get(each) or with_operands(each, self.early.__getitem__)
        return self.early[node]


def with_operands(node: Node, new: Callable[[Node], Node]) -> Node:
    """A copy of it, in which `new` has replaced each operand."""
    if isinstance(node, Input):
        return node
    if isinstance(node, Reindex):
        return build.reindex(new(node.source), node.shape, node.index)
    names = [each.name for each in dataclasses.fields(node) if each.name != "serial"]
    return type(node)(**{name: _mapped(getattr(node, name), new) for name in names})


class _Marker(Rebuilder):
    def __init__(self, old: Graph, marks: Mapping[Node, dict[str, Any]]) -> None:
        super().__init__(old)
        self.marks = marks

    def replace(self, old: Node, copy: Node) -> Node:
        return changed(copy, **self.marks[old]) if old in self.marks else copy


def marked(graph: Graph, marks: Mapping[Node, dict[str, Any]]) -> Graph:
    """With these fields of these nodes set."""
    return _Marker(graph, marks).run() if marks else graph


def _mapped(value: Any, new: Callable[[Node], Node]) -> Any:
    if isinstance(value, Node):
        return new(value)
    if isinstance(value, Piece):
        return Piece(new(value.node), value.start)
    if isinstance(value, Read):
        return dataclasses.replace(value, node=new(value.node))
    if isinstance(value, dict):
        return {key: _mapped(item, new) for key, item in value.items()}
    return type(value)(_mapped(item, new) for item in value) if isinstance(value, list | tuple) else value
