"""Atrex-Bench's layout, in small files of our own."""

import json

import pytest
import torch

from kernelwright import tasks
from kernelwright.core.errors import TaskError
from kernelwright.core.policy import Policy
from kernelwright.suites.formats import open_suite

REFERENCE = """
import torch
class Model(torch.nn.Module):
    def __init__(self, bias=0.0, width=1):
        super().__init__()
        self.bias, self.width = bias, width
    def forward(self, x, codes):
        return {"y": x[:, : self.width] + self.bias, "codes": codes.to(torch.float8_e4m3fnuz)}
"""
INPUT = """
from __future__ import annotations
import torch
def _make_inputs(rows: int, width: int = 4):
    return {"codes": torch.ones(2, device='cuda'), "x": torch.zeros(rows, width, device="cuda")}
"""
SHAPES = {
    "0": {"init_kwargs": None, "input_kwargs": {"rows": 2}},
    "1": {"init_kwargs": {"width": 3}, "input_kwargs": {"rows": 5, "width": 3}},
}


@pytest.fixture
def checkout(write, tmp_path):
    write("bench/src/atrex_bench/__init__.py", "")
    for name in ("shift", "shift_twice"):
        write(f"bench/data/{name}/reference.py", REFERENCE)
        write(f"bench/data/{name}/input.py", INPUT)
        write(f"bench/data/{name}/shapes.json", json.dumps(SHAPES))
    return tmp_path / "bench"


def run(task, candidate=None):
    loaded = tasks.load(task, Policy(device="cpu"))
    module = loaded.construct(tasks.load_candidate(candidate, loaded), 0) if candidate else loaded.reference(0)
    return module(**loaded.inputs(0)[1])


def test_each_shape_is_a_task_on_the_runs_device(checkout):
    cases = open_suite(str(checkout)).cases
    assert [(case.name, case.category, case.number) for case in cases[:2]] == [
        ("shift/0", "shift", 0),
        ("shift/1", "shift", 1),
    ]
    assert [run(case.read())["y"].shape for case in cases] == [(2, 1), (5, 3)] * 2
    assert run(cases[0].read())["codes"].dtype == torch.float8_e4m3fn
    assert run(tasks.resized(cases[1].read(), {"width": 6}))["y"].shape == (5, 6)


def test_a_candidate_serves_every_shape_of_its_operator(checkout, write, tmp_path):
    write("kernels/shift_twice_triton/generated_kernel.py", REFERENCE.replace("+ self.bias", "+ 7"))
    write("kernels/shift/1/model_new.py", "class ModelNew(Model):\n    pass\n")
    suite = open_suite(str(checkout))
    samples = suite.samples(tmp_path / "kernels")
    assert sorted(samples) == ["shift/1", "shift_twice/0", "shift_twice/1"]
    assert run(suite.cases[3].read(), samples["shift_twice/1"][0].read())["y"].unique().tolist() == [7]


@pytest.mark.parametrize("text", ["{", "{}", '{"0": {"input_kwargs": 3}}'])
def test_a_broken_table_of_shapes_counts_as_a_failure(checkout, text):
    (checkout / "data/shift/shapes.json").write_text(text)
    cases = open_suite(str(checkout)).cases
    assert len(cases) == 3
    with pytest.raises(TaskError, match=r"shapes\.json"):
        cases[0].read()
