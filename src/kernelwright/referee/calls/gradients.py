"""The backward pass of a call, in the ways that training makes one."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from kernelwright.referee.calls.inputs import padded, same_bits, transposed

GRADIENT_OF = "the gradient of "
"""Before an input's or a weight's name, in the keys of an outcome."""


@dataclass(frozen=True)
class Training:
    """By default: one forward pass, then one backward pass from a contiguous gradient of every output."""

    upstream: Literal["contiguous", "transposed", "sliced", "broadcast"] = "contiguous"
    left_out: tuple[str, ...] = ()
    """Outputs that the loss does not use."""
    retain_graph: bool = False
    """There are two backward passes, and their gradients are added."""
    two_forwards: bool = False
    """The second half of the input buffers is for another forward pass, made before the first one's backward."""
    weights_only: bool = False


PLAIN = Training()


def _accumulated(
    outputs: list[Tensor], sources: list[Tensor], upstream: list[Tensor], retain_graph: bool
) -> list[Tensor | None]:
    """What `torch.autograd.grad` would give, by way of `backward()`."""
    try:
        torch.autograd.backward(outputs, upstream, retain_graph=retain_graph)
        return [source.grad for source in sources]
    finally:
        for source in sources:
            source.grad = None


class Backward:
    """Upstream gradients have the same values on every side: drawn from the seed, and rounded to `dtypes`."""

    def __init__(self, seed: int, dtypes: Mapping[str, torch.dtype], training: Training, accumulates: bool) -> None:
        self._seed, self._dtypes, self._training = seed, dtypes, training
        self._differentiate = _accumulated if accumulates else partial(torch.autograd.grad, allow_unused=True)
        self._upstream: dict[tuple[str, int], Tensor] = {}

    def gradients(self, outcome: Mapping[str, object], sources: Mapping[str, Tensor]) -> dict[str, Tensor]:
        outputs = {
            name: leaf
            for name, leaf in outcome.items()
            if isinstance(leaf, Tensor) and leaf.requires_grad and name not in self._training.left_out
        }
        if not self._training.retain_graph:
            return self._pass(outputs, sources, 0)
        earlier = self._pass(outputs, sources, 1)
        return {name: earlier[name] + gradient for name, gradient in self._pass(outputs, sources, 0).items()}

    def overwritten(self) -> str | None:
        """An output whose upstream gradient is no longer as it was drawn."""
        for (name, number), given in self._upstream.items():
            if not same_bits(given, self._draw(name, number, given)):
                return name
        return None

    def _pass(self, outputs: dict[str, Tensor], sources: Mapping[str, Tensor], later: int) -> dict[str, Tensor]:
        """`later` passes follow this one."""
        wanted = {name: source for name, source in sources.items() if source.requires_grad}
        found: dict[str, Tensor | None] = {}
        if outputs and wanted:
            for name, leaf in outputs.items():
                if (name, later) not in self._upstream:
                    self._upstream[name, later] = self._draw(name, later, leaf)
            upstream = [self._upstream[name, later] for name in outputs]
            gradients = self._differentiate(
                list(outputs.values()), list(wanted.values()), upstream, retain_graph=later > 0
            )
            found = dict(zip(wanted, gradients, strict=True))
        return {
            GRADIENT_OF + name: torch.zeros_like(source) if (gradient := found.get(name)) is None else gradient
            for name, source in sources.items()
        }

    def _draw(self, name: str, number: int, like: Tensor) -> Tensor:
        generator = torch.Generator(like.device).manual_seed(self._seed + zlib.crc32(name.encode()) + number)
        layout = self._training.upstream
        with torch._C.DisableTorchFunction():  # the float64 run would widen the draw, and so change it
            shape = () if layout == "broadcast" else like.shape
            drawn = torch.empty(shape, device=like.device, dtype=self._dtypes.get(name, like.dtype))
            drawn = drawn.normal_(generator=generator).to(like.dtype)
            if layout == "contiguous" or drawn.numel() < 2:
                return drawn if drawn.shape == like.shape else drawn.expand(like.shape)
            return transposed(drawn) if layout == "transposed" and drawn.dim() > 1 else padded(drawn)
