"""Quantisation: which answers differ from the reference's only in how true ties were rounded.

A value is at a tie if an error like the reference's own, in the arithmetic before the rounding, could tip it. The
reference is run again with every such value tipped down, then up, then at random.
"""

import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from kernelwright.referee.calls.inputs import sample
from kernelwright.referee.reference.modes import OpMode, rounds_to_fp8, rounds_to_whole
from kernelwright.referee.reference.oracle import Case, Oracle, OutsideDomain

FINE_MULTIPLE, COARSE_MULTIPLE, COARSE_ERROR = 32, 3, 2.0**-12
LEAST_MARGIN = 8
"""In epsilons of float32 or float64."""
MIXTURES = 14
IsRounding = Callable[[str, tuple[Any, ...], dict[str, Any]], bool]


class _Record(OpMode):
    """Keeps a sample of what each rounding is given."""

    def __init__(self, is_rounding: IsRounding) -> None:
        super().__init__()
        self._is_rounding = is_rounding
        self.given: list[Tensor] = []

    def on_op(self, name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_rounding(name, args, kwargs):
            self.given.append(sample(args[0].detach().contiguous()).clone())
        return op(*args, **kwargs)


class _Tip(OpMode):
    """Moves what each rounding is given by its margin, in the direction that `signs` gives."""

    def __init__(self, is_rounding: IsRounding, margins: list[float], signs: Callable[[Tensor], Tensor | int]) -> None:
        super().__init__()
        self._is_rounding, self._margins, self._signs = is_rounding, iter(margins), signs

    def on_op(self, name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_rounding(name, args, kwargs):
            return op(*args, **kwargs)
        given = args[0]
        wide = given.double()
        moved = wide + self._signs(wide) * next(self._margins, 0.0) * (wide.abs() + _typical(wide))
        moved = torch.where(wide.isfinite() & (wide != wide.round()), moved, wide)  # whole numbers are exact
        if name == "_to_copy":
            return op(moved, **kwargs)
        return given.copy_(op(moved)) if name.endswith("_") else op(moved).to(given.dtype)


def _typical(values: Tensor) -> float:
    sizes = sample(values.contiguous()).abs()
    return float(sizes[sizes.isfinite()].mean().nan_to_num())


class Ties:
    """Of roundings to whole numbers."""

    is_rounding = staticmethod(rounds_to_whole)

    def __init__(self, oracle: Oracle, case: Case) -> None:
        self.oracle, self.case = oracle, case

    @cached_property
    def _margins(self) -> list[float]:
        """For each rounding, relative to a value's magnitude plus the mean magnitude."""
        own, wide = _Record(self.is_rounding), _Record(self.is_rounding)
        self.oracle.watched(self.case, own)
        try:
            self.oracle.watched(self.case, wide, wide=True)
        except OutsideDomain:
            wide.given.clear()
        truths = wide.given if [*map(len, wide.given)] == [*map(len, own.given)] else own.given
        return [self._margin(*pair) for pair in zip(own.given, truths, strict=True)]

    def _margin(self, given: Tensor, truth: Tensor) -> float:
        errors = (given.double() - truth).abs() / (truth.abs() + _typical(truth))
        errors = errors[errors.isfinite()].cpu()
        error = float(errors.kthvalue(math.ceil(0.999 * len(errors))).values) if len(errors) else 0.0
        least = LEAST_MARGIN * self.oracle.epsilon(torch.promote_types(given.dtype, torch.float32))
        return max(least, COARSE_MULTIPLE * error, min(FINE_MULTIPLE * error, COARSE_ERROR))

    def runs(self) -> Iterator[Callable[[], dict[str, Tensor]]]:
        """All down, all up, then mixtures."""
        generator = torch.Generator(self.oracle.machine.device).manual_seed(self.case.seed)

        def at_random(like: Tensor) -> Tensor:
            return torch.randint(2, like.shape, generator=generator, device=generator.device).to(like) * 2 - 1

        yield from (partial(self._tipped, lambda _: -1), partial(self._tipped, lambda _: 1))
        yield from [partial(self._tipped, at_random)] * MIXTURES

    def _tipped(self, signs: Callable[[Tensor], Tensor | int]) -> dict[str, Tensor]:
        return self.oracle.watched(self.case, _Tip(self.is_rounding, self._margins, signs))


class Fp8Ties(Ties):
    is_rounding = staticmethod(rounds_to_fp8)

    def _margin(self, given: Tensor, truth: Tensor) -> float:
        """A coarse one would span all of the small codes."""
        margin = super()._margin(given, truth)
        return margin if margin <= COARSE_ERROR else 0.0


def mixes_fields(ours: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """Whether each packed code of a word is that of `down` or that of `up`. Each tie adds one bit to the difference."""
    added, possible = ours.long() - down.long(), up.long() - down.long()
    if ours.dtype.itemsize < 8:
        added, possible = (each & (1 << 8 * ours.dtype.itemsize) - 1 for each in (added, possible))
    no_neighbours = possible & possible >> 1 == 0  # else a carry or a sum made these bits, and not separate codes
    return (added & ~possible == 0) & no_neighbours
