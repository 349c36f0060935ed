"""A list that a loop appends to until data ends it."""

from typing import Any

import torch
from torch import Tensor

from kernelwright.compiler.frontend.capture.followers import stands_for
from kernelwright.compiler.frontend.capture.ragged.batched import Batched
from kernelwright.compiler.frontend.capture.ragged.context import Unsupported, refuse, storage_of, tracer
from kernelwright.compiler.frontend.capture.ragged.dims import Dim, known_dim
from kernelwright.compiler.frontend.capture.ragged.numbers import Number, element_form, kind_of
from kernelwright.compiler.frontend.capture.ragged.reach import replace_value
from kernelwright.compiler.frontend.capture.ragged.sequences import Appended
from kernelwright.compiler.frontend.symbolic_sizes import hint

MOST_BYTES = 64 << 20


class Growing(Appended):
    """Its elements lie in a tensor with a row for each that it could get. The loop carries that, and their number."""

    __slots__ = ("bodies", "capacity", "last", "rows", "size")
    STATE = "rows", "size", "last"

    def __init__(self, first: list[Any], more: int) -> None:
        super().__init__()
        self.capacity, self.bodies = len(first) + more, tracer().bodies
        self.rows: Tensor | None = None
        self.last: Tensor | None = None
        """In training. A row would send gradients to all that any element follows from."""
        with tracer().inside():
            self.size = Number.of(0).data
        for each in first:
            self.append(each)

    def append(self, value: Any) -> None:
        trace = tracer()
        if trace.scope.loop or not (kind_of(value) or isinstance(value, Tensor)):
            refuse("a loop that data ends appends what is no tensor or number")
        with trace.inside():
            if trace.ignores_gradients and getattr(value, "requires_grad", False):
                refuse("a loop under no_grad appends a tensor that has a gradient")
            like = value if isinstance(value, Tensor) else Number.of(value).data[0]
            if self.rows is None:
                if trace.bodies != self.bodies or self.capacity * hint(like.numel()) * like.itemsize > MOST_BYTES:
                    refuse("a list that a loop appends to starts late, or may grow large")
                self.rows, self.value = like.new_zeros(self.capacity, *like.shape), value
                self.last = like.new_zeros(like.shape) if trace.is_training and like is value else None
            forms = ((x.shape, x.dtype, x.device) for x in (like, self.rows[0]))
            if next(forms) != next(forms) or kind_of(value) is not kind_of(self.value):
                refuse("a loop that data ends appends tensors of several shapes or types")
            trace.frozen.add(storage_of(like))  # the list would show a write
            trace.assume(self.size < self.capacity)
            if self.last is not None:
                replace_value(self.last, like, trace.scope.active)
            place = Number(self.size.clamp(max=self.capacity - 1))
        trace.dispatch(Tensor.__setitem__, (self.rows, place, value), {})
        trace.dispatch(Tensor.add_, (self.size, 1), {})

    def __getitem__(self, index: Any) -> Any:
        if self.rows is None or not (tracer().is_training and self.rows.requires_grad):
            return super().__getitem__(index)
        if type(index) is not int or index != -1 or self.last is None or (trace := tracer()).scope.loop:
            refuse("it trains an element other than the last of a list that a loop has made")
        with trace.inside():
            trace.assume(self.size > 0)
        with trace.keeping_gradients():
            item = trace.dispatch(Tensor.clone, (self.last,), {})
        trace.frozen.add(storage_of(item))
        return stands_for(item, self.last)

    def length(self) -> Number:
        return Number(self.size.clone(), element_form(self.size, 0))

    def stacked(self) -> Batched:
        if self.rows is None or tracer().scope.loop:
            raise Unsupported("it stacks no tensors, or does so in a loop")
        dim = known_dim(length := self.length()) or Dim.dense(length, self.capacity)
        return Batched(self.rows.clone(memory_format=torch.contiguous_format)[None], [dim, *self.rows.shape[1:]])
