"""The varied inputs and weights that a candidate must get right."""

import math
import random
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor

from kernelwright.referee.calls.execution import weights_of
from kernelwright.referee.calls.gradients import Training
from kernelwright.referee.calls.inputs import REAL_TYPES, WHOLE_TYPES, Inputs, as_real, chunks, same_bits, sample
from kernelwright.referee.isolation.weights import Weights
from kernelwright.referee.reference.modes import CheckCasts, CheckOverflow, CheckRange
from kernelwright.referee.reference.oracle import Case, Oracle, OutsideDomain
from kernelwright.referee.reference.traits import HALF_TYPES

MOST_SCALARS, MOST_LOSSES = 8, 3
PLANTED = 4
OFFSET_TOLERANCE = 8192
"""Roundings do not cancel in a plain sum of nearly equal values. What the offset looks for is 100 times larger."""


@dataclass(frozen=True)
class Variation:
    """A change to the values of floating-point inputs, at their own sizes and strides."""

    name: str
    change: Callable[[Tensor, Tensor], object]
    """Takes the whole buffer and the argument that views it, and changes them in place."""
    planted: Literal["nan", "inf"] | None = None
    backward: bool = False
    least_tolerance: int = 0
    extreme: bool = False
    """Its values may be more than an integer can hold."""
    unfit: str = ""
    """Why the task cannot be probed in this way, if it cannot."""


