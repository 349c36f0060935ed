"""`suite.toml`, and the shipped workloads at each of the sizes that theirs gives."""

import re

import pytest
import torch
from torch._subclasses import FakeTensorMode

from kernelwright import tasks
from kernelwright.core.errors import UsageError
from kernelwright.core.policy import Policy
from kernelwright.suites.formats import open_suite
from kernelwright.suites.settings import sized_cases

TASK = "import torch\nrows = 2\nModel = torch.nn.Tanh\ndef get_inputs():\n    return [torch.ones(rows)]\n"
SETTINGS = "[a]\ngpu = { rows = 9, shape = [2, 3] }\nunseen_cpu = { rows = 3 }\nunseen_gpu = { rows = 7 }\nhalf = false"


def sizes_in(folder, settings, unseen=False, **policy):
    for name, text in {"a.py": TASK, "b.py": TASK, "suite.toml": settings}.items():
        (folder / name).write_text(text)
    suite = open_suite(str(folder))
    return {case.name: case.sizes for case in sized_cases(suite, suite.cases, Policy(**policy), unseen)}


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ({}, {"a": {}, "b": {}}),
        ({"device": "cuda:0"}, {"a": {"rows": 9, "shape": (2, 3)}, "b": {}}),
        ({"unseen": True}, {"a": {"rows": 3}}),
        ({"unseen": True, "device": "cuda:0"}, {"a": {"rows": 7, "shape": (2, 3)}}),
        ({"dtype": "bfloat16"}, {"b": {}}),
    ],
)
def test_the_device_and_the_options_choose_sizes_and_tasks(tmp_path, terms, expected):
    assert sizes_in(tmp_path, SETTINGS, **terms) == expected


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("[a", "Cannot read"),
        pytest.param("a = " + "[" * 5000 + "]" * 5000, "nested too deeply", id="nested"),
        pytest.param("a = " + "1" * 5000, "Cannot read", id="long number"),
        ("[c]", "names c, which is no task"),
        ("[a]\ngpus = {}", "a.gpus"),
        ("a = 3", "a: "),
        ("", "has unseen sizes"),
    ],
)
def test_mistakes_are_named(tmp_path, settings, words):
    with pytest.raises(UsageError, match=re.escape(words)):
        sizes_in(tmp_path, settings, unseen=True)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(("device", "unseen"), [("cpu", True), ("cuda:0", False), ("cuda:0", True)])
def test_each_workload_runs_at_each_of_its_sizes(monkeypatch, tmp_path, device, unseen):
    """A GPU's sizes are run on tensors that have no memory, which sparse ones cannot be."""
    monkeypatch.chdir(tmp_path)
    suite = open_suite("workloads")
    cases = sized_cases(suite, suite.cases, Policy(device=device), unseen)
    assert len(cases) == len(suite.cases) >= 24
    for case in cases:
        loaded = tasks.load(tasks.resized(case.read(), case.sizes), Policy())
        assert case.sizes
        if device != "cpu" and "torch.sparse_" in loaded.task.source:
            continue
        with torch.no_grad(), FakeTensorMode() if device != "cpu" else torch.random.fork_rng(devices=[]):
            model = loaded.namespace["Model"](*loaded.init_args(0)).eval()
            outputs = torch.utils._pytree.tree_leaves(model(*loaded.namespace["get_inputs"]()))
        assert all(each.numel() and (device != "cpu" or each.isfinite().all()) for each in outputs), case.name
