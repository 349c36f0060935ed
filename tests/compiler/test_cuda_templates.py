"""Depthwise convolutions and computed operands in CUDA C++: on a Hopper if it is here, and otherwise emulated."""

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
from kernelwright.compiler.codegen.cuda.bit_fields import bits_of
from kernelwright.compiler.codegen.loader import run_source
from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.index import expr
from kernelwright.compiler.templates.depthwise.cuda_nchw import NchwConfig
from kernelwright.compiler.templates.gemm.cuda_dequantise import DequantiseConfig

pytestmark = pytest.mark.skipif(GPU and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper, or no GPU")


def planes(x, words, scale):
    bits = (words[..., None] >> torch.arange(32, dtype=torch.int32, device=x.device)) & 1
    codes = (bits[0] | bits[1] << 1 | bits[2] << 2).view(*scale.shape[:2], -1)
    return F.linear(x, ((codes - 4) * scale + scale[:, :1]).flatten(1), scale[:, 0, 0]).relu()


def two_parts(x, words, scale):
    low, top = (words[:, :32, None] >> torch.arange(0, 32, 4, device=x.device).int()) & 15, words[:, 32:, None]
    codes = low.flatten(1) | ((top >> torch.arange(32, device=x.device).int()) & 1).flatten(1) << 4
    return F.linear(x, (codes - 16) * scale)


def sixes(x, packed, scale):
    first, second, third = (packed >> 6).unbind(2)
    codes = torch.cat([(packed & 63).flatten(2), first | second << 2 | third << 4], 2)
    return F.linear(x, ((codes.to(x.dtype) - 32) * scale).flatten(1))


def halves(x, packed, scale):
    return x @ ((torch.cat([packed & 15, packed >> 4], -1).to(x.dtype) - 8) * scale)


def signed(x, codes, scale):
    return x @ (codes * scale).T


def operands(dtype, x, codes, kind, scale):
    bounds = torch.iinfo(kind).min, torch.iinfo(kind).max
    return torch.randn(x).to(dtype), torch.randint(*bounds, codes, dtype=kind), (0.5 + torch.rand(scale)).to(dtype) / 9


def shifted(x, *rest):
    """So that it starts at no multiple of 16 bytes."""
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape), *rest


CASES = {
    "planes": lambda: (
        ("dequantise", Net(planes), *operands(torch.bfloat16, (11, 384), (3, 37, 12), torch.int32, (37, 3, 1))),
        DequantiseConfig(2, 32, 4, 2, ahead=True, apart=True),
    ),
    "two_parts": lambda: (
        ("dequantise", Net(two_parts), *operands(torch.float16, (2, 256), (16, 40), torch.int32, (16, 1))),
        DequantiseConfig(2, 32, 2, 2, ahead=True),
    ),
    "sixes": lambda: (
        ("dequantise", Net(sixes), *operands(torch.bfloat16, (5, 128), (16, 4, 3, 8), torch.uint8, (16, 4, 1))),
        DequantiseConfig(2, 32, 1, 1),
    ),
    "staged": lambda: (
        ("dequantise", Net(sixes), *operands(torch.bfloat16, (19, 768), (37, 24, 3, 8), torch.uint8, (37, 24, 1))),
        DequantiseConfig(2, 32, 4, 2, ahead=True, staged=True),
    ),
    "staged batches": lambda: (
        ("dequantise", Net(halves), *operands(torch.float16, (2, 7, 96), (2, 96, 32), torch.uint8, (2, 96, 1))),
        DequantiseConfig(4, 8, 2, 1, staged=True),
    ),
    "across": lambda: (
        ("dequantise", Net(halves), *operands(torch.float16, (2, 3, 96), (2, 96, 32), torch.uint8, (2, 96, 1))),
        DequantiseConfig(8, 8, 2, 2),
    ),
    "signed": lambda: (
        ("dequantise", Net(signed), *shifted(*operands(torch.float16, (1, 128), (50, 128), torch.int8, (50, 1)))),
        DequantiseConfig(4, 16, 1, 1),
    ),
    "square": lambda: (
        (
            "nchw",
            Net(lambda x, conv: conv(x).relu() + x, nn.Conv2d(5, 5, 7, padding=3, groups=5)).bfloat16(),
            torch.randn(1, 5, 9, 20).bfloat16(),
        ),
        NchwConfig(4, 8, 32),
    ),
    "strided": lambda: (
        ("nchw", after(nn.Conv2d(2, 4, (3, 5), (2, 1), (0, 3), (3, 2), groups=2)), torch.randn(2, 2, 41, 37)),
        NchwConfig(2, 4, 32),
    ),
    "line": lambda: (("nchw", after(nn.Conv1d(3, 3, 6, 2, groups=3)), torch.randn(1, 3, 700)), NchwConfig(1, 8, 32)),
}


@pytest.mark.parametrize("name", CASES)
def test_they_are_right_and_nvrtc_builds_them(name):
    torch.manual_seed(0)
    case, schedule = CASES[name]()
    plan, model, args = prepared(*case)
    key, kernel = product_of(plan)
    if case[0] == "nchw":
        args[0].view(-1)[[45, -1]] = math.nan
    assert plan.backend.generator(kernel).is_valid(kernel, schedule)
    assert_right(plan, model, args, plan.defaults() | {key: schedule})
    is_paired = "scale_" in plan.backend.render(kernel, schedule, "kernel").source.partition("fragment")[2][:20]
    assert is_paired == (name in ("planes", "two_parts", "sixes", "staged"))
    functions = plan.render(plan.defaults() | {key: schedule})[key].rendered.functions
    assert run_source(CudaBackend.cuda_section(plan.backend, functions))["_cuda"].compile().startswith(b"\x7fELF")


def test_fields_hold_what_their_arithmetic_gives():
    draw, found = random.Random(0), 0
    loads = [values.load(values.Buffer("x", (1,), (1,), kind), expr(0)) for kind in (torch.int32, torch.uint8)]
    ops = {"and": int.__and__, "shift_left": int.__lshift__, "shift_right": int.__rshift__, "or": int.__or__}
    for _ in range(300):
        known = dict(zip(loads, (draw.randrange(-(2**31), 2**31), draw.randrange(256)), strict=True))
        for _ in range(12):
            op, (x, y) = draw.choice(list(ops)), draw.choices(list(known), k=2)
            number = known[y] if op == "or" else draw.choice([1, 2, 3, 4, 7, 15, 28, 31])
            value = values.apply(op, x, y if op == "or" else values.literal(number, torch.int32))
            known[value] = (ops[op](known[x], number) + 2**31) % 2**32 - 2**31
            if bits := bits_of(value):
                found += 1
                assert known[value] == sum((known[f.source] >> f.first) % 2**f.width << f.to for f in bits.fields)
    assert found > 500
