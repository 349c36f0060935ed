"""How methods are chosen within a short budget, and given up if the referee rejects them."""

import itertools
import types

import torch
from compiling import plan_for
from torch import nn

from kernelwright.core.verdict import Target
from kernelwright.search import tuner as tuning
from kernelwright.search.proposals import retreats
from kernelwright.store import Store


def test_a_rejected_plan_gives_up_its_methods_step_by_step():
    first = plan_for(nn.Conv2d(16, 16, 3), (torch.randn(1, 16, 14, 14),), "cpp")
    plans = retreats(first.with_choices(family="prepared winograd wide", siblings=True), first)
    assert [(*each.families.values(), each.choices.siblings) for each in plans] == [
        ("prepared winograd wide", True),
        ("prepared winograd", True),
        ("prepared", True),
    ]
    assert list(retreats(first, first)) == [first]


def test_a_budget_that_runs_out_still_improves_the_costliest_product(monkeypatch, tmp_path):
    """Each build takes a second. Library calls take as long as they have weights, and our kernels no time."""
    widths, clock = [32, 48, 64, 80, 96, 512, 528], types.SimpleNamespace(now=0.0)
    model = nn.Sequential(*(nn.Linear(*pair) for pair in itertools.pairwise(widths)))
    plan = plan_for(model, (torch.randn(64, 32),), "triton")

    class Scripted(tuning.Tuner):
        def measure(self, work):
            for subject, _ in work:
                if self.has_time and not subject.times:
                    clock.now += 1
                    weights = max(each.nbytes for each in subject.step.reads)
                    subject.times[subject.best] = weights * (subject.best is None)

    monkeypatch.setattr(tuning, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    job = types.SimpleNamespace(task=types.SimpleNamespace(name="layers"), budget_s=16)
    target = Target(device="cpu", name="scripted", torch_version="")
    tuner = Scripted(plan, target, [Store(tmp_path / "trials.sqlite")], job, 0.0, print)
    tuner.choose_methods()
    families = list(tuner.plan.families.values())
    assert families[0] == "library" and families[-1].startswith("split")
