"""Races. Where one side must lose, it sleeps, so that no busy machine can change the order."""

import json
import time
from pathlib import Path

import pytest
import torch

import kernelwright as package
from kernelwright.core.profile import Profile, Span
from kernelwright.core.race import Entry, Heat, Ratio
from kernelwright.core.verdict import Verdict
from kernelwright.reports.trace import write_trace

SLEEPY = """
import time

class ModelNew(Model):
    def forward(self, x):
        time.sleep(0.003)
        return super().forward(x)
"""
TIRING = """
class ModelNew(Model):
    calls = 0

    def forward(self, x):
        ModelNew.calls += 1
        return super().forward(x) * (ModelNew.calls < 60)
"""
LOADING = '''
kernels = load_cpp("""extern "C" void step(const float* x, float* out, long n) {
    for (long i = 0; i < n; i++) out[i] = x[i] < 0.5f ? 0 : x[i] * 2 - 1;
}""")

class ModelNew(Model):
    def forward(self, x):
        out = x.new_empty(x.shape)
        kernels.step(x.contiguous(), out, x.numel())
        return out
'''


def test_a_sweep_ranks_the_right_candidates_and_plots_them(kernelwright):
    Path("sleepy.py").write_text(SLEEPY)
    run = kernelwright("race task.py sleepy.py right.py wrong.py --sweep rows=2,16 --out race")
    assert (
        run.code == 1 and "right is the fastest at 2 of 2 sizes" in run.out and "wrong is rejected at rows=2" in run.out
    )
    heats = json.loads(Path("race/race.json").read_text())["heats"]
    assert [heat["sizes"] for heat in heats] == [{"rows": 2}, {"rows": 16}]
    sleepy, right, wrong = heats[0]["entries"]
    lead = right["speedups"]["sleepy"]
    assert 1 < lead["low"] <= lead["value"] <= lead["high"] and wrong["time_ms"] is None
    assert lead["value"] * sleepy["speedups"]["right"]["value"] == pytest.approx(1)
    page = Path("race/race.html").read_text()
    assert page.count("<circle") == 4 and "</i>right<" in page and "</i>wrong<" not in page
    assert "none of its kernels" not in run.out


def test_a_results_folder_is_a_candidate_and_a_race_says_where_it_falls_back(kernelwright):
    assert kernelwright("optimize task.py --out fast --budget 0 --baselines eager --set rows=20000").code == 0
    run = kernelwright("verify task.py fast --no-timing --set rows=20000 --require-kernel")
    assert run.code == 0
    run = kernelwright("race task.py fast --sweep rows=4")
    assert run.code == 0 and "rows=4: fast runs none of its kernels" in run.out


def test_a_regression_against_an_earlier_race_fails(kernelwright):
    assert kernelwright("race task.py right.py --out before").code == 0
    for line, message in (("right.py --dtype fp16", "had dtype=None"), ("right.py --sweep rows=4", "none of these")):
        run = kernelwright(f"race task.py {line} --against before")
        assert run.code == 2 and message in run.err
    Path("right.py").write_text(SLEEPY)
    run = kernelwright("race task.py right.py --against before --out after --json")
    assert run.code == 1 and [each["name"] for each in run.json["regressions"]] == ["right"]
    Path("right.py").write_text("ModelNew = Model\n")
    assert kernelwright("race task.py right.py --against after").code == 0


def test_one_that_goes_wrong_in_timed_calls_is_out_and_the_others_race_on(kernelwright):
    Path("tiring.py").write_text(TIRING)
    run = kernelwright("race task.py right.py tiring.py --json")
    right, tiring = run.json["heats"][0]["entries"]
    assert run.code == 1 and list(right["speedups"]) == ["eager"]
    assert tiring["verdict"]["reason"].startswith("In the race, the candidate gave a wrong answer")


@pytest.mark.parametrize(("lead", "low", "winner"), [(1.1, 1.05, "a"), (1.1, 0.99, None), (1.005, 1.001, None)])
def test_a_small_or_unsure_lead_names_no_winner(lead, low, winner):
    right, speedups = Verdict(verdict="accepted", reason=""), {"b": Ratio(value=lead, low=low, high=1.2)}
    entries = [
        Entry(name="b", verdict=right, time_ms=lead),
        Entry(name="a", verdict=right, time_ms=1, speedups=speedups),
    ]
    assert Heat(entries=entries).winner == winner


def test_plain_functions_race():
    def old(x):
        time.sleep(0.003)
        return x + x

    race = package.race(lambda x: 2 * x, {"old": old, "new": lambda x: x + x}, [(torch.randn(8, 8),)])
    assert race.passed and [(heat.label, heat.winner) for heat in race.heats] == [("float32[8, 8]", "new")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("right.py right.py", "Two sides are named right.py"),
        ("right.py --sweep rows", "Cannot read --sweep rows"),
        ("right.py --sweep rows=4,4", "twice"),
        ("right.py --sweep columns=1,2", "columns"),
        ("right.py --against task.py", "task.py"),
        ("right.py --against nowhere", "no race at nowhere"),
        ("right.py --max-slowdown 5", "such as 0.05"),
    ],
)
def test_bad_usage(kernelwright, line, message):
    run = kernelwright(f"race task.py {line}")
    assert run.code == 2 and message in run.err


def test_profile_writes_a_trace_with_each_calls_ops_inside_it(kernelwright):
    assert "spans" not in kernelwright("profile task.py right.py --trace out/trace.json --json").json
    events = [each for each in json.loads(Path("out/trace.json").read_text())["traceEvents"] if each["ph"] == "X"]
    calls, clamps = ([each for each in events if each["name"] == name] for name in ("call", "aten::clamp"))
    assert len(calls) == 3
    for call, op in zip(calls, clamps, strict=True):
        assert call["tid"] == op["tid"] and call["ts"] <= op["ts"] < op["ts"] + op["dur"] <= call["ts"] + call["dur"]


def test_kernels_that_overlap_get_tracks_of_their_own(tmp_path):
    times = [(0, 10), (2, 3), (8, 6), (14, 1)]
    spans = [Span(name="kernel", track="GPU stream 7", start_us=start, duration_us=us) for start, us in times]
    write_trace(Profile.model_construct(name="task", kernels=(), spans=spans), tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(each["ts"], each["tid"]) for each in events if each["ph"] == "X"] == [(0, 1), (2, 1), (8, 2), (14, 1)]


def test_a_patch_is_sent_to_optimize(kernelwright):
    Path("patch.py").write_text('CHOICES = {"family": "library"}\n')
    for command in ("verify", "race", "profile"):
        run = kernelwright(f"{command} task.py patch.py")
        assert run.code == 2 and "optimize --from" in run.err


def test_a_candidate_is_given_its_loader_by_every_command(kernelwright):
    Path("kernels").mkdir()
    Path("kernels/task.py").write_text(LOADING)
    for line in ("verify task.py kernels/task.py", "bench . --only task --candidates kernels --out run"):
        assert "Accepted" in kernelwright(f"{line} --no-timing --require-kernel").out
