"""Dumps, verifiers, source lines, and what a crash leaves."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from compiling import plan_for
from torch import nn

import kernelwright
from kernelwright.compiler.api import Plan, capture_parts, describe_arguments, dump
from kernelwright.compiler.ir.graph import Graph, Input, Map
from kernelwright.compiler.ir.verify import verify_graph, verify_program
from kernelwright.core.policy import Policy
from kernelwright.core.task import Task
from kernelwright.search import run
from kernelwright.search.job import Job


def line_of(function, offset):
    return f"test_debugging.py:{function.__code__.co_firstlineno + offset}"


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(24, 40)

    def forward(self, x):
        y = self.layer(x).softmax(0)
        return (y / y.sum(1, keepdim=True)).mode().values


def test_a_dump_has_each_stage_and_the_reasons(tmp_path):
    (tmp_path / "2-passes-99-stale.txt").touch(), (tmp_path / "mine.txt").touch()
    dump(plan_for(Scores(), (torch.randn(30, 24),), "cpp"), tmp_path)
    files = {each.stem: each.read_text() for each in tmp_path.iterdir()}
    assert "mine" in files and "2-passes-99-stale" not in files and "aten.linear" in files["0-traced"]
    assert re.search(
        rf"= Matmul\(a=%\d+, b=%\d+, bias=%\d+\)  # linear, {line_of(Scores.forward, 1)}", files["1-lowered"]
    )
    assert "loops: the target lacks what it needs" in files["2-passes"] and "mark constant: ran" in files["2-passes"]
    assert "prepacked (plain GEMM, prepacked): chosen" in files["3-templates"]
    assert "gemm/on_tensor_cores: refused. For fp32, fp16 and bf16 on tensor cores" in files["3-templates"]
    assert "TiledContraction(tiling=plain Prepacked[m<30, n<40, k<24]" in files["4-expanded"]
    assert "is stored: PyTorch reads it" in files["5-fusion"] and "Not fused: " in files["5-fusion"]
    assert "for [i<40] sweep [r<30]" in files["6-program"] and "aten.mode" in files["6-program"]


def test_the_option_writes_the_stages_and_the_trials(tmp_path):
    options = {"budget": 0, "timing": False, "baselines": ["eager"], "debug": tmp_path / "stages"}
    report = kernelwright.optimize(Scores(), (torch.randn(30, 24),), **options).report
    assert {"0-traced.txt", "6-program.txt", "trials.txt"} <= {each.name for each in options["debug"].iterdir()}
    assert [(each["op"], each["source"]) for each in report.left_to_pytorch] == [("mode", line_of(Scores.forward, 2))]


def test_what_cannot_be_captured_is_reported_at_its_line():
    class Branching(nn.Module):
        def forward(self, x):
            y = x.sin()
            return y if round(y.sum().item(), 9) > 0 else -y

    (left,) = capture_parts(Branching(), {"": [describe_arguments((torch.ones(3),), {})]}, torch.device("cpu"))
    assert left.source == line_of(Branching.forward, 2)


def test_so_is_a_number_that_control_flow_depends_on():
    def branching(x, limit):
        return x.sin() if limit > 1 else x.cos()

    (region,) = plan_for(branching, (torch.ones(3), 2.5), "cpp").regions
    assert str(region.fixed_numbers["limit"]) == line_of(branching, 1)


def test_the_verifiers_catch_broken_invariants():
    x, y = (Input(shape, torch.float32, "x", (1,)) for shape in ((3,), (4,)))
    with pytest.raises(AssertionError, match="After a test, a Map from None has an operand of another shape"):
        verify_graph(Graph(torch.device("cpu"), [x, y], [Map((3,), torch.float32, "add", (x, y))]), "a test")
    (program,) = plan_for(Scores(), (torch.randn(30, 24),), "cpp").programs
    verify_program(program)
    with pytest.raises(AssertionError, match="reads a buffer that nothing has written"):
        verify_program(replace(program, steps=program.steps[::-1]))


TASK = """import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return x.sin() + 1
def get_inputs():
    return [torch.randn(8)]
"""
FAULT = "from kernelwright.compiler import pipeline; pipeline.fuse = lambda *_: 1 / 0"


def test_a_crash_keeps_its_traceback_and_a_script_that_repeats_it(tmp_path, monkeypatch):
    monkeypatch.setattr("kernelwright.compiler.pipeline.fuse", lambda *_: 1 / 0)
    monkeypatch.setattr(Plan, "initial", lambda *args, plain=Plan.initial: plain(*args).with_choices(recompute=7))
    monkeypatch.setattr(run._Search, "settle", lambda self, *_, **__: self.notes)
    notes = run.search(Job(Task(name="sine", source=TASK), Policy(), tmp_path, 0, None, debug=tmp_path), print)
    script = tmp_path / "reproduce.py"
    assert "ZeroDivisionError" in notes[0] and str(script) in notes[1]
    assert "in programs" in (tmp_path / "traceback.txt").read_text() and "'recompute': 7" in script.read_text()
    program = f"{FAULT}; import runpy; runpy.run_path({str(script)!r})"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ZeroDivisionError" in done.stderr and (tmp_path / "stages" / "4-expanded.txt").exists()
