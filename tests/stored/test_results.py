"""Saved results in format version 1 still run their kernels."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

from kernelwright import load
from kernelwright.api.code_digest import code_digest

WRITES = {
    "in place": lambda weight: weight.mul_(2),
    "through .data": lambda weight: weight.data[3, 17].add_(5),
    "through NumPy": lambda weight: weight.detach().numpy().__setitem__((40, 2), -5),
}


def assert_kernels_agree(fast, model, x, replaced_op):
    with torch.no_grad():
        with torch.profiler.profile() as profile:
            ours = fast(x)
        torch.testing.assert_close(ours, model(x), atol=1e-4, rtol=1e-4)
    assert replaced_op not in {event.name for event in profile.events()}


@pytest.fixture
def loaded(perceptron, origin):
    """The stored digest is of bytecode. The model uses no library but torch, so it holds for one Python alone."""
    if origin["python"] != "{}.{}".format(*sys.version_info):
        path = Path("saved/report.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"code_digest": code_digest(perceptron)}))
    with pytest.warns(UserWarning, match="are an earlier release's"):
        return load("saved", perceptron)


@pytest.mark.parametrize("write", WRITES)
def test_a_result_from_python_runs_its_kernels_and_sees_a_write_to_a_packed_weight(loaded, perceptron, write):
    assert "_packed(linear_weight" in Path("saved/model_new.py").read_text()
    x = torch.randn(128, 64)
    assert_kernels_agree(loaded, perceptron, x, "aten::linear")
    with torch.no_grad():
        WRITES[write](perceptron.linear.weight)
    assert_kernels_agree(loaded, perceptron, x, "aten::linear")


def test_it_keeps_its_report_and_its_guards_and_can_be_saved_again(loaded, perceptron):
    stored = json.loads(Path("saved/report.json").read_text())
    stored["kernels"] = [each | {"kind": ""} for each in stored["kernels"]]  # a later field, at its default
    assert {name: loaded.report[name] for name in ("kernels", "probes", "speedup")}.items() <= stored.items()
    x = torch.randn(5, 64)
    assert torch.equal(loaded(x), perceptron(x))
    loaded.save("again")
    assert Path("again/model_new.py").read_bytes() == Path("saved/model_new.py").read_bytes()
    with pytest.warns(UserWarning, match="are an earlier release's"):
        again = load("again", perceptron)
    assert_kernels_agree(again, perceptron, torch.randn(128, 64), "aten::linear")


def test_it_is_not_used_for_other_code():
    with pytest.warns(UserWarning, match="made for other code"):
        fast = load("saved", layer := torch.nn.Linear(64, 64))
    assert torch.equal(fast(x := torch.randn(128, 64)), layer(x))


def test_a_result_from_a_task_file_runs_its_kernels_and_takes_new_weights(perceptron):
    fast, x = runpy.run_path("compiled/model_new.py")["ModelNew"]().eval(), torch.randn(128, 64)
    for _ in range(2):
        perceptron.linear.reset_parameters()
        fast.load_state_dict(perceptron.state_dict())
        assert_kernels_agree(fast, perceptron, x, "aten::linear")


@pytest.mark.parametrize(("task", "run"), [("perceptron", "compiled"), ("maxima", "searched")])
def test_the_referee_still_accepts_a_result(kernelwright, task, run):
    verdict = kernelwright(f"verify {task}.py {run}/model_new.py --device cpu --no-timing --require-kernel")
    assert verdict["verdict"] == "accepted"
