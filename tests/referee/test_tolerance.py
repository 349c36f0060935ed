"""The allowances for long sums and for TF32, which is tried on the CPU by granting it a GPU's permission."""

import pytest
import torch
from referee.judged import candidate, expect, judge, task

from kernelwright import tasks
from kernelwright.core.policy import Policy
from kernelwright.referee.isolation.machine import Machine
from kernelwright.referee.reference import modes
from kernelwright.referee.reference.oracle import Oracle
from kernelwright.referee.reference.tolerance import Expectation

CONV = task("x, w: F.conv2d(x, w)", "torch.randn(4, 8, 32, 32), torch.randn(16, 8, 3, 3)")
OPERANDS = {
    "rounded": lambda tensor: (tensor.view(torch.int32) + 4096 & -8192).view(torch.float32),
    "truncated": lambda tensor: (tensor.view(torch.int32) & -8192).view(torch.float32),
    "bfloat16": lambda tensor: tensor.bfloat16().float(),
}


def passing(monkeypatch, problem, permitted, function, roundings):
    """The names of the roundings of its operands under which `function` is accepted."""
    monkeypatch.setattr(modes, "tf32_operands", lambda device: permitted)
    monkeypatch.setattr("signal.alarm", lambda seconds: 0)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        oracle = Oracle(tasks.load(problem, Policy()), Machine(Policy()), seed=1)
        oracle.trace()
        expectation = Expectation(oracle, oracle.case("own inputs", oracle.draw(0)))
        operands = expectation.case.inputs.values()
        answers = {name: {"output": function(*map(narrow, operands))} for name, narrow in roundings.items()}
        return [name for name, answer in answers.items() if expectation.fault_in(answer) is None]


@pytest.mark.parametrize(("permitted", "accepted"), [({}, []), (modes.CONVOLUTIONS, ["rounded", "truncated"])])
def test_tf32_is_allowed_only_where_permitted_and_nothing_coarser_is(monkeypatch, permitted, accepted):
    assert passing(monkeypatch, CONV, permitted, torch.conv2d, OPERANDS) == accepted


def test_at_a_threshold_any_rounding_as_fine_as_tf32_passes_and_no_coarser_one(monkeypatch):
    signs = task("x, w: F.conv2d(x, w).tanh()", "1e6 * torch.randn(8, 4, 128, 128), torch.randn(32, 4, 3, 3)")
    roundings = OPERANDS | {"rescaled": lambda tensor: OPERANDS["rounded"](tensor * 1.37) / 1.37}
    del roundings["truncated"]
    accepted = passing(monkeypatch, signs, modes.CONVOLUTIONS, lambda x, w: torch.conv2d(x, w).tanh(), roundings)
    assert accepted == ["rounded", "rescaled"]


def test_in_a_narrow_dip_ties_may_round_to_even_as_in_float16(monkeypatch):
    """Few jittered runs land in the dip, so only the same rounding explains it."""
    inputs = "(1e3 * torch.randn(8, 4, 128, 128)).round() + 0.5, torch.randn(32, 4, 3, 3)"
    dips = task("x, w: F.conv2d(x, w).square().mul(-1e4).exp()", inputs)
    roundings = {"float16": lambda tensor: tensor.half().float(), "bfloat16": OPERANDS["bfloat16"]}

    def function(x, w):
        return torch.conv2d(x, w).square().mul(-1e4).exp()

    assert passing(monkeypatch, dips, modes.CONVOLUTIONS, function, roundings) == ["float16"]


@pytest.mark.parametrize("scale", [300, 1000])
def test_among_thousands_of_narrow_dips_a_finer_rounding_passes_in_all_and_a_coarser_one_does_not(monkeypatch, scale):
    def function(x, w):
        return torch.nn.functional.gelu(torch.conv2d(x, w).clamp(max=0))

    inputs = f"{scale} * torch.randn(8, 4, 128, 128), torch.randn(32, 4, 3, 3)"
    dips = task("x, w: F.gelu(F.conv2d(x, w).clamp(max=0))", inputs)
    roundings = {"rescaled": lambda tensor: OPERANDS["rounded"](tensor * 1.37) / 1.37, "bfloat16": OPERANDS["bfloat16"]}
    assert passing(monkeypatch, dips, modes.CONVOLUTIONS, function, roundings) == ["rescaled"]


def test_a_steep_softmax_lets_its_sums_take_any_order_but_not_fewer_bits(monkeypatch):
    def term_by_term(x, w):
        sums = torch.zeros(len(x), len(w))
        for left, right in zip(x.T.contiguous(), w.T.contiguous(), strict=True):
            sums.addcmul_(left[:, None], right)
        return sums.softmax(1)

    steep = task("x, w: (x @ w.T).softmax(1)", "10 * torch.randn(512, 640), torch.randn(2048, 640)")
    changes = {
        "in order": lambda tensor: tensor,
        "reversed": lambda tensor: tensor.flip(1),
        "16 bits": lambda tensor: (tensor.view(torch.int32) + 128 & -256).view(torch.float32),
    }
    assert passing(monkeypatch, steep, {}, term_by_term, changes) == ["in order", "reversed"]


@pytest.mark.parametrize(("answer", "outcome"), [("x.sin()", "accepted"), ("x.sin() * 1.001", "own inputs")])
def test_a_reference_that_the_float64_run_cannot_deceive_does_not_widen_the_tolerance(answer, outcome):
    branching = task("x: x.sin() * 1.001 if x.numpy().itemsize == 8 else x.sin()", "torch.randn(64, 64)")
    verdict = judge(branching, candidate(f"x: {answer}"))
    expect(verdict, outcome)
    assert any("more than rounding explains" in each for each in verdict.warnings)


def test_a_reference_that_rounding_swamps_keeps_its_truth():
    cancelling = task("x: (x + 1e6) - 1e6", "torch.rand(64, 64)")
    verdict = judge(cancelling, candidate("x: x * 1"))
    expect(verdict, "accepted")
    assert not any("not float64" in each for each in verdict.warnings)


@pytest.mark.parametrize(("factor", "outcome"), [(1, "accepted"), (1.001, "own inputs")])
def test_a_transformer_that_zeroes_its_padding_does_so_in_float64_too(factor, outcome):
    encoder = "self.net = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1)"
    call = "self.net(x, src_key_padding_mask=torch.arange(16) >= torch.tensor([[16], [15]]))"
    verdict = judge(task(f"x: {call}", "torch.randn(2, 16, 16)", encoder), candidate(f"x: {call} * {factor}"))
    expect(verdict, outcome)
    assert not any("not float64" in each for each in verdict.warnings)


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [("kept / 0.5, x * 0", "accepted"), ("kept / 0.6, x * 0", "output[0]"), ("kept / 0.5, x * 1e-3", "output[1]")],
)
def test_an_output_of_rounding_errors_alone_has_no_distribution_to_match(answer, outcome):
    noisy = task("x: F.dropout(x, 0.5), x.exp().log() - x", "torch.rand(64, 64) + 0.5")
    expect(judge(noisy, candidate(f"x:\nkept = x * (torch.randn_like(x) > 0)\nreturn {answer}")), outcome)


@pytest.mark.parametrize(("spread", "outcome"), [(1, "accepted"), (1.5, "own inputs")])
def test_a_sampler_that_rounding_sends_down_another_path_is_judged_by_its_distribution(spread, outcome):
    counts = task("x: torch.poisson(x) - x", "1e5 + 1e5 * torch.rand(128, 128)")
    expect(judge(counts, candidate(f"x: {spread} * x.sqrt() * torch.randn_like(x)")), outcome)
