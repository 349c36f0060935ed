"""What the graph proves about a mask: where it hides an attention's scores, and whether it is causal."""

import math
from dataclasses import dataclass, replace

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Scores
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.folding import index_of, number_in, operands_of, past_copies
from kernelwright.compiler.ir.graph import Call, Input, Node, dim_axes, own_index, reachable
from kernelwright.compiler.ir.index import Expr, expr
from kernelwright.compiler.ir.rebuild import viewed
from kernelwright.compiler.ir.sizes import varies

LEAST_KEYS_FOR_BLOCKS = 256


def masking(node: Node, filling: float) -> tuple[Node, bool, Node] | None:
    """(mask, hides, x) if `node` is `filling` where the mask equals `hides`, and x elsewhere."""
    match operands_of(past_copies(node, casts=True), "where")[1]:
        case [mask, chosen, otherwise] if filling in (number_in(chosen), number_in(otherwise)):
            return (mask, True, otherwise) if number_in(chosen) == filling else (mask, False, chosen)
    return None


def gap_of(mask: Node, wanted: bool = True) -> Expr | None:
    """An expression of the position that is at most 0 just where the mask equals `wanted`."""
    op, operands = operands_of(mask, "copy", "cast", "not", "where", "le", "lt", "eq", "ne")
    if op in ("le", "lt"):
        first, second = map(index_of, operands)
        gap = None if first is None or second is None else first - second + (op == "lt")
        return gap if wanted or gap is None else 1 - gap
    if op == "where" and {number_in(each) for each in operands[1:]} == {0, 1}:
        return gap_of(operands[0], wanted == bool(number_in(operands[1])))
    if op in ("copy", "cast", "not") or (op in ("eq", "ne") and number_in(operands[1]) == 0):
        is_logical = op != "not" or mask.dtype == torch.bool
        return gap_of(operands[0], wanted != (op in ("not", "eq"))) if is_logical else None
    return None


@dataclass(frozen=True)
class Hiding:
    """What an Attention may skip. At most one of the two is given."""

    ends: tuple[Node, ...] = ()
    mask: Node | None = None
    is_finite: bool = False
    """The mask adds the least number, not infinity."""
    holes: Node | None = None
    """With `ends`: how many keys are hidden between them."""
    logits: Node | None = None
    """As they are where the mask shows them."""

    @property
    def unmasked(self) -> tuple[Node, ...]:
        return (self.logits, self.holes) if self.logits and self.holes else ()


def mask_over(node: Node, filling: float, depth: int = 6) -> tuple[Node, bool] | None:
    if found := masking(node, filling):
        return found[:2]
    op, operands = operands_of(past_copies(node, casts=True), "mul", "exp")
    inner = (mask_over(each, -math.inf if op == "exp" else 0, depth - 1) for each in operands)
    return next(filter(None, inner), None) if depth and not filling else None


def _added_mask(node: Node, depth: int = 4) -> tuple[Node, bool, Node] | None:
    """As `masking`, for a term of a sum too."""
    fillings = (-math.inf, *(torch.finfo(each).min for each in (torch.float32, *HALVES)))
    if found := next(filter(None, (masking(node, each) for each in fillings)), None):
        return found
    terms = operands_of(past_copies(node, casts=True), "add")[1] if depth else []
    for term, other in zip(terms, terms[::-1], strict=True):
        if found := _added_mask(term, depth - 1):
            return *found[:2], build.add(build.cast(found[2], other.dtype), other)
    return None


def hiding_of(logits: Node, has_softmax: bool, known: dict[object, Hiding], generates: bool = False) -> Hiding:
    """`known` keeps the answers, so that layers with one mask share its tables.

    Where the graph `generates`, only padding can have every key hidden, so a finite mask hides as well as infinity.
    """
    found = mask_over(logits, -math.inf if has_softmax else 0)
    added = _added_mask(logits) if generates and has_softmax and not found else None
    mask, hides = (found or added or (None, False))[:2]
    sources = reachable([mask]) if mask else []
    if not mask or any(isinstance(each, Scores) for each in sources):
        return Hiding()
    source, index = viewed(mask)
    if (key := (source, *index, logits.shape, hides)) not in known:
        known[key] = _hiding(logits, mask, hides, [] if generates else sources)
    *_, shown = added or masking(logits, -math.inf) or (None,)
    return replace(
        known[key], is_finite=bool(added), logits=build.cast(shown, logits.dtype) if shown and has_softmax else None
    )


def _shown_prefix(mask: Node) -> Node | None:
    """How many keys a mask shows in each row, if it is `arange(keys) < counts`."""
    operands, keys = operands_of(past_copies(mask), "lt")[1], dim_axes(mask.shape)[2]
    if not operands or varies(*mask.shape) or index_of(operands[0]) != expr(keys) or index_of(operands[1]) is not None:
        return None
    source, index = viewed(operands[1])
    if any(keys in at.axes for at in index):
        return None
    return build.cast(build.clamp(build.reindex(source, (*mask.shape[:2], 1), index), 0, keys.extent), torch.int32)


def _hiding(logits: Node, mask: Node, hides: bool, sources: list[Node]) -> Hiding:
    """A mask that comes from data may hide any block of keys. In one of positions, only the ends are worth finding."""
    if not hides and (count := _shown_prefix(mask)):
        none = build.full(count.shape, 0, torch.int32)
        return Hiding((none, build.sub(logits.shape[2], count)), holes=none)
    source, index = viewed(mask)
    used = {axis for at in index for axis in at.axes}
    keys = logits.shape[2]
    shape = [axis.extent if axis in used else 1 for axis in dim_axes(logits.shape)[:2]] + [keys]
    mask, key = build.reindex(source, shape, index), own_index(shape)[2]
    if not varies(*shape) and keys >= LEAST_KEYS_FOR_BLOCKS and any(isinstance(each, Input | Call) for each in sources):
        return Hiding(mask=build.apply("not", mask) if hides else mask)
    distances = (build.position(shape, at) for at in (key, keys - 1 - key))
    shown = (build.where(mask, *(keys, each)[:: 1 if hides else -1]) for each in distances)
    before, after = (build.reduce("min", each, [2]) for each in shown)
    hidden = build.reduce("sum", build.cast(mask if hides else build.apply("not", mask), torch.int32), [2])
    counts = before, after, build.sub(hidden, build.add(before, after))
    *ends, holes = (build.expand(each, (*logits.shape[:2], 1)) for each in counts)
    return Hiding(tuple(ends), holes=holes)
