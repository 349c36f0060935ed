"""Launch overhead and lost baselines are shown wherever a speed-up is, and count in nothing."""

import csv
import json

import pytest

from kernelwright import reports, rl
from kernelwright.cli import run, views
from kernelwright.core.policy import Policy
from kernelwright.core.report import Report, standing
from kernelwright.core.verdict import DROPPED, Verdict
from kernelwright.reports import Outcome, SuiteReport
from kernelwright.search.choosing import fastest, gain_from
from kernelwright.search.llm import feedback
from kernelwright.suites.scores import score

WHOLE = Verdict(
    verdict="accepted",
    reason="",
    time_ms=1.0,
    baselines_ms={"eager": 9.0, "compile": 1.0},
    speedup=1.0,
    speedup_interval=(0.99, 1.01),
    in_model=True,
    standalone_baselines_ms={"eager": 9.0, "compile": 2.74},
    standalone_speedup=2.74,
)
LOST = WHOLE.with_(
    baselines_ms={"eager": 9.0},
    standalone_baselines_ms={"eager": 9.0},
    speedup=9.0,
    standalone_speedup=9.0,
    speedup_interval=(8.9, 9.1),
    lost_baselines={"compile": "it raised OSError"},
    warnings=(DROPPED.format("compile", "it raised OSError"),),
)
NEW_FIELDS = {"in_model", "standalone_baselines_ms", "standalone_speedup", "device_ms", "lost_baselines"}


def suite_of(*verdicts):
    tasks = [Outcome(name=f"task{number}", **dict(each)) for number, each in enumerate(verdicts)]
    return SuiteReport(suite="s", mode="verify", policy=Policy(), hardware="", scores=score(tasks), tasks=tasks)


def everything_shown(verdict, folder, capsys):
    report, suite = Report(name="task", **standing(verdict, 1.02), **dict(verdict)), suite_of(verdict)
    for show in (lambda: views.show_report(report, folder), lambda: views.show_suite(suite, folder)):
        show()
        yield " ".join(capsys.readouterr().out.split())
    reports.write_report(report, folder)
    yield (folder / "report.html").read_text()
    reports.write_suite_report(suite, folder)
    yield (folder / "report.html").read_text()
    yield feedback.on_verdict(verdict)


def test_a_gain_in_launch_overhead_is_shown_apart(tmp_path, capsys):
    for shown in everything_shown(WHOLE, tmp_path, capsys):
        assert "2.74x" in shown and "overhead" in shown and "overhead included" not in shown
    (row,) = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    assert (row["speedup"], row["standalone_speedup"], row["in_model"]) == ("1.0", "2.74", "true")
    assert suite_of(WHOLE).scores.geomean == 1
    assert rl.Reward()(WHOLE) == rl.Reward()(WHOLE.with_(standalone_speedup=1.0))


def test_a_lost_baseline_is_shown_everywhere(tmp_path, capsys):
    for shown in everything_shown(LOST, tmp_path, capsys):
        assert "dropped" in shown
    assert "torch.compile was dropped" in (tmp_path / "results.csv").read_text()


def test_and_counts_in_nothing():
    scores = suite_of(WHOLE.with_(speedup=1.6), LOST).scores
    assert (scores.geomean, scores.median, scores.lost_baseline) == (pytest.approx(1.6), 1.6, 1)
    assert [scores.fast_p[p] for p in ("0", "1.5", "2")] == [1, 1, 0]
    assert suite_of(LOST).scores.geomean is None
    assert standing(LOST, 1.02) == {"improved": False, "within_noise": False}
    assert rl.Reward()(LOST) is None
    assert fastest([WHOLE, LOST.with_(time_ms=2.0, speedup=4.5)]) == 0


def test_a_baseline_is_handed_over_only_if_it_is_faster_with_its_own_overhead():
    assert gain_from("compile", WHOLE) == pytest.approx(1 / 2.74)
    on_gpu = WHOLE.with_(
        standalone_baselines_ms={"eager": 1.1, "compile": 3.0}, device_ms={"candidate": 1, "eager": 0.5, "compile": 0.5}
    )
    assert gain_from("eager", on_gpu) == pytest.approx(2)


def test_a_stored_report_without_these_fields_is_not_passed_off(tmp_path):
    stored = suite_of(WHOLE.with_(speedup=2.74), LOST).model_dump(mode="json")
    stored["tasks"] = [{key: task[key] for key in task.keys() - NEW_FIELDS} for task in stored["tasks"]]
    stored["scores"] = {key: value for key, value in stored["scores"].items() if key != "lost_baseline"}
    stored["scores"]["geomean"] = 4.97
    (tmp_path / "report.json").write_text(json.dumps(stored))
    first, second = reports.read_run(tmp_path / "report.json").tasks
    assert not first.in_model and second.lost_baselines == LOST.lost_baselines
    assert run(["report", str(tmp_path)]) == 0
    assert "2.74x over the fastest baseline, launch overhead included" in (tmp_path / "report.html").read_text()
