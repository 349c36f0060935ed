"""Every method for matmuls and convolutions, against PyTorch in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiling import GPU, LANGUAGES, assert_builds, device_for, hopper, load, moved, plan_for
from products import Net, after, assert_right, each_method, plans_for
from torch import nn

from kernelwright.compiler.codegen.triton.backend import TritonBackend
from kernelwright.compiler.ir.program import Library


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


MATMULS = {
    "linear": lambda: (after(nn.Linear(37, 45), F.gelu), torch.randn(3, 11, 37)),
    "transposed": lambda: (Net(lambda a, b: a.T @ b), torch.randn(48, 32), torch.randn(48, 80)),
    "broadcast": lambda: (Net(lambda a, b: (a @ b).relu()), torch.randn(2, 1, 9, 17), torch.randn(3, 17, 6)),
    "deep": lambda: (
        Net(lambda a, b, c: torch.addmm(c, a, b, beta=2)),
        *map(torch.randn, [(8, 1024), (1024, 7), (8, 7)]),
    ),
    "vector": lambda: (Net(lambda a, b: a @ b), torch.randn(20, 70), torch.randn(70)),
    "einsum": lambda: (
        Net(lambda *all: torch.einsum("...ij,kj,...k,kl->l...i", *all)),
        *map(torch.randn, [(2, 6, 9), (7, 9), (2, 7), (7, 5)]),
    ),
}
CONVOLUTIONS = {
    "few_channels": lambda: (after(nn.Conv2d(3, 10, 3, padding=1), torch.tanh), torch.randn(2, 3, 6, 9)),
    "strided_groups": lambda: (after(nn.Conv1d(10, 14, 3, 3, 2, 2, groups=2)), torch.randn(2, 10, 23)),
    "depthwise": lambda: (after(nn.Conv2d(3, 3, (2, 3), padding="same", groups=3)), torch.randn(1, 3, 7, 18)),
    "depthwise_strided": lambda: (
        after(nn.Conv2d(2, 4, (9, 3), 2, (4, 2), (1, 2), groups=2), F.relu),
        torch.randn(2, 2, 21, 37),
    ),
    "depthwise_line": lambda: (after(nn.Conv1d(3, 3, 4, groups=3, padding=3)), torch.randn(2, 3, 40)),
    "transposed": lambda: (after(nn.ConvTranspose3d(3, 5, 3, 2, 1)), torch.randn(1, 3, 2, 3, 4)),
    "transposed_groups": lambda: (
        after(nn.ConvTranspose2d(6, 8, (3, 2), (2, 3), (1, 0), (1, 0), groups=2, dilation=(2, 1))),
        torch.randn(2, 6, 4, 3),
    ),
    "residual": lambda: (
        Net(lambda x, a, b: F.max_pool2d(b(a(x).relu()) + x, 2), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 3, padding=1)),
        torch.randn(1, 8, 4, 6),
    ),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", [*MATMULS, *CONVOLUTIONS])
@pytest.mark.parametrize("language", LANGUAGES)
def test_every_method_gives_the_product(language, name):
    each_method(*(MATMULS | CONVOLUTIONS)[name](), language=language)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16][: 1 + GPU])
@pytest.mark.parametrize("name", ["linear", "transposed", "few_channels"])
def test_half_precision_operands_are_used_as_they_are(name, dtype):
    model, *args = (MATMULS | CONVOLUTIONS)[name]()
    each_method(model.to(dtype), *(each.to(dtype) for each in args), language="triton", only="plain")


@pytest.mark.parametrize(
    "function",
    [torch.matmul, torch.bmm, lambda a, b: a[0].T @ b[0], lambda a, b: torch.einsum("bij,bkj->kbi", a, b)],
)
def test_half_precision_costs_a_product_no_copies(function):
    counts = [
        len(
            plan_for(
                function, moved([torch.randn(3, 32, 32, dtype=dtype) for _ in "ab"], device_for("triton")), "triton"
            ).kernels
        )
        for dtype in (torch.float32, torch.bfloat16)
    ]
    assert counts[0] == counts[1]


def test_matmuls_use_tf32_precision_only_when_it_is_allowed(request):
    assert set(each_method(*MATMULS["transposed"](), language="triton")) == {"library", "fp16x3", "fp16x3 streamed"}
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    torch.backends.cuda.matmul.allow_tf32 = True
    plans = each_method(*MATMULS["transposed"](), language="triton")
    assert set(plans) == {"library", "fp16", "tf32"}
    assert plans["fp16"].programs[0].precision_flags == {"matmul"}


def test_the_epilogue_and_a_row_reduction_join_the_product():
    model = after(nn.ConvTranspose2d(4, 6, 3, 2), lambda y: (y * 2).softmax(1).sigmoid())
    plan = each_method(model, torch.randn(2, 4, 3, 5), language="triton", only="tf32")["tf32"]
    assert plan.programs[0].steps[-1].dot
    plan = each_method(after(nn.Linear(20, 9), lambda y: y.logsumexp(1)), torch.randn(7, 20), language="triton")[
        "fp16x3"
    ]
    assert [buffer.numel for buffer in next(each for each in plan.kernels.values() if each.dot).writes] == [7]
    assert not any(isinstance(step, Library) for step in plan.steps.values())


@pytest.mark.parametrize("case", ["rows", "within_rows", "one_column", "few_digits", "non_finite", "overflow"])
def test_split_matmuls_keep_fp32_accuracy_over_the_whole_range(case):
    a, b, dims = torch.randn(20, 48), torch.randn(48, 18), 1
    if case == "rows":
        a *= torch.logspace(-30, 30, 20)[:, None]
    elif case == "within_rows":
        a, b = a * torch.logspace(-15, 15, 48), b * torch.logspace(15, -15, 48)[:, None]
    elif case == "one_column":  # it sees only what is far too small for the rows' scales
        a[:, 0], b[0, 3], dims = 1e20, 0, 0
    elif case == "few_digits":  # the same, with weights that have no low part
        b = b.half().float()
        a[:, 0], b[0] = 1e20, 0
    elif case == "non_finite":
        a[2, 5], a[7, 1], a[9, 0] = math.inf, math.nan, -math.inf
    else:
        a, b = a * 1e37, b * 1e-36
    each_method(Net(lambda a, b: a @ b), a, b, language="triton", only="fp16x3", dims=dims)


def tiles_repaired(plan, model, args):
    fast, counts = load(plan, model).fast, []
    names = type(fast).forward.__globals__
    for name in [each for each in names if each.endswith("_repair")]:
        at = names[name].kernel.arg_names.index("recompute_ptr")
        names[name] = lambda *tensors, at=at: counts.append(int(tensors[at].count_nonzero()))
    with torch.no_grad():
        fast(*args)
    assert counts
    return sum(counts)


@pytest.mark.parametrize("form", ["last column", "last row", "pairs", "softmax"])
def test_a_lone_sum_that_cancels_is_no_reason_for_a_repair(form):
    """Its terms are large. If they are all far below their rows' largest, it is one."""
    terms, ones = torch.tensor([1.0] + [0.0] * 510 + [-1 + 2**-19]), torch.ones(257, 512)
    function, args = {
        "last column": (lambda a, b: a @ b, (ones[:40], torch.cat([ones[1:], terms[None]]).T)),
        "last row": (lambda a, b: a @ b, (torch.cat([ones[1:], terms[None]]), ones[:32].T)),
        "pairs": (lambda q, k, v: (q @ k).square() @ v, (ones[:40, :16], ones[:16], terms[:, None])),
        "softmax": (lambda q, k, v: (q @ k).softmax(-1) @ v, (ones[:40, :16], ones[:16], terms[:, None])),
    }[form]
    model, args = Net(function), moved([each.contiguous() for each in args], device_for("triton"))
    plans = [plan for plan in plans_for(model, args, "triton") if "fp16x3" in plan.choices.family]
    assert plans and not any(tiles_repaired(plan, model, args) for plan in plans)
    if len(args) == 2:
        args[0][:, 0], args[1][0] = 1e20, 0
        assert all(tiles_repaired(plan, model, args) for plan in plans)


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_nan_reaches_only_the_outputs_that_read_it(language):
    x = torch.randn(1, 3, 5, 6)
    x[0, 1, 2, 2], x[0, 0, 4, 5] = math.nan, math.inf
    each_method(
        after(nn.ConvTranspose2d(3, 4, 3, 2)), x, language=language, only="fp16" if language == "triton" else "packed"
    )


