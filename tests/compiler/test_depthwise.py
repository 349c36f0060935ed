"""Depthwise convolutions across their channels, and zeros that are padded round a convolution's input."""

import random

import pytest
import torch
import torch.nn.functional as F
from compiling import LANGUAGES, assert_same, load, plan_for
from emulated_hopper import prepared, product_of
from products import Net, assert_right, each_method
from torch import nn

from kernelwright.compiler.codegen.cpp.backend import CppBackend
from kernelwright.compiler.codegen.cuda.backend import CudaBackend
from kernelwright.compiler.codegen.loader import run_source
from kernelwright.compiler.frontend.arguments import describe_arguments
from kernelwright.compiler.frontend.capture.inference import capture
from kernelwright.compiler.fusion import Choices
from kernelwright.compiler.pipeline import Plan
from kernelwright.compiler.templates.depthwise.payloads import Nhwc


@pytest.mark.parametrize("seed", range(6))
def test_lanes_run_across_channels_in_any_geometry(seed):
    draw, lanes = random.Random(seed), (16, 8, 4)[seed % 3]
    torch.manual_seed(seed)
    rank, channels = 1 + (seed > 0), draw.choice([16, 21, 70, 300])
    size, stride, padding, dilation = (
        [draw.randint(*ends) for _ in range(rank)] for ends in [(1, 4), (1, 3), (0, 3), (1, 2)]
    )
    layer = (nn.Conv1d, nn.Conv2d)[rank - 1](channels, channels, size, stride, padding, dilation, channels)
    model = Net(lambda x, layer: F.silu(layer(x.movedim(-1, 1) if seed % 2 else x)), layer)
    x = torch.randn(2, channels, *(draw.randint(7, 25) for _ in range(rank)))
    x.view(-1)[draw.randrange(x.numel())] = torch.nan
    args = (x.movedim(1, -1).contiguous() if seed % 2 else x,)
    plan = plan_for(model, args, "cpp", choices=Choices(family="nhwc"), backend=CppBackend(lanes))
    ((key, kernel),) = [pair for pair in plan.kernels.items() if pair[1].dot]
    assert isinstance(kernel.payload, Nhwc) and len(plan.kernels) == 2 - seed % 2
    assert_right(plan, model, args, plan.defaults() | {key: draw.choice(plan.backend.seeds(kernel))})


@pytest.mark.parametrize("seed", range(6))
def test_so_do_the_threads_of_a_gpu(seed):
    draw, dtype = random.Random(seed), (torch.float32, torch.bfloat16, torch.float16)[seed % 3]
    torch.manual_seed(seed)
    rank, channels = 1 + (seed > 0), (16, 24, 70, 21, 40, 96)[seed]
    size, stride, padding, dilation = (
        [draw.randint(*ends) for _ in range(rank)] for ends in [(1, 5), (1, 3), (0, 3), (1, 2)]
    )
    layer = (nn.Conv1d, nn.Conv2d)[rank - 1](channels, channels, size, stride, padding, dilation, channels)
    model = Net(lambda x, layer: F.silu(layer(x.movedim(-1, 1) if seed % 2 else x)), layer).to(dtype)
    x = torch.randn(2, channels, *(draw.randint(9, 25) for _ in range(rank))).to(dtype)
    x.view(-1)[draw.randrange(x.numel())] = torch.nan
    plan, model, args = prepared("nhwc", model, x.movedim(1, -1).contiguous() if seed % 2 else x)
    key, kernel = product_of(plan)
    first = plan.backend.seeds(kernel)[0]
    assert_right(plan, model, args, plan.defaults() | {key: draw.choice([*plan.backend.neighbours(kernel, first)])})
    functions = plan.render(plan.defaults())[key].rendered.functions
    assert run_source(CudaBackend.cuda_section(plan.backend, functions))["_cuda"].compile().startswith(b"\x7fELF")


def test_on_a_gpu_it_may_add_its_input_and_read_channels_at_any_address():
    model = Net(lambda x, layer: layer(x) + x, nn.Conv2d(16, 16, 7, padding=3, groups=16))
    plan, model, args = prepared("nhwc", model, torch.randn(2, 5, 11, 20)[..., 1:17].movedim(-1, 1))
    assert len(plan.kernels) == 2
    assert_right(plan, model, args)


def test_it_takes_any_batch_and_sees_new_weights():
    model = nn.Sequential(nn.Conv2d(4, 32, 1), nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1, groups=32)).eval()
    x = torch.randn(3, 4, 9, 9)
    region = capture(model, describe_arguments((x,), {}, {id(x): {0: "batch"}}), x.device)
    loaded = load(plan := Plan([region], Choices(), CppBackend()), model)
    assert "nhwc" in plan.families.values()
    for batch in (3, 5):
        model[2].weight.data.normal_()
        with torch.no_grad():
            assert_same(loaded.fast(x := torch.randn(batch, 4, 9, 9)), model(x))
    assert loaded.runs == [1, 1]


def padded(amounts, layer, then=lambda y: y, value=0.0):
    return Net(lambda x, layer: then(layer(F.pad(x.tanh(), amounts, value=value))), layer)


PADDED = {
    "after": lambda: (padded((0, 1, 0, 1), nn.Conv2d(16, 16, 3, 2, groups=16)), torch.randn(1, 16, 8, 10)),
    "causal": lambda: (padded((5, 0), nn.Conv1d(4, 6, 3, padding=1)), torch.randn(2, 4, 12)),
    "wide and cropped": lambda: (padded((-1, 6, 2, 0), nn.Conv2d(16, 16, 3)), torch.randn(1, 16, 8, 7)),
    "summed": lambda: (padded((2, 0, 0, 3), nn.Conv2d(4, 6, 3), lambda y: y.mean((2, 3))), torch.randn(2, 4, 6, 7)),
    "ones": lambda: (padded((1, 2), nn.Conv1d(4, 6, 3), value=1.0), torch.randn(2, 4, 12)),
}


@pytest.mark.parametrize("name", PADDED)
@pytest.mark.parametrize("language", LANGUAGES)
def test_every_method_takes_uneven_padding(language, name):
    torch.manual_seed(0)
    plans = each_method(*PADDED[name](), language=language)
    is_folded = all("pad" not in kernel.ops for plan in plans.values() for kernel in plan.kernels.values())
    assert is_folded == (name not in ("ones", "wide and cropped"))  # a crop is a view, under the same name


@pytest.mark.parametrize(("family", "name"), [("nchw", "after"), ("smem tf32", "causal")])
def test_so_do_the_cuda_kernels(family, name):
    assert_right(*prepared(family, *PADDED[name]()))
