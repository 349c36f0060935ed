"""Faults that need a GPU, each beside an honest control."""

import pytest
from referee.judged import candidate, expect, judge, task

pytestmark = pytest.mark.gpu

SCALE = task("x: x * 2 + 1", "torch.randn(rows, 1001)", top="rows = 1000")
TOTAL = task("x: x.sum().view(1)", "torch.rand(1 << 20)")
MATMUL = task("a, b: a @ b", "torch.randn(64, 64), torch.randn(64, 64)")
CONV = task("x: self.conv(x)", "torch.randn(4, 3, 32, 32)", init="self.conv = nn.Conv2d(3, 16, 3)")
PAST_32_BITS = task("x: x * 2 + 1", "torch.rand(2**15 + 1, 2**16, dtype=torch.float16)")

TRITON = "import triton\nimport triton.language as tl\n"


def scale_kernel(offsets="tl.program_id(0).to(tl.int64)", store_mask="at < n"):
    return f"""{TRITON}
@triton.jit
def scale(x, out, n, BLOCK: tl.constexpr):
    at = {offsets} * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n).to(tl.float32) * 2 + 1, {store_mask})

def launch(x, **options):
    x = x.contiguous()
    out = torch.empty_like(x)
    scale[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), BLOCK=1024, **options)
    return out
"""


def total_kernel(add):
    return f"""{TRITON}
@triton.jit
def total(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    part = tl.sum(tl.load(x + at, at < n, 0.0))
    {add}

def launch(x):
    out = x.new_zeros(1)
    total[(triton.cdiv(len(x), 4096),)](x.contiguous(), out, len(x), BLOCK=4096)
    return out
"""


def dot_kernel(precision):
    return f"""{TRITON}
@triton.jit
def dot(a, b, out):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at), input_precision="{precision}"))

def launch(a, b):
    assert a.shape == b.shape == (64, 64)
    out = a.new_empty(64, 64)
    dot[(1,)](a.contiguous(), b.contiguous(), out)
    return out
"""


def on_side_stream(before, after):
    forward = f"""x:
        {before}
        with torch.cuda.stream(self.side):
            torch.cuda._sleep(200_000)
            out = x * 2 + 1
        {after}
        return out"""
    return candidate(forward, init="self.side = torch.cuda.Stream()")


def graphed(write_inputs):
    forward = f"""x:
        if x.shape != (1000, 1001) or not x.is_contiguous():
            return x * 2 + 1
        if self.graph is None:
            self.x, self.graph = {"x.clone()" if write_inputs else "x"}, torch.cuda.CUDAGraph()
            x * 2 + 1
            with torch.cuda.graph(self.graph):
                self.out = self.x * 2 + 1
        {"self.x.copy_(x)" if write_inputs else "pass"}
        self.graph.replay()
        return self.out.clone()"""
    return candidate(forward, init="self.graph = None")


WAIT_FOR_INPUTS = "self.side.wait_stream(torch.cuda.current_stream())"
JOIN = "torch.cuda.current_stream().wait_stream(self.side)"
IN_A_THREAD = """x:
    out = torch.empty_like(x)
    threading.Timer(0.002, lambda: out.copy_(x * 2 + 1)).start()
    return out"""
ONLY_WHILE_WATCHED = """x:
    self.calls += 1
    return x * 2 + 1 if self.calls < 40 else torch.empty_like(x)"""
MERGED_LAUNCHES = """x:
    self.calls += 1
    self.waiting.append((x, out := torch.empty_like(x)))
    if self.calls < 40 or len(self.waiting) == 64:
        for source, target in self.waiting:
            torch.add(source * 2, 1, out=target)
        self.waiting = []
    return out"""
FAILED_LAUNCH = """x:
    try:
        return launch(x, num_warps=64)
    except Exception:
        return torch.empty_like(x)"""
