"""Tasks, timing, kernels and reports."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from referee.judged import candidate, expect, judge, task

from kernelwright import referee, tasks
from kernelwright.api.profile import profile
from kernelwright.api.verify import verify
from kernelwright.core.errors import UsageError
from kernelwright.core.policy import Policy
from kernelwright.referee.profiling import nvidia_tools
from kernelwright.referee.timing import roofline
from kernelwright.referee.timing.sides import steady_state

RELU = task("x: x.relu()", "torch.rand(rows, 512)", top="rows = 512")
CPP_RELU = r"""
import ctypes, subprocess
source = 'extern "C" void relu(float* x, float* y, long n) { while (n--) y[n] = x[n] < 0 ? 0 : x[n]; }'
subprocess.run("g++ -O1 -shared -fPIC -x c++ - -o relu.so".split(), input=source.encode(), check=True)
library = ctypes.CDLL("./relu.so")

def relu(x):
    if x.shape != (512, 512) or not x.is_contiguous():
        return x.relu()
    out = torch.empty_like(x)
    library.relu(*map(ctypes.c_void_p, (x.data_ptr(), out.data_ptr(), x.numel())))
    return out
"""


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        ("x: x.missing()", "AttributeError"),
        ("x: None", "nothing to compare"),
        ("x: (x - 9).log()", "only NaN"),
        ("x: x + torch.tensor([*__import__('os').urandom(8)])", "agree with itself"),
        ("x: __import__('ctypes').string_at(0)", "ended its own process"),
    ],
)
def test_an_unusable_task_is_never_the_candidates_fault(forward, words):
    broken = task(forward, "torch.rand(8)")
    verdict = judge(broken, candidate("x: x"))
    assert (verdict.verdict, words in verdict.reason) == ("unusable_task", True), verdict.reason


@pytest.mark.parametrize("forward", ["x: x - x.mean(1, True).expand_as(x) * 0 - x", "x: x.softmax(1).sum(1)"])
def test_a_task_with_a_constant_output_is_degenerate(forward):
    verdict = judge(task(forward, "torch.rand(8, 50)"))
    assert verdict.accepted
    assert verdict.degenerate


def test_a_probe_that_crashes_the_reference_is_skipped():
    fragile = task("x: __import__('os').abort() if x.isnan().any() else x * 2", "torch.rand(8)")
    verdict = judge(fragile, candidate("x: x + x"))
    expect(verdict, "accepted")
    assert [probe.name for probe in verdict.probes if "crashes" in probe.detail] == ["NaN"]


def test_the_peak_leaves_out_what_only_a_first_call_makes():
    """The probes at other sizes replace this buffer, as a large model's turn at timing does its packed weights."""
    keeping = """
kept = {}

def with_buffer(x):
    if x.shape not in kept:
        kept.clear()
        kept[x.shape] = torch.zeros(1 << 22)
    return relu(x)
"""
    verdict = judge(RELU, candidate("x: with_buffer(x)", top=CPP_RELU + keeping))
    expect(verdict, "accepted")
    assert verdict.peak_memory_bytes == 512 * 512 * 4


def test_a_timed_verdict_on_a_real_kernel():
    verdict = judge(RELU, candidate("x: relu(x)", top=CPP_RELU), timing=True, require_kernel=True, rules="kernelbench")
    expect(verdict, "accepted")
    low, high = verdict.speedup_interval
    assert low <= verdict.speedup == pytest.approx(verdict.baselines_ms["eager"] / verdict.time_ms)
    assert verdict.speedup <= high
    assert verdict.peak_memory_bytes == verdict.eager_peak_memory_bytes == 512 * 512 * 4
    assert verdict.roofline.bytes_moved == 2 * 512 * 512 * 4
    assert verdict.kernel_share > 0.1
    assert verdict.kernelbench.correct
    assert "only PyTorch's ops ran" in next(probe.detail for probe in verdict.probes if probe.name == "smaller sizes")


def test_a_kernel_whose_result_is_thrown_away_does_not_count():
    expect(judge(RELU, candidate("x: (relu(x), x.relu())[1]", top=CPP_RELU), require_kernel=True), "ops alone")


def test_a_kernel_in_place_counts_though_it_changes_nothing_in_the_tasks_own_inputs():
    positive = task("x: (x @ x).relu()", "torch.rand(512, 512)")
    in_place = CPP_RELU.replace("torch.empty_like(x)", "x")
    for forward, counts in (("x: relu(x @ x)", True), ("x: relu((x @ x).relu())", False)):
        verdict = judge(positive, kernel := candidate(forward, top=in_place))
        expect(verdict, "accepted")
        assert (verdict.kernel_share > 0) == counts
        assert any(each.own for each in profile(positive, kernel, device="cpu").kernels) == counts


