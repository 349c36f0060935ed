"""A large model's blocks: ranked, written out, and replaced by a language model's kernels."""

import json

import torch
from scripted_model import KERNEL, fenced

import kernelwright
from kernelwright import cli

TASK = """
import torch
import torch.nn as nn


class Maxima(nn.Module):
    def forward(self, x):
        return x.sort(1).values[:, -1].clone()


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(24)

    def forward(self, x):
        return torch.tanh(self.norm(x) * 2 + 1).abs()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.maxima, self.steps = nn.ModuleList([Maxima(), Maxima()]), nn.Sequential(*(Step() for _ in range(20)))

    def forward(self, x):
        return torch.stack([each(x + at) for at, each in enumerate(self.maxima)]), self.steps(x.T[:4])


def get_inputs():
    return [torch.randn(24, 2000)]
"""


def test_regions_are_ranked_once_each_and_their_files_are_tasks(write, tmp_path, capsys):
    task = write("model.py", TASK)
    assert cli.run(["regions", str(task), "--out", str(tmp_path / "parts"), "--device", "cpu", "--json"]) == 0
    first, *others = json.loads(capsys.readouterr().out)["regions"]
    assert (first["name"], first["paths"], first["calls"]) == ("Maxima", ["maxima.0", "maxima.1"], 2)
    assert sum(each["calls"] for each in others) == 20 and 0 < first["floor_ms"] < first["time_ms"]
    for region, shape in ((first, (24, 2000)), (others[0], (4, 24))):
        exec((tmp_path / "parts" / f"{region['name']}.py").read_text(), names := {})
        (x,) = names["get_inputs"]()
        result = names["Model"]().eval()(x)
        assert x.shape == shape and result.isfinite().all()
        assert region is not first or torch.equal(result, x.amax(1))


def test_a_live_module_has_regions_too():
    exec(TASK, names := {})
    assert kernelwright.regions(names["Model"]().eval(), names["get_inputs"]())[0].name == "Maxima"


def test_a_model_writes_the_top_region_and_the_whole_keeps_it(serve, write, tmp_path, capsys):
    server = serve(fenced(KERNEL))
    line = f"optimize {write('model.py', TASK)} --out {tmp_path / 'fast'} --device cpu --baselines eager --json"
    assert cli.run(f"{line} --budget 40 --llm local --llm-url {server.url} --max-trials 1".split()) == 0
    report = json.loads(capsys.readouterr().out)
    assert len(server.requests) == 1 and "Maxima" in server.prompts[0] and "Step" not in server.prompts[0]
    assert report["llm"]["won"] and report["method"].endswith("with written regions") and report["kernels"]
