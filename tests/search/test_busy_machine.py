"""Times from a busy moment never leave the tuner with something slower than it began with."""

import types

import pytest
import torch
from compiling import plan_for
from torch import nn

from kernelwright.core.verdict import Target
from kernelwright.search.autotune import tuner as tuning
from kernelwright.store import Store


@pytest.mark.parametrize("is_start_faster", [True, False])
@pytest.mark.parametrize("change", ["schedule", "plan"])
def test_only_a_change_that_is_faster_side_by_side_is_kept(change, is_start_faster, monkeypatch, tmp_path):
    first = plan_for(nn.Sequential(nn.Linear(64, 64), nn.GELU()), (torch.randn(32, 64),), "cpp")
    job = types.SimpleNamespace(task=types.SimpleNamespace(name="layer"), budget_s=0)
    target = Target(device="cpu", name="any", torch_version="")
    tuner = tuning.Tuner(first, target, [Store(tmp_path / "trials.sqlite")], job, 0.0, print)
    if change == "plan":
        tuner.plan = next(each for each in first.by_family() if each.counts != first.counts)
    else:
        key, kernel = next(iter(first.kernels.items()))
        (subject,) = tuner.subjects_of(first, [key])
        subject.best = next(iter(first.backend.neighbours(kernel, subject.best)))
        subject.times[subject.best] = 1e-9
    changed, side_by_side = (tuner.plan.counts, tuner.schedules()), tuner.side_by_side

    def scripted(wanted):
        start = {(key, first.defaults().get(key)) for key in first.counts}
        return {each: 1.0 if (each in start) == is_start_faster else 9.0 for each in side_by_side(wanted)}

    monkeypatch.setattr(tuner, "side_by_side", scripted)
    tuner.confirm(first)
    assert (tuner.plan.counts, tuner.schedules()) == ((first.counts, first.defaults()) if is_start_faster else changed)
