"""Which elements of each tensor can reach a result: a backward analysis, whose answers are predicates on the inputs.

An element that is not live may hold anything. Every step may count too many as live, so a condition that cannot be
carried further is simply dropped. A NaN times zero is NaN, so an element with a weight of zero is live unless it is
known to be finite.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import THIN, Attention, Matmul
from kernelwright.compiler.ir.graph import (
    Assemble,
    Call,
    Constant,
    Gather,
    Graph,
    Map,
    Node,
    Reduce,
    Reindex,
    Shape,
    dim_axes,
    nodes_in,
    own_index,
)
from kernelwright.compiler.ir.index import Axis, Digit, Expr, Within, dense_strides, expr, ravel, unravel
from kernelwright.compiler.ir.rebuild import viewed
from kernelwright.compiler.ir.sizes import Undecided, at_most
from kernelwright.compiler.passes.finiteness import Finiteness
from kernelwright.compiler.passes.input_masks import Flag, InputMasks

Condition = Flag | Within
Live = frozenset[frozenset[Condition]]
"""An element is live if it meets all the conditions of one of these sets. They are written in the node's axes."""
ALL: Live = frozenset([frozenset()])
MAX_TERMS = 8
SHOW_SIGN, LOSE_SIGN = ("atan2", "copysign", "pow", "rsqrt"), ("abs", "exp", "exp2", "hypot", "eq", "ne", "lt", "le")
"""Of a zero."""


def either(terms: Iterable[frozenset[Condition]]) -> Live:
    found = set(terms)
    found = {each for each in found if not any(other < each for other in found)}
    return frozenset(found if len(found) <= MAX_TERMS else [frozenset.intersection(*found)])


def both(live: Live, conditions: Iterable[Condition]) -> Live:
    more = frozenset(conditions)
    return either(each | more for each in live)


def _moved(live: Live, move: Callable[[Expr], Expr | None]) -> Live:
    """With each condition's index moved. Where that gives None, the condition is dropped."""

    def conditions(term: Iterable[Condition]) -> Iterator[Condition]:
        for each in term:
            with suppress(Undecided):
                if (index := move(each.index)) is None:
                    continue
                if isinstance(each, Flag):
                    yield Flag(each.node, index)
                elif not (within := Within(index, each.size)).always:
                    yield within

    return either(frozenset(conditions(term)) for term in live)


def substituted(live: Live, shape: Shape, index: Sequence[Expr]) -> Live:
    """For `node[index]`, where `live` is for a node of this shape."""
    places = dict(zip(dim_axes(shape), index, strict=True))
    return _moved(live, lambda at: at.substitute(places))


def _rows(live: Live, shape: Shape, flat: Shape) -> Live:
    """The rows that have a live element, once it is reshaped to (batch, rows, columns)."""
    live = substituted(live, shape, unravel(ravel(own_index(flat), dense_strides(flat)), shape))
    return _moved(live, lambda at: None if dim_axes(flat)[2] in at.axes else at)


def _inverse(axes: Sequence[Axis], index: Sequence[Expr], source: Shape) -> Mapping[Axis, Expr]:
    """A guess at the position of a view that reads each position of its source."""
    found, seen = dict.fromkeys(axes, expr(0)), set()
    for at, rest in zip(index, own_index(source), strict=True):
        start = at.constant
        for atom, step in at.terms:
            if not at_most(1, step):
                break
            axis, value = expr(atom), rest // step - start // step
            if isinstance(atom, Digit):
                axis, value = atom.inner, (value % atom.modulus if atom.modulus else value) * atom.divisor
            for each in (each for each in axes if expr(each) == axis and atom not in seen):
                found[each] += value
            rest, start = rest % step, start % step
            seen.add(atom)
    return found


@lru_cache(maxsize=1024)
def _coverage(shape: Shape, index: tuple[Expr, ...], source: Shape) -> tuple[Mapping[Axis, Expr], list[Within]]:
    """The inverse, and conditions on the source's rows that hold wherever the view reads it."""
    back, forth = _inverse(dim_axes(shape), index, source), dict(zip(dim_axes(source), index, strict=True))
    edges = [Within(at, axis.extent) for axis, at in back.items()]
    edges += [Within(own - at.substitute(back), 1) for own, at in zip(own_index(source), index, strict=True)]
    edges = [each for each in edges if not each.always and each.index.axes.isdisjoint(dim_axes(source)[-1:])]
    return back, [each for each in edges if Within(each.index.substitute(forth), each.size).always]


def _of_source(live: Live, shape: Shape, index: Sequence[Expr], source: Shape) -> Live:
    """For the source of a view. Each condition is kept only if it is proved to hold wherever the view is live."""
    try:
        back, edges = _coverage(shape, tuple(index), source)
    except Undecided:
        return ALL
    forth = dict(zip(dim_axes(source), index, strict=True))
    return both(_moved(live, lambda at: x if (x := at.substitute(back)).substitute(forth) == at else None), edges)


def _loses_sign(node: Node) -> bool:
    """Whether it gives the same for either zero. PyTorch's sums start from +0."""
    match node:
        case Map(op="add" | "sub"):
            return any(isinstance(each, Constant) and each.number for each in node.arguments)
        case Map():
            return node.op in LOSE_SIGN or (node.op == "mul" and node.arguments[0] is node.arguments[1])
        case Reduce():
            return node.kind == "sum"
    return isinstance(node, Matmul | Attention)


