"""A few seeded cases of what benchmarks/fuzz_modules.py runs by the thousand."""

import pytest
import random_modules

pytestmark = pytest.mark.filterwarnings("ignore")


def test_random_modules_agree_with_eager_whatever_changes():
    outcomes = {seed: random_modules.run_case(seed, "cpp") for seed in range(16)}
    assert {seed: each.fault for seed, each in outcomes.items() if each.fault} == {}
    assert sum(each.ran_kernels for each in outcomes.values()) >= 12


def test_they_find_a_guard_that_never_looks_again(monkeypatch):
    load = random_modules.load

    def load_blind(plan, model):
        result = load(plan, model)
        result.make.__new__.__globals__["_Lookups"].unchanged = lambda self: True
        return result

    monkeypatch.setattr(random_modules, "load", load_blind)
    assert any(random_modules.run_case(seed, "cpp").fault for seed in range(4))
