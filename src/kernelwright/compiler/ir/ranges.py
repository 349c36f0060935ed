"""What is known of a node's values from how they were made: their range, and which 16-bit types hold them exactly."""

import math
from typing import NamedTuple

import torch

from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.folding import number_in, operands_of, past_copies
from kernelwright.compiler.ir.graph import Assemble, Constant, Gather, Map, Node, Reduce, own_index
from kernelwright.compiler.ir.index import expr
from kernelwright.compiler.ir.rebuild import viewed

MAX_DEPTH = 12
WHOLE_UP_TO = {torch.bfloat16: 256, torch.float16: 2048}
ROUNDINGS = ("nearbyint", "floor", "ceil", "trunc")


class Range(NamedTuple):
    """Of the finite values."""

    low: float = -math.inf
    high: float = math.inf
    is_whole: bool = False


def exact_halves(node: Node, depth: int = MAX_DEPTH) -> set[torch.dtype]:
    source = viewed(node)[0]
    if source.dtype in HALVES:
        return {source.dtype}
    if isinstance(source, Constant):
        return {each for each in HALVES if torch.tensor(source.number, device="cpu").to(each).item() == source.number}
    if isinstance(source, Map) and source.op == "from_e4m3":
        return set(HALVES)
    if depth and source.dtype == torch.float32 and (parts := _moved(source)):
        return set.intersection(*(exact_halves(each, depth - 1) for each in parts))
    low, high, is_whole = range_of(source, depth)
    return {dtype for dtype, most in WHOLE_UP_TO.items() if is_whole and max(-low, high) <= most}


def _moved(node: Node) -> tuple[Node, ...]:
    """The nodes from which it only takes elements."""
    match node:
        case Gather():
            return (node.source,)
        case Assemble():
            return node.operands
        case Map(op="copy" | "cast" | "stored" | "where"):
            return node.arguments[node.op == "where" :]
    return ()


def range_of(node: Node, depth: int = MAX_DEPTH) -> Range:
    source = viewed(node)[0]
    found = _derived(source, depth - 1) if depth else Range()
    if source.dtype.is_floating_point:
        is_rounded = source.dtype in HALVES and max(-found.low, found.high) > WHOLE_UP_TO[source.dtype]
        return Range() if is_rounded else found
    if source.dtype == torch.bool:
        return Range(0, 1, True)
    limits = torch.iinfo(source.dtype)
    is_kept = found.is_whole and limits.min <= found.low and found.high <= limits.max
    return found if is_kept and not _may_be_nan(source) else Range(limits.min, limits.max, True)


def _may_be_nan(integers: Node) -> bool:
    """A NaN becomes any integer."""
    return isinstance(integers, Map) and integers.arguments[-1].dtype.is_floating_point


def _derived(node: Node, depth: int) -> Range:
    if isinstance(node, Constant):
        number = float(node.number)
        return Range(number, number, number.is_integer()) if math.isfinite(number) else Range()
    if parts := [range_of(each, depth) for each in _moved(node)]:
        return Range(min(x.low for x in parts), max(x.high for x in parts), all(x.is_whole for x in parts))
    if not isinstance(node, Map):
        return Range()
    if node.op == "div" and (levels := _levels(*node.arguments)):
        return Range(-1.6 * levels, 1.6 * levels)  # a subnormal scale may have been rounded down by a third
    if node.op not in (*ROUNDINGS, "and", "add", "sub", "maximum", "minimum"):
        return Range()
    first, second = (range_of(node.arguments[at], depth) for at in (0, -1))
    is_whole = first.is_whole and second.is_whole
    match node.op:
        case "and":
            masks = [each.high for each in (first, second) if each.low >= 0]
            return Range(0, min(masks), True) if masks else Range()
        case "add":
            return Range(first.low + second.low, first.high + second.high, is_whole)
        case "sub":
            return Range(first.low - second.high, first.high - second.low, is_whole)
        case "maximum" | "minimum" if number_in(node.arguments[1]) is None:  # it may be infinite
            return Range(min(first.low, second.low), max(first.high, second.high), is_whole)
        case "maximum":
            return Range(second.low, max(first.high, second.high), is_whole)
        case "minimum":
            return Range(min(first.low, second.low), second.high, is_whole)
    return Range(first.low - 1, first.high + 1, True)


def _levels(x: Node, scale: Node) -> float | None:
    """N, if `scale` is `x.abs().amax(...) / N` or more, as in absmax quantisation."""
    op, parts = operands_of(past_copies(scale), "div", "mul")
    if not op or (number := number_in(parts[1])) is None or not 0 < number < math.inf:
        return None
    largest = past_copies(parts[0])
    while at_least := operands_of(largest, "maximum")[1]:
        largest = past_copies(at_least[0])
    fold, index = viewed(largest)
    if not isinstance(fold, Reduce) or fold.kind != "max" or fold.source.shape != x.shape:
        return None
    own = [expr(0) if dim in fold.dims else at for dim, at in enumerate(own_index(x.shape))]
    sizes = operands_of(past_copies(fold.source), "abs")[1]
    if list(index) != own or not sizes:
        return None
    (first, first_at), (second, second_at) = viewed(past_copies(sizes[0])), viewed(past_copies(x))
    is_own = first is second and list(first_at) == list(second_at)
    return (number if op == "div" else 1 / number) if is_own else None
