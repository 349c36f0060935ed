"""Decides whether an answer is as right as the reference's, element by element.

An element passes at the first of three steps, each dearer than the last:
1. it is within a few roundings of the reference;
2. it is as near the float64 truth as a multiple of the reference's own error;
3. other runs of the reference explain it (reruns.py). This covers cancellation, ties and thresholds.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from kernelwright.referee.calls.inputs import as_real, chunks, flattened, same_bits, same_values, sample
from kernelwright.referee.reference.oracle import Case, Oracle, OutsideDomain
from kernelwright.referee.reference.patterns import in_common
from kernelwright.referee.reference.reruns import JUMP, RERUNS, Output, Reruns
from kernelwright.referee.reference.traits import HALF_TYPES

FINE_MULTIPLE = 32
COARSE_MULTIPLE = 7
"""For TF32 and half precision, where the next format down is only 8 times worse."""
HALF_FLOOR = 2.5
LONG_SUM_FLOOR, SERIAL_SUM_FLOOR = 256, 1 << 17
"""Floors, in units of the dtype's epsilon."""
OUTLIERS_AT_ONCE = 1 << 24
USELESS_TOLERANCE = 0.25
FINE_BIAS, HALF_BIAS = 100, 4
"""An error is systematic if it is this many times what moving the inputs does to the result."""
FORGIVEN_SHARE, MOST_JUMPS = 1e-3, 0.1
DITHER = 2.0**-34
"""Moves every rounding of a float64 sum of 2^18 terms, while its square is under an epsilon."""
MASK_FILL, OUTLIER_BITS = 1e4, 13


@dataclass(frozen=True)
class Errors:
    relative: float
    absolute: float


