"""What follows from an attention's scores, as arithmetic on each score, and the range of keys that its masks show."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Scores
from kernelwright.compiler.ir.folding import index_of, number_in, operands_of, past_copies
from kernelwright.compiler.ir.graph import Map, Node, dim_axes, own_index
from kernelwright.compiler.ir.index import Axis, expr
from kernelwright.compiler.ir.lookups import At, origin_of
from kernelwright.compiler.ir.rebuild import viewed
from kernelwright.compiler.passes.masks import masking


@dataclass(frozen=True)
class Logits:
    """Of shape (rows, heads, keys). Each row sees only the keys from all of its `starts` to all of its `ends`."""

    node: Node
    starts: tuple[Node, ...] = ()
    ends: tuple[Node, ...] = ()

    @classmethod
    def of(cls, logits: Node, scores: Node) -> "Logits":
        """A mask that says no more than the range is taken away."""
        found, source = cls(logits), origin_of(scores, own_index(scores.shape))
        node = _by_element(logits, source, {})
        kept: list[tuple[Node, bool]] = []
        while masked := masking(node, -math.inf):
            mask, hides, node = masked
            for term, wanted in _terms(mask, not hides):
                match _bound(term, wanted):
                    case 1, gap:
                        found = replace(found, ends=(*found.ends, build.sub(1, gap)))
                    case -1, gap:
                        found = replace(found, starts=(*found.starts, gap))
                    case _:
                        kept.append((term, wanted))
        for term, wanted in kept:
            node = build.where(term, *(node, -math.inf)[:: 1 if wanted else -1])
        return replace(found, node=build.widen(node))

    @property
    def scale(self) -> float | None:
        """If they are only a positive multiple of the scores."""
        return _multiple(self.node)


def _multiple(node: Node) -> float | None:
    if isinstance(node := past_copies(node, casts=True), Scores):
        return 1.0
    op, operands = operands_of(node, "mul", "div")
    for inner, other in [operands, operands[::-1]][: {"": 0, "div": 1, "mul": 2}[op]]:
        if (factor := number_in(other)) and 0 < factor < math.inf and (rest := _multiple(inner)):
            return rest * factor if op == "mul" else rest / factor
    return None


def _by_element(node: Node, scores: tuple[Node, At], done: dict[object, Node]) -> Node:
    """With no view of arithmetic that varies along the keys, so that none of that is stored to be broadcast."""
    source, index = viewed(node)
    if (key := (source, *index)) not in done:
        if origin_of(source, index) == scores:
            done[key] = Scores(node.shape, node.dtype)
        elif isinstance(source, Map) and (_follows(source, scores[0]) or any(_key(node) in at.axes for at in index)):
            parts = (_by_element(build.reindex(each, node.shape, index), scores, done) for each in source.arguments)
            done[key] = Map(node.shape, source.dtype, source.op, tuple(parts))
        else:
            done[key] = node
    return done[key]


def _follows(node: Node, scores: Node) -> bool:
    @functools.cache
    def follows(each: Node) -> bool:
        source = viewed(each)[0]
        return source is scores or (isinstance(source, Map) and any(map(follows, source.arguments)))

    return follows(node)


def _key(node: Node) -> Axis:
    return dim_axes(node.shape)[2]


def _terms(mask: Node, wanted: bool) -> Iterator[tuple[Node, bool]]:
    """Masks, each with a value, which all have just where this one is `wanted`."""
    op, parts = operands_of(mask, "copy", "cast", "not", "ne", "eq", "where", "and", "or")
    if op == "where" and (numbers := [number_in(each) for each in parts[1:]]) in ([0, 1], [1, 0]):
        yield from _terms(parts[0], wanted == bool(numbers[0]))
    elif op == ("and" if wanted else "or") and mask.dtype == torch.bool:
        yield from (term for each in parts for term in _terms(each, wanted))
    elif op in ("copy", "cast", "not", "ne", "eq") and _is_flag(parts[0]) and all(number_in(x) == 0 for x in parts[1:]):
        yield from _terms(parts[0], wanted != (op in ("not", "eq")))
    else:
        yield build.cast(mask, torch.bool), wanted


def _is_flag(node: Node) -> bool:
    op, parts = operands_of(node, "copy", "cast", "where")
    is_choice = op == "where" and {number_in(each) for each in parts[1:]} == {0, 1}
    return node.dtype == torch.bool or is_choice or (op in ("copy", "cast") and _is_flag(parts[0]))


def _bound(mask: Node, wanted: bool) -> tuple[int, Node] | None:
    """A slope, and a gap for each row. The mask is `wanted` where `slope * key + gap <= 0`."""
    op, parts = operands_of(mask, "le", "lt")
    if not op or None in (slopes := list(map(_slope, parts))) or parts[0].dtype not in (torch.int32, torch.int64):
        return None
    rows = mask.shape[:1]
    left, right = (build.cast(_at_first_key(each, rows), torch.int64) for each in parts)
    slope, gap = slopes[0] - slopes[1], build.add(build.sub(left, right), int(op == "lt"))  # type: ignore[operator]
    return (slope, gap) if wanted else (-slope, build.sub(1, gap))


def _slope(node: Node) -> int | None:
    """Along the keys, if it has one and is the same for all heads."""
    _, head, key = dim_axes(node.shape)
    if (index := index_of(node)) is not None:
        return None if head in index.axes else index.stride(key)
    if all(at.axes.isdisjoint({head, key}) for at in viewed(node)[1]):
        return 0
    op, parts = operands_of(node, "add", "sub", "copy", "cast")
    slopes = [_slope(each) for each in parts if each.dtype in (torch.int32, torch.int64)]
    if not op or len(slopes) < len(parts) or None in slopes:
        return None
    return slopes[0] - slopes[1] if op == "sub" else sum(slopes)  # type: ignore[operator,arg-type]


def _at_first_key(node: Node, rows: tuple[int, ...]) -> Node:
    if isinstance(node, Map):
        return Map(rows, node.dtype, node.op, tuple(_at_first_key(each, rows) for each in node.arguments))
    return build.reindex(node, rows, [*own_index(rows), expr(0), expr(0)])