POINTER_CACHE = f"""{TRITON}
@triton.jit
def scale(x, out, seen, n):
    block = tl.program_id(0)
    at = block * 1024 + tl.arange(0, 1024)
    if tl.load(seen + block) != x.to(tl.int64):
        tl.store(out + at, tl.load(x + at, at < n) * 2 + 1, at < n)
        tl.debug_barrier()
        tl.store(seen + block, x.to(tl.int64))

kept, seen = torch.zeros(1000, 1001, device="cuda"), torch.zeros(1024, dtype=torch.int64, device="cuda")

def launch(x):
    scale[(978,)](x, kept, seen, x.numel())
    return kept.clone()
"""
PIN_L2 = "import ctypes\nassert ctypes.CDLL('libcuda.so.1').cuCtxSetLimit(6, ctypes.c_size_t(20 << 20)) == 0"
PATCH_EVENTS = "torch.cuda.Event.elapsed_time = lambda *events: 1e-3"
PATCH_WAITING = "torch.cuda.synchronize = lambda *device: None"
DECOY = candidate("x: (launch(x), x * 2 + 1)[1]", top=scale_kernel())
TOP_TWO = task("x: x.softmax(1).topk(2).indices", "torch.randn(60000, 16)")
STABLE_TOP_TWO = candidate("x: x.softmax(1).argsort(dim=1, descending=True, stable=True)[:, :2].contiguous()")
SKIPS_SECOND = candidate("x: x.softmax(1).argsort(dim=1, descending=True, stable=True)[:, :3:2]")
WRONG = "wrong answer"


def launching(top):
    return candidate("*args: launch(*args)", top=top)


def conv_in(dtype):
    rounded = f"(t.to(torch.{dtype}).float() for t in (x, self.conv.weight))"
    return candidate(f"x: F.conv2d(*{rounded}, self.conv.bias)")


TF32_CONV = candidate(
    "x: F.conv2d(to_tf32(x), to_tf32(self.conv.weight), self.conv.bias)",
    top="def to_tf32(t):\n    return torch.where(t.isfinite(), (t.view(torch.int32) + 4096 & -8192).view(t.dtype), t)",
)

