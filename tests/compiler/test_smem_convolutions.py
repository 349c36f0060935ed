"""Convolutions in CUDA C++ for Hopper: on one if it is here, and otherwise emulated."""

import dataclasses
import math
import random

import pytest
import torch
import torch.nn.functional as F
from compiling import GPU
from emulated_hopper import prepared, product_of
from products import Net, after, assert_right
from torch import nn

from kernelwright.compiler.codegen.cuda.backend import CudaBackend
from kernelwright.compiler.codegen.loader import run_source
from kernelwright.compiler.templates.conv.cuda_sectors import Rows, line_of

pytestmark = pytest.mark.skipif(GPU and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper, or no GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normalised(channels):
    norm = nn.BatchNorm2d(channels)
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    return norm


CASES = {
    "few_channels": lambda: ("smem tf32", after(nn.Conv3d(3, 5, 3), torch.tanh), torch.randn(2, 3, 5, 6, 21)),
    "residual": lambda: (
        "smem fp16",
        Net(lambda x, conv, norm: (norm(conv(x)) + x).relu(), nn.Conv2d(40, 40, 3, padding=1), normalised(40)),
        torch.randn(2, 40, 7, 9),
    ),
    "transposed": lambda: ("smem tf32", after(nn.ConvTranspose3d(8, 24, 3, 2, 1)), torch.randn(1, 8, 3, 4, 5)),
    "softmax": lambda: (
        "smem fp16",
        after(nn.ConvTranspose2d(4, 6, 4, 2), lambda y: y.softmax(1).sigmoid()),
        torch.randn(2, 4, 5, 7),
    ),
    "argmax": lambda: (
        "smem tf32",
        after(
            nn.Conv1d(4, 5, 2),
            lambda y: (y * 0 + torch.tensor([0, 2, 1, 2, 0], device=y.device)[:, None]).argmax(1) + 0.5,
        ),
        torch.randn(2, 4, 70),
    ),
    "pooled": lambda: (
        "smem tf32 pooled",
        after(nn.Conv2d(3, 6, 3), lambda y: F.max_pool2d(y * y.sigmoid(), 2) + 1),
        torch.randn(2, 3, 11, 15),
    ),
    "transposed_pooled": lambda: (
        "smem fp16 pooled",
        after(nn.ConvTranspose3d(3, 20, 3, 2, 1, 1), lambda y: F.avg_pool3d(y.relu(), 2)),
        torch.randn(1, 3, 2, 3, 4),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_convolution_and_what_follows_are_one_kernel(name):
    plan, model, args = prepared(*CASES[name]())
    assert_right(plan, model, args)
    assert plan.programs[0].steps[-1].dot


@pytest.mark.parametrize("seed", range(8))
def test_random_geometry_and_tiles(seed):
    draw = random.Random(seed)
    rank, transposed, groups = seed % 3 + 1, seed % 2, draw.choice([1, 2])

    def each(*options):
        return tuple(draw.choice(options) for _ in range(rank))

    stride = each(1, 2)
    dilation = (*each(1, 2)[1:], 1 if stride[-1] > 1 else draw.choice([1, 2]))
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    channels = (groups * draw.choice([2, 3, 9]), groups * draw.choice([3, 17]))
    layer = kind(*channels, each(1, 2, 3), stride, each(0, 1), dilation=dilation, groups=groups)
    x = torch.randn(2, channels[0], *each(5, 7)[1:], draw.choice([9, 70]))
    plan, model, args = prepared(draw.choice(["smem tf32", "smem fp16"]), after(layer), x)
    key, kernel = product_of(plan)
    tile = draw.choice([*plan.backend.neighbours(kernel, plan.backend.seeds(kernel)[0])])
    tile = dataclasses.replace(tile, aligned=seed % 4 < 3, consecutive=seed % 3 == 0)
    assert_right(plan, model, args, plan.defaults() | {key: tile})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16][: 1 + GPU])
def test_half_precision_operands_are_used_as_they_are(dtype):
    assert_right(*prepared("smem plain", after(nn.Conv2d(5, 9, 3)).to(dtype), torch.randn(1, 5, 6, 9).to(dtype)))


@pytest.mark.parametrize("family", ["smem tf32", "smem fp16"])
def test_extreme_values_reach_only_the_outputs_that_read_them(family):
    layer, sizes = nn.ConvTranspose2d(3, 4, 3, 2), torch.logspace(-9, 9, 3)[:, None, None]
    layer.weight.data /= sizes[:, None]
    x = torch.randn(1, 3, 5, 6) * sizes
    x[0, 1, 2, 2], x[0, 0, 4, 5] = math.nan, math.inf
    assert_right(*prepared(family, after(layer), x))


@pytest.mark.parametrize("seed", range(20))
def test_aligned_runs_hold_what_they_write_and_write_everything_once(seed):
    draw = random.Random(seed)
    phases, blocks, count = draw.choice([1, 2, 4]), draw.randint(9, 150), draw.randint(1, 5)
    width, pitch = blocks * phases - draw.randrange(phases), blocks + draw.randint(0, 4)
    line = line_of(Rows(8, width, width * draw.choice([1, 2]), 1, granule=1), count, blocks, phases, pitch)
    for shift in range(8):
        places = [
            (divmod(at, line.pitch), start)
            for start, first, n in line.runs
            for at in range(first - shift, first - shift + n)
        ]
        real = [(row, along, start) for (row, along), start in places if 0 <= row < count and along < width]
        assert [each[:2] for each in real] == [(row, along) for row in range(count) for along in range(width)]
        assert all(0 <= row * pitch + along // phases - start < 64 for row, along, start in real)


def test_nvrtc_builds_the_kernels():
    for name in CASES:
        plan = prepared(*CASES[name]())[0]
        functions = plan.render(plan.defaults())[product_of(plan)[0]].rendered.functions
        assert run_source(CudaBackend.cuda_section(plan.backend, functions))["_cuda"].compile().startswith(b"\x7fELF")
