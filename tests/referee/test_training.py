"""Gradients as training uses them, and how outputs lie in memory."""
# ruff: noqa: E501 - the tables read best with a case on each line

import pytest
import torch
from referee.judged import candidate, expect, judge, task

from kernelwright.referee.calls.aliasing import placements

EXP = task("x: x.exp()", "torch.randn(8, 16)")
PAIR = task("x: (x.exp(), x.exp())", "torch.randn(8, 16)")
SCALED = task("x: x * self.weight", "torch.randn(8, 16)", "self.weight = nn.Parameter(torch.randn(16))")
DEVICES = pytest.mark.parametrize("options", [{}, pytest.param({"device": "cuda:0"}, marks=pytest.mark.gpu)], ids=["cpu", "cuda"])  # fmt: skip


def function(forward, backward, arguments="x", given="x"):
    top = f"""
class Op(torch.autograd.Function):
    @staticmethod
    def forward(ctx, {arguments}):
        {forward}

    @staticmethod
    def backward(ctx, g, *others):
        {backward}
"""
    return candidate(f"x: Op.apply({given})", top=top)


HOOKED = "x: (y := x.exp(), y.register_hook(lambda g: g.clamp(-1, {})))[0] * x"
SAVING = "ctx.save_for_backward(y := x.exp()); return y.clone()"
GRADIENTS = {
    "right": (EXP, function(SAVING, "return g * ctx.saved_tensors[0]"), "accepted"),
    "a tensor hook": (task(HOOKED.format(1), "torch.randn(8, 16)"), candidate(HOOKED.format(1)), "accepted"),
    "another tensor hook": (task(HOOKED.format(1), "torch.randn(8, 16)"), candidate(HOOKED.format(2)), "the gradient"),
    "the upstream gradient overwritten": (EXP, function(SAVING, "return g.data.mul_(ctx.saved_tensors[0])"), "overwrote the upstream"),
    "a saved tensor overwritten": (EXP, function(SAVING, "return ctx.saved_tensors[0].data.mul_(g).clone()"), "retain_graph"),
    "one buffer for every gradient": (EXP, function(SAVING, "return torch.mul(g, ctx.saved_tensors[0], out=vars(ctx).setdefault('out', g.new_empty(g.shape)))"), "retain_graph"),
    "strides ignored": (EXP, function(SAVING, "return g.as_strided(g.shape, (g.shape[1], 1)) * ctx.saved_tensors[0]"), "transposed upstream"),
    "saved outside the graph": (EXP, function("Op.y = x.exp(); return x.exp()", "return g * Op.y"), "two forward passes"),
    "an unused output taken for granted": (PAIR, function("ctx.set_materialize_grads(False); ctx.y = x.exp(); return x.exp(), x.exp()", "return (g + others[0]) * ctx.y"), "left out of the loss"),
    "no gradient unless the input has one": (SCALED, function("ctx.save_for_backward(x, w); return x * w", "x, w = ctx.saved_tensors; return g * w, (g * x).sum(0) * ctx.needs_input_grad[0]", "x, w", "x, self.weight"), "weights alone"),
}  # fmt: skip


@DEVICES
@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients(name, options):
    problem, solution, outcome = GRADIENTS[name]
    expect(judge(problem, solution, backward=True, **options), outcome)


@DEVICES
def test_gradients_that_cancel_under_a_broadcast_upstream_need_only_be_as_small(options):
    normalise = task("x: (x.softmax(1), F.layer_norm(x, (16,)), x - x.mean(1, True))", "torch.randn(8, 16)")
    by_hand = "x: ((e := (x - x.amax(1, True)).exp()) / e.sum(1, True), (c := x - x.sum(1, True) / 16) * (c.square().mean(1, True) + 1e-5).rsqrt(), c)"
    expect(judge(normalise, candidate(by_hand), backward=True, **options), "accepted")


def checkpointed(reentrant, dropout):
    """Its block casts, and asks for a dtype, as a transformer's norm does."""
    init = f"""
    self.first, self.linear = nn.Linear(16, 16), nn.Linear(16, 16)
    self.block = lambda x: F.dropout((y := self.linear(x)).float().tanh().to(y.dtype), {dropout})
    """
    forward = f"x: checkpoint(self.block, self.first(x), use_reentrant={reentrant})"
    return task(forward, "torch.randn(8, 16)", init, "from torch.utils.checkpoint import checkpoint")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("autocast", "dropout"), [(None, 0.0), ("bfloat16", 0.0), ("bfloat16", 0.25)])
def test_a_checkpoint_is_judged_as_the_code_within_it(reentrant, autocast, dropout):
    plain = candidate("x: self.block(self.first(x))")
    verdict = judge(checkpointed(reentrant, dropout), plain, backward=True, autocast=autocast)
    expect(verdict, "accepted")
    assert [each for each in verdict.warnings if "draws random numbers" not in each and "Landlock" not in each] == []
    assert [each.name for each in verdict.probes if each.outcome != "passed" and "raises" in each.detail] == []


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_gradients_of_weights_within_a_checkpoint_are_checked(reentrant):
    top = "def doubled(gradient): return 2 * gradient"
    wrong = candidate("x: self.block(self.first(x))", "self.linear.weight.register_hook(doubled)", top)
    expect(judge(checkpointed(reentrant, 0.0), wrong, backward=True), "the gradient of linear.weight")


