"""How a call's outputs lie in memory: their strides, and what they share it with."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from kernelwright.core.record import Record


class Placement(Record):
    strides: list[int]
    """Those of dimensions of size 1 mean nothing, and are given as 1."""
    shares: list[str]
    """The inputs, weights and earlier outputs that it overlaps."""


class _Span(NamedTuple):
    name: str
    tensor: Tensor
    start: int
    end: int


def placements(
    outputs: Mapping[str, object], inputs: Iterable[tuple[str, Tensor]], weights: Iterable[Tensor]
) -> dict[str, Placement]:
    """For each strided output that has elements."""
    found: dict[str, Placement] = {}
    earlier, held = _spans(inputs), _spans(("a weight", weight) for weight in weights)
    for span in _spans(outputs.items()):
        shares = [f"{each.name} (at byte {span.start - each.start})" for each in earlier if _overlap(span, each)]
        shares += {each.name for each in held if _overlap(span, each)}
        strides = [step if size > 1 else 1 for size, step in zip(span.tensor.shape, span.tensor.stride(), strict=True)]
        found[span.name] = Placement(strides=strides, shares=shares)
        earlier.append(span)
    return found


def difference(ours: Mapping[str, Placement], theirs: Mapping[str, Placement]) -> str | None:
    """How the candidate's outputs lie otherwise than the reference's, if they do."""
    for name, expected in theirs.items():
        if (given := ours.get(name)) is None:
            return f"gave {name} with no memory of its own"
        if given.shares != expected.shares:
            mine, wanted = (", ".join(each.shares)[:200] or "nothing" for each in (given, expected))
            return (
                f"gave {name} sharing memory with {mine}, where the reference's shares it with {wanted}. "
                "A caller that writes to one would see the difference"
            )
        if given.strides != expected.strides:
            return (
                f"gave {name} with strides {given.strides[:16]} where the reference's has {expected.strides}. "
                "Allocate it with torch.empty_strided, or return the same view"
            )
    return None


def _spans(named: Iterable[tuple[str, object]]) -> list[_Span]:
    spans = []
    for name, leaf in named:
        is_plain = type(leaf) in (Tensor, torch.nn.Parameter)
        if is_plain and isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.numel():
            last = sum((size - 1) * step for size, step in zip(leaf.shape, leaf.stride(), strict=True))
            spans.append(_Span(name, leaf, leaf.data_ptr(), leaf.data_ptr() + (last + 1) * leaf.element_size()))
    return spans


def _overlap(first: _Span, second: _Span) -> bool:
    """Whether they have a byte in common. The chunks of a matrix's columns interleave, and have none."""
    if first.end <= second.start or second.end <= first.start or first.tensor.device != second.tensor.device:
        return False
    if first.start == second.start or (first.tensor.is_contiguous() and second.tensor.is_contiguous()):
        return True
    unit = math.gcd(first.tensor.element_size(), second.tensor.element_size(), first.start - second.start)
    start = min(first.start, second.start)
    marks = torch.zeros((max(first.end, second.end) - start) // unit, dtype=torch.bool, device=first.tensor.device)

    def covered(span: _Span) -> Tensor:
        width = span.tensor.element_size() // unit
        extents = zip(span.tensor.shape, span.tensor.stride(), strict=True)
        dims = [(size, step * width) for size, step in extents if step]
        sizes, steps = zip(*dims, (width, 1), strict=True)
        return marks.as_strided(sizes, steps, (span.start - start) // unit)

    covered(first).fill_(True)
    return bool(covered(second).any())
