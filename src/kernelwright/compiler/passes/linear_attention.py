"""Causal linear attention, with or without a decay, as a scan over chunks. This only reassociates.

The weight of key j for query i must be (q_i . k_j) r_i c_j exp(a_i + b_j) where j < i, and 0 where j > i. Each chunk
attends to itself, and reads the earlier ones from a sum of their k_j v_j'. Exponents are taken relative to the largest
b so far, so no sign is assumed, and nothing overflows that would not have.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.build import add, apply, mul, sub, where
from kernelwright.compiler.ir.contractions import Matmul
from kernelwright.compiler.ir.dtypes import compute_type
from kernelwright.compiler.ir.folding import operands_of, past_copies
from kernelwright.compiler.ir.graph import Graph, Node, dim_axes, own_index
from kernelwright.compiler.ir.index import dense_strides, ravel
from kernelwright.compiler.ir.rebuild import Rebuilder, viewed
from kernelwright.compiler.passes.base import Context, graph_pass
from kernelwright.compiler.passes.masks import gap_of, masking
from kernelwright.compiler.passes.sums import is_constant_along

NOTE = "causal linear attention runs as a scan over chunks"
LEAST_CHUNK, MOST_CHUNKS, GAIN = 64, 32, 0.8
MAX_STEPS = 40


class _NoMatch(Exception):
    pass


@dataclass
class _Weights:
    """The parts of a square of weights. Each list has those of the queries, then those of the keys."""

    scores: list[Matmul] = field(default_factory=list)
    factors: tuple[list[Node], list[Node]] = field(default_factory=lambda: ([], []))
    exponents: tuple[list[Node], list[Node]] = field(default_factory=lambda: ([], []))
    leads: list[int] = field(default_factory=list)
    """For each causal mask, how far the last key that it shows is behind the query."""
    steps: int = 0

    def is_vector(self, node: Node, lists: tuple[list[Node], list[Node]], op: str = "") -> bool:
        """If so, it is listed, after `op` has inverted it."""
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise _NoMatch
        for side, dim in enumerate((2, 1)):
            if is_constant_along(node, {dim_axes(node.shape)[dim]}):
                vector = build.reshape(build.narrow(node, dim, 0, 1), node.shape[:2])
                lists[side].append(apply(op, int(op == "div"), vector) if op else vector)
                return True
        return False

    def unmasked(self, node: Node, filling: float) -> Node | None:
        if not (found := masking(node, filling)):
            return None
        (_, row, column), gap = own_index(node.shape), gap_of(found[0], not found[1])
        if gap not in (column - row, column - row + 1):
            raise _NoMatch
        self.leads.append(gap.constant)
        return found[2]

    def multiply(self, node: Node) -> None:
        source, index = viewed(node := past_copies(node, casts=True))
        op, parts = operands_of(node, "mul", "div", "exp")
        if self.is_vector(node, self.factors):
            return
        if isinstance(source, Matmul) and source.flat_shape == node.shape and not source.bias:
            if ravel(index, dense_strides(source.shape)) != ravel(own_index(node.shape), dense_strides(node.shape)):
                raise _NoMatch
            self.scores.append(source)
        elif shown := self.unmasked(node, 0):
            self.multiply(shown)
        elif op == "exp":
            self.exponentiate(parts[0], 1)
        elif op == "mul" or (op == "div" and self.is_vector(parts.pop(), self.factors, "div")):
            for part in parts:
                self.multiply(part)
        else:
            raise _NoMatch

    def exponentiate(self, node: Node, sign: int) -> None:
        op, parts = operands_of(node := past_copies(node, casts=True), "add", "sub")
        if self.is_vector(node, self.exponents, "sub" * (sign < 0)):
            return
        if shown := self.unmasked(node, -sign * math.inf):
            self.exponentiate(shown, sign)
        elif op:
            self.exponentiate(parts[0], sign)
            self.exponentiate(parts[1], sign if op == "add" else -sign)
        else:
            raise _NoMatch


@graph_pass("linear attention", algebraic=True, measured=True, fixed_sizes=True)
def chunk_linear_attention(graph: Graph, context: Context) -> Graph:
    return _Chunker(graph).run() if sum(isinstance(node, Matmul) for node in graph.nodes()) > 1 else graph


class _Chunker(Rebuilder):
    def replace(self, old: Node, copy: Node) -> Node:
        if not isinstance(copy, Matmul) or copy.bias or copy.dtype == torch.float16:  # whose range is too small
            return copy
        (_, rows, length), weights = copy.a.shape, _Weights()
        size = max(LEAST_CHUNK, 2 ** math.ceil(math.log2(length / MOST_CHUNKS)))
        if rows != length or length <= 2 * size:
            return copy
        try:
            weights.multiply(copy.a)
        except _NoMatch:
            return copy
        if len(weights.scores) != 1 or not weights.leads or weights.scores[0].dtype != copy.dtype:
            return copy
        features, columns = weights.scores[0].a.shape[2], copy.b.shape[1]
        if size + 2 * features * columns / (features + columns) > GAIN * length / 2:
            return copy
        self.note(NOTE)
        return build.copy(build.reshape(_Scan(weights, copy, size).result(), copy.shape), copy.dtype)


def _finite(peak: Node) -> Node:
    return where(apply("eq", apply("abs", peak), math.inf), 0, peak)


def _turned(node: Node) -> Node:
    return build.permute(node, [0, 2, 1])


class _Scan:
    """Tensors have a chunk of one sequence in each position of their first dimension."""

    def __init__(self, weights: _Weights, product: Matmul, size: int) -> None:
        (self.batch, self.length, _), self.size, self.dtype = product.a.shape, size, product.dtype
        self.count, self.lead = -(-self.length // size), max(weights.leads)
        (scores,) = weights.scores
        self.queries, self.keys, self.values = map(self.cut, (scores.a, scores.b, _turned(product.b)))
        self.row_scale, self.key_scale = (self.joined(mul, each, 1) for each in weights.factors)
        self.row_power, self.key_power = (self.joined(add, each, -math.inf) for each in weights.exponents)
        self.decays = any(weights.exponents)

    def cut(self, node: Node, filling: float = 0) -> Node:
        whole = build.pad(past_copies(node), [0, 0, 0], [0, -self.length % self.size, 0], filling)
        return build.reshape(whole, (self.batch * self.count, self.size, node.shape[2]))

    def joined(self, op: Callable[[Node, Node], Node], vectors: list[Node], filling: float) -> Node:
        """As a column."""
        dtype, shape = compute_type(self.dtype), (self.batch, self.length)
        parts = [build.cast(each, dtype) for each in vectors] or [build.full(shape, op is mul, dtype)]
        return self.cut(build.reshape(reduce(op, parts), (*shape, 1)), filling)

    def matmul(self, left: Node, right: Node) -> Node:
        left, right = (each if each.dtype == self.dtype else build.copy(each, self.dtype) for each in (left, right))
        return Matmul((*left.shape[:2], right.shape[1]), self.dtype, left, right, None)

    def within(self) -> Node:
        weights = mul(self.matmul(self.queries, self.keys), _turned(self.key_scale))
        if self.decays:
            weights = mul(weights, apply("exp", add(self.row_power, _turned(self.key_power))))
        _, row, column = own_index(weights.shape)
        is_shown = apply("le", build.position(weights.shape, column - row + self.lead), 0)
        return self.matmul(where(is_shown, weights, 0), _turned(self.values))

    def over_earlier(self, node: Node) -> tuple[Node, Node]:
        """For each chunk, the matrices of all chunks along a new last dimension; and which of those are earlier."""
        space = (self.batch * self.count, *node.shape[1:], self.count)
        chunk, *inner, other = own_index(space)
        spread = build.reindex(node, space, [chunk // self.count * self.count + other, *inner])
        return spread, build.less(build.position(space, other - chunk % self.count), 0)

    def before(self) -> Node:
        peak = build.reduce("max", self.key_power, [1])
        fades = mul(self.key_scale, apply("exp", sub(self.key_power, _finite(peak)))) if self.decays else self.key_scale
        added, is_earlier = self.over_earlier(self.matmul(_turned(self.values), _turned(mul(self.keys, fades))))
        if self.decays:
            peaks, is_counted = self.over_earlier(peak)
            highest = build.reduce("max", where(is_counted, peaks, -math.inf), [3])
            added = mul(added, apply("exp", sub(peaks, _finite(highest))))
        state = build.reduce("sum", where(is_earlier, added, 0), [3], window=True)
        total = self.matmul(self.queries, build.reshape(state, state.shape[:3]))
        if not self.decays:
            return total
        return mul(total, apply("exp", add(self.row_power, build.reshape(highest, highest.shape[:3]))))

    def result(self) -> Node:
        total = mul(add(self.within(), self.before()), self.row_scale)
        return build.narrow(
            build.reshape(total, (self.batch, self.count * self.size, total.shape[2])), 1, 0, self.length
        )
