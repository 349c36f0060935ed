"""A few seeded cases of what benchmarks/fuzz_graphs.py and benchmarks/op_db.py run by the thousand."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import random_graphs
import torch

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("language", "seeds"),
    [("cpp", range(20, 32)), ("triton", range(100, 110)), ("cpp", range(1_000_200, 1_000_208))],
)
def test_random_graphs_agree_with_eager(language, seeds):
    outcomes = {seed: random_graphs.run_case(seed, language) for seed in seeds}
    assert {seed: each.fault for seed, each in outcomes.items() if each.fault} == {}
    assert sum(each.ran_kernels for each in outcomes.values()) >= 0.7 * len(seeds)


@pytest.mark.gpu
def test_random_graphs_agree_with_eager_on_a_gpu():
    command = [sys.executable, BENCHMARKS / "fuzz_graphs.py", "--cases", "40", "--jobs", "4", "--language", "triton"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_comparison_sees_small_faults():
    x = torch.tensor([[0.0, 8.0], [1.0, torch.inf]])
    assert random_graphs.value_fault(x.clone(), x, [x]) == ""
    for wrong in (x * 1.00001, torch.where(x == 0, -0.0, x), x.nan_to_num(), x - x):
        assert random_graphs.value_fault(wrong, x, [x])
    assert "strides" in random_graphs.layout_fault([x.T.contiguous().T], [x])
    assert "memory" in random_graphs.layout_fault([x, x], [x, x.clone()])


def test_samples_of_op_db_agree_with_eager():
    """In a process of its own, since importing op_db changes PyTorch's global settings."""
    command = [sys.executable, BENCHMARKS / "op_db.py", "--cases", "16", "--seed", "0"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"16 cases .* (\d+) ran our kernels, 0 wrong", done.stdout)[1]) >= 4
