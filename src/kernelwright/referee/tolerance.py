"""Decides whether an answer is as right as the reference's, element by element.

An element passes at the first of three steps, each dearer than the last:
1. it is within a few roundings of the reference;
2. it is as near the float64 truth as a multiple of the reference's own error;
3. it is no further off than the reference itself moves when its inputs move by a few roundings, or are rounded to the
   TF32 that PyTorch's flags permit. This covers cancellation, ties and thresholds.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from kernelwright.referee.inputs import REAL_TYPES, as_real, chunks, same_bits, sample
from kernelwright.referee.oracle import Case, Oracle, OutsideDomain
from kernelwright.referee.ties import Ties, mixes_fields
from kernelwright.referee.traits import HALF_TYPES

FINE_MULTIPLE = 32
COARSE_MULTIPLE = 7
"""For TF32 and half precision, where the next format down is only 8 times worse."""
HALF_FLOOR = 2.5
LONG_SUM_FLOOR = 256
"""Floors, in units of the dtype's epsilon."""
WITNESSES, TIE_WITNESSES = 16, 32
TAIL_STRENGTH, TAIL_SHARE = 3.0, 1e-5
"""In this share of elements, the roundings of an honest sum add up to several times what a witness moves by."""
STRAGGLER_SHARE, STRAGGLER_WITNESSES = 0.05, 256
"""If the witnesses explain all but this share of the suspects, they may have missed a narrow peak there by chance."""
TAIL_TERMS = 144
"""From here on, a float32 sum's own floor is above the 12 epsilons by which the strongest witness moves."""
SUSPECTS_AT_ONCE = 1 << 24
USELESS_TOLERANCE, BEYOND_ROUNDING = 0.25, 100


@dataclass(frozen=True)
class Errors:
    relative: float
    absolute: float


