import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from lifetimes import assert_all_end

from kernelwright.toolchain import processes

QUICK = "--device cpu --baselines eager"


def test_verify_accepts_with_the_figures_of_the_contract(kernelwright):
    result = kernelwright(f"verify task.py right.py {QUICK} --set rows=2*8 --json")
    assert (result.code, result.json["verdict"]) == (0, "accepted")
    assert result.json["speedup"] > 0 and result.json["time_ms"] > 0 and "eager" in result.json["baselines_ms"]
    assert result.err


def test_verify_rejects_with_exit_code_1(kernelwright, write):
    result = kernelwright(f"verify task.py wrong.py {QUICK}")
    assert result.code == 1
    assert result.out.startswith("Rejected.")
    write("typo.py", "class ModelNew(:\n")
    assert kernelwright(f"verify task.py typo.py {QUICK} --json").json["verdict"] == "rejected"


def test_a_reference_that_raises_is_named_and_what_it_prints_stays_off_stdout(kernelwright, write):
    write("bad.py", Path("task.py").read_text().replace("return torch.relu", "print('noise'); return 1 / 0 + abs"))
    result = kernelwright(f"verify bad.py right.py {QUICK} --json")
    assert (result.code, result.json["verdict"]) == (2, "unusable_task")
    assert "line 6" in result.json["reason"]


def test_profile_lists_kernels_and_the_limit(kernelwright):
    result = kernelwright("profile task.py --device cpu")
    assert result.code == 0
    for shown in ("bound by", "relu", "Hardware limit"):
        assert shown in result.out


def test_doctor_finds_the_compiler_and_gives_a_remedy_for_all_that_is_missing(kernelwright):
    checks = {check["name"]: check for check in kernelwright("doctor --json").json["checks"]}
    assert checks["CPU"]["works"] and checks["C++ compiler"]["works"]
    assert all(check["works"] or check["remedy"] for check in checks.values())


def test_optimize_writes_its_files_beside_the_users_and_report_writes_the_page_again(kernelwright, write):
    notes = write("fast/notes.txt", "mine")
    result = kernelwright(f"optimize task.py --out fast --budget 0 {QUICK}")
    assert result.code == 0
    for shown in ("Time", "eager", "Speed-up", "Share of roofline", "Error against float64"):
        assert shown in result.out
    page = Path("fast/report.html").read_bytes()
    Path("fast/report.html").unlink()
    assert kernelwright("report fast").code == 0
    assert (Path("fast/report.html").read_bytes(), notes.read_text()) == (page, "mine")


def copy(source, *targets):
    for target in targets:
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)


def test_bench_judges_a_run_folder_and_resumes_all_but_what_changed(kernelwright, write):
    copy("task.py", "level1/1_a.py", "level1/2_b.py")
    write("level1/3_broken.py", "def get_inputs(:\n")
    copy("wrong.py", "run/level_1_problem_1_sample_0_kernel.py")
    copy("right.py", "run/level_1_problem_1_sample_1_kernel.py")
    line = "bench level1 --candidates run --out out --device cpu --no-timing --jobs 2 --json"
    result = kernelwright(line)
    assert result.code == 0
    assert [(task["name"], task["verdict"]) for task in result.json["tasks"]] == [
        ("1_a", "rejected"),
        ("1_a", "accepted"),
        ("2_b", "rejected"),
        ("3_broken", "unusable_task"),
    ]
    assert result.json["scores"]["pass_at_k"] == pytest.approx({"1": 1 / 6, "2": 1 / 3})
    written = json.loads(Path("out/eval_results.json").read_text())
    assert [(row["compiled"], row["correctness"]) for row in written["1"]] == [(True, False), (True, True)]

    copy("right.py", "run/level_1_problem_1_sample_0_kernel.py")
    again = kernelwright(line)
    assert again.json["tasks"][0]["verdict"] == "accepted"
    assert again.json["tasks"][1] == result.json["tasks"][1]
    assert again.err.count("from the last run") == 2


def test_bench_gives_a_task_that_ran_short_of_memory_a_turn_alone(kernelwright, write):
    starved = """
import pathlib
def get_inputs(usual=get_inputs):
    if (hog := pathlib.Path({hog!r})).exists():
        if {leaves}:
            hog.unlink()
        raise MemoryError
    return usual()
"""
    for name, leaves in (("a", True), ("b", False)):
        hog = str(write(f"{name}.hog", "").absolute())
        write(f"suite/{name}.py", Path("task.py").read_text() + starved.format(hog=hog, leaves=leaves))
    copy("task.py", "suite/c.py")
    result = kernelwright("bench suite --candidates self --out out --device cpu --no-timing --jobs 3 --json")
    assert [task["verdict"] == "accepted" for task in result.json["tasks"]] == [True, False, True]
    assert "memory" in result.json["tasks"][1]["reason"]
    assert "[1/3] c:" in result.err


def test_bench_judges_again_when_a_candidates_library_changes(kernelwright, write, monkeypatch):
    monkeypatch.syspath_prepend(write("elsewhere/own_kernels.py", Path("right.py").read_text()).parent)
    copy("task.py", "level1/1_a.py")
    write("run/1_a.py", "from own_kernels import ModelNew\n")
    line = "bench level1 --candidates run --out out --device cpu --no-timing --json"
    assert kernelwright(line).json["tasks"][0]["verdict"] == "accepted"
    copy("wrong.py", "elsewhere/own_kernels.py")
    assert kernelwright(line).json["tasks"][0]["verdict"] == "rejected"


def test_bench_optimises_and_makes_a_deleted_result_again(kernelwright):
    copy("task.py", "suite/task.py")
    line = f"bench suite --out out --budget 0 {QUICK}"
    assert "Geomean" in kernelwright(line).out
    assert "from the last run" in kernelwright(line).err
    Path("out/tasks/task/model_new.py").unlink()
    kernelwright(line)
    assert "class ModelNew" in Path("out/tasks/task/model_new.py").read_text()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_a_stopped_bench_keeps_what_it_had_and_leaves_no_process(kernelwright, write, stop):
    copy("task.py", "suite/a.py", "suite/b.py")
    copy("wrong.py", "new/a.py")
    write("new/b.py", "import time\ntime.sleep(600)\n")
    line = "bench suite --candidates new --out out --device cpu --no-timing"
    command = [sys.executable, "-m", "kernelwright", *line.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        assert "[1/2]" in run.stderr.readline()
        time.sleep(0.5)
        started = processes.descendants(run.pid)
        os.kill(run.pid, stop)
        assert "Traceback" not in run.stderr.read()
    assert run.returncode == (130 if stop == signal.SIGINT else -stop)
    assert_all_end(started)
    assert "from the last run" in kernelwright(line + " --only a").err