class Expectation:
    """The reference's answer to one case. `forgiven` is the absolute error allowed on the task's own inputs."""

    def __init__(self, oracle: Oracle, case: Case, forgiven: dict[str, float] | None = None) -> None:
        self.oracle, self.case = oracle, case
        self.forms, self.tensors, self.placements = oracle.reference(case)
        self._reference = flattened(self.tensors)
        self._forgiven = forgiven or {}
        self._scales: dict[str, float] = {}
        self._reruns = Reruns(oracle, case)
        self._biased: set[str] = set()
        """Outputs that the reference gets so far wrong that a multiple of its error would admit anything."""
        self._jumps: dict[str, float] = {}
        """For outputs with many elements at thresholds, the tolerance of such an element."""
        self._truth_is_checked = False

    def has_nan(self) -> bool:
        real = (leaf for leaf in self._reference.values() if leaf.is_floating_point() and leaf.numel())
        return any(bool(leaf.max().isnan()) for leaf in real)

    def has_values(self) -> bool:
        """Whether there is anything to compare."""
        return any(bool((~sample(leaf).isnan()).any()) for leaf in self._reference.values())

    def fault_in(self, answer: dict[str, Tensor]) -> str | None:
        """Where and how far `answer` is wrong, if it is."""
        for name, values in flattened(answer).items():
            if values.shape != self._reference[name].shape:
                return f"{name} has {len(values):,} elements where {len(self._reference[name]):,} is right"
            doubtful = [
                number
                for number, pair in enumerate(zip(chunks(values), chunks(self._reference[name]), strict=True))
                if not self._plainly_close(name, *pair)
            ]
            for outliers in self._outliers(name, values, doubtful):
                if (wrong := self._unexplained(name, values, outliers)).numel():
                    return self._report(name, values, wrong)
        return None

    def drift(self, again: dict[str, Tensor]) -> str | None:
        """For a second run of the reference. Its own scatter widens the tolerance, so that is bounded here."""
        for name, values in flattened(again).items():
            if values.is_floating_point() and name in self.oracle.fresh_outputs:
                first, second = (sample(leaf).double() for leaf in (self._reference[name], values))
                moved = float((first - second).abs().nan_to_num(0.0, 0.0).mean()) / self._scale(name)
                if moved > max(1e-2, self._floor(name)):
                    return f"{name} moves by {moved:.0%} of its size"
        return self.fault_in(again)

    def errors(self, answer: dict[str, Tensor]) -> Errors:
        """The largest over all finite floating-point elements."""
        relative = absolute = 0.0
        for name, values in flattened(answer).items():
            if values.is_floating_point() and values.numel():
                for ours, truth in zip(chunks(values), chunks(self._best(name)), strict=True):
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
            others = flattened(answer or {})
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
            for name, values in flattened(answer).items()
            if name in scales and scales[name] > max(scales.values()) / 100
        )

    def check_truth(self) -> None:
        """A systematic distance from the float64 run must not pass for the size of the reference's roundings."""
        if self._truth_is_checked:
            return
        self._truth_is_checked, is_half = True, self.oracle.traits.half
        real = (name for name, leaf in self._reference.items() if leaf.is_floating_point() and leaf.numel())
        far = [
            name
            for name in real
            if self._truth[name] is not self._reference[name]
            and (
                self._tolerance(name) > USELESS_TOLERANCE
                or self._noise[name] > FINE_BIAS * self.oracle.rounding(self._reference[name].dtype)
            )
        ]
        try:
            moved = _sampled(self.oracle.jittered(self.case, 0)) if far else {}
            scatter = {name: _usual(self._errors(name, moved.get(name), self._reference[name])) for name in far}
            bias = HALF_BIAS if is_half else FINE_BIAS
            steady = [name for name, each in scatter.items() if each is not None and self._noise[name] > bias * each]
            if steady and self.oracle.is_other_function_in_float64(self.case):
                reason = f"in float64 it runs other ops, and {steady[0]} differs by more than rounding explains"
                self.oracle.give_up_truth(reason)
                del self._wide, self._truth, self._noise
            elif biased := {name for name in steady if self._tolerance(name) > USELESS_TOLERANCE}:
                self._biased = biased
                del self._truth, self._noise
        except OutsideDomain:
            pass

    def forget_truth(self) -> None:
        """Free its memory. It is computed again if it is needed."""
        for name in ("_wide", "_truth"):
            vars(self).pop(name, None)

    @cached_property
    def _wide(self) -> dict[str, Tensor]:
        """The outputs of the float64 run that have the reference's form."""
        return {
            name: leaf
            for name, leaf in flattened(self.oracle.truth(self.case) or {}).items()
            if (own := self._reference.get(name)) is not None
            and (leaf.shape, leaf.is_floating_point()) == (own.shape, own.is_floating_point())
        }

    @cached_property
    def _truth(self) -> dict[str, Tensor]:
        """The reference stands in for any output that has no float64 counterpart, or is far from it."""
        matching = {name for name, leaf in self._wide.items() if _corresponds(leaf, self._reference[name])}
        # Rounding can swamp a half-precision reference on one probe. That says nothing against the float64 run.
        trusted = self.oracle.true_in_float64
        trusted |= {name for name in matching if self._reference[name].dtype in HALF_TYPES}
        matching = (matching | trusted & self._wide.keys()) - self._biased
        return {name: self._wide[name] if name in matching else leaf for name, leaf in self._reference.items()}

    def _best(self, name: str) -> Tensor:
        """The float64 result even where the reference stands in for it, unless it is another function's."""
        if self._truth[name] is self._reference[name] and name in self._wide:
            with suppress(OutsideDomain):
                if not self.oracle.is_other_function_in_float64(self.case):
                    return self._wide[name]
        return self._truth[name]

    @cached_property
    def _noise(self) -> dict[str, float]:
        """The reference's own relative error."""
        opinions = [{name: sample(leaf) for name, leaf in self._reference.items()}]
        with suppress(OutsideDomain):
            if self.oracle.traits.tf32:
                opinions.append(_sampled(self.oracle.with_tf32(self.case)))
            if any(self._truth[name] is leaf for name, leaf in self._reference.items()):
                opinions.append(_sampled(self.oracle.jittered(self.case, 2 * RERUNS, strength=0.25)))
            if self.oracle.traits.terms > 1 and self.oracle.epsilon(torch.float64) < DITHER:
                opinions.append(self._rounded_otherwise())
        noise = dict.fromkeys(self._reference, 0.0)
        self._jumps.clear()
        for opinion in opinions:
            for name in opinion.keys() & noise.keys():
                errors = self._without_jumps(name, self._errors(name, opinion[name], self._truth[name]))
                noise[name] = max(noise[name], _usual(errors) or 0.0)
        return noise

    def _rounded_otherwise(self) -> dict[str, Tensor]:
        """A float64 task has no finer run. In the mean of two with mirrored moves, only their roundings are left."""
        longest = max((each.numel() for each in (*self.case.inputs.buffers, *self._reference.values())), default=1)
        move = min(DITHER, longest * self.oracle.epsilon(torch.float64))
        strength = move / self.oracle.rounding(torch.float64)
        first, second = (_sampled(self.oracle.jittered(self.case, number, strength)) for number in (0, 1))
        fine = (name for name, leaf in first.items() if leaf.dtype == torch.float64)
        return {name: (first[name] + second[name]) / 2 for name in fine if first[name].shape == second[name].shape}

    def _errors(self, name: str, sampled: Tensor | None, truth: Tensor) -> Tensor:
        """The finite ones, relative to each element's magnitude plus the output's scale."""
        truth = sample(truth).double()
        if sampled is None or not sampled.is_floating_point() or sampled.shape != truth.shape:
            return torch.empty(0)
        errors = (sampled - truth).abs() / (truth.abs() + self._scale(name))
        return errors[errors.isfinite()].cpu()

    def _without_jumps(self, name: str, errors: Tensor) -> Tensor:
        """Elements that a rounding has tipped over a threshold must not set the tolerance of all others."""
        limit = USELESS_TOLERANCE / self._multiple
        if self.oracle.traits.jumps and (usual := _usual(errors) or 0.0) > limit:
            steady = errors[errors <= limit]
            if len(steady) >= (1 - MOST_JUMPS) * len(errors):
                self._jumps[name] = max(self._jumps.get(name, 0.0), self._multiple * usual)
                return steady
        return errors

    @property
    def _multiple(self) -> int:
        return COARSE_MULTIPLE if self.oracle.traits.half or self.oracle.traits.tf32 else FINE_MULTIPLE

    def _scale(self, name: str) -> float:
        """The typical magnitude of an output."""
        if name not in self._scales:
            leaf = self._reference[name]
            sizes = sample(leaf).double().abs()
            sizes = sizes[sizes.isfinite() & (sizes > 0)]
            scale = float(sizes.mean()) if sizes.numel() else 0.0
            if scale and float(sizes.max()) >= MASK_FILL:
                scale = float(_without_outliers(sizes.cpu()).mean())
            limits = torch.finfo(leaf.dtype)
            underflow = limits.tiny if leaf.dtype == torch.float16 else limits.tiny * 2.0**46
            self._scales[name] = max(scale, underflow)
        return self._scales[name]

    def _floor(self, name: str) -> float:
        dtype = self._reference[name].dtype
        if dtype in HALF_TYPES:
            return HALF_FLOOR * torch.finfo(dtype).eps
        long_sum = min(math.sqrt(self.oracle.traits.terms), LONG_SUM_FLOOR)
        if self.oracle.epsilon(dtype) < DITHER:  # no finer run shows the bias of a sum of equal terms, one by one
            long_sum = max(long_sum, min(self.oracle.traits.serial_terms / 8, SERIAL_SUM_FLOOR))
        return max(FINE_MULTIPLE, long_sum, self.case.least_tolerance) * self.oracle.epsilon(dtype)

    def _tolerance(self, name: str) -> float:
        """Relative to the element's magnitude plus the output's scale."""
        noise = self._noise[name]
        return max(self._multiple * noise, min(FINE_MULTIPLE * noise, 2.0**-12), self._floor(name))

    def _allowed(self, name: str, truth: Tensor) -> Tensor:
        size = truth.abs().add_(self._scale(name))
        allowed = size * self._tolerance(name)
        if self.oracle.traits.terms > 1 and (forgiven := self._forgiven.get(name)):
            if self.case.training.upstream == "broadcast" and self._scale(name) < forgiven:
                # A softmax or a norm cancels a constant gradient. Only roundings are left, and they may add up.
                return allowed.clamp_(min=forgiven * (1 if self.oracle.traits.half else FINE_MULTIPLE))
            # A sum's error follows its terms, which may cancel more here than on the task's own inputs.
            return torch.maximum(allowed, size.mul_(FORGIVEN_SHARE).clamp_(max=forgiven))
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
            near |= same_values(ours, reference)
            if self.case.planted == "inf":  # whether inf - inf is ever formed depends on the formula
                near |= reference.isnan() & ours.isinf()
                if self.oracle.traits.terms > 1:
                    near |= reference.isinf() & ours.isnan()
        return near

    def _outliers(self, name: str, values: Tensor, doubtful: list[int]) -> Iterator[Tensor]:
        """The positions that fail the first two steps, in batches."""
        if not doubtful:
            return
        self.check_truth()
        parts = list(zip(chunks(values), chunks(self._reference[name]), chunks(self._truth[name]), strict=True))
        batch: list[Tensor] = []
        for number in doubtful:
            ours, reference, truth = parts[number]
            if ours.is_floating_point():
                truth = truth.double()
                own_error = (reference - truth).abs_().nan_to_num_(0.0, 0.0)
                allowed = self._allowed(name, truth)
                distance = (ours - truth).abs_()
                fine = distance <= allowed
                if self.oracle.traits.steps:  # the two may be on either side of a threshold, with nothing between
                    is_step = own_error > JUMP * allowed
                    fine |= is_step & ((ours - reference.double()).abs_() <= self._allowed(name, reference.double()))
                    own_error.masked_fill_(is_step, 0.0)
                fine = (fine | (distance <= own_error.mul_(2))) & truth.isfinite()
                if not fine.all():
                    fine |= self._near_reference(name, ours, reference) | same_values(ours, truth.to(ours.dtype))
                    fits = truth.to(ours.dtype).isfinite()
                    fine |= fits & ~reference.isfinite() & ~ours.isfinite()  # both overflowed on the way
                if not fine.all() and (best := self._best(name)) is not self._truth[name]:
                    exact = chunks(best)[number].double()
                    own_error = (reference - exact).abs_().nan_to_num_(0.0, 0.0)
                    fine |= ((ours - exact).abs_() <= own_error + self._allowed(name, exact)) & exact.isfinite()
            else:
                fine = (ours == reference) | (ours == truth)
            if (positions := (~fine).nonzero().view(-1)).numel():
                batch.append(positions + number * parts[0][0].numel())
            if sum(map(len, batch)) >= OUTLIERS_AT_ONCE:
                yield torch.cat(batch)
                batch = []
        if batch:
            yield torch.cat(batch)

    def _unexplained(self, name: str, values: Tensor, outliers: Tensor) -> Tensor:
        allowed, forgiven = partial(self._allowed, name), self._forgiven.get(name, 0.0)
        jump = self._jumps.get(name, 0.0) / self._tolerance(name) if values.is_floating_point() else 0.0
        reference, truth = self._reference[name], self._truth[name]
        if self.case.planted and truth is not reference and truth[outliers].isnan().any():
            # A library's float64 code may spread a NaN further, as attention does that skips no masked block.
            truth = torch.where(truth.isnan(), reference, truth)
        output = Output(name, values, reference, truth, allowed, forgiven, jump)
        return self._reruns.unexplained(output, outliers)

    def _report(self, name: str, values: Tensor, wrong: Tensor) -> str:
        ours, truth = values[wrong].double(), self._truth[name][wrong].double()
        truth = torch.where(truth.isnan(), self._reference[name][wrong], truth)
        distance = (ours - truth).abs()
        allowed = self._allowed(name, truth) if values.is_floating_point() else torch.ones_like(truth)
        worst = int((distance / allowed).nan_to_num_(math.inf).argmax())
        position = int(wrong[worst])
        index: list[int] = []
        for extent in reversed(as_real(self.tensors[name]).shape):
            position, along = divmod(position, extent)
            index.insert(0, along)
        right = self._reference[name][wrong[worst]] if truth[worst].to(values.dtype).isinf() else truth[worst]
        count = f"{'at least ' * (len(wrong) > OUTLIERS_AT_ONCE // 2)}{len(wrong):,} of {len(values):,}"
        text = f"{name} is wrong in {count} elements; at {index} it is {float(ours[worst]):.9g}"
        text += f" where {float(right):.9g} is right"
        if values.is_floating_point() and right.isfinite() and math.isfinite(off := float(distance[worst])):
            text += f" (off by {off:.3g}; {float(allowed[worst]):.3g} is allowed)"
        is_whole = len(wrong) <= OUTLIERS_AT_ONCE // 2
        pattern = in_common(wrong, as_real(self.tensors[name]).shape, ours, truth) if is_whole else ""
        return f"{text}. {pattern}" if pattern else text


