"""Tells each linear layer which of its rows cannot reach a result, as those of padded tokens cannot."""

import math
from functools import reduce

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Attention, Matmul
from kernelwright.compiler.ir.graph import Graph, Node, Scan, Shape, changed, own_index
from kernelwright.compiler.ir.index import expr, unravel
from kernelwright.compiler.ir.rebuild import Hoister, viewed
from kernelwright.compiler.ir.sizes import size_hint
from kernelwright.compiler.passes.base import Context, graph_pass
from kernelwright.compiler.passes.finiteness import largest
from kernelwright.compiler.passes.input_masks import Flag, InputMasks
from kernelwright.compiler.passes.liveness import ALL, Condition, Live, Liveness, substituted

LEAST_ROWS, LEAST_WEIGHTS = 16, 2048


def _skip_dead_rows(graph: Graph, context: Context) -> Graph:
    if context.generates or context.trains or not any(_suits(node, context) for node in graph.nodes()):
        return graph
    found = Liveness(graph, InputMasks(graph, context.weights))
    rows = {node: live for node, live in found.rows.items() if live != ALL and _suits(node, context)}
    return _Skipper(graph, context, found, rows).run() if rows else graph


skip_dead_rows_on_cpu = graph_pass("dead rows on a CPU", needs=lambda target: target.is_cpu)(_skip_dead_rows)
skip_dead_rows = graph_pass("dead rows", by_default=False, needs=lambda target: target.mma)(_skip_dead_rows)


def _suits(node: Node, context: Context) -> bool:
    if isinstance(node, Attention):
        return context.target.is_cpu
    if not isinstance(node, Matmul) or node.hidden or node.dtype not in context.target.tiled_dtypes:
        return False
    return (
        node.a.shape[0] == 1 and size_hint(node.a.shape[1]) >= LEAST_ROWS and size_hint(node.b.numel) >= LEAST_WEIGHTS
    )


class _Skipper(Hoister):
    """A dead row may come to hold a NaN where PyTorch's is finite, so none is left to be multiplied by zero."""

    def __init__(self, old: Graph, context: Context, found: Liveness, rows: dict[Node, Live]) -> None:
        super().__init__(old)
        self.context, self.found, self.rows = context, found, rows
        self.spoilt: set[Node] = set()
        """Old nodes whose dead elements may differ from PyTorch's."""
        self.tables: dict[tuple[Live, object], Node] = {}

    def replace(self, old: Node, copy: Node) -> Node:
        live, is_spoilt = self.found.live.get(old, ALL), not self.spoilt.isdisjoint(old.operands)
        if isinstance(old, Matmul) and old in self.rows:
            copy, is_spoilt = changed(copy, dead=self.table(self.rows[old], old.a.shape)), True
        elif isinstance(copy, Attention) and old in self.rows:
            copy, is_spoilt = self.without_dead_queries(copy, self.rows[old]), True
        if is_spoilt and old in self.found.factors:
            has_weight = build.apply("ne", self.new[self.found.factors[old]], 0)
            copy = _zero_unless(build.add(has_weight, self.holds(self.found.in_doubt, old.shape)), copy)
        if is_spoilt and live != ALL:
            self.spoilt.add(old)
            copy = _zero_unless(self.predicate(live, old.shape), copy) if old in self.found.weighted else copy
        return copy

    def without_dead_queries(self, node: Attention, live: Live) -> Attention:
        """They see no key."""
        batch, rows, keys = shape = node.logits.shape
        if node.shown:
            if (key := (live, (viewed(node.shown)[0], *viewed(node.shown)[1], shape))) not in self.tables:
                self.tables[key] = build.mul(node.shown, self.predicate(live, (batch, rows, 1)))
            return changed(node, shown=self.tables[key])
        before, after = node.hidden or [build.full((batch, rows, 1), 0, torch.int32)] * 2
        before = build.where(self.predicate(live, before.shape), before, build.full((), keys, before.dtype))
        return changed(node, hidden=(before, after), unmasked=())

    def table(self, live: Live, shape: Shape) -> Node:
        rows = shape[1]
        if (live, rows) not in self.tables:
            by_row = substituted(live, shape, [expr(0), *own_index([rows]), expr(0)])
            dead = build.pad(build.cast(build.apply("not", self.predicate(by_row, (rows,))), torch.int32), [1], [0], 0)
            self.tables[live, rows] = table = Scan(dead.shape, torch.int32, "sum", dead, 0)
            self.graph.origins[table] = "dead_rows"
        return self.tables[live, rows]

    def predicate(self, live: Live, shape: Shape) -> Node:
        def order(each: Condition) -> tuple[int, str]:
            return each.node.serial if isinstance(each, Flag) else -size_hint(each.size), each.index.key

        terms = sorted((sorted(term, key=order) for term in live), key=lambda term: list(map(order, term)))
        true = build.full(shape, True, torch.bool)
        return reduce(build.add, (reduce(build.mul, [self.holds(x, shape) for x in term] or [true]) for term in terms))

    def holds(self, condition: Condition, shape: Shape) -> Node:
        if not isinstance(condition, Flag):
            place = build.position(shape, condition.index)
            return build.mul(build.less(-1, place), build.less(place, build.full((), condition.size, place.dtype)))
        if condition == self.found.in_doubt and condition.node not in self.early:
            self.early[condition.node] = self.has_nan_or_infinity()
        return build.reindex(self.hoisted(condition.node), shape, unravel(condition.index, condition.node.shape))

    def has_nan_or_infinity(self) -> Node:
        """A CPU tests the weights when it packs them."""
        tests = self.found.finiteness.tests(self.found.times_zero)
        weights = [each for each in tests if self.context.target.is_cpu and each in self.context.weights]
        peak = largest(self.hoisted(each) for each in tests if each not in weights)
        if weights:
            peak = build.apply("maximum", peak, self.graph.prepare(build.copy(largest(weights))))
        self.graph.origins[found := build.stored(build.apply("not", build.less(peak, math.inf)))] = "is_not_finite"
        return found


def _zero_unless(condition: Node, node: Node) -> Node:
    return build.copy(build.where(condition, node, 0), node.dtype)
