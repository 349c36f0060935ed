"""Other runs of the reference, which may explain an element that is outside the tolerance.

An element is explained if the reference itself gets as far when its inputs move by a few roundings, are rounded to the
TF32 that PyTorch's flags permit, or have their ties broken another way.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from kernelwright.referee.calls.inputs import flattened, same_values
from kernelwright.referee.reference import epilogue, modes
from kernelwright.referee.reference.oracle import Case, Oracle, OutsideDomain
from kernelwright.referee.reference.rankings import FindRanking, Ranking
from kernelwright.referee.reference.ties import Fp8Ties, Ties, mixes_fields

Run = Callable[[], dict[str, Tensor]]
RERUNS, TIE_RERUNS = 16, 32
TAIL_STRENGTH, TAIL_SHARE = 3.0, 1e-5
"""In this share of elements, the roundings of an honest sum add up to several times what a rerun moves by."""
STRAGGLER_SHARE, STRAGGLER_RERUNS = 0.05, 256
"""If the reruns explain all but this share of the outliers, they may have missed a narrow peak there by chance."""
TAIL_TERMS = 144
"""From here on, a float32 sum's own floor is above the 12 epsilons by which the strongest rerun moves."""
JUMP = 4
"""In tolerances: two values this far apart, with none between them, are the sides of a threshold."""
JUMP_STRENGTH, JUMP_RERUNS = 4.0, 64
"""Among thousands of elements at thresholds, the usual moves would miss some."""
KEY_EPSILONS = 8
"""Two keys this close may change places, if each moves as far as a rerun moves an input."""
MOST_SWEPT = 1024
NEARLY_INFINITE = 1e30


@dataclass(frozen=True)
class Output:
    """One flat output, as the candidate, the reference and the float64 run gave it."""

    name: str
    values: Tensor
    reference: Tensor
    truth: Tensor
    allowed: Callable[[Tensor], Tensor]
    """The error that is allowed round each of some float64 values."""
    forgiven: float
    """The absolute error that was allowed on the task's own inputs."""
    jump: float
    """If many of the reference's own elements were tipped over thresholds, how far, in tolerances."""

    def elements(self, run: Run, positions: Tensor) -> Tensor | None:
        try:
            leaf = flattened(run()).get(self.name)
        except OutsideDomain:
            return None
        return leaf[positions] if leaf is not None and leaf.shape == self.reference.shape else None

    def is_near(self, ours: Tensor, other: Tensor, tolerances: float = 1.0) -> Tensor:
        near = (ours - other.double()).abs() <= tolerances * self.allowed(other.double())
        return (near & other.isfinite()) | same_values(ours, other)


