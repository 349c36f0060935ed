"""`optimize` as a user meets it: its result elsewhere, interruptions, and a machine that lacks something."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from lifetimes import assert_all_end

from kernelwright.store import Store
from kernelwright.toolchain import processes

LINE = "optimize chain.py --out fast --device cpu --baselines eager"
CHAIN = """\
import torch
from constants import STEPS
rows = 64

class Model(torch.nn.Module):
    def forward(self, x, rate):
        for _ in range(STEPS):
            x = (x * rate + 0.25).clamp(-2, 2)
        return x.softmax(1)

def get_inputs():
    return [torch.randn(rows, 256), 0.9]
"""
ELSEWHERE = """
import sys
sys.modules["kernelwright"] = None
import torch
from model_new import Model, ModelNew
x = torch.randn(64, 256)
with torch.profiler.profile() as profile:
    y = ModelNew()(x, -0.7)
assert not any("clamp" in event.name for event in profile.events())
torch.testing.assert_close(y, Model()(x, -0.7))
"""


@pytest.fixture(autouse=True)
def chain(write):
    write("constants.py", "STEPS = 12\n")
    write("chain.py", CHAIN)


def test_a_task_may_read_data_and_is_searched_again_when_its_library_changes(kernelwright, write, monkeypatch):
    monkeypatch.syspath_prepend(write("elsewhere/steps.py", "STEPS = 2\n").parent)
    write("rows.txt", "8")
    reads = "from steps import STEPS\nrows = int(open(__file__.replace('chain.py', 'rows.txt')).read())"
    write("chain.py", CHAIN.replace("from constants import STEPS\nrows = 64", reads))
    assert kernelwright(f"{LINE} --budget 0 --json").json["reason"].startswith("Right on")
    write("elsewhere/steps.py", "STEPS = 10\n")
    assert "Judging" in kernelwright(f"{LINE} --budget 0").err


def test_gradients_and_a_dynamic_size_come_from_the_command_line(kernelwright):
    report = kernelwright(f"{LINE} --budget 0 --backward --dynamic rows --set rows=9 --json").json
    assert report["kernels"] and report["policy"]["backward"] and not report["left_to_pytorch"]
    assert {each["name"]: each["outcome"] for each in report["probes"]}["larger dynamic sizes"] == "passed"


def test_a_repeat_is_not_searched_again_and_the_result_needs_only_torch(kernelwright, tmp_path):
    first = kernelwright(f"{LINE} --budget 0 --json")
    result = Path("fast/model_new.py").read_bytes()
    Path("fast/model_new.py").unlink()
    again = kernelwright(f"{LINE} --budget 0 --json")
    assert again.json == first.json == json.loads(Path("fast/report.json").read_text())
    assert "done already" in again.err and "Judging" not in again.err
    assert Path("fast/model_new.py").read_bytes() == result

    Path("chain.py").unlink()
    Path("constants.py").unlink()
    environment = os.environ | {"KERNELWRIGHT_CACHE": str(tmp_path / "empty")}
    done = subprocess.run([sys.executable, "-c", ELSEWHERE], cwd="fast", env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_a_result_that_ran_short_of_memory_is_searched_again(kernelwright, write):
    is_short = f"x.untyped_storage().nbytes() == 8 * x.numel() and os.path.exists({str(write('hog', '').absolute())!r})"
    write("hog.py", f"import os\ndef check(x):\n    if {is_short}:\n        raise MemoryError\n")
    write("chain.py", "import hog\n" + CHAIN.replace("        for _ in", "        hog.check(x)\n        for _ in"))
    line = f"{LINE} --budget 0 --json"
    assert "too little memory" in str(kernelwright(line).json["warnings"])
    Path("hog").unlink()
    again = kernelwright(line)
    assert "memory" not in str(again.json["warnings"])
    assert kernelwright(line).json == again.json


def stopped_while_tuning(stop):
    """The run's exit code, and its trials when it reported its first timed schedules."""
    command = [sys.executable, "-m", "kernelwright", *LINE.split(), "--budget", "600"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        assert any("schedules" in line for line in run.stderr)
        reported, started = Store(Path("fast/trials.sqlite")).trials("chain"), processes.descendants(run.pid)
        os.kill(run.pid, stop)
        assert "Traceback" not in run.stderr.read()
    assert_all_end(started)
    return run.returncode, reported


def test_ctrl_c_keeps_the_best_so_far(kernelwright, monkeypatch, tmp_path):
    monkeypatch.setenv("KERNELWRIGHT_CACHE", str(tmp_path / "cache"))  # no timings to recall
    assert stopped_while_tuning(signal.SIGINT)[0] == 130
    report = json.loads(Path("fast/report.json").read_text())
    assert (report["verdict"], report["interrupted"]) == ("accepted", True)
    assert report["kernels"][0]["name"] in Path("fast/model_new.py").read_text()


def test_a_kill_loses_only_the_trials_in_flight(kernelwright, monkeypatch, tmp_path):
    monkeypatch.setenv("KERNELWRIGHT_CACHE", str(tmp_path / "cache"))
    _, reported = stopped_while_tuning(signal.SIGKILL)
    kept = Store(Path("fast/trials.sqlite")).trials("chain")
    assert kept[: len(reported)] == reported
    assert any(trial.kind == "schedule" and trial.time_ms for trial in reported)

    (tmp_path / "cache/timings.sqlite").unlink()  # the run's own store must be enough
    resumed = kernelwright(f"{LINE} --budget 0.001 --json").json
    assert resumed["trials"][: len(kept)] == [trial.model_dump(mode="json") for trial in kept]
    assert resumed["kernels"][0]["time_ms"] in [trial.time_ms for trial in kept]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("", "empty"),
        (CHAIN.replace("rows = 64", "rows = = 64"), "line 3"),
        (CHAIN.replace("class Model", "class Net"), "Model"),
        (CHAIN.replace("softmax(1)", "softmax(7)"), "line 9"),
        (CHAIN.replace("rows = 64", "rows = 2**44"), "too little memory"),
    ],
    ids=["empty", "syntax", "no model", "raises", "memory"],
)
def test_a_bad_task_gets_one_message_and_no_result(kernelwright, write, task, message):
    write("chain.py", task)
    result = kernelwright(f"{LINE} --budget 0 --json")
    assert result.code == 2
    assert message in result.json["reason"]
    assert not Path("fast/model_new.py").exists()


def test_a_missing_compiler_is_named(kernelwright, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    result = kernelwright(f"{LINE} --json")
    assert result.code == 2
    assert "no-such-compiler" in result.json["reason"] and "Install g++" in result.json["reason"]


def test_an_unwritable_folder_is_named(kernelwright):
    result = kernelwright("optimize chain.py --out chain.py/fast --device cpu --json")
    assert result.code == 2
    assert "chain.py/fast" in result.json["reason"]