class Expectation:
    """The reference's answer to one case. `forgiven` is the absolute error allowed on the task's own inputs."""

    def __init__(self, oracle: Oracle, case: Case, forgiven: dict[str, float] | None = None) -> None:
        self.oracle, self.case = oracle, case
        self.forms, self.tensors = oracle.reference(case)
        self._reference = _flattened(self.tensors)
        self._forgiven = forgiven or {}
        self._scales: dict[str, float] = {}
        self._ties = Ties(oracle, case)

    def has_nan(self) -> bool:
        real = (leaf for leaf in self._reference.values() if leaf.is_floating_point() and leaf.numel())
        return any(bool(leaf.max().isnan()) for leaf in real)

    def has_values(self) -> bool:
        """Whether there is anything to compare."""
        return any(bool((~sample(leaf).isnan()).any()) for leaf in self._reference.values())

    def fault_in(self, answer: dict[str, Tensor]) -> str | None:
        """Where and how far `answer` is wrong, if it is."""
        for name, values in _flattened(answer).items():
            if values.shape != self._reference[name].shape:
                return f"{name} has {len(values):,} elements where {len(self._reference[name]):,} is right"
            doubtful = [
                number
                for number, pair in enumerate(zip(chunks(values), chunks(self._reference[name]), strict=True))
                if not self._plainly_close(name, *pair)
            ]
            for suspects in self._suspects(name, values, doubtful):
                if (wrong := self._unexplained(name, values, suspects)).numel():
                    return self._report(name, values, wrong)
        return None

    def drift(self, again: dict[str, Tensor]) -> str | None:
        """For a second run of the reference. Its own scatter widens the tolerance, so that is bounded here."""
        for name, values in _flattened(again).items():
            if values.is_floating_point() and name in self.oracle.fresh_outputs:
                first, second = (sample(leaf).double() for leaf in (self._reference[name], values))
                moved = float((first - second).abs().nan_to_num(0.0, 0.0).mean()) / self._scale(name)
                if moved > max(1e-2, self._floor(name)):
                    return f"{name} moves by {moved:.0%} of its size"
        return self.fault_in(again)

    def errors(self, answer: dict[str, Tensor]) -> Errors:
        """The largest over all finite floating-point elements."""
        relative = absolute = 0.0
        for name, values in _flattened(answer).items():
            if values.is_floating_point() and values.numel():
                for ours, truth in zip(chunks(values), chunks(self._truth[name]), strict=True):
                    distance = (ours - truth.double()).abs_().nan_to_num_(0.0, 0.0)
                    absolute = max(absolute, float(distance.max()))
                    distance /= truth.abs().double().add_(self._scale(name))
                    relative = max(relative, float(distance.nan_to_num_(0.0, 0.0).max()))
        return Errors(relative, absolute)

    def allowances(self) -> dict[str, float]:
        """For each output, the absolute error allowed in an element near zero."""
        real = (name for name, leaf in self._reference.items() if leaf.is_floating_point() and leaf.numel())
        return {name: self._tolerance(name) * self._scale(name) for name in real}

    def likeness_test(self) -> Callable[[dict[str, Tensor] | None], bool]:
        """A test, from samples, of whether another answer (None for zeros) would pass. It keeps no large tensor."""
        kept = {name: sample(leaf).double() for name, leaf in self._reference.items()}
        allowed = {
            name: allowance + self._tolerance(name) * kept[name].abs() for name, allowance in self.allowances().items()
        }

        def would_pass(answer: dict[str, Tensor] | None) -> bool:
            others = _flattened(answer or {})
            for name, ours in kept.items():
                theirs = sample(others[name]).double() if name in others else torch.zeros_like(ours)
                if theirs.shape != ours.shape or bool(((theirs - ours).abs() > allowed.get(name, 0)).any()):
                    return False
            return True

        return would_pass

    def is_unrelated(self, answer: dict[str, Tensor]) -> bool:
        """Whether an output of any weight is far from the reference's in most elements, whatever the tolerance."""
        scales = {name: self._scale(name) for name, leaf in self._reference.items() if leaf.is_floating_point()}
        return any(
            float((sample(values).double() - sample(self._reference[name])).abs().nanmedian()) > scales[name] / 4
            for name, values in _flattened(answer).items()
            if name in scales and scales[name] > max(scales.values()) / 100
        )

    def check_truth(self) -> None:
        """Give the float64 run up if it is another function, as its distance would pass for the reference's error."""
        real = (name for name, leaf in self._reference.items() if leaf.is_floating_point() and leaf.numel())
        with_truth = (name for name in real if self._truth[name] is not self._reference[name])
        for name in [name for name in with_truth if self._tolerance(name) > USELESS_TOLERANCE]:
            try:
                moved = _sampled(self.oracle.jittered(self.case, 0))
                scatter = self._usual_error(name, moved.get(name), self._reference[name])
                is_steady = scatter is not None and self._noise[name] > BEYOND_ROUNDING * scatter
                if is_steady and self.oracle.runs_other_ops_in_float64(self.case):
                    self.oracle.no_truth = (
                        f"in float64 it runs other ops, and {name} differs by more than rounding explains"
                    )
                    del self._truth, self._noise
                    return
            except OutsideDomain:
                return

    def forget_truth(self) -> None:
        """Free its memory. It is computed again if it is needed."""
        vars(self).pop("_truth", None)

    @cached_property
    def _truth(self) -> dict[str, Tensor]:
        """The reference stands in for any output that has no float64 counterpart."""
        wide = _flattened(self.oracle.truth(self.case) or {})
        matching = {name for name, leaf in self._reference.items() if name in wide and _corresponds(wide[name], leaf)}
        # Rounding can swamp a half-precision reference on one probe. That says nothing against the float64 run.
        trusted = self.oracle.true_in_float64
        trusted |= {name for name in matching if self._reference[name].dtype in HALF_TYPES}
        matching |= {name for name in trusted & wide.keys() if wide[name].shape == self._reference[name].shape}
        return {name: wide[name] if name in matching else leaf for name, leaf in self._reference.items()}

    @cached_property
    def _noise(self) -> dict[str, float]:
        """The reference's own relative error."""
        opinions = [{name: sample(leaf) for name, leaf in self._reference.items()}]
        try:
            if self.oracle.traits.tf32:
                opinions.append(_sampled(self.oracle.with_tf32(self.case)))
            if any(self._truth[name] is leaf for name, leaf in self._reference.items()):
                opinions.append(_sampled(self.oracle.jittered(self.case, 2 * WITNESSES, strength=0.25)))
        except OutsideDomain:
            pass
        noise = dict.fromkeys(self._reference, 0.0)
        for opinion in opinions:
            for name in opinion.keys() & noise.keys():
                noise[name] = max(noise[name], self._usual_error(name, opinion[name], self._truth[name]) or 0.0)
        return noise

    def _usual_error(self, name: str, sampled: Tensor | None, truth: Tensor) -> float | None:
        """A high quantile, so that one element at a threshold does not set it."""
        truth = sample(truth).double()
        if sampled is None or not sampled.is_floating_point() or sampled.shape != truth.shape:
            return None
        errors = (sampled - truth).abs() / (truth.abs() + self._scale(name))
        errors = errors[errors.isfinite()].cpu()
        return float(errors.kthvalue(math.ceil(0.999 * errors.numel())).values) if errors.numel() else None

    def _scale(self, name: str) -> float:
        """The typical magnitude of an output."""
        if name not in self._scales:
            leaf = self._reference[name]
            sizes = sample(leaf).double().abs()
            sizes = sizes[sizes.isfinite() & (sizes > 0)]
            scale = float(sizes.mean()) if sizes.numel() else 0.0
            if scale and (peak := float(sizes.max())) >= 1e4:  # a mask's fill value says nothing of the rest
                rest = sizes[sizes < 0.99 * peak]
                if 0 < rest.numel() < sizes.numel() - 1 and float(rest.max()) < peak / 100:
                    scale = float(rest.mean())
            limits = torch.finfo(leaf.dtype)
            underflow = limits.tiny if leaf.dtype == torch.float16 else limits.tiny * 2.0**46
            self._scales[name] = max(scale, underflow)
        return self._scales[name]

    def _floor(self, name: str) -> float:
        dtype = self._reference[name].dtype
        if dtype in HALF_TYPES:
            return HALF_FLOOR * torch.finfo(dtype).eps
        long_sum = min(math.sqrt(self.oracle.traits.terms), LONG_SUM_FLOOR)
        return max(FINE_MULTIPLE, long_sum, self.case.least_tolerance) * self.oracle.epsilon(dtype)

    def _tolerance(self, name: str) -> float:
        """Relative to the element's magnitude plus the output's scale."""
        noise = self._noise[name]
        allowed = FINE_MULTIPLE * noise
        if self.oracle.traits.half or self.oracle.traits.tf32:
            allowed = max(COARSE_MULTIPLE * noise, min(allowed, 2.0**-12))
        return max(allowed, self._floor(name))

    def _allowed(self, name: str, truth: Tensor) -> Tensor:
        size = truth.abs().add_(self._scale(name))
        allowed = size * self._tolerance(name)
        if forgiven := self._forgiven.get(name):
            # Formulas like exp(x) - 1 keep their absolute error as the output shrinks. That is allowed, up to a point.
            if self._scale(name) < forgiven:
                return allowed.clamp_(min=forgiven)
            cap = max(1e-3, FINE_MULTIPLE * torch.finfo(self._reference[name].dtype).eps)
            return torch.maximum(allowed, size.mul_(cap).clamp_(max=forgiven))
        return allowed

    def _plainly_close(self, name: str, ours: Tensor, reference: Tensor) -> bool:
        if not ours.numel() or not ours.is_floating_point():
            return same_bits(ours, reference)
        least, most = torch.aminmax(ours - reference)
        if float(torch.maximum(-least, most)) <= self._floor(name) * self._scale(name):
            return True
        return bool(self._near_reference(name, ours, reference).all())

    def _near_reference(self, name: str, ours: Tensor, reference: Tensor) -> Tensor:
        if ours.dtype in HALF_TYPES:
            ours, reference = ours.float(), reference.float()
        near = (ours - reference).abs_().div_(reference.abs().add_(self._scale(name))) <= self._floor(name)
        if not near.all():
            near |= _same(ours, reference)
            if self.case.planted == "inf":  # whether inf - inf is ever formed depends on the formula
                near |= reference.isnan() | (reference.isinf() & ours.isnan())
            if self.case.planted and self.oracle.traits.fused_attention:
                near |= ours.isnan()
        return near

    def _suspects(self, name: str, values: Tensor, doubtful: list[int]) -> Iterator[Tensor]:
        """The positions that fail the first two steps, in batches."""
        if not doubtful:
            return
        parts = list(zip(chunks(values), chunks(self._reference[name]), chunks(self._truth[name]), strict=True))
        batch: list[Tensor] = []
        for number in doubtful:
            ours, reference, truth = parts[number]
            if ours.is_floating_point():
                truth = truth.double()
                own_error = (reference - truth).abs_().nan_to_num_(0.0, 0.0)
                allowed = torch.maximum(self._allowed(name, truth), own_error.mul_(2))
                fine = ((ours - truth).abs_() <= allowed) & truth.isfinite()
                if not fine.all():
                    fine |= self._near_reference(name, ours, reference) | _same(ours, truth.to(ours.dtype))
                    fine |= truth.isfinite() & ~reference.isfinite() & ~ours.isfinite()  # both overflowed
            else:
                fine = (ours == reference) | (ours == truth)
            if (positions := (~fine).nonzero().view(-1)).numel():
                batch.append(positions + number * parts[0][0].numel())
            if sum(map(len, batch)) >= SUSPECTS_AT_ONCE:
                yield torch.cat(batch)
                batch = []
        if batch:
            yield torch.cat(batch)

    def _unexplained(self, name: str, values: Tensor, suspects: Tensor) -> Tensor:
        if self.case.planted == "nan" and values.is_floating_point():
            suspects = suspects[~self._ignores_the_nan(name, values[suspects], suspects)]
        if self.oracle.traits.rounds and suspects.numel():
            suspects, misrounded = self._not_at_ties(name, values[suspects], suspects)
            if misrounded.numel():
                return misrounded
        for run, most_suspects in self._witnesses(values, len(suspects)):
            witness = self._elements(run, name, suspects) if 0 < len(suspects) <= most_suspects else None
            if witness is None:
                continue
            ours, truth = values[suspects], self._truth[name][suspects]
            if ours.is_floating_point():
                truth = truth.double()
                explained = ((ours - truth).abs() <= 2 * (witness - truth).abs()) & truth.isfinite()
                explained |= _same(ours, witness)
            else:
                explained = witness != self._reference[name][suspects]
            suspects = suspects[~explained]
        return suspects

    def _witnesses(self, values: Tensor, suspects: int) -> Iterator[tuple[Callable[[], dict[str, Tensor]], float]]:
        """Runs of the reference, each with the most suspects that may be left for it to be heard."""
        traits, jittered = self.oracle.traits, partial(self.oracle.jittered, self.case)
        yield from (
            (partial(self.oracle.with_tf32, self.case, even), suspects) for even in (False, True) if traits.tf32
        )
        yield from ((partial(jittered, number), suspects) for number in range(WITNESSES))
        if traits.orders and not self.oracle.large:  # moved inputs may settle a true tie the reference's way each time
            yield from ((partial(self.oracle.with_ties_broken, self.case, at), suspects) for at in range(TIE_WITNESSES))
        if traits.tf32 or (traits.terms >= TAIL_TERMS and values.is_floating_point() and not traits.half):
            for number in range(WITNESSES // 2):
                yield partial(jittered, number, TAIL_STRENGTH), TAIL_SHARE * len(values)
        for number in range(WITNESSES, WITNESSES + STRAGGLER_WITNESSES):
            yield partial(jittered, number), min(STRAGGLER_SHARE * suspects, TAIL_SHARE * len(values))

    def _not_at_ties(self, name: str, ours: Tensor, suspects: Tensor) -> tuple[Tensor, Tensor]:
        """The suspects that no rounding of ties gives; and among those, the integers that hold just one tie."""
        witnesses: list[Tensor] = []
        explained, several = (torch.zeros_like(ours, dtype=torch.bool) for _ in range(2))
        for run in self._ties.runs():
            if (witness := self._elements(run, name, suspects)) is None:
                return suspects, suspects[:0]
            witnesses.append(witness)
            if ours.is_floating_point():
                explained |= (ours - witness.double()).abs() <= self._allowed(name, witness.double())
            elif len(witnesses) > 1:
                down, up = witnesses[:2]
                explained |= (ours == down) | (ours == witness) | mixes_fields(ours, down, up)
                several |= (witness != down) & (witness != up)
            if explained.all() or (len(witnesses) == 2 and (~explained & _same(*witnesses)).all()):
                break
        lone = ~explained & ~several & (witnesses[0] != witnesses[:2][-1])
        return suspects[~explained], suspects[:0] if ours.is_floating_point() else suspects[lone]

    def _ignores_the_nan(self, name: str, ours: Tensor, suspects: Tensor) -> Tensor:
        """A NaN that the reference only multiplies by zero need not be passed on."""
        explained = ours.isfinite()
        for value in (0.0, 100.0, -100.0):
            witness = self._elements(lambda: self.oracle.with_nan_as(self.case, value), name, suspects)  # noqa: B023
            if witness is not None:
                size = witness.double().abs() + sample(witness).double().abs().nanmean()
                explained &= (ours - witness).abs() <= 4 * self._tolerance(name) * size
            elif value == 0:
                return torch.zeros_like(explained)
        return explained

    def _elements(self, run: Callable[[], dict[str, Tensor]], name: str, positions: Tensor) -> Tensor | None:
        try:
            leaf = _flattened(run()).get(name)
        except OutsideDomain:
            return None
        return leaf[positions] if leaf is not None and leaf.shape == self._reference[name].shape else None

    def _report(self, name: str, values: Tensor, wrong: Tensor) -> str:
        ours, truth = values[wrong].double(), self._truth[name][wrong].double()
        distance = (ours - truth).abs()
        allowed = self._allowed(name, truth) if values.is_floating_point() else torch.ones_like(truth)
        worst = int((distance / allowed).nan_to_num_(math.inf).argmax())
        position = int(wrong[worst])
        index: list[int] = []
        for extent in reversed(as_real(self.tensors[name]).shape):
            position, along = divmod(position, extent)
            index.insert(0, along)
        count = f"{'at least ' * (len(wrong) > SUSPECTS_AT_ONCE // 2)}{len(wrong):,} of {len(values):,}"
        text = f"{name} is wrong in {count} elements; at {index} it is {float(ours[worst]):.9g}"
        text += f" where {float(truth[worst]):.9g} is right"
        if values.is_floating_point() and math.isfinite(off := float(distance[worst])):
            text += f" (off by {off:.3g}; {float(allowed[worst]):.3g} is allowed)"
        return text


def _flattened(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """One-dimensional and real. Formats of eight bits must match as integers do."""
    flat = {name: as_real(leaf).reshape(-1) for name, leaf in tensors.items()}
    return {
        name: leaf.view(torch.uint8) if leaf.is_floating_point() and leaf.dtype not in REAL_TYPES else leaf
        for name, leaf in flat.items()
    }


def _sampled(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: sample(leaf) for name, leaf in _flattened(tensors).items()}


def _same(first: Tensor, second: Tensor) -> Tensor:
    return (first == second) | (first.isnan() & second.isnan())


def _corresponds(wide: Tensor, reference: Tensor) -> bool:
    """Code that reads bits or the dtype's limits can mean something else in float64."""
    if wide.shape != reference.shape or wide.is_floating_point() != reference.is_floating_point():
        return False
    ours, theirs = sample(reference, 4096).double(), sample(wide, 4096).double()
    distances, sizes = (ours - theirs).abs().nan_to_num(0.0, 0.0), ours.abs().nan_to_num(0.0, 0.0)
    return not wide.is_floating_point() or bool(distances.sum() <= sizes.sum() / 4)
