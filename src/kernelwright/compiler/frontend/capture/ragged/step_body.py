"""The ops of one step that stands for many. Each tensor that differs between steps enters it as a stand-in."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelwright.compiler.frontend import time_loops
from kernelwright.compiler.frontend.capture.ragged.context import Scope, refuse, storage_of, tracer
from kernelwright.compiler.frontend.capture.ragged.dispatch import is_in_place, leaves, name_of, plainly, reads_data
from kernelwright.compiler.frontend.capture.ragged.numbers import Symbolic
from kernelwright.compiler.frontend.capture.ragged.steps import Step, Window, split_index

_ASKS = ("size", "dim", "numel", "stride", "__len__", "is_contiguous", "is_floating_point")
_ARITHMETIC = [f"{form}{op}" for op in ("add", "sub", "mul", "div", "truediv") for form in ("", "r", "i")]
_UNSEEN = ("as_strided", "storage_offset", "instance_norm", "rrelu")
"""They reach past a view, or write to a tensor and do not say so."""


@dataclass(eq=False)
class Entry:
    source: Tensor
    window: Window | None
    """None for a state, of which `source` is the first value."""
    inside: Tensor
    slot: int
    is_used: bool = False


class StepBody:
    def __init__(self, scope: Scope, changed: set[int]) -> None:
        """`changed` are the tensors from outside that a step writes to, by the order in which it meets them."""
        self.scope, self.changed = scope, changed
        self.entries: dict[int, Entry] = {}
        """By the storage of the stand-in."""
        self.outer: dict[int, Tensor] = {}
        """By storage, in that order."""
        self.read: set[int] = set()
        """The storages of those that it uses whole."""
        self.versions: dict[int, tuple[Tensor, int]] = {}
        self.written: set[int] = set()
        self.states: dict[int, Entry] = {}
        """For `changed`, by the id of the tensor."""

    def enter(self, source: Tensor, window: Window | None = None) -> Entry:
        if source.layout != torch.strided or not all(type(each) is int for each in source.shape):
            refuse("a loop over time has a tensor of a dynamic size")
        if window:
            known = (x for x in self.entries.values() if x.source is source and x.window == window)
            if found := next(known, None):
                return found
            if (storage := storage_of(source)) in self.scope.fresh or storage in self.entries:
                refuse("a step's number picks from a tensor that the step has made")
        slot = next(tracer().slots)
        if window:
            inside = time_loops.enter(window.ordered(window.view(source)), *window.layout(source), slot)
        else:
            inside = time_loops.enter(source, source.shape, torch.empty_like(source).stride(), slot)
        self.entries[storage_of(inside)] = entry = Entry(source, window, inside, slot)
        self.versions[storage_of(inside)] = inside, inside._version
        return entry

    def seen(self, value: Any) -> Any:
        """An operand, as the step has it."""
        if type(value) in (list, tuple):
            return type(value)(map(self.seen, value))
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            return value
        if (storage := storage_of(value)) in self.entries:
            self.entries[storage].is_used = True
        elif storage not in self.scope.fresh:
            if self.outer.setdefault(storage, value) is value and list(self.outer).index(storage) in self.changed:
                self.states[id(value)] = self.states.get(id(value)) or self.enter(value)
                return self.seen(self.states[id(value)].inside)
            self.read.add(storage)
            self.versions.setdefault(storage, (value, value._version))
        return value

    def is_written(self, storage: int) -> bool:
        tensor, version = self.versions[storage]
        return storage in self.written or tensor._version != version

    def dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = name_of(func)
        if tracer().scope is not self.scope or reads_data(func, args, kwargs):
            refuse("a step depends on data")
        is_hidden = kwargs.get("max_norm") is not None or ("batch_norm" in name and kwargs.get("training", True))
        if not name or is_hidden or any(each in name for each in _UNSEEN):
            refuse("a step has an op whose reads or writes cannot be followed")
        if name in _ASKS or (name == "__get__" and not isinstance(func(*args), Tensor)):
            if (storage := storage_of(args[0])) in self.entries:
                self.entries[storage].is_used = True
            return func(*args, **kwargs)
        if name.strip("_") in _ARITHMETIC and len(args) == 2 and isinstance(args[1], Step):
            args = args[0], self.number(args[1], args[0])
        elif any(isinstance(each, Step) for each in leaves(args[1:])):
            func, args = self.picked(func, name, args, kwargs)
        if any(isinstance(each, Symbolic) for each in leaves((args, kwargs))):
            refuse("an op takes a number that changes from step to step, or comes from data")
        args, kwargs = self.seen(args), {key: self.seen(each) for key, each in kwargs.items()}
        targets = leaves([args[: is_in_place(name, kwargs)], kwargs.get("out")])
        self.written.update(storage_of(each) for each in targets if isinstance(each, Tensor))
        return plainly(func, args, kwargs, [each for each in leaves((args, kwargs)) if isinstance(each, Tensor)])

    def number(self, step: Step, partner: Tensor) -> Tensor:
        """From a table. Beside such a partner, a tensor with no dimensions acts as a Python number does."""
        if partner.dtype not in (torch.float32, torch.float64) or any(type(x) is bool for x in step.values):
            refuse("a step's number meets a tensor of another type")
        first, second, *_ = values = list(step.values)
        stop, options = first + (second - first) * len(values), {"dtype": partner.dtype, "device": partner.device}
        if (
            all(type(each) is int for each in values)
            and first != second
            and values == [*range(first, stop, second - first)]
        ):
            table = torch.arange(first, stop, second - first, device=partner.device).to(partner.dtype)
        else:
            table = torch.tensor(values, **options)  # type: ignore[arg-type]
        return self.enter(table, Window(0, range(len(values)), None)).inside

    def picked(self, func: Any, name: str, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """An op with a step's number in its index, as one on that step's window."""
        if name in ("select", "narrow") and not kwargs and type(args[1]) is int:
            tensor, dim, start, *length = args
            if length and (start < 0 or start + length[0] > tensor.shape[dim]):
                refuse("narrow counts from the end")
            item = slice(start, start + length[0]) if length else start
            func, args = Tensor.__getitem__, (tensor, (*[slice(None)] * range(tensor.dim())[dim], item))
        elif name not in ("__getitem__", "__setitem__"):
            return func, args
        window, index = split_index(args[0], args[1])
        return func, (self.enter(args[0], window).inside, index, *args[2:])
