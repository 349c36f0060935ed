"""Casts to and from fp8, caches of it, and matmuls on fp8 and int8 operands."""

import math

import pytest
import torch
from compiling import GPU, LANGUAGES, assert_builds, assert_same, check, device_for, load, moved, plan_for
from random_graphs import compiled

from kernelwright.compiler.fusion import Choices

E4, E5, E8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
both = pytest.mark.parametrize("language", LANGUAGES)
needs_fp8_cores = pytest.mark.skipif(GPU and torch.cuda.get_device_capability() < (8, 9), reason="no fp8 tensor cores")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def run(function, *args, language, family=""):
    """The plan, our results and eager's, and the arguments as each left them."""
    ours, theirs = (moved(args, device_for(language)) for _ in range(2))
    plan = plan_for(function, ours, language, choices=Choices(family=family))
    loaded = load(plan, function)
    found = loaded.fast(*ours)
    assert loaded.runs
    return plan, (found, ours), (function(*theirs), theirs)


def assert_same_codes(ours, theirs):
    assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
    assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))


@both
@pytest.mark.parametrize("dtype", [E4, E5, E8])
def test_every_code_and_every_tie(language, dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    x = codes.float()
    x = torch.cat([x, x[1:] / 2 + x[:-1] / 2, torch.tensor([464, 480, 61440, 1e9, 3e38, math.inf, 1e-40, 1e-9])])
    x = torch.cat([x, x.nextafter(x * 2), x.nextafter(x / 2)])
    x = torch.cat([x, -x])
    x = torch.cat([x[x == x], torch.tensor([math.nan])])
    plan, ((wide, narrow), _), ((their_wide, their_narrow), _) = run(
        lambda codes, x: (codes.float(), x.to(dtype)), codes, x, language=language
    )
    assert not plan.left_to_pytorch()
    assert_same(wide, their_wide, slack=0)
    assert_same_codes(narrow, their_narrow)


@both
def test_quantising_by_groups_is_one_kernel(language):
    def function(x):
        groups = x.view(6, -1, 32).float()
        scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 256
        return (groups / scale).to(E4).view(6, -1), scale

    plan, (ours, _), (theirs, _) = run(function, torch.randn(6, 128).half(), language=language)
    assert len(plan.programs[0].kernels) == 1 and not plan.left_to_pytorch()
    assert_same_codes(ours[0], theirs[0])


@both
def test_moves_and_views(language):
    def function(w, x, rows):
        both = torch.cat([w.t()[1:], x.to(E4)]).to(E5)
        powers = (x.view(torch.int32) >> 23 << 23).view(torch.float32) * 3
        return both, w[rows].half() * 2, w.view(torch.uint8) // 2, w[1:].t(), x.view(torch.int32), powers

    w, x = torch.randn(5, 4).to(E4), torch.randn(3, 5)
    _, (ours, (our_w, our_x, _)), (theirs, _) = run(function, w, x, torch.tensor([4, 0]), language=language)
    for at in (0, 3):
        assert_same_codes(ours[at], theirs[at])
    assert_same([ours[at] for at in (1, 2, 4, 5)], [theirs[at] for at in (1, 2, 4, 5)], slack=0)
    assert (ours[3].data_ptr(), ours[4].data_ptr()) == (our_w[1:].data_ptr(), our_x.data_ptr())


@both
def test_a_cache_is_quantised_as_it_is_written_in_place(language):
    def function(cache, new, slots):
        cache.view(-1, 8)[slots] = (new * 2).to(E4)
        return cache[1].float().sum(0)

    args = torch.randn(3, 4, 8).to(E4), torch.randn(5, 8), torch.randperm(12)[:5]
    plan, (total, (cache, *_)), (their_total, (their_cache, *_)) = run(function, *args, language=language)
    assert_same_codes(cache, their_cache)
    assert_same(total, their_total)
    assert not plan.left_to_pytorch() and not any(
        x.numel == 96 for k in plan.kernels.values() if not k.scatter for x in k.writes
    )


@both
def test_gradients_pass_through_a_cast(language):
    def function(x):
        return (x + ((x * 4).to(E4).float() / 4 - x).detach()).square().sum() + (x.to(E5).float() * x).sum()

    x = torch.randn(40, device=device_for(language), requires_grad=True)
    loaded, _ = compiled(function, [x], language, trains=True)
    assert_same(*(torch.autograd.grad(each(x), x) for each in (loaded.fast, function)))
    assert loaded.runs and "aten._to_copy" not in loaded.source


def linear(x, w, w_scale, bias, fast=False):
    scale = x.abs().amax(1, keepdim=True) / 256
    return torch._scaled_mm((x / scale).to(E4), w.t(), scale, w_scale, bias, None, torch.bfloat16, fast).relu()


def fp8_operands(rows=40, depth=160, columns=48):
    x, w = torch.randint(-8, 9, (rows, depth)).float(), torch.randint(-8, 9, (columns, depth)).to(E4)
    x[:, 0] = 8  # so that the sums are exact, even on Hopper's tensor cores
    return x, w, torch.rand(1, columns) + 1, torch.randn(columns).bfloat16()


@needs_fp8_cores
@pytest.mark.parametrize(
    ("language", "family", "fast"),
    [
        ("cpp", "", False),
        ("cpp", "packed", False),
        *(("triton", *x) for x in [("", False), ("fp8", False), ("fp8", True)]),
    ],
)
def test_scaled_matmuls(language, family, fast):
    plan, ours, theirs = run(lambda *args: linear(*args, fast), *fp8_operands(), language=language, family=family)
    assert_same(ours[0], theirs[0])
    if language == "triton":
        assert [list(each) for each in plan.candidates.values()] == [["library", "fp8"]]
    if family == "fp8":
        assert not plan.left_to_pytorch() and len(plan.kernels) == 2
        assert_builds([(plan, plan.defaults())], "sm_90", *["sm_89"] * fast)


@needs_fp8_cores
def test_a_long_sum_with_few_rows_is_split():
    def function(a, b, scale):
        return torch._scaled_mm(a, b.t(), scale, scale, out_dtype=torch.float32)

    a, b = torch.randint(-2, 3, (1, 1024)).to(E5), torch.randint(-2, 3, (16, 1024)).to(E4)
    plan, ours, theirs = run(function, a, b, torch.tensor(0.5), language="triton", family="fp8")
    assert_same(ours[0], theirs[0])
    assert "split-K" in plan.describe()


@pytest.mark.skipif(GPU, reason="whether eager takes these scales depends on its cuBLAS")
@pytest.mark.parametrize("by_blocks", [False, True])
def test_scales_for_groups_and_blocks(by_blocks):
    def function(a, b, a_scale, b_scale):
        return torch._scaled_mm(a, b.t(), a_scale, b_scale, out_dtype=torch.float32)

    a, b = (torch.randint(-8, 9, (lines, 256)).to(E4) for lines in (20, 256))
    a_scale, b_scale = torch.randint(1, 9, (2, 20)).t() / 4, torch.randint(1, 9, (2, 2 if by_blocks else 256)) / 8
    plan = plan_for(function, (a, b, a_scale, b_scale), "triton", choices=Choices(family="fp8"))
    spread = b_scale.repeat_interleave(128, 0).repeat_interleave(128 if by_blocks else 1, 1)
    expected = (a.float() * a_scale.repeat_interleave(128, 1)) @ (b.t().float() * spread)
    assert_same(load(plan, function).fast(a, b, a_scale, b_scale), expected)
    assert_builds([(plan, plan.defaults())], "sm_90")


@pytest.mark.parametrize(("language", "family"), [("cpp", ""), ("cpp", "packed"), ("triton", ""), ("triton", "int8")])
def test_integer_matmuls_are_exact(language, family):
    def function(a, b, scale):
        return (total := torch._int_mm(a, b.t())), total * scale

    a, b = (torch.randint(-128, 128, (lines, 1208), dtype=torch.int8) for lines in (24, 16))
    a[0], b[0], b[1] = 127, 127, -127
    a[0, 0] = 126  # an odd sum, past float32's whole numbers
    plan = check(function, a, b, torch.rand(16), language=language, choices=Choices(family=family))
    if family == "int8":
        assert len(plan.programs[0].kernels) <= 3 and not plan.left_to_pytorch()
        assert_builds([(plan, plan.defaults())], "sm_80", "sm_90")