class Liveness:
    def __init__(self, graph: Graph, masks: InputMasks) -> None:
        self.masks, nodes = masks, graph.nodes()
        self.finiteness = Finiteness(graph, masks)
        self.in_doubt = Flag(build.full((1,), True, torch.bool), expr(0))
        """Stands for the failure of the tests that show all of `times_zero` to be finite."""
        self.times_zero: set[Node] = set()
        self.live: dict[Node, Live] = dict.fromkeys(nodes_in([graph.outputs, graph.updates]), ALL)
        self.rows: dict[Node, Live] = {}
        """In the axes of A."""
        self.factors: dict[Node, Node] = {}
        """For a product with a mask, the mask. Where that is zero, the other factor is not live."""
        self.weighted: set[Node] = set()
        """Tensors whose dead elements are summed with a weight of zero."""
        self.signed: set[Node] = set()
        """Where the sign of a zero could change more than a sign of zero."""
        self.after_matmul: set[Node] = set()
        for node in nodes:
            if isinstance(node, Matmul) or not self.after_matmul.isdisjoint(node.operands):
                self.after_matmul.add(node)
        for node in (each for each in reversed(nodes) if each in self.after_matmul):
            self.signed.update(self.signed_operands(node))
            known = self.operands(node, self.live.setdefault(node, ALL))
            for at, operand in enumerate(node.operands):
                self.live[operand] = either([*self.live.get(operand, ()), *known.get(at, ALL)])

    def with_weight(self, live: Live, has_weight: Flag, *nodes: Node) -> Live:
        """For nodes that are multiplied by zero where the flag is false."""
        self.times_zero.update(nodes)
        return either([*both(live, [has_weight]), *both(live, [self.in_doubt])])

    def signed_operands(self, node: Node) -> Sequence[Node]:
        op = node.op if isinstance(node, Map) else ""
        passes_on = node in self.signed and not _loses_sign(node)
        if passes_on or op in SHOW_SIGN or op.endswith("_bits") or isinstance(node, Call):
            return node.operands
        return node.operands[1:] if op == "div" else ()

    def operands(self, node: Node, live: Live) -> dict[int, Live]:
        """By position. Those that are left out are live throughout: indices, so that a bad one still raises."""
        match node:
            case Map() if node.dtype.is_floating_point or node.dtype == torch.bool:
                return self.arguments(node, live)
            case Reindex():
                return {0: _of_source(live, node.shape, node.index, node.source.shape)}
            case Gather():
                return {0: self.looked_up(node, live)}
            case Reduce():
                return {0: live}
            case Assemble():
                own = ([at + x for at, x in zip(own_index(p.node.shape), p.start, strict=True)] for p in node.pieces)
                return dict(enumerate([live] * bool(node.background) + [substituted(live, node.shape, x) for x in own]))
            case Matmul():
                self.rows[node] = _rows(live, node.shape, node.flat_shape)
                return {0: self.rows[node]} | self.pooled(node)
            case Attention():
                self.rows[node] = rows = _rows(live, node.shape, (*node.a.shape[:2], node.values.shape[1]))
                logits = (at for at, each in enumerate(node.operands) if each in (node.logits, *node.unmasked[:1]))
                return dict.fromkeys([0, *(at for at in logits if at > 2)], rows) | self.attended(node)
        return {}

    def arguments(self, node: Map, live: Live) -> dict[int, Live]:
        first, last = node.arguments[0], node.arguments[-1]
        if node.op == "where" and first in self.masks:
            cases = (first, build.apply("not", first))
            return {at: both(live, [self.masks.flag(each)]) for at, each in enumerate(cases, 1)}
        if node.op == "mul" and node not in self.signed and node.dtype.is_floating_point:
            for at, mask in ((0, last), (1, first)):
                if mask in self.masks and (other := node.arguments[at]) not in self.finiteness.unknown:
                    self.factors[node] = mask
                    return {at: self.with_weight(live, self.masks.flag(build.apply("ne", mask, 0)), other)}
        return dict.fromkeys(range(len(node.arguments)), live)

    def looked_up(self, node: Gather, live: Live) -> Live:
        """As a view with one more axis for each tensor of positions."""
        sizes = [size for at, size in zip(node.index, node.source.shape, strict=True) if isinstance(at, Node)]
        own = own_index(shape := (*node.shape, *sizes))
        more, index = iter(own[len(node.shape) :]), []
        for each in node.index:
            index.append(next(more) if isinstance(each, Node) else each)
            if isinstance(each, Node) and each in self.masks:
                sides = build.reindex(each, shape, own[: len(node.shape)]), build.position(shape, index[-1])
                live = both(live, [self.masks.flag(build.apply("eq", *(build.cast(x, torch.int64) for x in sides)))])
        return _of_source(live, shape, index, node.source.shape)

    def pooled(self, node: Matmul) -> dict[int, Live]:
        """A mask of a few rows gives the weights of the other operand's terms."""
        for at, (operand, mask) in enumerate(((node.a, node.b), (node.b, node.a))):
            if at_most(mask.shape[1], THIN) and mask in self.masks and operand not in self.finiteness.unknown:
                self.weighted.add(viewed(operand)[0])
                return {at: self.with_weight(ALL, self.masks.flag(build.apply("ne", mask, 0), 1), operand)}
        return {}

    def attended(self, node: Attention) -> dict[int, Live]:
        """Dead queries count too, so that all layers have the same answer."""
        if not self.finiteness.unknown.isdisjoint((node.b, node.values)) or not (shown := self.masks.shown_keys(node)):
            return {}
        self.weighted.update(viewed(each)[0] for each in (node.b, node.values))
        live, (batch, key, _) = self.with_weight(ALL, shown, node.b, node.values), own_index(node.b.shape)
        return {1: substituted(live, node.logits.shape, [batch, expr(0), key]), 2: live}
