"""A speed-up is what would remain inside a model."""

from types import SimpleNamespace as Namespace

import pytest
import torch
from referee.judged import candidate, expect, judge, task

from kernelwright.referee.isolation.jobs import Reply
from kernelwright.referee.timing.sides import Side
from kernelwright.referee.worker.overhead import Compiled

US = 1e-6
BOTH = {"timing": True, "baselines": ("eager", "compile")}


def on_gpu(host, device, waits=False, overhead=None, replay=None):
    """What a worker reports for a pair of calls that take these microseconds."""
    alone = host + device if waits else max(host, host / 2 + device)
    return Reply(
        request_id=0,
        seconds=[alone * US, (alone + 2 * host) * US],
        host_seconds=[(alone if waits else host) * US] * 2,
        device_seconds=[device * US],
        ran_ahead=[not waits],
        overhead_seconds=[overhead * US] * 2 if overhead else [],
        replay_seconds=[replay * US] if replay else [],
    )


def speedups(ours, theirs):
    """In a model, and standalone."""
    process = Namespace(round_trip_s=1.0)
    side = Side("candidate", process)
    baseline = Side("baseline", process, side)
    for _ in range(7):
        side.record(ours, 1e-3)
        baseline.record(theirs, 1e-3)
    in_model = baseline.in_model().seconds / side.seconds
    assert baseline.interval_in_model() == pytest.approx((in_model, in_model))
    return in_model, baseline.seconds / side.seconds


COMPILED = on_gpu(host=90, device=30, overhead=75)
SCRIPTED = {
    "equal kernels, and guards": (on_gpu(20, 30), COMPILED, 1, 3),
    "equal kernels, and a graph's copies": (on_gpu(20, 30), on_gpu(20, 90, replay=30), 1, 3),
    "a faster kernel": (on_gpu(10, 15), COMPILED, 2, 6),
    "a slower kernel behind a quicker launch": (on_gpu(20, 60), COMPILED, 0.5, 1.5),
    "a slower kernel behind an equal launch": (on_gpu(40, 10), on_gpu(40, 5), 0.5, 1),
    "host work that guards would hide": (on_gpu(80, 30), COMPILED, 0.5, 90 / 80),
    "a wait for the device": (on_gpu(20, 30, waits=True), COMPILED, 0.6, 1.8),
    "the same short call": (on_gpu(40, 5), on_gpu(40, 5), 1, 1),
    "a candidate's claims of overhead": (on_gpu(20, 60, overhead=19, replay=1), COMPILED, 0.5, 1.5),
    "a whole model's host time": (on_gpu(100, 2000), on_gpu(6000, 2000, waits=True), 4, 4),
}


@pytest.mark.parametrize("name", SCRIPTED)
def test_on_scripted_gpu_times(name):
    ours, theirs, *expected = SCRIPTED[name]
    assert speedups(ours, theirs) == pytest.approx(expected)


def test_on_a_cpu_guards_are_taken_off_and_a_loss_stays_a_loss():
    compiled = Reply(request_id=0, seconds=[40 * US], overhead_seconds=[30 * US])
    assert speedups(Reply(request_id=0, seconds=[20 * US]), compiled) == pytest.approx((0.5, 2))
    forged = Reply(request_id=0, seconds=[20 * US], overhead_seconds=[19 * US])
    assert speedups(forged, compiled) == pytest.approx((0.5, 2))


def test_a_verdict_on_a_tiny_task_leaves_out_the_guards_of_torch_compile():
    verdict = judge(task("x: (x * 2 + 1).relu()", "torch.randn(256)"), **BOTH)
    expect(verdict, "accepted")
    inside, alone = verdict.baselines_ms, verdict.standalone_baselines_ms
    assert verdict.in_model and not verdict.lost_baselines
    assert inside["compile"] < 0.7 * alone["compile"]
    assert inside["eager"] == pytest.approx(alone["eager"])
    assert verdict.speedup == pytest.approx(min(inside.values()) / verdict.time_ms)
    assert verdict.standalone_speedup == pytest.approx(min(alone.values()) / verdict.time_ms)


def test_after_an_idle_gap_all_host_time_counts():
    verdict = judge(task("x: x * 2", "torch.randn(256)"), timing=True, idle_gap_ms=0.1)
    assert not verdict.in_model and verdict.speedup == verdict.standalone_speedup


def test_what_runs_beside_a_graph_break_is_no_overhead(monkeypatch):
    from torch._dynamo.utils import counters
    from torch._inductor.output_code import CompiledFxGraph

    monkeypatch.setattr(CompiledFxGraph, "__call__", lambda graph, inputs: graph.current_callable(inputs))
    graph = Namespace(current_callable=lambda inputs: inputs)
    compiled = Compiled(lambda x: CompiledFxGraph.__call__(graph, x))
    for breaks in ({}, {"a call of print": 1}):
        monkeypatch.setitem(counters, "graph_break", breaks)
        assert compiled(x := torch.ones(1)) is x
        assert (compiled.overhead_s > 0) == (not breaks)


GATE = task(
    "x:\n gate, up = x.float().chunk(2, -1)\n return (F.silu(gate) * up).to(x.dtype)",
    "torch.randn(24656, 1536, dtype=torch.bfloat16)",
)
GATE_KERNEL = """
import time
import triton
import triton.language as tl

@triton.jit
def gate(x, out, n, HALF: tl.constexpr):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    source = x + at // HALF * 2 * HALF + at % HALF
    a, b = tl.load(source, at < n).to(tl.float32), tl.load(source + HALF, at < n).to(tl.float32)
    tl.store(out + at, a / (1 + tl.exp(-a)) * b, at < n)

def launch(x):
    assert x.is_contiguous()
    out = x.new_empty(x.shape[0], x.shape[1] // 2)
    gate[((out.numel() + 1023) // 1024,)](x, out, out.numel(), out.shape[1])
    return out

def spin(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass
"""
ON_A_GPU = {
    "an equal kernel": ("x: launch(x)", 0.8, 1.15),
    "twice the work": ("x: (launch(x), launch(x))[1]", 0.3, 0.7),
    "host work": ("x: (launch(x), spin(1e-4))[0]", 0.1, 0.65),
    "a wait for the device": ("x: (launch(x), torch.cuda.synchronize())[0]", 0.2, 0.8),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_A_GPU)
def test_on_a_gpu(name):
    forward, least, most = ON_A_GPU[name]
    verdict = judge(GATE, candidate(forward, top=GATE_KERNEL), device="cuda:0", **BOTH)
    expect(verdict, "accepted")
    assert not verdict.lost_baselines
    assert least < verdict.speedup < most, verdict
