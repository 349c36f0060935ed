"""Numbers that change from step to step of a loop over time, and the parts of tensors that they pick."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kernelwright.compiler.frontend.capture.ragged.context import Refused, refuse
from kernelwright.compiler.frontend.capture.ragged.numbers import Symbolic


class Uneven(Refused):
    """Some steps at the start and at the end differ from the others."""

    def __init__(self, head: int, tail: int) -> None:
        super().__init__("a loop's steps differ")
        self.head, self.tail = head, tail


def uniform(values: Sequence[Any]) -> Any:
    """The value that they all have."""
    usual = values[len(values) // 2]
    odd = [at for at, each in enumerate(values) if each != usual]
    if odd:
        head = max((at + 1 for at in odd if 2 * at < len(values)), default=0)
        raise Uneven(head, max((len(values) - at for at in odd if 2 * at >= len(values)), default=0))
    return usual


class Step(Symbolic):
    """A Python number, with its value in each step. Arithmetic on it is Python's own."""

    __slots__ = ("values",)

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = values

    def eager_type(self) -> type:
        return uniform([type(each) for each in self.values])

    def __bool__(self) -> bool:  # type: ignore[override]
        return uniform([bool(each) for each in self.values])


def for_each_step(function: Callable[..., Any], *operands: Any) -> Any:
    count = next(len(each.values) for each in operands if isinstance(each, Step))
    columns = (each.values if isinstance(each, Step) else [each] * count for each in operands)
    values = [function(*row) for row in zip(*columns, strict=True)]
    return values[0] if len(set(map(repr, values))) == 1 else Step(values)


def _method(function: Callable[..., Any], order: int) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if not all(type(each) in (Step, int, float, bool) for each in operands):
            return NotImplemented if isinstance(operands[-1], Tensor) else refuse("a step's number meets an object")
        return for_each_step(function, *operands[::order])

    return method


for _name in "add sub mul truediv floordiv mod pow".split():  # noqa: SIM905
    setattr(Step, f"__r{_name}__", _method(getattr(operator, _name), -1))
for _name in "add sub mul truediv floordiv mod pow neg abs eq ne lt le gt ge".split():  # noqa: SIM905
    setattr(Step, f"__{_name}__", _method(getattr(operator, _name), 1))


@dataclass(frozen=True)
class Window:
    """The part of a tensor that each step takes along `dim`. With no `length`, it has one position and no such dim."""

    dim: int
    starts: range
    length: int | None

    @classmethod
    def of(cls, item: Any, dim: int, size: int) -> "Window":
        """`item` is a `Step`, or a slice with one in it."""
        if isinstance(item, slice):
            bounds = item.start, item.stop, item.step
            if not all(type(each) in (Step, int, type(None)) for each in bounds) or item.step not in (None, 1):
                refuse("a slice has gaps, or bounds of another kind")
            spans = for_each_step(lambda *bounds: range(size)[slice(*bounds)], *bounds)
            spans = spans.values if isinstance(spans, Step) else refuse("a slice does not move")
            starts, length = [each.start for each in spans], uniform([len(each) for each in spans])
        else:
            if any(type(each) is not int for each in item.values):
                refuse("an index is no integer")
            starts, length = [range(size)[each] for each in item.values], None
        middle = len(starts) // 2
        by = starts[middle] - starts[middle - 1]
        first = uniform([each - at * by for at, each in enumerate(starts)])
        if not by or length == 0:
            refuse("a slice does not move, or is empty")
        return cls(dim, range(first, first + by * len(starts), by), length)

    @property
    def overlaps(self) -> bool:
        return (self.length or 1) > abs(self.starts.step)

    def follows(self, other: "Window") -> bool:
        """Whether each step takes what the step before took of `other`."""
        return (self.dim, self.length, self.starts[1:]) == (other.dim, other.length, other.starts[:-1])

    def layout(self, tensor: Tensor) -> tuple[list[int], list[int]]:
        """The shape and the strides of one step's part."""
        shape, strides = list(tensor.shape), list(tensor.stride())
        if self.length is None:
            del shape[self.dim], strides[self.dim]
        else:
            shape[self.dim] = self.length
        return shape, strides

    def view(self, tensor: Tensor) -> Tensor:
        """All the parts, along a new first dimension, in the order that they lie."""
        by, count, length = abs(self.starts.step), len(self.starts), self.length or 1
        span = tensor.narrow(self.dim, min(self.starts[0], self.starts[-1]), (count - 1) * by + length)
        if self.length is None:
            return span.movedim(self.dim, 0)[::by]
        if by == length:
            return span.unflatten(self.dim, (count, length)).movedim(self.dim, 0)
        return span.unfold(self.dim, length, by).movedim(-1, self.dim + 1).movedim(self.dim, 0)

    def ordered(self, parts: Tensor) -> Tensor:
        """From the order that they lie in to that of the steps, or back."""
        return parts.flip(0) if self.starts.step < 0 else parts


def split_index(tensor: Tensor, index: Any) -> tuple[Window, tuple[Any, ...]]:
    """`tensor[index]` as a window, and an index into that."""
    items = list(index) if type(index) is tuple else [index]

    def moves(item: Any) -> bool:
        return any(isinstance(x, Step) for x in ((item.start, item.stop, item.step) if type(item) is slice else [item]))

    (at, *others), taken = [at for at, x in enumerate(items) if moves(x)] or [-1], [x is not None for x in items]
    if at < 0 or others or not all(type(x) in (Step, slice, int, type(None), type(...)) for x in items):
        refuse("an index moves in two dimensions, or has a tensor in it")
    is_late = any(each is ... for each in items[:at])
    dim = tensor.dim() - sum(taken[at:]) if is_late else sum(taken[:at])
    window = Window.of(items[at], dim, tensor.shape[dim])
    items[at : at + 1] = [] if window.length is None else [slice(None)]
    return window, tuple(items) or (...,)
