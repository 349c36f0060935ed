"""Compares two random functions that do not share a generator, by a permutation test on their moments."""

import pickle
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy
import torch
from torch import Tensor

from kernelwright.referee.calls.inputs import as_real, same_bits, sample
from kernelwright.referee.reference.modes import OpMode, tensors_in
from kernelwright.referee.reference.oracle import Case, Oracle
from kernelwright.referee.reference.tolerance import FINE_MULTIPLE
from kernelwright.tasks.loading import seed_everything

Draw = Callable[[int], dict[str, Tensor]]
DRAWS, JITTERED_DRAWS = 32, 8
ELEMENTS = 2048
PERMUTATIONS = 256
DEVIATIONS = 9.0
STATISTICS = ("mean", "overall level", "scale", "variance", "spread")


class _FollowDraws(OpMode):
    """Marks all memory that is computed from a random draw."""

    def __init__(self) -> None:
        super().__init__()
        self._marked: set[int] = set()

    def is_random(self, tensor: Tensor) -> bool:
        return tensor.layout != torch.strided or tensor.untyped_storage().data_ptr() in self._marked

    def on_op(self, name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_random = torch.Tag.nondeterministic_seeded in op.tags or any(map(self.is_random, tensors_in(args, kwargs)))
        result = op(*args, **kwargs)
        made = {each.untyped_storage().data_ptr() for each in tensors_in(result) if each.layout == torch.strided}
        self._marked = self._marked | made if is_random else self._marked - made
        return result


def deterministic_outputs(oracle: Oracle, case: Case) -> set[str]:
    """Those of a random reference that no draw reaches."""

    def python_generators() -> object:
        return random.getstate(), pickle.dumps(numpy.random.get_state())

    other = oracle.reference(replace(case, seed=case.seed + 1)).tensors
    seed_everything(case.seed)
    before = python_generators()
    with _FollowDraws() as draws:
        own = oracle.reference(case).tensors
    if oracle.traits.reads_on_host or before != python_generators():
        return set()
    unmarked = (name for name in own.keys() & other.keys() if not draws.is_random(own[name]))
    return {name for name in unmarked if same_bits(own[name], other[name])}


def _sampled(leaf: Tensor) -> Tensor:
    return sample(as_real(leaf), ELEMENTS).to("cpu", torch.float64, copy=True)


def _pure_noise(draws: list[Tensor], moved: list[Tensor], largest: float) -> float:
    """What means nothing in an output that rounding alone makes, such as a gradient that is zero in theory.

    It is small beside the `largest` output, unlike that of a sampler which a rounding sends down another path.
    """
    if not moved or [each.shape for each in draws] != [each.shape for each in moved]:
        return 0.0
    pairs = torch.stack([torch.cat(draws), torch.cat(moved) - torch.cat(draws)]).abs()
    size, scatter = pairs[:, pairs.isfinite().all(0)].mean(1).tolist()
    return FINE_MULTIPLE * scatter if size / 8 < scatter < largest / 100 else 0.0


def _without_rounding(values: Tensor, truth: Tensor | None) -> Tensor:
    """Where every draw of the reference is the same, a value that is about as near to float64 counts as that."""
    theirs = values[-1]
    if truth is None or (wide := _sampled(truth)).shape != theirs.shape:
        return values
    error = (theirs - wide).abs().max()
    is_near = (values - wide).abs() <= 2 * error
    return torch.where(is_near, theirs, values) if error <= theirs.abs().max() / 8 else values


def difference(
    ours: Draw, theirs: Draw, jittered: Draw, steady: Callable[[], dict[str, Tensor]], generator: torch.Generator
) -> str | None:
    """Each takes a seed and gives an answer. Describes the first difference that chance cannot explain.

    `jittered` is `theirs` with its inputs moved by a few roundings. `steady` gives the float64 values that no seed
    changes, such as the gradient of the last bias after a dropout.
    """
    seeds = torch.randint(2**31, (2 * DRAWS,), generator=generator).tolist()
    rows: dict[str, list[Tensor]] = {}
    for number, seed in enumerate(seeds):
        for name, leaf in (ours if number < DRAWS else theirs)(seed).items():
            rows.setdefault(name, []).append(_sampled(leaf))
    moved: dict[str, list[Tensor]] = {}
    for seed in seeds[-JITTERED_DRAWS:]:
        for name, leaf in jittered(seed).items():
            moved.setdefault(name, []).extend([_sampled(leaf)] * as_real(leaf).is_floating_point())
    last = (draws[-1].nan_to_num(0, 0, 0) for name, draws in rows.items() if moved.get(name) and draws[-1].numel())
    largest = max((float(each.abs().mean()) for each in last), default=0.0)
    sides = torch.cat([torch.ones(DRAWS), -torch.ones(DRAWS)]).double()
    splits = torch.stack([sides, *(sides[torch.randperm(2 * DRAWS, generator=generator)] for _ in range(PERMUTATIONS))])
    for name, draws in rows.items():
        if len(draws) < 2 * DRAWS or not draws[0].numel():
            continue
        values = torch.stack(draws)
        if (values[DRAWS:] == values[-1]).all() and not (values == values[-1]).all():
            values = _without_rounding(values, steady().get(name))
        values = values[:, values[DRAWS:].isfinite().all(0)]
        if not values.isfinite().all():
            return f"{name} is not finite where the reference's always is"
        centre = values.mean(0)
        noise = _pure_noise(draws[-JITTERED_DRAWS:], moved.get(name, []), largest)
        rounding = 1e-2 * values.abs().mean() + noise + 1e-300
        standard = (values - centre) / (values.std(0) + rounding)
        shift, widening = splits @ standard / DRAWS, splits @ standard.square() / DRAWS
        statistics = (shift.square(), shift, shift * centre.sign(), widening, widening.square())
        for label, statistic in zip(STATISTICS, statistics, strict=True):
            observed, chance = statistic[0].mean(), statistic[1:].mean(1)
            if (observed - chance.mean()).abs() > DEVIATIONS * chance.std() + 1e-2:
                return f"over {DRAWS} draws, the {label} of {name} differs from the reference's by more than chance"
    return None
