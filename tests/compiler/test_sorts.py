"""Sorts, selections and running extrema inside a row's kernel."""

import math

import pytest
import torch
from compiling import LANGUAGES, assert_builds, assert_same, check, device_for, load, moved, plan_for
from random_graphs import compiled

pytestmark = pytest.mark.parametrize("language", LANGUAGES)
SPECIALS = [0.0, -0.0, math.nan, math.inf, -math.inf, -0.0, 0.0, -math.nan, 1e-40, -1e-40]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def tying(dtype, *shape):
    """Of all sizes that the type has, with many equal."""
    if not dtype.is_floating_point:
        least, most = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        pool = torch.cat([torch.randint(least, most, (9,)), torch.tensor([least, most, 0, 1])])
    else:
        pool = torch.cat([torch.randn(9, dtype=torch.float64), torch.tensor(SPECIALS, dtype=torch.float64)])
        pool = torch.cat([pool, pool * (1 + 1e-12)])
        pool = pool.half() if dtype == torch.bfloat16 else pool  # Triton's interpreter misreads its subnormals
    return pool[torch.randint(len(pool), shape)].to(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16", "int64", "int32", "uint8", "bool"])
def test_ties_are_stable(language, dtype):
    def function(x):
        return x.sort(stable=True), x.sort(dim=0, descending=True, stable=True)

    x = moved(tying(getattr(torch, dtype), 37, 603 if language == "cpp" else 21), device_for(language))
    x = (
        x.masked_fill(x != x, math.nan) if x.is_cuda and x.is_floating_point() else x
    )  # eager's radix sort puts -NaN first
    plan = check(function, x, language=language)
    assert not plan.left_to_pytorch()
    for (ours, _), (theirs, _) in zip(load(plan, function).fast(x), function(x), strict=True):
        assert torch.equal(ours[ours == ours].view(torch.uint8), theirs[theirs == theirs].view(torch.uint8))


def test_selections(language):
    def function(x, y):
        medians = x.median(1), x.nanmedian(0), y.median(), x.nanmedian(), y.double().median(0, True), x[:1].median(0)
        quantiles = y.quantile(torch.tensor([0.1, 0.5], device=y.device), 1), x.nanquantile(0.3, 0)
        return medians, quantiles, y.kthvalue(3, 0), y.topk(4, 0), y.argsort(descending=True)

    x = torch.randn(6, 11)
    x[1, 4] = x[3, 4] = math.nan
    assert not check(function, x, torch.randn(9, 14), language=language).left_to_pytorch()


def test_quantiles_at_a_tensor_of_fractions(language):
    def function(x, q):
        rounded = [x.quantile(q, 0, interpolation=each) for each in ("lower", "nearest", "midpoint")]
        return rounded, x.nanquantile(q, -1, True), torch.nanquantile(x, q[1], keepdim=True)

    x, q = torch.randn(5, 7), torch.tensor([0, 0.3, 1])
    x[1, :2], x[2, 3] = math.nan, math.nan
    plan = check(function, x, q, language=language)
    if language == "cpp":
        with pytest.raises(RuntimeError, match="range"):
            load(plan, function).fast(x, q - 0.1)


def test_a_median_takes_one_kernel_with_its_producer_and_stores_no_row(language):
    plan = check(lambda x: (x - x.mean(1, True)).abs().median(1).values, torch.randn(7, 33), language=language)
    (kernel,) = plan.programs[0].steps
    assert [each.numel for each in kernel.writes] == [7]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_one_element_of_a_long_row_needs_no_sort(language, dtype):
    def function(x, y):
        return x.nanmedian(1).values, x.kthvalue(300).values, x.kthvalue(1).values, y.median(1)

    plan = check(function, tying(dtype, 3, 300), torch.randperm(260).view(2, 130).to(dtype) - 99, language=language)
    assert "tl.sort" not in load(plan, function).source and not plan.left_to_pytorch()


def test_top_p_filtering(language):
    def function(logits):
        ordered, places = (logits / 0.7).sort(descending=True)
        chances = ordered.softmax(-1)
        is_out = chances.cumsum(-1) - chances > 0.8
        return logits.masked_fill(is_out.scatter(1, places, is_out), -math.inf)

    plan = check(function, torch.randn(3, 2500 if language == "cpp" else 50), language=language)
    assert not plan.left_to_pytorch()
    (sorting,) = (each for each in plan.kernels.values() if "sort" in each.ops and each.scans)
    assert {"softmax", "cumsum"} <= set(sorting.ops)
    if language == "triton":
        assert_builds([(plan, plan.defaults())], "sm_90")


def test_rows_that_are_too_long_for_a_gpu_stay_in_pytorch(language):
    plan = plan_for(lambda x: x.exp().sort(), (torch.randn(2, 5000, device=device_for(language)),), language)
    assert bool(plan.left_to_pytorch()) == (language == "triton")


def test_every_schedule(language):
    def function(x):
        return (x.cumsum(1).sort(dim=1).values * x).sort(dim=1).values + 1

    x = moved(torch.randn(3, 19, 4), device_for(language))
    plan = plan_for(function, (x,), language)
    ((key, kernel),) = plan.kernels.items()
    for schedule in {*plan.backend.seeds(kernel), *plan.backend.neighbours(kernel, plan.defaults()[key])}:
        check(function, x, language=language, plan=plan, schedules={key: schedule})


def test_gradients(language):
    def function(x):
        return (x.sort().values * x).sum() + x.median(0).values.square().sum() + x.cummax(1).values.sum()

    x = torch.randn(5, 9, device=device_for(language), requires_grad=True)
    loaded, _ = compiled(function, [x], language, trains=True)
    assert_same(*(torch.autograd.grad(each(x), x) for each in (loaded.fast, function)))
    assert loaded.runs and "aten.sort" not in loaded.source and "aten.scatter" not in loaded.source


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_running_extrema(language, dtype):
    x = tying(dtype, 9, 19).nan_to_num(1, math.inf, -math.inf)
    x[2, 11:14] = math.nan if dtype.is_floating_point else 0
    assert not check(lambda x: (x.cummax(1), x.cummin(0), x.cummin(1)), x, language=language).left_to_pytorch()