def _sampled(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: sample(leaf) for name, leaf in flattened(tensors).items()}


def _usual(errors: Tensor) -> float | None:
    """A high quantile, so that one element at a threshold does not set it."""
    return float(errors.kthvalue(math.ceil(0.999 * len(errors))).values) if len(errors) else None


def _without_outliers(sizes: Tensor) -> Tensor:
    """A mask's fill value, or a few elements far above all others, say nothing of the rest."""
    peak = float(sizes.max())
    rest = sizes[sizes < 0.99 * peak]
    if 0 < rest.numel() < sizes.numel() - 1 and float(rest.max()) < peak / 100:
        sizes = rest
    exponents = sizes[sizes >= sizes.median()].log2().floor().unique().tolist()
    gaps = (low for low, high in itertools.pairwise(exponents) if high - low >= OUTLIER_BITS and 2**high >= MASK_FILL)
    return sizes[sizes < 2.0 * 2 ** next(gaps, exponents[-1])]


def _corresponds(wide: Tensor, reference: Tensor) -> bool:
    """Whether they are within a quarter of each other."""
    ours, theirs = sample(reference, 4096).double(), sample(wide, 4096).double()
    distances, sizes = (ours - theirs).abs().nan_to_num(0.0, 0.0), ours.abs().nan_to_num(0.0, 0.0)
    return not wide.is_floating_point() or bool(distances.sum() <= sizes.sum() / 4)
