"""A few steps on copies of all that the step uses, as they are and on kernels.

The referee has judged each module's rounding. This looks for another computation, in what is round the modules.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from kernelwright.referee.calls.execution import flatten
from kernelwright.train_step.copies import Survey

STEPS = 4
"""Enough for an optimizer to make its state, and for graphs to be captured and then replayed."""
SAMPLED, GROSS = 4096, 0.2
Effects = dict[str, torch.Tensor]
Wrap = Callable[[Callable[..., Any], Sequence[nn.Module]], Callable[..., Any]]


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    flat = (tensor if tensor.layout == torch.strided else tensor.to_dense()).detach().flatten()
    return flat[:: len(flat) // SAMPLED | 1].real.to("cpu", torch.float64, copy=True)


def effects_of(survey: Survey, wrap: Wrap) -> Effects:
    """Samples of what the steps return, of their change to the weights, and of the optimizers' state."""
    found = defaultdict[str, list[torch.Tensor]](list)
    with survey.rehearsal() as ((function, args, kwargs), modules, optimizers):
        weights = [x for each in modules for x in (*each.parameters(False), *each.buffers(False))]
        weights += [x for each in optimizers for group in each.param_groups for x in group["params"]]
        weights = [each for each in weights if each.is_floating_point() and not nn.parameter.is_lazy(each)]
        before, step = list(map(_sample, weights)), wrap(function, modules)
        for _ in range(STEPS):
            for name, leaf in flatten(step(*args, **kwargs)).items():
                found[name] += [_sample(leaf)] if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() else []
        for each, old in zip(weights, before, strict=True):
            found["the weights" if each.requires_grad else "the buffers"].append(_sample(each) - old)
        for state in (each for x in optimizers for _, each in sorted(x.state_dict()["state"].items())):
            for name, each in state.items():
                found[f"the optimizer's {name}"] += [_sample(each)] if isinstance(each, torch.Tensor) else []
    return {name: torch.cat(samples) for name, samples in found.items() if samples}


def difference(ours: Effects, theirs: Effects) -> str:
    """The first thing in which they are far apart, if any."""

    def is_close(mine: torch.Tensor, wanted: torch.Tensor) -> bool:
        if mine.shape != wanted.shape or mine.isfinite().all() != wanted.isfinite().all():
            return False
        mine, wanted = mine.nan_to_num(0, 0, 0), wanted.nan_to_num(0, 0, 0)
        return bool((mine - wanted).abs().sum() <= GROSS * wanted.abs().sum())

    far = (name for name in theirs if name in ours and not is_close(ours[name], theirs[name]))
    return next(far, min(ours.keys() ^ theirs.keys(), default=""))
