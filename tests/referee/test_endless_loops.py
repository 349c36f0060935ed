"""A probe on which the reference does not end is outside the task's domain. Every other probe stays."""

import itertools
import sys
import time

import pytest
import torch
from referee.judged import candidate, expect, judge, task

from kernelwright import tasks
from kernelwright.core.policy import Policy
from kernelwright.referee.isolation.machine import Machine
from kernelwright.referee.reference import time_limits
from kernelwright.referee.reference.oracle import Oracle

BISECTION = """x:
    lo, hi = torch.zeros_like(x), x.abs() + 1
    while (hi - lo).max() > 1e-2:
        mid = (lo + hi) / 2
        is_below = mid + mid.tanh() < x.abs()
        lo, hi = torch.where(is_below, mid, lo), torch.where(is_below, hi, mid)
    return lo
"""


def test_a_bisection_is_judged_on_the_probes_on_which_it_ends():
    verdict = judge(problem := task(BISECTION, "torch.randn(64)"))
    expect(verdict, "accepted")
    endless = {each.name for each in verdict.probes if "does not end" in each.detail}
    assert endless == {"huge values", "+inf", "-inf"}
    expect(judge(problem, candidate("x: super().forward(x.clamp(-100, 100))")), "wrong answer")


def stuck(x):
    while x.max() > 0:
        try:
            x = x / 1
        except Exception:
            return


def counting(x):
    for _ in itertools.count():
        x = x + 1


@pytest.mark.parametrize(("function", "patience"), [(stuck, 1e9), (counting, 2)])
def test_a_loop_that_repeats_itself_or_goes_on_is_ended(function, patience, monkeypatch):
    monkeypatch.setattr(time_limits, "LEAST_S", 0.02)
    monkeypatch.setattr(time_limits, "PATIENCE", patience)
    tracer = sys.gettrace()
    with pytest.raises(time_limits.Interrupted), time_limits.ending_loops(0.0):
        function(torch.ones(3))
    assert sys.gettrace() is tracer


def progressing(x):
    while x.max() < 20_000:
        x += 1
    return x


def bounded(x):
    for _ in range(20_000):
        x = x + 1
    return x


def waiting(x):
    while x.max() < 20_000:
        time.sleep(0.001)
        x = x + 100
    return x


@pytest.mark.parametrize(("function", "patience"), [(progressing, 1e9), (bounded, 1), (waiting, 4)])
def test_a_slow_loop_that_ends_is_left_alone(function, patience, monkeypatch):
    monkeypatch.setattr(time_limits, "LEAST_S", 0.02)
    monkeypatch.setattr(time_limits, "PATIENCE", patience)
    with time_limits.ending_loops(0.0):
        assert function(torch.zeros(())) == 20_000


def test_a_float64_run_that_does_not_end_costs_no_other_case_its_own(monkeypatch):
    monkeypatch.setattr("signal.alarm", lambda seconds: 0)
    monkeypatch.setattr(time_limits, "LEAST_S", 0.02)
    problem = task("x:\n    while (x + 1).min() > x.min() > 1e9:\n        x = x * 1\n    return x * 2", "torch.rand(4)")
    with torch.no_grad():
        oracle = Oracle(tasks.load(problem, Policy()), Machine(Policy()), seed=1)
        oracle.trace()
        own, huge = (oracle.case("any", oracle.draw(0).map(lambda x, by=by: x + by)) for by in (0, 1e10))
        assert oracle.reference(own).tensors and oracle.reference(huge).tensors
        assert oracle.truth(huge) is None
        assert oracle.truth(own)["output"].dtype == torch.float64
