"""fp32 matmuls on operands that were widened, block scales, and the warp-specialised GEMM on fp8."""

import math

import numpy
import pytest
import torch
import torch.nn.functional as F
from compiling import GPU, assert_builds, assert_same, device_for, load, moved, plan_for
from emulated_hopper import hopper_backend, product_of

from kernelwright.compiler.api import Choices, run_source
from kernelwright.compiler.codegen.cuda.backend import CudaBackend
from kernelwright.compiler.ir.ranges import exact_halves
from kernelwright.compiler.templates.wgmma import cuda_config

E4, E5 = torch.float8_e4m3fn, torch.float8_e5m2
needs_hopper = pytest.mark.skipif(
    GPU and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper, or no GPU"
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def bf16(*shape):
    return torch.randn(shape).bfloat16()


def quantised(x, levels=127):
    return (x / (scale := x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / levels)).round(), scale


def absmax_linear(x, w):
    (a, rows), (b, columns) = quantised(x), quantised(w)
    return a @ b.T * rows * columns.T


def by_blocks(a, b, a_scales, b_scales):
    dots = torch.einsum("mgk,ngk->mng", *(each.float().unflatten(1, (-1, 128)) for each in (a, b)))
    return (dots * a_scales[:, None] * b_scales.repeat_interleave(128, 0)).sum(-1)


def blocks(rows):
    codes = (torch.randn(lines, 256).mul(50).to(E4) for lines in (rows, 256))
    return *codes, torch.rand(rows, 2), torch.rand(2, 2)


def dequantised(x, codes, scales):
    return F.linear(x, (((codes & 15) - 8).float().unflatten(1, (-1, 32)) * scales[..., None]).flatten(1))


def experts(x, up, down, ids):
    out = torch.zeros(x.shape, device=x.device)
    for expert in range(len(up)):
        (token,) = torch.where(ids == expert)
        gate, value = (x.float()[token] @ up[expert].float().T).chunk(2, -1)
        out.index_add_(0, token, (gate.relu() * value) @ down[expert].float().T)
    return out


CASES = {
    "bf16": lambda: (lambda a, b: (a.float() @ b.float()).tanh(), bf16(2, 20, 48), bf16(2, 48, 24)),
    "fp16 by int8": lambda: (
        lambda a, b: (a.float() * 0.3) @ b.float().T,
        torch.randn(20, 32).half(),
        torch.randint(-128, 128, (24, 32), dtype=torch.int8),
    ),
    "split": lambda: (lambda a, b: a.sin() @ b.float().T, torch.randn(20, 80), bf16(24, 80)),
    "split b": lambda: (lambda a, b: a.float() @ b, bf16(20, 80), torch.randn(80, 24)),
    "absmax": lambda: (absmax_linear, torch.randn(20, 64), torch.randn(24, 64)),
    "blocks": lambda: (by_blocks, *blocks(20)),
    "int4": lambda: (
        dequantised,
        torch.randn(9, 96),
        torch.randint(0, 128, (24, 96), dtype=torch.int8),
        torch.rand(24, 3),
    ),
    "experts": lambda: (experts, bf16(70, 32), bf16(3, 96, 32), bf16(3, 32, 48), torch.randint(3, (70,))),
}


def compared(function, *args, family="narrow", backend=None):
    """It must be as near to float64 as fp32 can be."""
    args = moved(args, device_for("triton"))
    plan = plan_for(function, args, "triton", choices=Choices(family=family), backend=backend)
    assert set(plan.families.values()) == {family}
    loaded = load(plan, function)
    with numpy.errstate(all="ignore"):
        ours, theirs = loaded.fast(*args), function(*args)
    assert loaded.runs
    size = theirs[theirs.isfinite()].abs().mean().item()
    torch.testing.assert_close(ours, theirs, rtol=4e-6, atol=1e-5 * size, equal_nan=True)
    return plan


@pytest.mark.parametrize("name", CASES)
def test_widened_operands_keep_fp32_accuracy(name):
    plan = compared(*CASES[name]())
    if name == "experts":
        roles = [set(each.dot.roles) for each in plan.kernels.values() if each.dot]
        assert roles == [{"a", "b", "group", "line", "hidden"}, {"a", "b", "group", "hidden"}]
    if name in ("int4", "experts"):
        assert_builds([(plan, plan.defaults())], "sm_80", "sm_90")


def test_infinities_meet_the_parts_of_a_split_operand():
    a, b = torch.randint(1, 5, (20, 32)).float(), bf16(24, 32)
    a[3, 1], a[4, 2], b[5, 0], b[6, 7] = -math.inf, math.nan, math.inf, -math.inf
    compared(lambda a, b: a @ b.float().T, a, b)


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_a_scale_that_undoes_its_operands_size(size):
    a, b, scale = bf16(20, 32) * size, bf16(24, 32) * size**0.72, torch.full((20, 1), 1 / size)
    compared(lambda a, b, scale: (a.float() * scale) @ b.float().T, a, b, scale)


def test_blocks_are_one_matmul_on_a_cpu_too():
    plan = plan_for(by_blocks, args := blocks(20), "cpp")
    assert_same(load(plan, by_blocks).fast(*args), by_blocks(*args), slack=4)
    assert [each.a.shape for each in plan.contractions.values()] == [(1, 20, 256)]


@pytest.mark.parametrize(
    ("function", "exact"),
    [
        (lambda x: quantised(x)[0], 2),
        (lambda x: quantised(x, 1000)[0], 1),
        (lambda x: quantised(x, 5000)[0], 0),
        (lambda x: (x / (x.abs().amax(0) / 127)[:, None]).round(), 0),
        (lambda x: (x / (x.sin().abs().amax(1, keepdim=True) / 127)).round(), 0),
        (lambda x: x.round().clamp(-8, 7), 2),
        (lambda x: x.clamp(-8, 7), 0),
        (lambda x: x.round().clamp(min=-8), 0),
        (lambda x: x.clamp(-8, 7).int().float(), 0),
        (lambda x: ((x.int() & 1023) - 512).float(), 1),
        (lambda x: F.pad(x.bfloat16().float(), (1, 1), value=0.1), 0),
        (lambda x: F.pad(x.bfloat16().float(), (1, 1)), 1),
    ],
)
def test_which_values_fit_in_16_bits(function, exact):
    (region,) = plan_for(function, [torch.randn(8, 8)], "cpp").regions
    assert len(exact_halves(region.graph.outputs[0])) == exact


@needs_hopper
@pytest.mark.parametrize("name", ["blocks", "transposed"])
def test_the_warp_specialised_gemm_adds_in_fp32(name):
    case = (
        (by_blocks, *blocks(130))
        if name == "blocks"
        else (lambda a, b: F.gelu(a.float() @ b.float()), bf16(130, 144), bf16(144, 72))
    )
    compared(*case, family="narrow wgmma", backend=hopper_backend())


@needs_hopper
@pytest.mark.parametrize(("kind", "fast", "is_blocked"), [(E4, False, False), (E5, True, False), (E4, False, True)])
def test_the_warp_specialised_gemm_on_fp8(kind, fast, is_blocked):
    def function(a, b, a_scale, b_scale):
        return torch._scaled_mm(a, b.t(), a_scale, b_scale, out_dtype=torch.float32, use_fast_accum=fast)

    depth, columns = (256, 256) if is_blocked else (272, 96)
    a, b = torch.randint(-4, 5, (70, depth)).to(kind), torch.randint(-4, 5, (columns, depth)).to(E4)
    a_scale = torch.randint(1, 9, (2, 70)).t() / 4 if is_blocked else torch.randint(1, 9, (70, 1)) / 4
    b_scale = torch.randint(1, 9, (2, 2) if is_blocked else (1, columns)) / 8
    spread = (a_scale.repeat_interleave(128, 1), b_scale.repeat_interleave(128, 0).repeat_interleave(128, 1))
    left, right = spread if is_blocked else (a_scale, b_scale)
    expected, args = (a.float() * left) @ (b.t().float() * right), moved((a, b, a_scale, b_scale), device_for("triton"))
    plan = plan_for(function, args, "triton", choices=Choices(family="wgmma"), backend=hopper_backend())
    key, kernel = product_of(plan)
    config = cuda_config.ranked(kernel, plan.backend.target)[0]
    assert len(plan.kernels) == 1 and torch.equal(load(plan, function, {key: config}).fast(*args).cpu(), expected)
    backend = CudaBackend(plan.backend.target)
    assert run_source(backend.section(backend.render(kernel, config, "gemm").functions))["_cuda"].compile()
