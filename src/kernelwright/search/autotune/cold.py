"""Times a step with its weights as far from the processor as they are in the whole model."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch

from kernelwright.compiler.api import Buffer, Plan, size_hint

LEAST_BYTES, MOST_BYTES = 16 << 20, 128 << 20
"""Of all the weights. Fewer stay in a CPU's last cache, and more are no colder."""
LEAST_WEIGHT_BYTES = 1 << 16


def large_weights(plan: Plan) -> set[Buffer]:
    """Those that the steps read, packed or not."""
    found: set[Buffer] = set()
    for region, program in zip(plan.regions, plan.programs, strict=True):
        weights = {*program.prepared, *(program.inputs[node] for node in region.weights)}
        found |= weights.intersection(buffer for step in program.steps for buffer in step.reads)
    return {each for each in found if each.dtype == torch.float32 and size_hint(each.nbytes) >= LEAST_WEIGHT_BYTES}


class ColdWeights:
    """As much memory as a model's weights take. Each call reads the next part of it."""

    def __init__(self, plan: Plan) -> None:
        total = sum(size_hint(each.nbytes) for each in large_weights(plan)) if plan.backend.target.is_cpu else 0
        self.floats, self.at = min(total, MOST_BYTES) // 4 * (total >= LEAST_BYTES), 0

    @cached_property
    def pool(self) -> torch.Tensor:
        return torch.empty(self.floats).uniform_(0.5, 1.5)

    def next_like(self, tensor: torch.Tensor) -> torch.Tensor:
        reach = tensor.untyped_storage().nbytes() // 4
        if 2 * reach > self.floats:
            return tensor
        start = self.at if self.at + reach <= self.floats else 0
        self.at = start + reach + -reach % 16
        return self.pool.as_strided(tensor.shape, tensor.stride(), start)

    def around(self, function: Callable[..., object], places: Sequence[int]) -> Callable[..., object]:
        """`function`, with other memory on each call for its arguments at `places`."""

        def call(*arguments: Any) -> object:
            return function(*(self.next_like(each) if at in places else each for at, each in enumerate(arguments)))

        return call if self.floats and places else function
