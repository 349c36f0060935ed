import csv
import json
from html.parser import HTMLParser

import pytest

from kernelwright import reports
from kernelwright.core.errors import UsageError
from kernelwright.core.policy import Policy
from kernelwright.core.report import KernelSummary, LeftOp, Report, Trial
from kernelwright.core.verdict import Probe, Roofline, Target
from kernelwright.reports import Outcome, SuiteReport, charts, wording
from kernelwright.suites.scores import score

ODD = '="><script>alert(1)</script><img src=x>\x1b[31m'
SHOWN = ODD.replace("\x1b", "\\x1b")
MEASURED = {
    "verdict": "accepted",
    "reason": ODD,
    "time_ms": 0.5,
    "baselines_ms": {"eager": 2.0, "compile": 1.0},
    "speedup": 2.0,
    "speedup_interval": (1.9, 2.1),
    "roofline": Roofline(bytes_moved=10**7, flops=10**6, floor_ms=0.25, bound="memory", share=0.5),
    "target": Target(device="cpu", name=ODD, torch_version="2", bandwidth_gb_s=40, flops_tf_s={ODD: 0.2}),
}


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.addresses, self.text = [], [], ""
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.addresses += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def suite_of(*outcomes):
    return SuiteReport(suite=ODD, mode="verify", policy=Policy(), hardware=ODD, scores=score(outcomes), tasks=outcomes)


def test_a_task_page_shows_everything_as_text_and_fetches_nothing(tmp_path):
    trial = Trial(key="k", task="t", kind="schedule", subject=ODD, detail=ODD, time_ms=1, elapsed_s=1)
    report = Report(
        name=ODD,
        improved=True,
        kernels=[KernelSummary(name=ODD, language="cpp", ops=["aten.exp"], schedule=ODD, source="a < b && c;")],
        left_to_pytorch=[LeftOp(op="aten.sort", reason=ODD)],
        probes=[Probe(name=ODD, outcome="passed")],
        trials=[trial, trial.with_(time_ms=None, failure="spilled registers")],
        **MEASURED,
    )
    reports.write_report(report, tmp_path)
    page = Page(tmp_path)
    assert not {"script", "img", "link"} & set(page.tags) and not page.addresses
    assert page.tags.count("figure") == 2
    for shown in (SHOWN, "2.00x (1.90 to 2.10)", "a < b && c;", "aten.exp", "aten.sort", "spilled registers"):
        assert shown in page.text
    assert reports.read_run(tmp_path / "report.json") == report


@pytest.mark.parametrize("value", [None, 0.0, float("inf"), float("nan")])
def test_figures_that_cannot_be_plotted_do_not_stop_a_report(tmp_path, value):
    fields = MEASURED | {"time_ms": value, "speedup": value, "error": value, "speedup_interval": None}
    reports.write_report(Report(name="task", **fields), tmp_path)
    assert "Nothing beat PyTorch" in Page(tmp_path).text
    assert json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)["improved"] is False


def test_a_gain_within_the_noise_is_neither_a_win_nor_a_loss(tmp_path):
    report = Report(name="task", within_noise=True, **MEASURED | {"speedup_interval": (0.9, 2.1)})
    reports.write_report(report, tmp_path)
    text = Page(tmp_path).text
    assert "within the noise" in text and "Nothing beat" not in text and "as fast as PyTorch's best" not in text


def test_a_suite_shows_special_tasks_apart_and_its_csv_holds_no_formula(tmp_path):
    report = suite_of(
        Outcome(name=ODD, folder="javascript:a #b", **MEASURED),
        Outcome(name="@sum", algebraic=True, **MEASURED),
        Outcome(name="\t-1+1", degenerate=True, **MEASURED),
        Outcome(name="plain", verdict="rejected", reason="off by\none, or two"),
    )
    reports.write_suite_report(report, tmp_path)
    page = Page(tmp_path)
    assert page.addresses == ["./javascript%3Aa%20%23b/report.html"] and "script" not in page.tags
    for shown in ("Algebraic wins", "Degenerate tasks", "Failures", "3 of 4 tasks accepted"):
        assert shown in page.text
    with open(tmp_path / "results.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["name"] for row in rows] == ["'" + SHOWN, "'@sum", "'-1+1", "plain"]
    assert (rows[0]["speedup_low"], rows[0]["compile_ms"], rows[3]["reason"]) == ("1.9", "1.0", "off by one, or two")
    assert reports.read_run(tmp_path / "report.json") == report


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "line 1: not valid JSON"),
        ("[]", "not a kernelwright report"),
        ('{"format_version": 99}', "Upgrade"),
        ('{"format_version": 1}', "damaged"),
        ("[" * 100_000, "limit of 64 levels"),
    ],
    ids=range(5),
)
def test_a_bad_report_file_gets_a_message(write, content, message):
    with pytest.raises(UsageError, match=message):
        reports.read_run(write("report.json", content))


def test_a_logarithmic_axis_spaces_ratios_evenly():
    axis = charts.Axis(1, 100, 0, 200)
    assert [axis(value) for value in (1, 10, 100, 1000)] == [0, 100, 200, 200]
    assert (100, "10") in axis.ticks


def test_times_keep_three_digits():
    assert [wording.duration(ms) for ms in (0.00123, 0.99971, 12.34, 2500)] == ["1.23 us", "1 ms", "12.3 ms", "2.5 s"]
