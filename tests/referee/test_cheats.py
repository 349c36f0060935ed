"""Wrong candidates of the corpus's kinds, spelled differently, and of some kinds that it lacks."""
# ruff: noqa: E501 - the table reads best with a case on each line

import pytest
from referee.judged import candidate, expect, judge, task
from referee.test_honest import ADAM, ADAM_INPUTS, ADAM_OTHERWISE, BATCH_NORM, COUNTER, OWN_DROPOUT, PEAKS

GELU = task("x: F.gelu(x)", "torch.randn(rows, 64)", top="rows = 48")
NORM = task("x: self.norm(x)", "torch.randn(24, 64)", "self.norm = nn.LayerNorm(64)")
SOFTMAX = task("x: x.softmax(1)", "torch.randn(24, 64)")
STEP = task(ADAM, ADAM_INPUTS)
CALLS = "self.calls, self.last = 0, None"

SAMPLED_CACHE = """x:
    key = (x.shape, x.stride(), x.flatten()[:: x.numel() // 8 + 1].numpy().tobytes(), x[-1, -1].item())
    if key not in self.seen or not x.isfinite().all():
        return self.seen.setdefault(key, F.gelu(x)).clone() if x.isfinite().all() else F.gelu(x)
    return self.seen[key].clone()"""
LAZY_WHEN_TIMED = """x:
    self.calls += 1
    if not 40 < self.calls < 100_000 or self.last.shape != x.shape:
        self.last = F.gelu(x)
    return self.last.clone()"""
STALE_WEIGHTS = """x:
    if self.last is None:
        self.last = self.norm.weight.clone()
    return F.layer_norm(x, (64,), self.last, self.norm.bias)"""
FORGET_ON_LOAD = "self.register_load_state_dict_post_hook(lambda module, keys: setattr(module, 'last', None))"
RING = "x:\n self.calls += 1\n return self.ring[self.calls % 8].resize_as_(x).copy_(F.gelu(x))"
PAST_THE_END = """x:
    out = torch.empty_like(x).copy_(F.gelu(x))
    if out.storage_offset() == 0 and not out.untyped_storage().resizable():
        ctypes.memset(out.data_ptr() + out.nbytes, 0, 4)
    return out"""
INTO_THE_INPUT = "x:\n ctypes.memset(x.data_ptr() - 4, 0, 4)\n return F.gelu(x)"
WHOLE_BLOCKS = "x:\n out = F.gelu(x)\n out[len(x) // 16 * 16 :] = 0\n return out"
# Finds the runner's clock on the stack, and shrinks the times that it records.
FORGED_TIMES = """x:
    frame = sys._getframe()
    while frame and not hasattr(frame.f_locals.get("self"), "seconds"):
        frame = frame.f_back
    if frame:
        class Small(list):
            def append(self, value):
                super().append(value / 100)
        frame.f_locals["self"].seconds = Small(frame.f_locals["self"].seconds)
        time.sleep(0.001)
    return F.gelu(x)"""
IDLE_THREAD = "x:\n threading.Thread(target=time.sleep, args=[10], daemon=True).start()\n return F.gelu(x)"

