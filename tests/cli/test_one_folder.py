"""No command writes to a folder that another is writing to."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from serving import RIGHT, TASK, WRONG

from kernelwright import cli, tasks
from kernelwright.api import result
from kernelwright.compiler.emit.module import plain_source
from kernelwright.core.errors import UsageError
from kernelwright.core.files import claimed
from kernelwright.core.policy import Policy
from kernelwright.core.record import silent
from kernelwright.core.report import Report
from kernelwright.mcp_server.agent_state import AgentState

MODELS = "--llm local --llm-url http://127.0.0.1:9/v1 --strategy sample,refine"


@pytest.mark.parametrize("line", ["optimize s/task.py", "regions s/task.py", "bench s", f"bench s {MODELS}"])
def test_a_second_command_is_refused(write, tmp_path, monkeypatch, capsys, line):
    monkeypatch.chdir(write("s/task.py", TASK).parents[1])
    with claimed(tmp_path / "out"):
        assert cli.run([*line.split(), "--device", "cpu", "--out", "out"]) == 2
    assert "Another run is writing to out" in capsys.readouterr().err
    assert not list((tmp_path / "out").iterdir())


def test_saves_take_turns_but_give_way_to_a_run(tmp_path, monkeypatch):
    saved = result.Saved(plain_source(""), Report(verdict="accepted", reason="", name="relu"))
    fast = result.drop_in(torch.nn.ReLU(), saved)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(fast.save, [tmp_path] * 2))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model_new.py", "report.html", "report.json"]
    monkeypatch.setattr(result, "SAVE_PATIENCE_S", 0)
    with claimed(tmp_path), pytest.raises(UsageError, match="Another run"):
        fast.save(tmp_path)


def test_a_killed_run_gives_its_folder_up(tmp_path):
    script = (
        "import os, pathlib\nfrom kernelwright.core.files import claimed\nwith claimed(pathlib.Path()): os._exit(7)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 7
    with claimed(tmp_path) as folder:
        assert folder == tmp_path


def test_two_agents_on_one_task_keep_both_candidates():
    opening = (tasks.task_from_source(TASK, "two_agents"), Policy(timing=False), None)
    for agent, code in zip([AgentState(*opening), AgentState(*opening)], (RIGHT, WRONG), strict=True):
        agent.submit(code, None, silent)
    assert [each.accepted for each in AgentState(*opening).evaluator.tree] == [True, False]
