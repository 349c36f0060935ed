"""An allowance excuses a rounding, never a wrong value. Each case has a right answer and a wrong one."""
# ruff: noqa: E501 - the tables read best with a case on each line

import math

import pytest
import torch
import torch.nn.functional as F
from referee.judged import candidate, expect, judge, task

from kernelwright import tasks
from kernelwright.core.policy import Policy
from kernelwright.referee.correctness.probes import Probes
from kernelwright.referee.isolation.machine import Machine
from kernelwright.referee.reference.oracle import Oracle
from kernelwright.referee.reference.tolerance import Expectation

NORMAL = "torch.randn(32, 64)"


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def expecting(request, monkeypatch):
    """Gives the expectation for one probe of a task, with no process for the candidate."""
    monkeypatch.setattr("signal.alarm", lambda seconds: 0)

    def make(problem, probe=None, **options):
        policy = Policy(device=request.param, **options)
        oracle = Oracle(tasks.load(problem, policy), Machine(policy), seed=1)
        oracle.trace()
        own = Expectation(oracle, oracle.case("own inputs", oracle.draw(0)))
        own.check_truth()
        if probe is None:
            return own
        probes = Probes(oracle)
        variation = next(each for each in probes.variations() if each.name == probe)
        return Expectation(oracle, probes.varied(variation, oracle.meta_inputs.floating()), own.allowances())

    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        yield make


def fault(expectation, function):
    answer = function(*expectation.case.inputs.values())
    return expectation.fault_in({"output": answer.to(expectation.tensors["output"].dtype).contiguous()})


def stable_softmax(x):
    return x.double().clamp(max=1e30).softmax(1)


def in_halves(x, w):
    return x[:, ::2] @ w[::2] + x[:, 1::2] @ w[1::2]


def last_maximum(x):
    return x.shape[1] - 1 - x.flip(1).argmax(1)


def at_ties(value):
    return lambda x: torch.where((x == x.amax(1, True)).sum(1) > 1, value(x), x.argmax(1))


def attention(q, k, v):
    hidden = torch.ones(24, 24, device=q.device).triu(1).bool()
    return ((q @ k.mT / 4).masked_fill(hidden, -math.inf)).softmax(-1) @ v


def padded_attention(q, k, v, mask):
    return (q @ k.mT / 4 + mask[:, None, None].float().log()).softmax(-1) @ v


def with_errors(x, epsilons):
    """Of up to that many epsilons of each element's magnitude plus the mean magnitude."""
    signs = torch.arange(x.numel(), device=x.device).view(x.shape).sin()
    return x + signs * epsilons * torch.finfo(torch.float32).eps * (x.abs() + x.abs().mean())