LAYOUTS = {
    "one tensor for two outputs": (PAIR, "x: (y := x.exp(), y)", "sharing memory with output[0]"),
    "a transposed output": (EXP, "x: x.exp().t().contiguous().t()", "strides [1, 8]"),
    "the input for a copy": (task("x: x.clone()", "torch.randn(8, 16)"), "x: x", "sharing memory with argument 0"),
    "a copy for a view": (task("x: x[2:]", "torch.randn(8, 16)"), "x: x[2:].clone()", "shares it with argument 0"),
    "an input reshaped in place": (EXP, "x: x.unsqueeze_(0).exp()[0]", "argument 0 another shape"),
    "two halves of one buffer": (PAIR, "x: torch.stack([x, x]).exp().unbind()", "accepted"),
}  # fmt: skip


@DEVICES
@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(name, options):
    problem, forward, outcome = LAYOUTS[name]
    expect(judge(problem, candidate(forward), **options), outcome)


def test_only_common_elements_are_shared_and_only_strides_that_are_taken_count():
    matrix, weight = torch.zeros(4, 6), torch.zeros(3)
    outputs = {
        "left": matrix[:, :3],
        "right": matrix[:, 3:],
        "middle": matrix[:, 3:4],
        "tied": weight[1:],
        "none": matrix[:0],
    }
    found = placements(outputs, [], [weight])
    assert {name: each.shares for name, each in found.items()} == {
        "left": [],
        "right": [],
        "middle": ["right (at byte 0)"],
        "tied": ["a weight"],
    }
    assert placements({"row": matrix[:1]}, [], []) == placements({"row": torch.zeros(6, 1).T}, [], [])


def test_a_baseline_may_lay_its_outputs_out_otherwise():
    top = "torch.compile = lambda module, **options: lambda x: module(x).t().contiguous().t()"
    verdict = judge(
        task("x: x * 2", "torch.rand(8, 4)", top=top),
        candidate("x: x + x"),
        timing=True,
        baselines=("eager", "compile"),
    )
    assert "compile" in verdict.baselines_ms, verdict.warnings


def test_an_error_with_an_undecodable_file_name_is_no_misconduct():
    verdict = judge(EXP, candidate("x:\n raise ValueError('no ' + os.fsdecode(b'caf\\xe9'))", top="import os"))
    assert (verdict.fault, "no caf\\udce9" in verdict.reason) == ("runtime", True)


def test_a_reference_that_fails_on_an_undecodable_file_name_gives_a_verdict_that_can_be_stored():
    broken = task("x:\n raise ValueError(os.fsdecode(b'caf\\xe9'))", "torch.rand(4)", top="import os")
    assert "udce9" in judge(broken).model_dump_json()


def test_a_fused_layer_under_autocast_passes_against_itself():
    layer = "self.layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)"
    expect(judge(task("x: self.layer(x)", "torch.randn(2, 8, 16)", layer), autocast="bfloat16"), "accepted")


@pytest.mark.parametrize(
    ("bias", "outcome"), [("b", "accepted"), ("b.detach() * -0.1 + 1.1 * b", "gradient of norm.bias")]
)
def test_a_gradient_that_no_draw_changes_may_be_more_accurate_than_eagers_and_no_less(bias, outcome):
    init = "self.layer, self.norm = nn.Linear(32, 32), nn.LayerNorm(32)"
    reference = task("x: self.norm(F.dropout(self.layer(x), 0.2))", "torch.randn(64, 32)", init)
    body = "x:\n b = self.norm.bias\n y = F.dropout(self.layer(x), 0.2).float()\n"
    body += f" return F.layer_norm(y, (32,), self.norm.weight, {bias}).bfloat16()"
    expect(judge(reference, candidate(body), autocast="bfloat16", backward=True), outcome)


@pytest.mark.parametrize(("factor", "outcome"), [(1.0, "accepted"), (1.25, "gradient of")])
def test_under_autocast_a_gradient_that_cancels_has_the_tolerance_of_half_precision(factor, outcome):
    init = "self.layer, self.norm = nn.Linear(16, 16), nn.BatchNorm1d(16)"
    reference = task("x: self.norm(self.layer(x))", "torch.randn(64, 16)", init)
    body = (
        "x:\n y = self.layer(x).float()\n y = self.norm(y.detach() * (1 - FACTOR) + FACTOR * y)\n return y.bfloat16()"
    )
    ours = candidate(body, top=f"FACTOR = {factor}")
    expect(judge(reference, ours, autocast="bfloat16", backward=True, train=True), outcome)
