"""The docs' tables come from the rows in benchmarks/figures/."""

import shutil
import subprocess
import sys
from pathlib import Path

from kernelwright.core.policy import Policy
from kernelwright.core.report import Report
from kernelwright.reports import Outcome, SuiteReport
from kernelwright.suites.scores import score

ROOT = Path(__file__).parents[2]


def tables(root, *arguments):
    return subprocess.run([sys.executable, root / "benchmarks/tables.py", *arguments], capture_output=True, text=True)


def test_the_docs_are_up_to_date():
    run = tables(ROOT, "--check")
    assert run.returncode == 0, run.stderr


def test_a_bench_run_replaces_a_row(tmp_path):
    for folder in ("benchmarks", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "README.md", tmp_path)
    verdict = {"name": "level2/3_Some_Task", "verdict": "accepted", "reason": "Right", "improved": True}
    times = {"time_ms": 0.5, "baselines_ms": {"eager": 4.0, "compile": 2.0}, "speedup": 4.0}
    outcome = Outcome(**verdict, **times, level="level2", folder="task")
    run = {"suite": "KernelBench", "mode": "optimize", "policy": Policy(), "hardware": "NVIDIA B200"}
    (tmp_path / "task").mkdir()
    (tmp_path / "task/report.json").write_text(Report(**verdict).model_dump_json())
    (tmp_path / "report.json").write_text(
        SuiteReport(**run, scores=score([outcome]), tasks=[outcome]).model_dump_json()
    )

    taken = tables(tmp_path, "--take", tmp_path, "--into", "kernelbench", "--command", "the command")

    assert taken.returncode == 0, taken.stderr
    page = tmp_path / "docs/benchmarks.md"
    (row,) = (line for line in page.read_text().splitlines() if line.startswith("| level2/3 ") and "| fp32 |" in line)
    assert "| NVIDIA B200 | fp32 | 2.00 (compile) | 0.500 | 4.00x |" in row
    assert "| Level 2, the sample | NVIDIA B200 | fp32 | 1 of 1 | 4.00x |" in page.read_text()
    assert "    the command  # " in page.read_text()

    shutil.copy(ROOT / "docs/benchmarks.md", page)
    assert "Out of date: docs/benchmarks.md" in tables(tmp_path, "--check").stderr
