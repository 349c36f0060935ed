"""Masks that follow cheaply from a graph's inputs, and so can be known before its first matmul."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Attention, Scores
from kernelwright.compiler.ir.graph import (
    Assemble,
    Constant,
    Gather,
    Graph,
    Input,
    Map,
    Node,
    Position,
    Reduce,
    Reindex,
    Scan,
    dim_axes,
    own_index,
    reachable,
)
from kernelwright.compiler.ir.index import Axis, Digit, Expr, dense_strides, expr, ravel
from kernelwright.compiler.ir.ops import HEAVY, OPS
from kernelwright.compiler.ir.rebuild import viewed
from kernelwright.compiler.ir.sizes import divides, varies

MAX_OPS = 64
LEAST, MODERATE = -3e38, 1e30
"""Beside a logit above -MODERATE, one that has LEAST added has no weight. The least fp32 and bf16 are below that."""


@dataclass(frozen=True)
class Flag:
    """An element of a boolean tensor, by its place in row-major order."""

    node: Node
    index: Expr


class InputMasks:
    """Equal masks give equal flags, though each layer may have nodes of its own for them."""

    def __init__(self, graph: Graph, weights: Collection[Input]) -> None:
        self.arguments = {each for each in graph.inputs if each not in weights}
        self.ops: dict[Node, int] = {}
        """For each mask, how many ops it takes if none is shared."""
        self.known: dict[object, Node] = {}
        self.early: set[Node] = set()
        for node in graph.nodes():
            if _can_run_early(node) and node not in graph.updates and self.early.issuperset(node.operands):
                self.early.add(node)
                parts = node.operands if isinstance(node, Map | Reindex) else ()
                ops = 1 + sum(self.ops.get(each, MAX_OPS) for each in parts)
                is_heavy = isinstance(node, Map) and node.op in OPS and OPS[node.op].cost >= HEAVY
                self.ops |= {node: ops} if ops <= MAX_OPS and not is_heavy else {}

    def __contains__(self, node: Node) -> bool:
        """Whether it is a mask that an argument can change. An embedding or a learned bias is none."""
        sources = reachable([node]) if node in self.ops else []
        is_embedded = any(isinstance(each, Gather) and each.dtype.is_floating_point for each in sources)
        return not is_embedded and not self.arguments.isdisjoint(sources)

    def is_given(self, node: Node) -> bool:
        return not self.arguments.isdisjoint(reachable([node]))

    def flag(self, mask: Node, any_along: int | None = None) -> Flag:
        """In the axes of `mask`, which is boolean."""
        small, index = _unrepeated(mask)
        if (key := (_structure(small), small.shape, any_along)) not in self.known:
            self.known[key] = small if any_along is None else build.reduce("max", small, [any_along])
        index = [expr(0) if dim == any_along else at for dim, at in enumerate(index)]
        return Flag(self.known[key], ravel(index, dense_strides(self.known[key].shape)))

    def shown_keys(self, node: Attention) -> Flag | None:
        """The keys that have weight for some query, in the axes of the logits."""
        offset, is_all = self.offset_of(node.logits)
        if node.softmax not in ("plain", "safe") or not self.is_given(offset):
            return None
        sources = reachable([offset])
        numbers = [each.number for each in sources if isinstance(each, Constant)]
        has_floats = any(isinstance(each, Input) and each.dtype.is_floating_point for each in sources)
        is_finite = is_all and (has_floats or any(-math.inf < each <= LEAST for each in numbers))
        if not (is_finite or has_floats or -math.inf in numbers):
            return None
        small, (sample, _, key) = _unrepeated(offset)
        if (name := (_structure(small), small.shape, "finite" if is_finite else "infinite")) not in self.known:
            self.known[name] = self.for_any_query(small, is_finite)
        shown = self.known[name]
        heads = small.shape[0] // shown.shape[0]
        return Flag(shown, ravel([sample // heads, expr(0), key], dense_strides(shown.shape)))

    def for_any_query(self, offset: Node, is_finite: bool) -> Node:
        """And for any of a sample's heads, which may each have a bias of their own."""
        if is_finite:  # a row that such a number masks throughout gives weight to every key
            has_key = build.reduce("max", build.less(-MODERATE, offset), [2])
            shown = build.apply("not", build.apply("and", build.apply("le", offset, LEAST), has_key))
        else:
            shown = build.apply("ne", offset, -math.inf)
        given = (x for x in _leaves(_structure(offset)) if isinstance(x[0], Node) and self.is_given(x[0]))
        heads = run_along(dim_axes(offset.shape)[0], [at for each in given for at in each[1:]])
        batch, rows, keys = offset.shape
        return build.reduce("max", build.reshape(shown, (batch // heads, heads * rows, keys)), [1])

    def peak_offsets(self, node: Attention) -> Node:
        """For each query, a number that is finite unless the masks make its softmax NaN."""
        small = _unrepeated(self.offset_of(node.logits)[0])[0]
        if (name := (_structure(small), small.shape, node.softmax)) not in self.known:
            peak = build.reduce("max", small, [2])
            self.known[name] = build.clamp(peak, 0, None) if node.softmax == "safe" else peak
        return self.known[name]

    def terms_of(self, logits: Node) -> tuple[Node, ...]:
        """If it is their sum, a mask's choice among them, or a copy."""
        if not isinstance(logits, Map) or not logits.arguments[-1].dtype.is_floating_point:
            return ()
        is_chosen = logits.op == "where" and logits.arguments[0] in self.ops
        return logits.arguments[is_chosen:] if is_chosen or logits.op in ("add", "copy", "cast") else ()

    def beside_offset(self, logits: Node) -> list[Node]:
        """The terms that `offset_of` leaves out."""
        if logits in self.ops:
            return []
        return [x for each in terms for x in self.beside_offset(each)] if (terms := self.terms_of(logits)) else [logits]

    def offset_of(self, logits: Node) -> tuple[Node, bool]:
        """What masks add to the scores or put in their place, and whether nothing else could hide a key."""
        if logits in self.ops:
            return build.widen(logits), True
        if isinstance(logits, Map) and (terms := self.terms_of(logits)):
            parts, are_all = zip(*map(self.offset_of, terms), strict=True)
            parts = tuple(build.cast(each, torch.float32) for each in parts)
            if len(parts) == 1:
                return parts[0], all(are_all)
            return build.apply(logits.op, *logits.arguments[: -len(parts)], *parts), all(are_all)
        return build.full(logits.shape, 0, torch.float32), all(map(_is_moderate, reachable([logits])))


def _is_moderate(node: Node) -> bool:
    """If its operands are. A logarithm, say, can hide a key as a mask does."""
    match node:
        case Constant():
            return abs(node.number) < 1e6
        case Map(op="div", arguments=(_, Constant() as divisor)):
            return abs(divisor.number) > 1e-6
        case Map():
            return node.op in ("add", "sub", "mul", "copy", "cast", "tanh", "maximum", "minimum")
    return isinstance(node, Scores | Reindex)


def _can_run_early(node: Node) -> bool:
    if isinstance(node, Map):
        return node.op != "stored"  # a scatter may write to it
    if isinstance(node, Reduce | Scan):
        return not node.source.dtype.is_floating_point
    if isinstance(node, Input):
        return node.strides is not None
    return isinstance(node, Constant | Position | Reindex | Assemble | Gather)


def _structure(node: Node) -> tuple[Any, ...]:
    """Its arithmetic, down to the elements that it reads."""
    source, index = viewed(node)
    if isinstance(source, Map):
        return source.op, source.dtype, *(_structure(build.reindex(x, node.shape, index)) for x in source.arguments)
    if isinstance(source, Position):
        return source.dtype, source.index.substitute(dict(zip(dim_axes(source.shape), index, strict=True)))
    return (source.dtype, source.number) if isinstance(source, Constant) else (source, *index)


def _leaves(structure: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    return [leaf for each in structure[2:] for leaf in _leaves(each)] if isinstance(structure[0], str) else [structure]


def run_along(axis: Axis, indices: list[Expr]) -> int:
    """How many neighbours along it are the same, as the heads of a sample are."""
    atoms = [atom for each in indices for atom, _ in each.terms if axis in expr(atom).axes]
    runs = [atom.divisor if isinstance(atom, Digit) and atom.inner == expr(axis) else 1 for atom in atoms]
    if not runs:
        return axis.extent
    return run if not varies(*runs) and divides(run := math.gcd(*runs), axis.extent) else 1


def _unrepeated(node: Node) -> tuple[Node, list[Expr]]:
    """`node` as `smaller[index]`."""
    indices, axes = [x for each in _leaves(_structure(node)) for x in each if isinstance(x, Expr)], dim_axes(node.shape)
    runs = [run_along(axis, indices) for axis in axes]
    shape = [axis.extent // run for axis, run in zip(axes, runs, strict=True)]
    smaller = build.reindex(node, shape, [at * run for at, run in zip(own_index(shape), runs, strict=True)])
    return smaller, [expr(axis) // run for axis, run in zip(axes, runs, strict=True)]