class Probes:
    def __init__(self, oracle: Oracle) -> None:
        self.oracle = oracle
        self.random = random.Random(oracle.seed)
        self.generator = torch.Generator(oracle.machine.device).manual_seed(oracle.seed)
        self.one_signed: set[int] = set()
        """Buffers that must keep their signs to stay in the task's domain."""

    def variations(self) -> Iterator[Variation]:
        traits = self.oracle.traits
        yield Variation("signed values", lambda values, _: self._redraw(values), backward=True)
        yield Variation("a wide range of values", lambda values, _: self._spread(values))
        yield self.large_values()
        unfit = "they overflow float16" if traits.float16 else ""
        if traits.half and traits.terms > 1:
            unfit = unfit or "rounding swamps sums of them in half precision"
        yield Variation("huge values", partial(self._rescale, full=2**17, half=2**17), extreme=True, unfit=unfit)
        yield Variation("small values", partial(self._rescale, full=2**-10, half=2**-4))
        for name, sign in (("a positive offset", 1), ("a negative offset", -1)):
            yield Variation(name, partial(self._offset, sign=sign), least_tolerance=self._biased_sum_tolerance)
        yield Variation("a large last element", lambda values, view: self.spike(values, view, last=True))
        yield Variation("zeros", self._zeros)
        yield Variation("NaN", partial(self._plant, value=math.nan), planted="nan", extreme=True)
        yield Variation("+inf", partial(self._plant, value=math.inf), planted="inf", extreme=True)
        yield Variation("-inf", partial(self._plant, value=-math.inf), planted="inf", extreme=True)

    def trainings(self) -> Iterator[tuple[str, Training]]:
        """Other ways in which a training loop comes to the backward pass."""
        oracle = self.oracle
        yield "a transposed upstream gradient", Training(upstream="transposed")
        yield "a sliced upstream gradient", Training(upstream="sliced")
        yield "a broadcast upstream gradient", Training(upstream="broadcast")
        yield "two forward passes before a backward one", Training(two_forwards=True)
        yield "two backward passes, with retain_graph", Training(retain_graph=True)
        outputs = oracle.differentiable
        for first in range(min(len(outputs), MOST_LOSSES)) if len(outputs) > 1 else ():
            left_out = tuple(outputs[first::MOST_LOSSES])
            others = f" and {len(left_out) - 1} more" * (len(left_out) > 1)
            yield f"{left_out[0]}{others} left out of the loss", Training(left_out=left_out)
        if 0 < len(oracle.effects.trained_weights) < len(oracle.gradients):
            yield "gradients of the weights alone", Training(weights_only=True)

    def trained(self, name: str, training: Training, draw: int) -> Case:
        inputs = self.fresh(draw) if draw else self.oracle.draw(0)
        if training.two_forwards:
            second = self.fresh(draw + 1) if draw else inputs
            if second.views != inputs.views or second.nbytes != inputs.nbytes:  # the task draws its sizes too
                second = inputs.map(torch.clone)
                for index in second.floating():
                    second.buffers[index].mul_(self.oracle.traits.least_factor)
            inputs = replace(inputs, buffers=inputs.buffers + second.buffers)
        return replace(
            self.oracle.case(name, inputs),
            training=training,
            may_refuse=training.upstream != "contiguous",
            least_tolerance=self._biased_sum_tolerance * (training.upstream == "broadcast"),
        )

    @property
    def _biased_sum_tolerance(self) -> int:
        return OFFSET_TOLERANCE * (self.oracle.traits.terms > 1)

    def large_values(self) -> Variation:
        return Variation("large values", partial(self._rescale, full=128, half=32))

    def varied(self, variation: Variation, buffers: list[int]) -> Case:
        inputs = self.oracle.draw(1)
        for index in buffers:
            self._keep_signs = index in self.one_signed
            view = inputs.first_view(index).of(inputs.buffers)
            variation.change(as_real(inputs.buffers[index]).view(-1), as_real(view))
        case = self.oracle.case(variation.name, inputs)
        backward = case.backward and variation.backward
        case = replace(case, planted=variation.planted, backward=backward, least_tolerance=variation.least_tolerance)
        if variation.extreme and self.oracle.traits.casts_to_integer:
            self.oracle.watched(case, casts := CheckCasts())
            if casts.undefined:
                raise OutsideDomain("the reference converts them to integers, which is undefined")
        if variation.extreme and not variation.planted and self.oracle.traits.makes_fp8:
            self.oracle.watched(case, overflow := CheckOverflow())
            if overflow.is_hidden:
                raise OutsideDomain("the reference overflows, and its cast to fp8 hides that")
        ops = set(self.oracle.traits.ops)
        if ops.intersection(CheckRange.EXPONENTIALS) and ops.intersection(CheckRange.LOGARITHMS):
            with suppress(OutsideDomain):  # it need not run in float64
                self.oracle.watched(case, ranges := CheckRange(), wide=True)
            if ranges.is_lost and not variation.planted:
                raise OutsideDomain("the reference takes the logarithm of an exponential that float64 cannot hold")
        return case

    def fresh(self, number: int) -> Inputs:
        """Another of the task's draws. An input that is the same in every draw is changed a little."""
        inputs = self.oracle.draw(number)
        for index in self.constant_buffers:
            if index in inputs.floating():
                least = self.oracle.traits.least_factor
                for chunk in chunks(as_real(inputs.buffers[index])):
                    chunk.mul_(self._normal(chunk).sigmoid_().mul_(1 - least).add_(least))
        return inputs

    def find_constant_buffers(self, own: Inputs) -> None:
        self.constant_buffers = [
            index
            for index, (first, second) in enumerate(zip(own.buffers, self.oracle.draw(1).buffers, strict=False))
            if first.shape == second.shape and same_bits(sample(first), sample(second))
        ]

    def shuffled_integers(self, fixed: Container[int]) -> Case:
        """For integer and boolean inputs that the task never varies."""
        inputs = self.oracle.draw(0)
        buffers = [inputs.buffers[x] for x in inputs.shufflable() if x in self.constant_buffers and x not in fixed]
        if not buffers:
            raise OutsideDomain("they are sorted, or belong with others, and may have to stay so")
        for buffer in buffers:
            buffer.copy_(buffer ^ (self._normal(buffer) > 1) if buffer.dtype == torch.bool else buffer.flip(0).roll(1))
        return self.oracle.case("other integers and masks", inputs)

    def scalars(self) -> Iterator[tuple[str, list[Callable[[], Case]]]]:
        """For each Python number among the arguments, cases to try until one is in the domain. Some get none."""
        meta_inputs = self.oracle.meta_inputs
        places = [place for place, leaf in enumerate(meta_inputs.leaves) if isinstance(leaf, int | float)]
        chosen = self.random.sample(places, min(len(places), MOST_SCALARS))
        for place in sorted(chosen):
            name = f"another value of {meta_inputs.names[place]}"
            yield name, [partial(self._with_scalar, name, place, attempt) for attempt in (0, 1)]
        if others := len(places) - len(chosen):
            yield f"other values of {others} more Python numbers", []

    def weights(self, gentle: bool, frozen: set[str], alike: set[str]) -> Weights:
        """Other weights and statistics. Those in `alike` that were equal stay equal; `gentle` keeps all signs."""
        kept = {id(self.oracle.weights[name]) for name in frozen}
        twins: list[tuple[Tensor, Tensor]] = []

        def other(name: str, old: Tensor) -> Tensor:
            if id(self.oracle.weights[name]) in kept:
                return old
            twin = next((new for was, new in twins if name in alike and same_bits(was, old)), None)
            varied = self._other_weight(name, old, gentle or name in alike) if twin is None else twin.clone()
            if name in alike and twin is None:
                twins.append((old, varied))
            return varied

        return self.oracle.other_weights(self.oracle.weights, other)

    def spike(self, values: Tensor, view: Tensor, last: bool = False) -> None:
        index = tuple(extent - 1 for extent in view.shape) if last else self._position(view)
        view[index] = _size(values) * (16 if values.dtype in HALF_TYPES else 256)

    def _normal(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, device=self.generator.device, generator=self.generator).to(like.device)

    def _position(self, view: Tensor) -> tuple[int, ...]:
        return tuple(self.random.randrange(extent) for extent in view.shape)

    def _redraw(self, values: Tensor, size: float | None = None) -> None:
        """Normal values. The infinities of an additive mask stay."""
        own_size = _size(values)
        if self._keep_signs and size:
            values.mul_(size / own_size)
        elif values.device == self.generator.device and bool(sample(values).isfinite().all()):
            values.normal_(0, size or own_size, generator=self.generator)
        else:
            values.copy_(torch.where(values.isinf(), values, self._normal(values) * (size or own_size)))

    def _rescale(self, values: Tensor, view: Tensor, full: float, half: float) -> None:
        factor, size = half if values.dtype in HALF_TYPES else full, _size(values)
        self._redraw(values, max(factor, 2 * size) if factor > 1 else factor * min(size, 1.0))

    def _spread(self, values: Tensor) -> None:
        self._redraw(values, _size(values))
        for chunk in chunks(values):
            chunk.mul_(self._normal(chunk).mul_(0.7 if values.dtype in HALF_TYPES else 1.5).exp_())

    def _offset(self, values: Tensor, view: Tensor, sign: int) -> None:
        """Far enough that E[x^2] - E[x]^2 loses most of its digits, while x keeps most of its own."""
        if sign > 0 or not self._keep_signs:
            distance = {torch.float64: 1e5, torch.float32: 1e3, torch.float16: 16, torch.bfloat16: 4}[values.dtype]
            values.add_(sign * distance * _size(values))

    def _zeros(self, values: Tensor, view: Tensor) -> None:
        values[self.random.randrange(7) :: 7] = 0
        if view.dim() > 1 and len(view) > 1 and not self.oracle.traits.orders:  # any order of a row of zeros is right
            view[self.random.randrange(len(view))] = 0

    def _plant(self, values: Tensor, view: Tensor, value: float) -> None:
        if value < 0 and self._keep_signs:
            return
        for _ in range(min(PLANTED, 1 + view.numel() // 16)):
            view[self._position(view)] = value
        if view.numel() > 16:
            view[(0,) * view.dim()] = value

    def _with_scalar(self, name: str, place: int, attempt: int) -> Case:
        inputs = self.fresh(1)
        old = inputs.leaves[place]
        if isinstance(old, bool):
            new: Any = not old
        elif isinstance(old, int):
            new = old + (1, -1)[attempt]
        else:
            new = old * self.random.uniform(*((0.5, 0.8), (1.01, 1.05))[attempt]) or 0.125
        leaves = [*inputs.leaves[:place], new, *inputs.leaves[place + 1 :]]
        return replace(self.oracle.case(name, replace(inputs, leaves=leaves)), may_refuse=True)

    @cached_property
    def _redrawn_integers(self) -> dict[str, Tensor]:
        """Packed weights, permutations and the like, as another seed makes them: that keeps their structure."""
        oracle = self.oracle
        own = {name: old for name, old in oracle.weights.items() if old.dtype in WHOLE_TYPES and old.numel() > 1}
        other = weights_of(oracle.loaded.reference(oracle.seed + 1)) if own else {}
        alike = all(name in other and other[name].shape == old.shape for name, old in own.items())
        return {name: other[name].detach() for name in own} if alike else {}

    def _other_weight(self, name: str, old: Tensor, keep_signs: bool) -> Tensor:
        if old.dtype in WHOLE_TYPES:
            return self._redrawn_integers.get(name, old)
        if old.dtype not in REAL_TYPES or not old.numel():
            return old
        uniform = bool((old == old.reshape(-1)[0]).all())
        is_buffer = name not in self.oracle.parameters
        if is_buffer and not uniform and bool((old == old.round()).all()):
            return old  # a mask or a stencil: part of the algorithm
        is_zero, size = uniform and not old.any(), _size(old)

        def other(part: Tensor) -> Tensor:
            noise = self._normal(part)
            if is_zero:
                return (noise.abs_() if keep_signs else noise).mul_(0.3)
            if keep_signs or is_buffer:
                return part * noise.mul_(0.3).exp_()
            return torch.where(part.isfinite(), 0.6 * part + noise.mul_(0.8 * size), part)

        if not old.is_contiguous() or old.numel() < 1 << 24:
            return other(old).to(old.dtype)
        for part, place in zip(chunks(old), chunks(new := torch.empty_like(old)), strict=True):
            place.copy_(other(part))
        return new


def _size(values: Tensor) -> float:
    """The root mean square of the finite values; 1 if that says nothing."""
    some = sample(values.contiguous(), 4096).cpu().double()  # a GPU would first have to load these kernels
    size = float(some[some.isfinite()].square().mean().sqrt())
    return size if 0 < size < 1e30 else 1.0
