"""Attention as one kernel, however it is written."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiling import GPU, LANGUAGES, assert_builds, device_for, load, moved, plan_for
from products import Net, assert_right, each_method

from kernelwright.compiler.ir.program import Library
from kernelwright.compiler.ir.values import Checked


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def heads(rows=20, keys=37, features=12, columns=10, groups=2):
    return (
        torch.randn(1, 2, rows, features),
        torch.randn(1, groups, keys, features),
        torch.randn(1, groups, keys, columns),
    )


def plain(q, k, v):
    return (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v


def causal(x):
    q, k, v = (each.unflatten(-1, (2, 8)).transpose(1, 2) for each in x.chunk(3, -1))
    allowed = torch.ones(q.shape[2], q.shape[2], device=x.device).tril()
    weights = (q @ k.mT * 0.3).masked_fill(allowed == 0, -math.inf).softmax(-1)
    return (weights @ v).transpose(1, 2).flatten(2)


def banded(q, k, v):
    places = torch.arange(q.shape[2], device=q.device)
    return torch.where((places[:, None] - places).abs() < 9, q @ k.mT, -math.inf).softmax(-1) @ v


def grouped(q, k, v, bias):
    k, v = (each.repeat_interleave(2, 1) for each in (k, v))
    scores = torch.einsum("bhqd,bhkd->bhqk", q, k)
    return (5 * torch.tanh(scores / 5) + bias).softmax(-1) @ v


def one_row_hidden():
    allowed = torch.rand(20, 37) < 0.7
    allowed[3] = False
    return allowed


CASES = {
    "plain": lambda: (plain, *heads()),
    "causal": lambda: (causal, torch.randn(1, 150, 48)),
    "banded": lambda: (banded, *heads(200, 200, 8, 8)),
    "grouped": lambda: (grouped, *heads(groups=1), torch.randn(2, 1, 37)),
    "no_softmax": lambda: (lambda q, k, v: (q @ k.mT).relu() @ v, *heads()),
    "hidden_row": lambda: (
        lambda q, k, v, mask: (q @ k.mT).masked_fill(~mask, -math.inf).softmax(-1) @ v,
        *heads(),
        one_row_hidden(),
    ),
    "op_causal": lambda: (
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True),
        *heads(190, 192, 8, 8, groups=1),
    ),
    "op_hidden_row": lambda: (lambda *all: F.scaled_dot_product_attention(*all, scale=0.5), *heads(), one_row_hidden()),
    "op_bias": lambda: (F.scaled_dot_product_attention, *heads(), torch.randn(2, 20, 37)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("language", LANGUAGES)
def test_attention_is_one_product(language, name):
    function, *args = CASES[name]()
    (plan,) = each_method(Net(function), *args, language=language).values()
    (kernel,) = (each for each in plan.kernels.values() if each.dot)
    assert not any(isinstance(step, Library) for step in plan.steps.values())
    assert bool(kernel.dot["hidden"]) == (name in ("causal", "banded", "hidden_row", "op_causal", "op_hidden_row"))
    scores = math.prod(getattr(kernel.dot.tiling, axis).extent for axis in ("batch", "rows", "k"))
    assert all(buffer.numel != scores for step in plan.steps.values() for buffer in step.writes)


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_bias_may_be_looked_up_in_a_table(language):
    model = Net(lambda q, k, v, table, buckets: (q @ k.mT + F.embedding(buckets, table)[..., 0]).softmax(-1) @ v)
    (plan,) = each_method(model, *heads(), torch.randn(9, 1), torch.randint(9, (20, 37)), language=language).values()
    checking = [each for each in plan.kernels.values() if any(isinstance(value, Checked) for value in each.values)]
    assert checking and not any(each.dot for each in checking), "a tiled kernel cannot report a bad index"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16][: 1 + GPU])
def test_half_precision(dtype):
    def upcast(q, k, v):
        return (q @ k.mT / 4).softmax(-1, dtype=torch.float32).to(q.dtype) @ v

    assert list(each_method(Net(upcast), *(each.to(dtype) for each in heads()), language="triton")) == ["plain"]


@pytest.mark.parametrize("case", ["features", "one_key", "values", "non_finite"])
@pytest.mark.parametrize("language", LANGUAGES)
def test_attention_is_right_over_the_whole_range(language, case):
    q, k, v = heads()
    if case == "features":
        q, k = q * torch.logspace(-12, 12, 12), k * torch.logspace(12, -12, 12)
    elif case == "one_key":
        q[..., 0], k[:, :, 5, 0] = 0, 1e20
    elif case == "values":  # the one large value has no weight
        q[..., 0], k[:, :, 5, 0], v[:, :, 5] = 1, -1e4, 1e20
    else:
        q[0, 0, 2, 1], k[0, 1, 4, 0], v[0, 0, 7, 3] = math.nan, -math.inf, math.inf
    each_method(Net(plain), q, k, v, language=language)


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: ((weights := (q @ k.mT).softmax(-1)) @ v, weights),
        lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
        lambda q, k, v: (q @ k.mT).mT.softmax(-1) @ v,
        lambda q, k, v: (q @ k.mT).softmax(-1, dtype=torch.float64).float() @ v,
        lambda q, k, v: ((scores := q @ k.mT) - scores.mean(-1, keepdim=True)) @ v,
    ],
)
def test_what_only_looks_like_attention_is_left(function):
    plan = plan_for(Net(function), heads(20, 20), "cpp")
    assert not any(kernel.dot for kernel in plan.kernels.values())


@pytest.mark.parametrize("language", LANGUAGES)
def test_neighbouring_schedules_agree(language):
    model, args = Net(causal), moved((torch.randn(1, 70, 48),), device_for(language))
    plan = plan_for(model, args, language)
    key, kernel = next((key, kernel) for key, kernel in plan.kernels.items() if kernel.dot)
    starts = plan.backend.seeds(kernel)
    for schedule in [*starts[1:], *plan.backend.neighbours(kernel, starts[0])][::2]:
        assert_right(plan, model, args, plan.defaults() | {key: schedule})


def test_attention_compiles_for_hopper():
    cases = [CASES[name]() for name in ("causal", "no_softmax", "op_hidden_row")]
    plans = [plan_for(Net(function), moved(args, device_for("triton")), "triton") for function, *args in cases]
    assert_builds([(plan, plan.defaults()) for plan in plans], "sm_90")


@pytest.mark.parametrize(
    "shows",
    [
        lambda row, key: key <= row + 150,
        lambda row, key: (key > row // 2 + 5) & (key < row + 230),
        lambda row, key: (key != 140) | (row != 3),
        lambda row, key: (key < 290) & (row != 131),
    ],
    ids=["causal", "band", "a hole", "an empty row"],
)
def test_blocks_that_a_mask_leaves_whole_have_a_loop_of_their_own(shows):
    def capped(q, k, v):
        mask = shows(torch.arange(q.shape[2], device=q.device)[:, None], torch.arange(k.shape[2], device=q.device))
        return (5 * torch.tanh(q @ k.mT / 5)).masked_fill(~mask, -math.inf).softmax(-1) @ v

    args = (each[:, :1].half() for each in heads(140, 300, 16, 16))
    (plan,) = each_method(Net(capped), *args, language="triton").values()
    assert [bool(each.dot["holes"]) for each in plan.kernels.values() if each.dot] == [True]


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("size", "scale"), [(1, None), (1, 3.0), (1, -0.2), (30, 1.0), (3e4, 1.0), (3e4, 0.3)])
def test_scores_of_any_size_in_16_bits(is_causal, size, scale):
    """There are several tiles of rows, and a last block of keys that is not whole."""

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, scale=scale)

    q, k, v = heads(150, 530, 16, 16)
    q, k, v = moved([each.half() for each in (q.clamp(-2, 2) * size, k.clamp(-2, 2) * size, v)], device_for("triton"))
    fast = load(plan_for(attend, (q, k, v), "triton"), attend).fast
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = attend(q.double(), k.double(), v.double())
    torch.testing.assert_close(fast(q, k, v).double(), expected, atol=4e-3, rtol=0)