def test_convolutions_that_differ_only_in_groups_have_their_own_methods():
    layers = nn.ConvTranspose1d(256, 2, 5, groups=2), nn.ConvTranspose1d(256, 1, 5)
    model, x = Net(lambda x, a, b: a(x) + b(x), *layers), torch.randn(1, 256, 4)
    plan = plans_for(model.to(device_for("triton")), moved((x,), device_for("triton")), "triton")[0]
    assert sorted(each["tf32"].algorithm.split_k for each in plan.candidates.values()) == [1, 5]


@pytest.mark.parametrize(("window", "kernels"), [(2, 1), (4, 2)])
def test_a_direct_convolution_is_written_out_only_for_a_small_pool(window, kernels):
    model = after(nn.Conv3d(1, 4, 3), lambda y: F.max_pool3d(y, window))
    plan = plans_for(model, (torch.randn(1, 1, 10, 10, 10),), "cpp")[0]
    assert list(plan.families.values()) == ["direct"]
    assert len(plan.kernels) == kernels


def test_scaled_convolutions_survive_channels_of_very_different_size():
    layer, sizes = nn.Conv2d(4, 5, 2), torch.logspace(-9, 9, 4)[:, None, None]
    layer.weight.data /= sizes
    each_method(after(layer), torch.randn(1, 4, 5, 5) * sizes, language="triton", only="fp16")


