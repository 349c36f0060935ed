"""What must be tested, before a graph's first matmul, to know that a tensor is finite unless something overflows."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Attention, Convolution, Matmul, Scores
from kernelwright.compiler.ir.graph import (
    Assemble,
    Call,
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
    Scatter,
    Shape,
    reachable,
)
from kernelwright.compiler.ir.rebuild import viewed
from kernelwright.compiler.ir.sizes import size_hint, varies
from kernelwright.compiler.passes.input_masks import InputMasks

ANY, NOT_NEGATIVE, POSITIVE = range(3)
TOTAL = """add sub mul fma abs maximum minimum where copy cast stored floor ceil trunc nearbyint exp exp2 expm1 tanh erf
erfc sin cos tan atan sinh cosh asinh atan2 hypot copysign one_plus_erf over_one_plus_exp"""
"""The ops that have a value for all finite operands."""
DOMAINS = dict.fromkeys(["div", "fmod", "rsqrt", "log", "log2", "log10"], POSITIVE)
DOMAINS |= dict.fromkeys(["sqrt", "log1p"], NOT_NEGATIVE)
"""What others need of their last operand."""
MOST_TOGETHER = 32


class Finiteness:
    def __init__(self, graph: Graph, masks: InputMasks) -> None:
        self.masks, nodes = masks, graph.nodes()
        self.signs: dict[Node, int] = {}
        self.parts: dict[Node, Sequence[Node]] = {}
        """A tensor is finite if these are. One that has no entry is tested itself."""
        self.unknown: set[Node] = set()
        """No test shows them to be finite, as for a quotient of a matmul's results."""
        first = min(each.serial for each in nodes if isinstance(each, Matmul | Attention))
        overwritten = {*graph.updates, *(viewed(each.base)[0] for each in nodes if isinstance(each, Scatter))}
        for node in (each for each in nodes if each.dtype.is_floating_point):
            self.signs[node] = self.sign(node)
            is_early = node in masks.early or (node.serial < first and not isinstance(node, Constant))
            is_tensor = not isinstance(node, Input | Call) or (node.strides is not None and node.dtype.itemsize > 1)
            is_small_lookup = isinstance(node, Gather) and size_hint(node.numel) < size_hint(node.source.numel)
            if not (is_small_lookup and is_early) and (parts := self.parts_of(node)) is not None:
                self.parts[node] = [each for each in parts if each.dtype.is_floating_point]
                self.unknown |= set() if self.unknown.isdisjoint(parts) else {node}
            elif not (is_early and is_tensor) or node in overwritten or isinstance(node, Constant):
                self.unknown.add(node)

    def sign(self, node: Node) -> int:
        signs = [self.signs.get(each, ANY) for each in node.operands]
        match node:
            case Constant(number=number):
                return POSITIVE if varies(number) else (number >= 0) + (number > 0)
            case Map(op="add"):
                return max(signs) if all(signs) else ANY
            case Map(op="mul") if node.arguments[0] is node.arguments[1]:
                return max(signs[0], NOT_NEGATIVE)
            case Map(op="mul" | "div" | "minimum" | "copy" | "cast" | "stored" | "sqrt" | "rsqrt"):
                return min(signs)
            case Map(op="where"):
                return min(signs[1:])
            case Map(op="maximum"):
                return max(signs)
            case Map(op="abs" | "hypot"):
                return NOT_NEGATIVE
            case Map(op="exp" | "exp2"):
                return POSITIVE
            case Reindex() | Reduce():
                return signs[0]
        return ANY

    def parts_of(self, node: Node) -> Sequence[Node] | None:
        match node:
            case Constant(number=number):
                return () if varies(number) or math.isfinite(number) else None
            case Map(op="div", arguments=(_, Constant(number=number))) if varies(number) or number:
                return node.operands
            case Map(op="pow", arguments=(base, power)):
                is_whole = isinstance(power, Constant) and power.number in range(64)
                return node.operands if is_whole or self.signs.get(base) == POSITIVE else None
            case Map(op=op) if op in DOMAINS:
                return node.operands if self.signs.get(node.arguments[-1], ANY) >= DOMAINS[op] else None
            case Map(op=op):
                return node.operands if op in TOTAL.split() else None
            case Attention():
                scores = [node.logits] if node.softmax == "none" else self.masks.beside_offset(node.logits)
                return [node.a, node.b, node.values, *scores, *filter(None, [node.sink])]
        is_linear = isinstance(node, Reindex | Gather | Assemble | Reduce | Scan | Matmul | Convolution)
        return node.operands if is_linear or isinstance(node, Position | Scores) else None

    def tests(self, roots: Iterable[Node]) -> list[Node]:
        """If these are finite, so are the roots, none of which may be unknown."""
        found: dict[Node, None] = {}
        seen, stack = set(), list(roots)
        while stack:
            if (node := stack.pop()) in seen:
                continue
            seen.add(node)
            stack += self.parts.get(node, ())
            if node not in self.parts:
                found[node] = None
            elif isinstance(node, Attention) and node.softmax != "none" and self.may_be_undefined(node):
                found[self.masks.peak_offsets(node)] = None
        return sorted(found, key=lambda each: each.serial)

    def may_be_undefined(self, node: Attention) -> bool:
        """Whether its masks can make a softmax NaN, as -inf throughout a row does for a plain one."""
        sources = (each for each in reachable([self.masks.offset_of(node.logits)[0]]) if each in self.signs)
        return any(x not in self.parts and (node.softmax != "safe" or not isinstance(x, Constant)) for x in sources)


def largest(nodes: Iterable[Node]) -> Node:
    """Their largest magnitude, or NaN, in fp32 and with the shape (1,). Those of one shape are read together."""
    alike: dict[tuple[Shape, torch.dtype], list[Node]] = defaultdict(list)
    for node in (each for each in nodes if each.numel):
        alike[node.shape, node.dtype].append(build.apply("abs", node))
    peaks = [build.full((1,), 0, torch.float32)]
    for (shape, _), group in alike.items():
        for at in range(0, len(group), MOST_TOGETHER):
            peak = build.reduce("max", _maximum(group[at : at + MOST_TOGETHER]), range(len(shape)))
            peaks.append(build.cast(build.reshape(peak, (1,)), torch.float32))
    return _maximum(peaks)


def _maximum(nodes: Sequence[Node]) -> Node:
    return reduce(lambda first, second: build.apply("maximum", first, second), nodes)