FP8_PRODUCT = task(
    "x, w: (x.float() @ w.float()).to(torch.float8_e4m3fn)",
    "*(torch.randn(512, 512).to(torch.float8_e5m2) for _ in 'xw')",
)
PADDED = "torch.arange(24) >= torch.tensor([[20], [3], [9], [22]])"
TIED = "torch.randint(4, (32, 400)).float()"
ATTENTION = task(
    "q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True)", "*(torch.randn(8, 4, 24, 16) for _ in 'qkv')"
)
CASES = {
    "a lone overflow": (task("x: x.exp()", NORMAL), "a large last element", {}, lambda x: x.double().exp(), lambda x: x.exp().nan_to_num(posinf=0)),
    "the sign of an overflow": (task("x: x.exp()", NORMAL), "large values", {}, lambda x: (x / 2).exp().square(), lambda x: x.exp().nan_to_num(posinf=-math.inf)),
    "an overflow on the way": (task("x: (x * 1e37 - x.flip(1) * 1e37) / 1e37", "torch.rand(32, 64)"), "a positive offset", {}, lambda x: x - x.flip(1), None),
    "NaN for an infinity": (task("x: x * 2", NORMAL), "+inf", {}, lambda x: x + x, lambda x: x * 3 - x),
    "anything where an infinity makes NaN": (task("x: x.softmax(1)", NORMAL), "+inf", {}, stable_softmax, lambda x: x.softmax(1).nan_to_num(0.25)),
    "the limit at an infinity": (task("x: F.silu(x)", NORMAL), "-inf", {}, lambda x: F.silu(x).nan_to_num(0.0), lambda x: F.silu(x).nan_to_num(1.0)),
    "a NaN among many terms": (task("x: x.mean(1)", "torch.rand(4, 100000)"), "NaN", {"dtype": "bfloat16"}, lambda x: x.double().mean(1), lambda x: x.nanmean(1)),
    "a NaN all over attention": (ATTENTION, "NaN", {}, attention, lambda q, k, v: q * math.nan),
    "a NaN in a row that is multiplied by zero": (task("x, mask: (x * mask[..., None]).sum(1)", f"torch.randn(4, 24, 16), {PADDED}"), "NaN", {}, lambda x, mask: (mask[:, None].float() @ x)[:, 0], lambda x, mask: x.where(mask[..., None], 0).sum(1)),
    "a NaN in a row that a matmul gives no weight": (task("x, mask: mask[:, None].float() @ x", f"torch.randn(4, 24, 16), {PADDED}"), "NaN", {}, lambda x, mask: (x * mask[..., None]).sum(1, True), lambda x, mask: x.where(mask[..., None], 0).sum(1, True)),
    "a NaN in a key that no query sees": (task("q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask[:, None, None])", f"*(torch.randn(4, 4, 24, 16) for _ in 'qkv'), {PADDED}"), "NaN", {}, padded_attention, lambda q, k, v, mask: padded_attention(q, *(x.where(mask[:, None, :, None], 0) for x in (k, v)), mask)),
    "an infinity in attention": (ATTENTION, "+inf", {}, attention, lambda q, k, v: q * math.nan),
    "small results flushed to zero": (task("x, y: F.silu(x) * y * y", f"{NORMAL}, {NORMAL}"), "small values", {}, lambda x, y: x * y * y * (1 + (x / 2).tanh()) / 2, lambda x, y: x * 0),
    "small results in bfloat16": (task("x: x * 3", NORMAL), "small values", {"dtype": "bfloat16"}, lambda x: x + x + x, lambda x: x * 3.4),
    "an absolute error": (task("x: x.tanh().tanh() * x.tanh()", NORMAL), "small values", {}, lambda x: (2 * (2 * (t := 2 * (2 * x).sigmoid() - 1)).sigmoid() - 1) * t, lambda x: x * 0),
    "an offset with no sum": (task("x: x * 3", NORMAL), "a positive offset", {}, lambda x: x + x + x, lambda x: x * 3.001),
    "a lone fill value": (task("x: x.flatten().index_fill(0, torch.tensor([0], device=x.device), -1e30)", NORMAL), None, {}, None, lambda x: torch.cat([x.new_full([1], -1e30), x.flatten()[1:] * 1.01])),
    "a third value at a threshold": (task("x: torch.where(x > 0.875, 3 * x, x)", "torch.rand(64, 64)"), None, {"dtype": "bfloat16"}, lambda x: torch.where(x >= 0.875, 3 * x, x), lambda x: (x > 0.875) * 3 * x + (x < 0.875) * x),
    "far from thresholds, beside many at them": (task("x, y: torch.where(x * y > 0.3, x, -3 * y)", "torch.rand(64, 256), 0.5 + torch.rand(64, 256) / 9"), None, {"dtype": "bfloat16"}, lambda x, y: torch.where(x > 0.3 / y, x, -3 * y), lambda x, y: torch.where(x * y > 0.3, x * (x < x.max()), -3 * y)),
    "a sign of zero, by another order of the sum": (task("x, w: (x @ w).sign()", "torch.randn(64, 64), torch.randn(64, 64)"), None, {"dtype": "bfloat16"}, lambda x, w: in_halves(x, w).sign(), lambda x, w: in_halves(x, w).sign() * (x @ w).abs().gt(1)),
    "close keys in another order": (task("x, w: (x @ w).argsort(1)", "torch.randn(16, 64), torch.randn(64, 256)"), None, {"dtype": "bfloat16"}, lambda x, w: in_halves(x, w).argsort(1), lambda x, w: (x @ w).round().argsort(1)),
    "keys that the last op's rounding has ordered": (task("x: x.softmax(1).topk(8).indices", "torch.randn(4096, 128)"), "small values", {}, lambda x: with_errors(x.softmax(1), 1).topk(8).indices, lambda x: with_errors(x.softmax(1), 100).topk(8).indices),
    "whole keys, which are exact": (task("x: (x * 2).argsort(dim=1, stable=True)", TIED), None, {}, lambda x: x.argsort(dim=1, stable=True), lambda x: 399 - x.flip(1).argsort(dim=1, stable=True)),
    "a sum at a tie of fp8": (FP8_PRODUCT, None, {}, lambda x, w: with_errors(x.double() @ w.double(), 4), lambda x, w: with_errors(x.double() @ w.double(), 200)),
    "a sum that passes through bfloat16 to fp8": (FP8_PRODUCT, None, {}, None, lambda x, w: (x.float() @ w.float()).bfloat16()),
    "small fp8 results flushed to zero": (task("x: (x * x * 30).clamp(max=448).to(torch.float8_e4m3fn)", NORMAL), None, {"dtype": "bfloat16"}, None, lambda x: F.threshold((x * x * 30).clamp(max=448), 2**-6, 0)),
    "a third integer at a threshold": (task("x: torch.where(x > 0.875, 7, 3)", "torch.rand(64, 64)"), None, {"dtype": "bfloat16"}, lambda x: torch.where(x >= 0.875, 7, 3), lambda x: 5 + 2 * (x - 0.875).sign()),
    "any index at a tie": (task("x: x.argmax(1)", TIED), None, {}, last_maximum, at_ties(lambda x: x.argmin(1))),
    "an index out of range at a tie": (task("x: x.argmax(1) + 1", TIED), None, {}, lambda x: last_maximum(x) + 1, at_ties(lambda x: -1)),
    "one index twice": (task("x: x.topk(2).indices", TIED), None, {}, lambda x: x.argsort(dim=1, descending=True, stable=True)[:, :2], lambda x: x.argmax(1, True).expand(-1, 2)),
    "NaNs in any order": (task("x: x.argsort(1)", "torch.randn(2, 64)"), "NaN", {}, lambda x: 63 - x.flip(1).argsort(dim=1, stable=True), lambda x: x.nan_to_num(0.0).argsort(1)),
    "a narrow peak": (task("x, y: (-(x * y - 1e8).square()).exp()", "(x := 1e4 + torch.rand(64)), 1e8 / x"), None, {}, lambda x, y: (-(x.double() * y - 1e8 + 0.7).square()).exp(), None),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_a_rounding_is_excused_and_a_wrong_value_is_not(expecting, name):
    problem, probe, options, right, wrong = CASES[name]
    expectation = expecting(problem, probe, **options)
    assert right is None or fault(expectation, right) is None
    assert wrong is None or fault(expectation, wrong)


def test_where_only_the_float64_run_spreads_a_nan_the_reference_stands_in_for_it(expecting):
    """A GPU's attention skips masked blocks, except in float64."""
    top = """
    @torch.library.custom_op("allowances::product", mutates_args=())
    def product(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return x @ w + (x.sum() * 0 if x.dtype == torch.float64 else 0)
    """
    problem = task("x, w: product(x, w)", "torch.randn(64, 64), torch.randn(64, 64)", top=top)
    expectation = expecting(problem, "NaN", dtype="bfloat16")
    x, w = expectation.case.inputs.values()
    scatter = (x.float().square() @ w.float().square()).sqrt() * 2**-8
    assert fault(expectation, lambda x, w: x.float() @ w.float() + 100 * scatter)
    assert fault(expectation, lambda x, w: (x.float() @ w.float()).index_put_(*one_error(x @ w, 4.5 * scatter))) is None


def one_error(product, sizes):
    """In the element that is nearest to zero."""
    at = torch.unravel_index(product.float().abs().nan_to_num(math.inf).argmin(), product.shape)
    return at, sizes[at], True


def test_a_peak_that_no_moved_run_hits_is_found_and_is_no_higher_than_it_is(expecting):
    inputs = "(x := 2e9 * (1 + torch.rand(64))), torch.cat([x[:8] + 512, x[8:] * torch.randn(56)])"
    expectation = expecting(task("x, y: F.gelu((x - y).clamp(max=0))", inputs))
    peak = torch.arange(64, device=expectation.tensors["output"].device) == 3
    assert fault(expectation, lambda x, y: peak * -0.16) is None
    assert fault(expectation, lambda x, y: peak * -0.2)


SAME_FUNCTION = {
    "finfo": "x.softmax(1).clamp(min=torch.finfo(x.dtype).eps).log()",
    "finfo of the default dtype": "(x * 1e-7).abs().add(torch.finfo().eps).add(torch.finfo(torch.get_default_dtype()).eps)",
    "finfo of a promoted dtype": "x.masked_fill(x > 0, torch.finfo(torch.result_type(x, x)).min)",
    "a branch on the dtype": "x + (0.01 if x.dtype == torch.float32 else 0.0) + x.element_size()",
    "two dtypes at one place": "sum(x * torch.finfo(each.dtype).eps for each in (x, x.half(), x.double()))",
    "rms_norm": "F.rms_norm(x * 1e-4, (64,)) + torch.rms_norm(x * 1e-4, (64,))",
    "nan_to_num": "(x / 0).nan_to_num().clamp(-1e38 * 3.4, 1e38).double() + torch.nan_to_num(x / 0, 0.0, None).double()",
    "pinv": "torch.linalg.pinv(torch.diag(torch.cat([x[0, :3].abs() + 1, x[0, 3:4] * 1e-9])))",
    "matrix_rank": "x * torch.linalg.matrix_rank(torch.diag(torch.cat([x[0, :3].abs() + 1, x[0, 3:4] * 1e-9])))",
    "a view as its own dtype": "x.view(x.dtype).to(x.dtype) / 3",
}  # fmt: skip


@pytest.mark.parametrize("name", SAME_FUNCTION)
def test_the_float64_run_is_the_same_function(expecting, name):
    expectation = expecting(task(f"x: {SAME_FUNCTION[name]}", f"3 * {NORMAL}"))
    truth = expectation.oracle.truth(expectation.case)["output"]
    assert truth.dtype == torch.float64
    torch.testing.assert_close(
        truth, expectation.tensors["output"].double(), rtol=1e-4, atol=1e-6 * float(truth.abs().mean())
    )


@pytest.mark.parametrize("terms", [700, 4096])
def test_a_sum_that_stalls_admits_a_more_accurate_answer_and_no_less_accurate_one(expecting, terms):
    serial = "x: x.new_zeros(16).index_add(0, torch.arange(x.numel(), device=x.device) % 16, x.flatten())"
    expectation = expecting(task(serial, f"torch.rand({terms}, 16)"), dtype="bfloat16")
    assert fault(expectation, lambda x: x.double().sum(0)) is None
    assert fault(expectation, lambda x: (x.double().sum(0) + expectation.tensors["output"]) / 2) is None
    assert fault(expectation, lambda x: x.double().sum(0) * 2.1)
    assert fault(expectation, lambda x: x[0] * 0)


@pytest.mark.parametrize("probe", [None, "a positive offset", "zeros"])
def test_a_float64_task_with_long_serial_sums_admits_a_more_accurate_answer(expecting, probe):
    def normalised(x, dtype=torch.float64):
        centred = x - x[:1, :, :1, :1]
        centred = centred - centred.mean((0, 2, 3), keepdim=True)
        return (centred * (centred.square().mean((0, 2, 3), keepdim=True) + 1e-5).rsqrt()).to(dtype)

    problem = task("x: F.batch_norm(x, None, None, training=True)", "3 + torch.rand(64, 2, 48, 48)")
    expectation = expecting(problem, probe, dtype="float64")
    assert fault(expectation, normalised) is None
    assert fault(expectation, lambda x: normalised(x) * (1 + (1e-4 if probe == "a positive offset" else 1e-10)))
    assert probe or fault(expectation, lambda x: normalised(x, torch.float32))


def test_a_task_that_sorts_is_probed_with_nan():
    sorting = task("x: x.softmax(-1).sort(descending=True).values.cumsum(-1)", "torch.randn(8, 200)")
    expect(judge(sorting, candidate("x: Model.forward(self, x).nan_to_num(0.0)")), "'NaN'")


def test_a_probe_that_cannot_run_is_listed_as_skipped():
    quantise = task("x, scale: (x.clamp(-9, 9) * scale.sqrt()).to(torch.int8)", "torch.randn(8, 20), torch.rand(20)")
    outcomes = {probe.name: probe.outcome for probe in judge(quantise, dtype="float16").probes}
    assert (outcomes["NaN"], outcomes["huge values"]) == ("skipped", "skipped")
    assert (outcomes["+inf"], outcomes["+inf in argument 1"]) == ("passed", "skipped")


@pytest.mark.parametrize(("factor", "outcome"), [(1, "accepted"), (1.001, "output[1] is wrong")])
def test_an_output_that_no_draw_reaches_is_exact_whatever_generator_the_candidate_has(factor, outcome):
    noisy = task("x: (F.dropout(x, 0.5), x.exp())", "torch.rand(16, 16)")
    expect(judge(noisy, candidate(f"x: (x * (torch.randn_like(x) > 0) * 2, x.exp() * {factor})")), outcome)


STABLE = {"x.exp().sum(1).log()": "x.logsumexp(1)", "x.sigmoid().log()": "F.logsigmoid(x)"}


@pytest.mark.parametrize("naive", STABLE)
def test_a_stable_formula_passes_where_float64_overflows_too(naive):
    naive_task = task(f"x: {naive}", "torch.randn(16, 64)")
    expect(verdict := judge(naive_task, candidate(f"x: {STABLE[naive]}")), "accepted")
    assert {each.name: each.outcome for each in verdict.probes}["huge values"] == "skipped"
    expect(judge(naive_task, candidate(f"x: {STABLE[naive].replace('x', 'x.clamp(-50, 50)', 1)}")), "wrong")
