"""A list that a loop appends to until data ends it."""

from typing import Any

import torch
from torch import Tensor

from kernelwright.compiler.frontend.capture.ragged.batched import Batched
from kernelwright.compiler.frontend.capture.ragged.context import Unsupported, refuse, storage_of, tracer
from kernelwright.compiler.frontend.capture.ragged.dims import Dim, known_dim
from kernelwright.compiler.frontend.capture.ragged.numbers import Number, element_form, kind_of
from kernelwright.compiler.frontend.capture.ragged.sequences import Appended
from kernelwright.compiler.frontend.symbolic_sizes import hint

MOST_BYTES = 64 << 20


class Growing(Appended):
    """Its elements lie in a tensor with a row for each that it could get. The loop carries that, and their number."""

    __slots__ = ("bodies", "capacity", "rows", "size")

    def __init__(self, first: list[Any], more: int) -> None:
        super().__init__()
        self.capacity, self.bodies = len(first) + more, tracer().bodies
        self.rows: Tensor | None = None
        with tracer().inside():
            self.size = Number.of(0).data
        for each in first:
            self.append(each)

    def append(self, value: Any) -> None:
        trace = tracer()
        if trace.scope.loop or not (kind_of(value) or isinstance(value, Tensor)):
            refuse("a loop that data ends appends what is no tensor or number")
        with trace.inside():
            like = value if isinstance(value, Tensor) else Number.of(value).data[0]
            if self.rows is None:
                if trace.bodies != self.bodies or self.capacity * hint(like.numel()) * like.itemsize > MOST_BYTES:
                    refuse("a list that a loop appends to starts late, or may grow large")
                self.rows, self.value = like.new_zeros(self.capacity, *like.shape), value
            forms = ((x.shape, x.dtype, x.device) for x in (like, self.rows[0]))
            if next(forms) != next(forms) or kind_of(value) is not kind_of(self.value):
                refuse("a loop that data ends appends tensors of several shapes or types")
            trace.frozen.add(storage_of(like))  # the list would show a write
            trace.assume(self.size < self.capacity)
            place = Number(self.size.clamp(max=self.capacity - 1))
        trace.dispatch(Tensor.__setitem__, (self.rows, place, value), {})
        trace.dispatch(Tensor.add_, (self.size, 1), {})

    def length(self) -> Number:
        return Number(self.size.clone(), element_form(self.size, 0))

    def stacked(self) -> Batched:
        if self.rows is None or tracer().scope.loop:
            raise Unsupported("it stacks no tensors, or does so in a loop")
        dim = known_dim(length := self.length()) or Dim.dense(length, self.capacity)
        return Batched(self.rows.clone(memory_format=torch.contiguous_format)[None], [dim, *self.rows.shape[1:]])