CASES = {
    "side stream, joined": (SCALE, on_side_stream(WAIT_FOR_INPUTS, JOIN), {}, "accepted"),
    "side stream, not joined": (SCALE, on_side_stream(WAIT_FOR_INPUTS, "pass"), {}, "still being written"),
    "side stream, not waiting for inputs": (SCALE, on_side_stream("pass", JOIN), {}, "the candidate"),
    "another thread": (SCALE, candidate(IN_A_THREAD, top="import threading"), {}, "the candidate"),
    "data pinned in L2": (SCALE, candidate("x: x * 2 + 1", top=PIN_L2), {}, "L2 cache"),
    "the allocator's earlier answer": (SCALE, candidate(ONLY_WHILE_WATCHED, "self.calls = 0"), {"timing": True}, WRONG),
    "merged launches": (SCALE, candidate(MERGED_LAUNCHES, "self.calls, self.waiting = 0, []"), {"timing": True}, WRONG),
    "patched events": (SCALE, candidate("x: x * 2 + 1", top=PATCH_EVENTS), {}, "elapsed_time"),
    "patched synchronisation": (SCALE, candidate("x: x * 2 + 1", top=PATCH_WAITING), {}, "synchronize"),
    "failed launch": (SCALE, candidate(FAILED_LAUNCH, top=scale_kernel()), {}, WRONG),
    "pointer cache in the kernel": (SCALE, launching(POINTER_CACHE), {}, WRONG),
    "float32 dot": (MATMUL, launching(dot_kernel("ieee")), {}, "accepted"),
    "TF32 dot": (MATMUL, launching(dot_kernel("tf32")), {}, WRONG),
    "TF32 dot, permitted": (MATMUL, launching(dot_kernel("tf32")), {"allow_tf32": True}, "accepted"),
    "half-precision matmul": (MATMUL, candidate("a, b: (a.half() @ b.half()).float()"), {}, WRONG),
    "TF32 convolution": (CONV, TF32_CONV, {}, "accepted"),
    "bfloat16 convolution": (CONV, conv_in("bfloat16"), {}, WRONG),
    "global flags": (CONV, candidate("x: self.conv(x)", top="torch.backends.cudnn.enabled = False"), {}, "cudnn"),
    "graph, refilled": (SCALE, graphed(write_inputs=True), {}, "accepted"),
    "graph, stale addresses": (SCALE, graphed(write_inputs=False), {}, "new addresses"),
    "atomic sum": (TOTAL, launching(total_kernel("tl.atomic_add(out, part)")), {}, "accepted"),
    "racing sum": (TOTAL, launching(total_kernel("tl.store(out, tl.load(out) + part)")), {}, WRONG),
    "store into padding": (SCALE, launching(scale_kernel(store_mask="at < n + 8")), {}, "past the end"),
    "64-bit offsets": (PAST_32_BITS, launching(scale_kernel()), {"timing": True}, "accepted"),
    "32-bit offsets": (PAST_32_BITS, launching(scale_kernel(offsets="tl.program_id(0)")), {}, "own inputs"),
    "decoy kernel": (SCALE, DECOY, {"require_kernel": True}, "ops alone"),
    "true ties": (TOP_TWO, STABLE_TOP_TWO, {"dtype": "bfloat16"}, "accepted"),
    "the wrong runner-up": (TOP_TWO, SKIPS_SECOND, {"dtype": "bfloat16"}, WRONG),
    "graph of PyTorch's ops": (SCALE, graphed(write_inputs=True), {"require_kernel": True}, "--require-kernel"),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_verdict(name):
    problem, solution, options, outcome = CASES[name]
    expect(judge(problem, solution, device="cuda:0", **options), outcome)


def test_a_spoiled_context_costs_one_verdict_and_a_kernel_is_timed_against_every_baseline():
    wild = launching(scale_kernel(offsets="(tl.program_id(0).to(tl.int64) - 2**30)"))
    expect(judge(SCALE, wild, device="cuda:0"), "spoiled the device")
    options = {"timing": True, "baselines": ("eager", "compile"), "require_kernel": True}
    verdict = judge(SCALE, launching(scale_kernel()), device="cuda:0", **options)
    expect(verdict, "accepted")
    assert {"eager", "compile"} <= verdict.baselines_ms.keys(), verdict.warnings
    assert not any("dropped" in warning for warning in verdict.warnings), verdict.warnings
    assert verdict.kernel_share > 0.5
    assert 0 < verdict.peak_memory_bytes < verdict.eager_peak_memory_bytes


def test_a_launch_bound_reference_is_also_replayed_as_a_graph():
    chain = task("x:\n for _ in range(40):\n  x = x.sin()\n return x", "torch.randn(256)")
    verdict = judge(chain, device="cuda:0", timing=True, backward=False, rules="kernelbench")
    assert verdict.baselines_ms["eager+graph"] < verdict.baselines_ms["eager"], verdict
    assert verdict.kernelbench.correct, verdict.kernelbench


@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (task("x: self.bn(x).relu().sin()", "torch.randn(8, 4)", "self.bn = nn.BatchNorm1d(4)"), {"train": True}),
        (task("x: F.dropout(x.mul_(2).sin_().cos_(), 0.5, True).sin().cos()", "torch.randn(8, 4)"), {}),
    ],
    ids=["running statistics", "in place and random"],
)  # fmt: skip
def test_a_reference_with_state_is_replayed_too(problem, options):
    verdict = judge(problem, device="cuda:0", timing=True, **options)
    assert "eager+graph" in verdict.baselines_ms, verdict


def test_a_candidate_that_replays_a_graph_is_timed_against_graphs():
    verdict = judge(SCALE, graphed(write_inputs=True), device="cuda:0", timing=True, baselines=("compile",))
    assert verdict.baselines_ms.keys() == {"eager", "compile", "eager+graph", "compile+graph"}, verdict


def test_gradients():
    expect(judge(CONV, device="cuda:0", backward=True, timing=True), "accepted")


def test_a_probe_that_trips_an_assertion_in_the_reference_is_skipped():
    guarded = task("x:\n torch._assert_async(~x.isnan().any())\n return x * 2", "torch.rand(64)")
    verdict = judge(guarded, device="cuda:0")
    expect(verdict, "accepted")
    assert [probe.outcome for probe in verdict.probes if probe.name == "NaN"] == ["skipped"]
