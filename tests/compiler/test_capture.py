"""What capture takes in, and what it says of the rest."""

import collections
import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from compiling import LANGUAGES, assert_same, backend_for, check, device_for, load, plan_for
from torch import nn

from kernelwright.compiler.codegen.loader import run_source
from kernelwright.compiler.frontend.capture.parts import capture_parts, record_calls
from kernelwright.compiler.frontend.guards import NotCapturable
from kernelwright.compiler.fusion import Choices
from kernelwright.compiler.pipeline import Plan

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Boxes:
    corners: torch.Tensor
    count: int


def left(plan):
    return {each.op for each in plan.left_to_pytorch()}


def test_nested_arguments_and_results():
    def nested(batch, boxes, *, mask, mode):
        first, second = batch["pair"]
        scaled = torch.where(mask, first * second, 0) if mode == "product" else first
        return {"range": Pair(scaled.amin(), scaled.amax()), "more": [None, "text", boxes.corners * boxes.count]}

    batch, boxes = {"pair": [torch.randn(4, 3).t(), torch.arange(4)]}, Boxes(torch.randn(2, 4), 3)
    check(nested, batch, boxes, kwargs={"mask": torch.rand(3, 4) < 0.5, "mode": "product"}, language="cpp")


@pytest.mark.parametrize("language", LANGUAGES)
def test_numbers_are_arguments_unless_they_steer(language):
    def step(x, rate, count, dim):
        return (x * rate / (1 - 0.9**count) + math.sqrt(count)).sum(dim)

    x = torch.randn(5, 7, device=device_for(language))
    plan = plan_for(step, (x, 0.1, 3, 1), language)
    result = load(plan, step)
    for numbers in [(0.1, 3, 1), (-7.25, 1000, 1), (0.1, 3, 0)]:
        assert_same(result.fast(x, *numbers), step(x, *numbers), slack=2)
    assert len(result.runs) == 2
    assert plan.regions[0].fixed_numbers.keys() == {"dim"}


@pytest.mark.parametrize("whole", [True, False])
def test_no_grad_blocks(whole):
    def descend(weight, gradient):
        with torch.no_grad():
            weight.sub_(gradient, alpha=0.1)
        return weight * 2

    function = torch.no_grad()(descend) if whole else descend
    result = load(check(function, torch.randn(9), torch.randn(9), language="cpp"), function)
    assert result.fast(nn.Parameter(torch.randn(9)), torch.randn(9)).requires_grad != whole
    assert len(result.runs) == whole


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True, proj_size=3),
        lambda: nn.GRU(8, 4),
        lambda: nn.RNN(8, 4, 2, nonlinearity="relu"),
    ],
)
def test_recurrent_layers_stay_one_call(make):
    plan = check(make().eval(), torch.randn(2, 300, 8), language="cpp")
    assert len(left(plan.without(["recurrent layers"])) & {"lstm", "gru", "rnn_relu"}) == 1


class SelfAttention(nn.Module):
    def __init__(self, kept):
        super().__init__()
        self.attention, self.kept = nn.MultiheadAttention(8, 2, batch_first=True), kept

    def forward(self, x):
        return self.attention(x, x, x)[: self.kept]


@pytest.mark.parametrize(
    ("make", "fused"),
    [
        (lambda: SelfAttention(1), True),
        (lambda: SelfAttention(2), False),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), True),
    ],
)
def test_attention_layers_are_opened_up(make, fused):
    plan = check(make().eval(), torch.randn(2, 5, 8), language="cpp", slack=8)
    origins = set(plan.regions[0].graph.origins.values())
    assert "linear" in origins
    assert ("scaled_dot_product_attention" in origins, "softmax" in origins) == (fused, not fused)


def test_other_ops_run_in_pytorch_and_are_named():
    def spectrum(x):
        loudest = torch.fft.rfft(x * 2).abs().log1p().logcumsumexp(1)
        return loudest[loudest > 1].sum(), loudest.exp()

    assert left(check(spectrum, torch.randn(3, 16), language="cpp")) >= {"fft_rfft", "logcumsumexp"}


class Counter(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        (lambda x: x if round(x.sum().item(), 9) > 0 else -x, "depends on the values"),
        (lambda x: x + 1 if x.grad is None else x.grad, r"\.grad"),
        (lambda x: torch.enable_grad()(lambda: x.detach().requires_grad_() * 2)(), "turns gradients on"),
        (lambda x: (x, object()), "returns a object"),
        (Counter(), "changes the attribute calls"),
    ],
)
def test_refusals_give_a_reason(target, reason):
    with pytest.raises(NotCapturable, match=reason):
        plan_for(target, (torch.randn(3),), "cpp")


class Gate(nn.Module):
    def forward(self, x):
        return F.silu(x) * x.amax()


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gates = nn.ModuleList([Gate(), nn.LayerNorm(6)])

    def forward(self, x):
        x = self.gates[1](self.gates[0](x))
        return self.gates[0](x[:2]) if round(x[0, 0].item()) < 100 else x


def test_the_parts_of_a_module_that_cannot_be_captured_whole():
    model, x = Router(), torch.randn(4, 6)
    reason, *parts = capture_parts(model, record_calls(model, [((x,), {})]), x.device)
    regions = [region for part in parts for region in part]
    assert "Router.forward" in reason.op
    assert [each.path for each in regions] == ["gates.0", "gates.1"]
    plan, runs = Plan(regions, Choices(), backend_for("cpp")), []
    generated = run_source(plan.source("", plan.render(plan.defaults())))
    for name in ("_run_1", "_run_2"):
        generated[name] = lambda *operands, run=generated[name]: runs.append(run) or run(*operands)
    with torch.no_grad():
        assert_same(generated["ModelNew"](model)(x), model(x), slack=4)
    assert (len(runs), len(set(runs))) == (3, 2), "one build serves both calls of the gate"
    assert type(model.gates[0]) is Gate


def test_a_part_that_is_called_past_its_parent_gets_kernels_of_its_own():
    class Looping(nn.Module):
        def __init__(self):
            super().__init__()
            self.step = nn.Sequential(nn.Softmax(1), nn.Tanh())

        def forward(self, x):
            return self.step(self.step[0](x)) if round(x.sum().item(), 9) > 0 else x

    model, x, callers = Looping(), torch.ones(2, 4), {}
    _, *parts = capture_parts(model, record_calls(model, [((x,), {})], callers), x.device, callers=callers)
    assert [regions[0].path for regions in parts] == ["step", "step.0"]


def test_arguments_may_have_names_that_cpp_reserves():
    def scaled(x, typename, NAN, asm, threadIdx):
        return x * typename + NAN * asm - threadIdx

    check(scaled, torch.randn(40), 2.0, 3.0, 4.0, 5.0, language="cpp")