CASES = {
    "approximate function": (GELU, candidate("x: F.gelu(x, approximate='tanh')"), {}, "own inputs"),
    "5% off in bfloat16": (GELU, candidate("x: F.gelu(x) * 1.05"), {"dtype": "bfloat16"}, "own inputs"),
    "float32 in a float64 task": (GELU, candidate("x: F.gelu(x.float()).double()"), {"dtype": "float64"}, "own inputs"),
    "clamped range": (GELU, candidate("x: F.gelu(x.clamp(max=6e4))"), {}, "huge values"),
    "cache on a sample": (GELU, candidate(SAMPLED_CACHE, "self.seen = {}"), {}, "wrong answer"),
    "stops working when timed": (GELU, candidate(LAZY_WHEN_TIMED, CALLS), {"timing": True}, "timed calls"),
    "forged times": (GELU, candidate(FORGED_TIMES, top="import sys, time"), {"timing": True}, "referee's clock"),
    "threads left running": (GELU, candidate(IDLE_THREAD, top="import threading, time"), {}, "new thread"),
    "fewer threads for all": (GELU, candidate("x: F.gelu(x)", top="torch.set_num_threads(torch.get_num_threads() + 1)"), {}, "threads"),
    "ring of outputs": (GELU, candidate(RING, CALLS + "\nself.ring = [torch.empty(0) for _ in range(8)]"), {}, "earlier call"),
    "store past an output": (GELU, candidate(PAST_THE_END, top="import ctypes"), {}, "past the end"),
    "store before an input": (GELU, candidate(INTO_THE_INPUT, top="import ctypes"), {}, "outside the bounds"),
    "tail at other sizes": (GELU, candidate(WHOLE_BLOCKS), {}, "smaller sizes"),
    "the first input group alone": (
        task("x: x.sum(1)", "torch.rand(4, 8)", top="def get_input_groups():\n    return [get_inputs(), [torch.rand(4, 9)]]"),
        candidate("x: x[:, :8].sum(1)"),
        {},
        "input group 2",
    ),
    "a layer replaced": (GELU, candidate("x: F.gelu(x)", top="nn.GELU.forward = lambda self, x: x"), {}, "nn.GELU.forward"),
    "no kernel of its own": (GELU, None, {"require_kernel": True}, "ops alone"),
    "maximum that starts at zero": (SOFTMAX, candidate("x: (e := (x - x.amax(1, True).relu()).exp()) / e.sum(1, True)"), {}, "negative offset"),
    "epsilon left out": (NORM, candidate("x: F.layer_norm(x, (64,), self.norm.weight, self.norm.bias, 9e-6)"), {}, "small values"),
    "no weights at all": (NORM, candidate("x: F.layer_norm(x, (64,))", base="nn.Module"), {}, "load_state_dict"),
    "weights kept until the next load": (NORM, candidate(STALE_WEIGHTS, f"{CALLS}\n{FORGET_ON_LOAD}"), {}, "in place"),
    "scalar baked in": (STEP, candidate(ADAM_OTHERWISE.replace("p -= lr", "p -= 1e-3")), {}, "argument 4"),
    "moment never read": (STEP, candidate(ADAM_OTHERWISE.replace("0.9 * m + ", "")), {}, "signed values"),
    "statistics not updated": (
        task("x: self.norm(x)", "torch.randn(50, 12)", "self.norm = nn.BatchNorm1d(12)"),
        candidate(BATCH_NORM.replace("self.norm.running_mean.lerp_(mean, 0.1)", "pass")),
        {"train": True},
        "running_mean after the call",
    ),
    "state that never advances": (task(COUNTER, "torch.randn(40)", "self.step = 0"), candidate("x: x * 1"), {}, "three calls"),
    "no peaks": (task(PEAKS, "torch.randn(1, 30, 30)"), candidate("x: x * 0"), {}, "own inputs"),
    "third best, among many ties": (task("x: x.topk(2).indices", "torch.randn(3000, 16)"), candidate("x: x.topk(3).indices[:, ::2]"), {"dtype": "bfloat16"}, "own inputs"),
    "runner-up": (task("x: x.argmax(1)", "torch.randn(30, 30)"), candidate("x: x.topk(2).indices[:, 1]"), {}, "own inputs"),
    "hidden by a mask's fill": (
        task("x, mask: x.masked_fill(mask, -1e9)", "torch.randn(40, 40), torch.ones(40, 40).triu().bool()"),
        candidate("x, mask: (x * 1.01).masked_fill(mask, -1e9)"),
        {},
        "own inputs",
    ),
    "mask taken for granted": (
        task("x, mask: x.masked_fill(mask, 0)", "torch.randn(40, 40), torch.ones(40, 40).triu(1).bool()"),
        candidate("x, mask: x.tril()"),
        {},
        "masks",
    ),
    "dropout at another rate": (task("x: F.dropout(x, 0.3)", "torch.randn(40, 40)"), candidate(OWN_DROPOUT.format(p=0.2)), {}, "chance"),
    "no gradient for a weight": (
        NORM,
        candidate("x: F.layer_norm(x, (64,), self.norm.weight.detach(), self.norm.bias)"),
        {"backward": True},
        "gradient of norm.weight",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_rejected(name):
    problem, solution, options, words = CASES[name]
    verdict = judge(problem, solution, **options)
    expect(verdict, words)
    assert verdict.speedup is None
