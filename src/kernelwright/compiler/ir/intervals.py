"""The least and the greatest that an integer or a bool can be, from those of its operands."""

import operator
from collections.abc import Callable, Sequence

import torch

from kernelwright.compiler.ir.index import Expr
from kernelwright.compiler.ir.sizes import varies

Range = tuple[int, int]
_AT_CORNERS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "minimum": min,
    "maximum": max,
    "lt": operator.lt,
    "le": operator.le,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "quotient": lambda a, b: a // b if a >= 0 else -(-a // b),
}
"""Ops whose extremes lie at their operands' extremes."""


def whole_range(dtype: torch.dtype) -> Range:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def fits(found: Range, dtype: torch.dtype) -> bool:
    return whole_range(dtype)[0] <= found[0] and found[1] <= whole_range(dtype)[1]


def held_in(found: Range | None, dtype: torch.dtype) -> Range:
    """What may wrap can be anything."""
    return found if found and fits(found, dtype) else whole_range(dtype)


def union(ranges: Sequence[Range]) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def index_range(index: Expr) -> Range | None:
    return None if varies(*index.sizes()) else (index.low, index.high)


def op_range(op: str, operands: Sequence[Range], dtype: torch.dtype) -> Range | None:
    """Before it wraps, on operands of that type. None if nothing is known."""
    if op == "where":
        return union(operands[1:])
    if op == "not":
        return 1 - operands[0][1], 1 - operands[0][0]
    if len(operands) != 2:
        return None
    (low, high), (other_low, other_high) = first, second = operands
    if op.startswith("shift") and not 0 <= other_low <= other_high < 8 * dtype.itemsize:
        return None
    if op in ("quotient", "remainder") and other_low <= 0:
        return None
    if op in _AT_CORNERS:
        corners = [int(_AT_CORNERS[op](a, b)) for a in first for b in second]
        return min(corners), max(corners)
    if op == "remainder":
        return max(min(low, 0), 1 - other_high), min(max(high, 0), other_high - 1)
    if op == "and" and max(low, other_low) >= 0:
        return 0, min(most for least, most in operands if least >= 0)
    if op in ("or", "xor") and min(low, other_low) >= 0:
        return max(low, other_low) * (op == "or"), (1 << max(high, other_high).bit_length()) - 1
    if op in ("eq", "ne") and (high < other_low or other_high < low):
        return int(op == "ne"), int(op == "ne")
    return None