class Reruns:
    def __init__(self, oracle: Oracle, case: Case) -> None:
        self.oracle, self.case = oracle, case
        self._ties, self._fp8_ties = Ties(oracle, case), Fp8Ties(oracle, case)

    def unexplained(self, output: Output, outliers: Tensor) -> Tensor:
        """Those of these positions that are wrong."""
        is_real = output.values.is_floating_point()
        if self.case.planted and is_real:
            outliers = self._not_due_to_planting(output, outliers)
        if output.jump:
            plausible = output.is_near(output.values[outliers], output.truth[outliers], output.jump)
            jittered = partial(self.oracle.jittered, self.case, strength=JUMP_STRENGTH)
            outliers = _not_within(output, outliers, plausible, jittered, JUMP_RERUNS)
        if self.oracle.traits.rounds and outliers.numel():
            outliers, misrounded = self._not_at_ties(output, outliers)
            if misrounded.numel():
                return misrounded
        if (dtype := self.oracle.effects.upstream_types.get(output.name)) in modes.FP8_TYPES and outliers.numel():
            outliers = self._not_at_fp8_ties(output, outliers, dtype)
        if not outliers.numel():
            return outliers
        if is_real:
            return self._wrong_reals(output, outliers)
        if ranking := self._ranking(output):
            return self._wrong_indices(output, outliers, ranking)
        return self._wrong_integers(output, outliers)

    def _runs(self, output: Output, outliers: int) -> Iterator[tuple[Run, float]]:
        """Each with the most outliers that may be left for it to be tried."""
        traits, jittered, size = self.oracle.traits, partial(self.oracle.jittered, self.case), len(output.values)
        yield from (
            (partial(self.oracle.with_tf32, self.case, even), outliers) for even in (False, True) if traits.tf32
        )
        yield from ((partial(jittered, number), outliers) for number in range(RERUNS))
        if (traits.orders or traits.ranks) and not self.oracle.large:  # moved inputs may never settle a tie otherwise
            yield from ((partial(self.oracle.with_ties_broken, self.case, at), outliers) for at in range(TIE_RERUNS))
        if traits.tf32 or (traits.terms >= TAIL_TERMS and output.values.is_floating_point() and not traits.half):
            for number in range(RERUNS // 2):
                yield partial(jittered, number, TAIL_STRENGTH), TAIL_SHARE * size
        for number in range(RERUNS, RERUNS + STRAGGLER_RERUNS):
            yield partial(jittered, number), min(STRAGGLER_SHARE * outliers, TAIL_SHARE * size)

    def _wrong_reals(self, output: Output, outliers: Tensor) -> Tensor:
        unmatched = [outliers[:0]]  # within a rerun's distance, though equal to none
        # Formulas like exp(x) - 1 keep their absolute error as the output shrinks.
        is_small = (output.values[outliers] - output.truth[outliers].double()).abs() <= output.forgiven
        left = _not_within(output, outliers, is_small, partial(self.oracle.perturbed, self.case))
        for run, most in self._runs(output, len(outliers)):
            if 0 < len(left) <= most and (rerun := output.elements(run, left)) is not None:
                explained = _is_within(output, left, rerun)
                unmatched.append(left[explained & ~output.is_near(output.values[left], rerun)])
                left = left[~explained]
        overflowed = output.truth[left].isfinite() & ~output.reference[left].isfinite()
        left = _not_within(output, left, overflowed, partial(self.oracle.jittered, self.case, wide=True))
        if 0 < len(left) <= MOST_SWEPT:
            left = left[~self._sweep(output, left)[0]]
        if not len(left) and self.oracle.traits.steps and len(doubtful := torch.cat(unmatched)):
            doubtful = doubtful[:: math.ceil(len(doubtful) / MOST_SWEPT)]
            reached, at_step = self._sweep(output, doubtful)
            return doubtful[at_step & ~reached]
        return left

    def _sweep(self, output: Output, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Where the reference's last pointwise ops can give the candidate's value; and where they end in a step."""
        ours, truth = output.values[positions].double(), output.truth[positions].double()
        reached, allowed = torch.zeros_like(ours, dtype=torch.bool), output.allowed(truth)
        seen, unknown = [truth, output.reference[positions].double()], torch.zeros_like(reached)
        for number in range(0, RERUNS, 2):
            first, second = (self._epilogue(output, positions, number + mirrored) for mirrored in (0, 1))
            found = epilogue.reaches(first, second, ours, allowed) if first and second else None
            if found is None or first is None or second is None:
                return reached, unknown
            if (reached := reached | (found & truth.isfinite())).all():
                break
            seen += [first.values.double(), second.values.double()]
        values = torch.stack(seen)
        low, high = values.aminmax(dim=0)
        on_a_side = (output.is_near(values, low) | output.is_near(values, high)).all(0)
        matches = output.is_near(ours, low, 2) | output.is_near(ours, high, 2)
        return reached, on_a_side & (high - low > JUMP * allowed) & ~matches

    def _epilogue(self, output: Output, positions: Tensor, number: int) -> epilogue.Node | None:
        try:
            with epilogue.Recorder(positions, len(output.values)) as recorder:
                leaf = self.oracle.jittered(self.case, number).get(output.name)
        except OutsideDomain:
            return None
        is_alike = leaf is not None and (leaf.numel(), leaf.dtype) == (len(output.values), output.values.dtype)
        return recorder.node_of(leaf) if is_alike and leaf is not None else None

    def _ranking(self, output: Output) -> Ranking | None:
        if not self.oracle.traits.ranks or output.values.dtype == torch.bool:
            return None
        try:
            self.oracle.watched(self.case, finder := FindRanking(output.reference))
        except OutsideDomain:
            return None
        return finder.found[0] if len(finder.found) == 1 else None

    def _wrong_indices(self, output: Output, outliers: Tensor, ranking: Ranking) -> Tensor:
        """An index must point at a value that ties with the right one, or that rounding could put in its place."""
        right = ranking.keys_at(output.reference[outliers], outliers)
        gap = (ranking.keys_at(output.values[outliers], outliers) - right).abs()
        if (invalid := gap.isnan() | ranking.repeats(output.values, outliers)).any():
            return outliers[invalid]
        if ranking.follows_jump:
            return self._wrong_integers(output, outliers)
        dtype = ranking.keys.dtype
        rounding = self.oracle.rounding(dtype) if dtype.is_floating_point else 0
        slack = (right.abs() + ranking.typical_key) * 8 * rounding
        left = (gap > 0) | ranking.is_stable
        if dtype in (torch.float32, torch.float64):  # a softmax of small values rounds by more than its inputs move it
            left &= (gap == 0) | (gap >= KEY_EPSILONS * self.oracle.epsilon(dtype) * right.abs())
        for run, most in self._runs(output, len(outliers)):
            if 0 < int(left.sum()) <= most and (rerun := output.elements(run, outliers)) is not None:
                moved = (ranking.keys_at(rerun, outliers) - right).abs()
                left &= (rerun == output.reference[outliers]) | (gap > 2 * moved + slack)
        return outliers[left]

    def _wrong_integers(self, output: Output, outliers: Tensor) -> Tensor:
        """One tie can change many integers that follow from it, in more ways than the runs could show."""
        ours, right = output.values[outliers].double(), output.reference[outliers].double()
        left, other, several = torch.ones_like(ours, dtype=torch.bool), right, torch.zeros_like(ours, dtype=torch.bool)
        furthest = torch.zeros_like(ours)
        low, high = (float(each) for each in output.reference.double().aminmax())
        for run, most in self._runs(output, len(outliers)):
            if 0 < int(left.sum()) <= most and (rerun := output.elements(run, outliers)) is not None:
                left &= rerun != output.values[outliers]
                rerun = rerun.double()
                other = torch.where(other == right, rerun, other)
                several |= (rerun != right) & (rerun != other)
                furthest = torch.maximum(furthest, (rerun - right).abs())
                if not self.oracle.traits.ranks:  # it may be a count, which can go further than any run took it
                    left &= ~(several & ((ours - right).abs() <= 2 * furthest))
                if not self.oracle.traits.pointwise:
                    low, high = min(low, float(rerun.min())), max(high, float(rerun.max()))
                    left &= (other == right) | (ours < low) | (ours > high)
        return outliers[left]

    def _not_at_ties(self, output: Output, outliers: Tensor) -> tuple[Tensor, Tensor]:
        """The outliers that no rounding of ties gives; and among those, the integers that hold just one tie."""
        ours = output.values[outliers]
        reruns: list[Tensor] = []
        explained, several = (torch.zeros_like(ours, dtype=torch.bool) for _ in range(2))
        for run in self._ties.runs():
            if (rerun := output.elements(run, outliers)) is None:
                return outliers, outliers[:0]
            reruns.append(rerun)
            if ours.is_floating_point():
                explained |= output.is_near(ours, rerun)
            elif len(reruns) > 1:
                down, up = reruns[:2]
                explained |= (ours == down) | (ours == rerun) | mixes_fields(ours, down, up)
                several |= (rerun != down) & (rerun != up)
            if explained.all() or (len(reruns) == 2 and (~explained & same_values(*reruns)).all()):
                break
        lone = ~explained & ~several & (reruns[0] != reruns[:2][-1])
        return outliers[~explained], outliers[:0] if ours.is_floating_point() else outliers[lone]

    def _not_at_fp8_ties(self, output: Output, outliers: Tensor, dtype: torch.dtype) -> Tensor:
        """Near zero the codes lie so close that a tie may span several."""
        down, up = (output.elements(run, outliers) for run in itertools.islice(self._fp8_ties.runs(), 2))
        if down is None or up is None:
            return outliers
        ours, *ends = (codes.view(dtype).float() for codes in (output.values[outliers], down, up))
        return outliers[~((down != up) & (torch.minimum(*ends) <= ours) & (ours <= torch.maximum(*ends)))]

    def _not_due_to_planting(self, output: Output, outliers: Tensor) -> Tensor:
        """How far a NaN or an infinity spreads depends on the formula, within limits."""
        oracle, case = self.oracle, self.case
        if oracle.traits.fused_attention and output.values[outliers].isnan().any():
            spread = output.elements(partial(oracle.watched, case, modes.SpreadNaN()), outliers)
            outliers = outliers if spread is None else outliers[~(spread.isnan() & output.values[outliers].isnan())]
        is_finite = output.values[outliers].isfinite() & output.reference[outliers].isnan()
        finite = outliers[is_finite]
        planted_as = partial(oracle.with_planted_as, case, wide=output.truth is not output.reference)
        limits = [partial(planted_as, NEARLY_INFINITE)]
        limits += [partial(oracle.watched, case, modes.NaNAsInfinity(each)) for each in (math.inf, -math.inf)]
        padding = modes.FindSpoiltPadding()
        if len(finite):
            output.elements(partial(oracle.watched, case, padding), finite)
        skipping = [partial(oracle.watched, case, modes.SkipZeroTerms())] * (not padding.found)
        for run in [*limits * (case.planted == "inf"), *skipping]:
            if len(finite) and (rerun := output.elements(run, finite)) is not None:
                finite = finite[~_is_about(output, finite, rerun)]
        if len(finite) and not padding.found:  # such as the terms above a diagonal, which a kernel may skip
            found = [output.elements(partial(planted_as, value), finite) for value in (0.0, 0.5, 100.0, -100.0)]
            runs = [each for each in found if each is not None]
            if len(runs) > 1:
                epsilons = 1 << 16 if runs[0].dtype == torch.float64 else 1
                size = runs[0].double().abs() + runs[0].double().abs().nanmean()
                moved = (torch.stack(runs).double() - runs[0]).abs().amax(0)
                is_unused = moved <= epsilons * torch.finfo(runs[0].dtype).eps * size
                finite = finite[~(is_unused & _is_about(output, finite, runs[0]))]
        return torch.cat([outliers[~is_finite], finite])


def _not_within(
    output: Output, outliers: Tensor, eligible: Tensor, run: Callable[[int], dict[str, Tensor]], count: int = RERUNS
) -> Tensor:
    """The outliers that are left when numbered runs have explained what they can of those in the mask `eligible`."""
    left = outliers[eligible]
    for number in range(count):
        if len(left) and (rerun := output.elements(partial(run, number), left)) is not None:
            left = left[~_is_within(output, left, rerun)]
    return torch.cat([outliers[~eligible], left])


def _is_within(output: Output, positions: Tensor, rerun: Tensor) -> Tensor:
    """Whether the candidate is no more than twice as far off as the rerun. One that overflowed shows no distance."""
    ours, truth = output.values[positions], output.truth[positions].double()
    distance = (rerun - truth).abs()
    return (((ours - truth).abs() <= 2 * distance) & distance.isfinite()) | same_values(ours, rerun)


def _is_about(output: Output, positions: Tensor, rerun: Tensor) -> Tensor:
    """For where the reference is NaN, which leaves little to measure its error and its scale by."""
    rerun = rerun.double()
    sizes = rerun.abs()[rerun.isfinite()]
    typical = sizes.mean() if len(sizes) and float(sizes.max()) < math.sqrt(NEARLY_INFINITE) else 0.0
    allowed = 4 * output.allowed(rerun.abs() + typical) + output.forgiven
    return ((output.values[positions] - rerun).abs() <= allowed) & rerun.isfinite()