@pytest.mark.parametrize("language", LANGUAGES)
def test_neighbouring_schedules_agree(language):
    model, x = after(nn.ConvTranspose2d(8, 24, 2, 2), F.relu).to(device_for(language)), torch.randn(1, 8, 5, 8)
    args = moved((x,), device_for(language))
    plan = next(each for each in plans_for(model, args, language) if each.choices.family in ("tf32", "packed"))
    key, kernel = next((key, kernel) for key, kernel in plan.kernels.items() if kernel.dot)
    starts = plan.backend.seeds(kernel)
    for schedule in [*starts[1:], *plan.backend.neighbours(kernel, starts[0])][::2]:
        assert_right(plan, model, args, plan.defaults() | {key: schedule})


def test_products_compile_for_hopper():
    plans = []
    for model, *args in (MATMULS["transposed"](), CONVOLUTIONS["transposed"]()):
        offered = plans_for(model.to(device_for("triton")), moved(args, device_for("triton")), "triton")
        plans += [plan for plan in offered if plan.choices.family in ("fp16x3", "fp16x3 streamed", "fp16")]
    assert_builds([(plan, plan.defaults()) for plan in plans], "sm_90")


@pytest.mark.parametrize(
    ("channels", "outputs", "padding", "size"),
    [(16, 9, 1, (5, 8)), (32, 70, 0, (7, 6)), (16, 64, 2, (9, 13)), (48, 130, 1, (14, 9))],
)
def test_winograd_gives_the_convolution_even_beside_extreme_values(channels, outputs, padding, size):
    model, x = after(nn.Conv2d(channels, outputs, 3, padding=padding), F.leaky_relu), torch.randn(2, channels, *size)
    each_method(model, x, language="cpp", only="winograd")
    for at, value in enumerate((1e20, math.inf, math.nan, -1e7)):
        x[at % 2, at, at + 1, 5 - at] = value
    each_method(model, x, language="cpp", only="winograd", dims=1)


def stem():
    """Its repair kernel has masks that LLVM narrows to packed 16-bit sums."""
    model = nn.Conv2d(3, 64, 7, 2, 3, bias=False).to(device_for("triton"), memory_format=torch.channels_last)
    x = torch.randn(32, 3, 224, 224, device=device_for("triton")).contiguous(memory_format=torch.channels_last)
    plan = plan_for(model, (x,), "triton", backend=None if GPU else TritonBackend(hopper(132)))
    return plan.with_choices(family="tf32"), model, x


def test_sums_that_ptxas_gets_wrong_never_reach_it():
    plan, _, _ = stem()
    assert_builds([(plan, plan.defaults())], "sm_90")


@pytest.mark.gpu
def test_a_repair_at_the_corner_of_an_image_reads_only_the_image():
    plan, model, x = stem()
    x[0, 0, 0, 0] = x[-1, -1, -1, -1] = x[7, 1, 2, 100] = math.nan
    assert_right(plan, model, (x,))
