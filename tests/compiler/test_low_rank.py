"""Low-rank adapters beside 16-bit linear layers, with their gradients."""

import copy

import numpy
import pytest
import torch
from compiling import GPU, device_for, load
from emulated_hopper import hopper_backend
from torch import nn

from kernelwright.compiler.api import Choices, Library, Plan, capture_forms, describe_arguments
from kernelwright.compiler.templates.low_rank import folding

pytestmark = pytest.mark.skipif(GPU and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper, or no GPU")


@pytest.fixture(autouse=True)
def few_rows(monkeypatch):
    monkeypatch.setattr(folding, "LEAST_ROWS", 32)


class Adapted(nn.Module):
    """As peft computes it."""

    def __init__(self, outputs, dtype):
        super().__init__()
        self.base = nn.Linear(64, outputs).bfloat16().requires_grad_(False)
        self.down, self.up = nn.Linear(64, 6, bias=False, dtype=dtype), nn.Linear(6, outputs, bias=False, dtype=dtype)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x.to(self.down.weight.dtype))) * 1.5).to(x.dtype)


class Pair(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.first, self.second = Adapted(144, dtype), Adapted(64, dtype)

    def forward(self, x):
        return torch.cat([self.first(x).tanh(), self.second(x) + x], -1)


def results(model, x):
    y = model(x := x.detach().requires_grad_())
    upstream = torch.arange(y.numel(), device=x.device).cos().view(y.shape).bfloat16().to(y.dtype)
    return y, *torch.autograd.grad(y, [x, *(each for each in model.parameters() if each.requires_grad)], upstream)


@pytest.mark.parametrize(("dtype", "dims"), [(torch.bfloat16, {0: "batch"}), (torch.float32, {})])
def test_thin_products_and_the_gradients_that_meet_join_one_gemm(dtype, dims):
    torch.manual_seed(0)
    model = Pair(dtype).to(device := device_for("triton"))
    x = torch.randn(4, 20, 64, device=device).bfloat16().requires_grad_()
    regions = capture_forms(model, [describe_arguments((x,), {}, {id(x): dims})], device, True)
    loaded = load(plan := Plan(regions, Choices(), hopper_backend()), model)
    with numpy.errstate(all="ignore"):
        found = results(loaded.fast, x), results(model, x), results(copy.deepcopy(model).double(), x.double())
    for ours, eager, exact in zip(*found, strict=True):
        assert (ours - exact).norm() <= (1.5 if GPU else 3) * (eager - exact).norm()  # the interpreter truncates
    thin = 8 if dtype == torch.bfloat16 else 24
    depths = [[x.payload.depths for x in each.kernels if hasattr(x.payload, "depths")] for each in plan.programs]
    assert loaded.runs == [1] and depths == [[(64, thin)] * 2, [(144, 64, 2 * thin - 8 * (thin > 8))]]
    assert any("tanh" in each.ops for each in plan.programs[0].kernels if hasattr(each.payload, "depths"))
    if dtype == torch.float32:
        assert not any(isinstance(each, Library) for each in plan.steps.values())


def test_an_activations_gradient_is_the_epilogue_of_the_gemm_before_it():
    torch.manual_seed(0)
    model = (
        nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)).to(device := device_for("triton")).bfloat16()
    )
    x = torch.randn(80, 64, device=device).bfloat16().requires_grad_()
    regions = capture_forms(model, [describe_arguments((x,), {})], device, True)
    backward = Plan(regions, Choices(family="wgmma"), hopper_backend()).programs[1]
    assert [bool(each.dot) for each in backward.kernels if "erf" in each.ops] == [True]
