"""The tuner's races of whole plans."""

import types

import torch
from compiling import plan_for
from torch import nn

from kernelwright.compiler.api import Library
from kernelwright.core.verdict import Target
from kernelwright.search.autotune.in_place import InPlace
from kernelwright.search.autotune.tuner import Tuner
from kernelwright.store import Store


def tuner_for(tmp_path):
    layers = [each for _ in range(3) for each in (nn.Linear(64, 64), nn.GELU())]
    plan = plan_for(nn.Sequential(*layers), (torch.randn(32, 64),), "cpp").with_choices(family="library")
    job = types.SimpleNamespace(task=types.SimpleNamespace(name="layers"), budget_s=100)
    target = Target(device="cpu", name="any", torch_version="")
    tuner = Tuner(plan, target, [Store(tmp_path / "trials.sqlite")], job, 0.0, print)
    tuner.in_place = InPlace("cpu", {})
    return tuner


def test_each_step_reads_what_the_one_before_it_wrote(tmp_path):
    tuner, calls = tuner_for(tmp_path), []
    tuner.measure([(each, each.starts[:1]) for each in tuner.subjects_of(tuner.plan, tuner.plan.counts)])

    def watched(subject):
        return lambda *args: calls.append((args, subject.built[subject.best].run(*args))) or calls[-1][1]

    tuner.in_place.sequence(tuner.plan.programs[0], {key: watched(each) for key, each in tuner.subjects.items()})()
    (linears, _), (gelus, _) = zip(*calls[::2], strict=True), zip(*calls[1::2], strict=True)
    x = linears[0][0]
    for _, weight, bias in linears:
        x = nn.functional.gelu(nn.functional.linear(x, weight, bias))
    torch.testing.assert_close(gelus[-1][-1], x)
    assert len({each[1].data_ptr() for each in linears}) == 3 and x.abs().max() < 100


def test_what_wins_alone_is_dropped_if_it_loses_in_place(tmp_path, monkeypatch):
    tuner = tuner_for(tmp_path)
    first, times = tuner.plan, tuner.in_place.times
    other = next(each for each in first.by_family() if each.counts != first.counts)
    for plan, whole_ms in ((first, 1.0), (other, 1.1)):
        for subject in tuner.subjects_of(plan, plan.counts):
            subject.times[subject.best] = whole_ms / plan.counts.total()
    key, kernel = next(iter(other.kernels.items()))
    second = first.backend.neighbours(kernel, tuner.subjects[key].best)[0]
    tuner.subjects[key].times[second] = 1.05 * tuner.subjects[key].time_ms
    monkeypatch.setattr("kernelwright.search.autotune.tuner.LEAST_STEPS", 1)

    def scripted(rivals):
        assert all(each > 0 for each in times(rivals))
        best = getattr(tuner.subjects[key].built.get(second), "run", None)
        return [3.0 if plan is first else 1.0 if runs[key] is best else 2.0 for plan, runs in rivals]

    monkeypatch.setattr(tuner.in_place, "times", scripted)
    tuner.confirm_in_place([(other, tuner.schedules(other))])
    assert tuner.plan is other and tuner.schedules()[key] == second


def test_an_op_that_checks_its_operands_is_never_run_on_examples(tmp_path):
    def checked(x):
        torch._assert_async((x < 9).all(), "too large")
        return torch.bernoulli(x.sigmoid()) * 2

    tuner = tuner_for(tmp_path)
    plan = plan_for(checked, (torch.randn(8, 8),), "cpp")
    calls = [each for each in tuner.subjects_of(plan, plan.counts) if isinstance(each.step, Library)]
    tuner.measure([(each, each.starts) for each in calls])
    assert len(calls) == 2 and all(each.time_ms == 0 and not each.built for each in calls)
