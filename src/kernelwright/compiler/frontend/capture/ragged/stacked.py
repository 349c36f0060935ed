"""A list to which a loop over time has appended."""

from typing import Any

import torch
from torch import Tensor

from kernelwright.compiler.frontend.capture.ragged.context import refuse, storage_of, tracer
from kernelwright.compiler.frontend.capture.ragged.numbers import Symbolic

JOINS = ("stack", "cat", "concat", "concatenate")


def note_shared(tensor: Tensor, storages: list[int]) -> None:
    """In eager it may lie in these. So none may be written, and no two may be returned."""
    trace, own = tracer(), storage_of(tensor)
    storages = [*storages, *(source for each in storages for _, source in trace.merged.get(each, ()))]
    trace.made[own], trace.merged[own] = tensor, [(None, each) for each in storages if each != own]
    trace.frozen |= {own, *storages}


class Stacked(Symbolic):
    """Its parts are single items, and runs of items along a first dimension."""

    EAGER_TYPE, PUBLIC = list, ("append",)
    __slots__ = ("items", "parts", "pending")

    def __init__(self, items: list[Any]) -> None:
        self.parts: list[tuple[Any, list[int] | None]] = [(each, None) for each in items]
        """A run has the storages that its items may share in eager."""
        self.pending: list[Any] | None = None
        """What the step that is being traced has appended."""
        self.items: dict[int, Tensor] = {}

    def append(self, value: Any) -> None:
        if self.pending is not None:
            self.pending.append(value)
        else:
            tracer().changes(self)
            self.parts.append((value, None))

    def lengths(self) -> list[int]:
        if self.pending is not None:
            refuse("a step reads the list that it appends to")
        with tracer().inside():
            return [1 if shared is None else len(each) for each, shared in self.parts]

    def __len__(self) -> int:
        return sum(self.lengths())

    def __bool__(self) -> bool:  # type: ignore[override]
        return len(self) > 0

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int or tracer().is_conditional:
            return self.reversed() if index == slice(None, None, -1) else refuse("a list that a loop has made is cut")
        place = at = range(len(self))[index]
        for (part, shared), length in zip(self.parts, self.lengths(), strict=True):
            if at < length and shared is None:
                return part
            if at < length and shared is not None and place not in self.items:
                with tracer().inside():
                    self.items[place] = item = part[at].clone()
                note_shared(item, [*shared, *(storage_of(x) for x in self.items.values() if shared)])
            if at < length:
                break
            at -= length
        return self.items[place]

    def __iter__(self) -> Any:
        refuse("Python walks a list that a loop has made")

    def reversed(self) -> "Stacked":
        made = Stacked([])
        with tracer().inside():  # its items are not the list's own, so none may be returned
            made.parts = [(x, None) if shared is None else (x.flip(0), [-1]) for x, shared in self.parts[::-1]]
        return made if len(self) else self

    def joined(self, name: str, dim: int = 0) -> Tensor:
        """For `torch.stack` and `torch.cat`."""
        if not len(self) or not all(isinstance(each, Tensor) for each, _ in self.parts):
            refuse("a list that a loop has made has other things than tensors")
        runs, is_stack = [each[None] if shared is None else each for each, shared in self.parts], name == "stack"
        if not all(each[0].is_contiguous() or each.dim() < 4 for each in runs):
            refuse("the layout of a stack follows from that of its items")
        dim = range(runs[0].dim() - (not is_stack))[dim]
        parts = [each.movedim(0, dim) if is_stack else each.movedim(0, dim).flatten(dim, dim + 1) for each in runs]
        whole = torch.cat(parts, dim) if parts[1:] else parts[0]
        return whole.clone(memory_format=torch.contiguous_format)
