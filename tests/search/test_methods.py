"""How methods are chosen within a short budget, and given up if the referee rejects them."""

import itertools
import types
from functools import partial

import torch
from compiling import device_for, hopper, plan_for
from torch import nn

from kernelwright.compiler.codegen.cuda.backend import CudaBackend
from kernelwright.compiler.fusion import Choices
from kernelwright.core.verdict import Target
from kernelwright.search.autotune import tuner as tuning
from kernelwright.store import Store


def test_a_rejected_plan_gives_up_its_methods_step_by_step():
    first = plan_for(nn.Conv2d(16, 16, 3), (torch.randn(1, 16, 14, 14),), "cpp")
    plans = first.with_choices(family="prepacked winograd wide", extra=("siblings",)).fallbacks(first)
    assert [(*each.families.values(), bool(each.choices.extra)) for each in plans] == [
        ("prepacked winograd", True),
        ("prepacked", True),
    ]
    assert not list(first.fallbacks(first))


def test_a_rejected_plan_first_gives_up_its_own_topk():
    first = plan_for(lambda x: x.sin().topk(2).indices, (torch.randn(9, 16),), "cpp")
    assert [len(each.left_to_pytorch()) for each in (first, *first.fallbacks(first))] == [0, 1]


def test_a_schedule_that_cannot_be_printed_is_only_a_lost_trial(tmp_path):
    plan = plan_for(torch.sin, (torch.randn(64),), "cpp")
    job = types.SimpleNamespace(task=types.SimpleNamespace(name="sine"), budget_s=60)
    target = Target(device="cpu", name="any", torch_version="")
    tuner = tuning.Tuner(plan, target, [store := Store(tmp_path / "trials.sqlite")], job, 0.0, print)
    (subject,) = tuner.subjects_of(plan, plan.kernels)
    tuner.measure([(subject, [Choices(), subject.best])])
    assert sorted(bool(each.failure) for each in store.trials("sine")) == [False, True]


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
    assert families[0] == "library" and families[-1].startswith("fp16x3")


def test_a_time_under_tf32_is_not_recalled_without_it(request, tmp_path):
    flags = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, flags, "fp32_precision", flags.fp32_precision))
    plan = plan_for(nn.Linear(8, 8), (torch.randn(8, 8),), "cpp", choices=Choices(family="library"))
    job = types.SimpleNamespace(task=types.SimpleNamespace(name="linear"), budget_s=1)
    target, store = Target(device="cpu", name="any", torch_version=""), Store(tmp_path / "timings.sqlite")

    def recalls(precision):
        flags.fp32_precision = precision
        tuner = tuning.Tuner(plan, target, [store], job, 0.0, print)
        (subject,) = tuner.subjects_of(plan, plan.steps)
        found = tuner.recall(subject, None)
        tuner.note(subject, None, 1.0)
        return found

    assert list(map(recalls, ["tf32", "ieee", "tf32"])) == [False, False, True]


def test_in_a_large_model_no_family_falls_back_on_a_depthwise_window_that_is_written_out():
    layers = [nn.Conv2d(*pair, 1) for pair in itertools.pairwise([16, 24, 32, 40, 48])]
    model = nn.Sequential(*layers, nn.Conv2d(48, 48, 7, padding=3, groups=48)).to(device_for("triton"))
    x = torch.randn(2, 16, 14, 14, device=device_for("triton"))
    plans = plan_for(model, (x,), "triton", backend=CudaBackend(hopper(4))).by_family()
    assert {[*each.families.values()][-1] for each in plans} == {"library", "channels_last", "nhwc", "nchw"}