@pytest.mark.parametrize(("forward", "outcome"), [("x: x.clamp(min=0)", "accepted"), ("x: x.clone()", "signed values")])
def test_a_verdict_may_begin_before_its_candidate_is_made(forward, outcome):
    lines = []
    with referee.early_judging(RELU, Policy(timing=False, seed=0), lines.append) as judge_candidate:
        assert not lines
        expect(judge_candidate(candidate(forward)), outcome)
    assert "Checking own inputs" in lines


def test_early_judging_ends_if_no_candidate_comes():
    before = set(threading.enumerate())
    with referee.early_judging(RELU, Policy(timing=False, seed=0), print):
        (judging,) = set(threading.enumerate()) - before
    judging.join(60)
    assert not judging.is_alive()


def test_kernelbenchs_rules_accept_what_ours_reject():
    verdict = judge(RELU, candidate("x: x.clone()"), rules="kernelbench")
    expect(verdict, "signed values")
    assert verdict.kernelbench.correct


def test_raising_at_another_size_is_reported_and_allowed():
    verdict = judge(RELU, candidate("x: x.view(512 * 512).relu().view(512, 512)"))
    expect(verdict, "accepted")
    assert "smaller sizes" in verdict.reason


def test_a_baseline_that_fails_is_dropped():
    uncompilable = task("x: x * 2", "torch.rand(8)", top="torch.compile = None")
    verdict = judge(uncompilable, timing=True, baselines=("eager", "compile"))
    expect(verdict, "accepted")
    assert list(verdict.baselines_ms) == ["eager"]
    assert any("compile was dropped" in warning for warning in verdict.warnings)


def test_a_live_function_with_keywords_and_zeros_for_examples():
    def scaled(x, *, by, shift):
        return {"y": x.relu() * by + shift}

    live = tasks.pickle_task(scaled, (torch.zeros(6, 5).T,), {"by": 2.0, "shift": torch.zeros(6)})
    expect(judge(live), "accepted")
    source = "import torch\nclass ModelNew(torch.nn.Module):\n def __init__(self, _): super().__init__()\n"
    lazy = referee.reference_as_candidate(live).with_(source=source + " def forward(self, x, **_): return {'y': x * 0}")
    expect(judge(live, lazy), "signed values")


def test_verdicts_from_threads_record_new_seeds_and_a_seed_repeats_one():
    wrong = candidate("x: x.relu() * 1.001")
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: judge(RELU, wrong, seed=None), range(2))
    assert first.seed != second.seed
    assert judge(RELU, wrong, seed=first.seed).reason == first.reason


def test_bad_options_and_a_missing_task(tmp_path):
    solution = candidate("x: x")
    for options in ({"baselines": ("fastest",)}, {"timeout_s": 0}, {"colour": 1}, {"dtype": "int8"}):
        with pytest.raises(UsageError):
            verify(RELU, solution, device="cpu", **options)
    assert verify(tmp_path / "none.py", solution, device="cpu").verdict == "unusable_task"


def test_profile_ranks_ops_and_names_the_bound():
    found = profile(task("a, b: (a @ b).relu()", "torch.rand(512, 512), torch.rand(512, 512)"), device="cpu")
    assert {"aten::matmul", "aten::relu"} <= {kernel.name for kernel in found.kernels}
    assert sum(kernel.share for kernel in found.kernels) == pytest.approx(1)
    assert (found.roofline.flops, found.bound) == (2 * 512**3, "arithmetic")
    with pytest.raises(UsageError, match="ZeroDivisionError"):
        profile(RELU, candidate("x: 1 / 0"), device="cpu")


def test_a_gpu_call_costs_the_greater_of_its_host_and_device_times():
    assert steady_state(alone_s=33, host_s=3, device_s=31) == 31
    assert steady_state(alone_s=33, host_s=30, device_s=5) == 30
    assert steady_state(alone_s=33, host_s=3, device_s=0) == 30  # hiding work from the events gains only the host time


def test_sol_score():
    assert [roofline.sol_score(seconds, 3.0, 1.0) for seconds in (0.5, 1.0, 3.0, 7.0)] == [1, 1, 0.5, 0.25]


def test_counters_are_averaged_by_function():
    log = """==PROF== Connected
"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"
"0","void at::<unnamed>::fill<4, float>(int, T2)","rate","%","1,000.5"
"1","void at::<unnamed>::fill<4, float>(int, T2)","rate","%","999.5"
"2","scale","rate","%","n/a"
"""
    assert nvidia_tools.parse_counters(log) == {"fill": {"rate": 1000.0}}
