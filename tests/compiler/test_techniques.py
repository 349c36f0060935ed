"""Skipped blocks, reassociated chains, chunked scans and written-out calls. Rewrites are tried in float64."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from compiling import GPU, LANGUAGES, assert_builds, check, device_for, moved, plan_for
from products import Net, assert_right, each_method, run

from kernelwright.compiler.fusion import Choices
from kernelwright.compiler.ir.program import Library
from kernelwright.compiler.templates.gemm.triton_config import Tile


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def doubles(*shapes):
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def techniques(plan):
    return [each.name for each in plan.applied if each.measured and each.algebraic]


def block_mask(*shape):
    """It hides keys 64 to 191 from all, everything from row 3, and most other blocks."""
    *outer, rows, keys = shape
    blocks = torch.rand(*outer, rows // 40 + 1, keys // 24 + 1) < 0.4
    mask = blocks.repeat_interleave(40, -2).repeat_interleave(24, -1)[..., :rows, :keys].clone()
    mask[..., 64:192], mask[..., -1], mask[..., 3:4, :] = False, True, False
    return mask


MASKED = {
    "op": (F.scaled_dot_product_attention, (150, 304)),
    "padding": (lambda q, k, v, m: (q @ k.mT).masked_fill(~m, -math.inf).softmax(-1) @ v, (2, 1, 259)),
    "no_softmax": (lambda q, k, v, m: torch.where(m, (q @ k.mT).tanh(), 0) @ v, (2, 21, 270)),
}


def masked_case(name):
    function, (*outer, rows, keys) = MASKED[name]
    qkv = torch.randn(2, max(rows, 20), 8), torch.randn(2, keys, 8), torch.randn(2, keys, 5)
    return Net(function), (*qkv, block_mask(*outer, rows, keys))


@pytest.mark.parametrize("name", MASKED)
@pytest.mark.parametrize("language", LANGUAGES)
def test_hidden_blocks_are_skipped_and_their_nans_are_still_passed_on(language, name):
    model, args = masked_case(name)
    (plan,) = each_method(model, *args, language=language).values()
    q, k, v, mask = moved(args, device_for(language))
    before = run(plan, model, (q, k, v, mask))
    v[:, 64:192] = math.nan  # which any weight, even zero, would pass on
    assert torch.equal(run(plan.without(["hidden keys"]), model, (q, k, v, mask)), before)
    for planted, at, value in ((v, 70, math.nan), (v, 70, math.inf), (k, 70, math.nan)):
        v[:, 64:192] = 0
        planted[0, at, 1] = value
        assert torch.equal(run(plan, model, (q, k, v, mask)).isnan(), model(q, k, v, mask).isnan())


def test_other_tiles_skip_the_same_blocks():
    model, args = masked_case("op")
    args = moved([each[:1] if each.dim() > 2 else each for each in args], device_for("triton"))
    plan = plan_for(model, args, "triton")
    key, kernel = next((key, kernel) for key, kernel in plan.kernels.items() if kernel.dot)
    for tile in (Tile(64, 16, 16, 4, 2), Tile(256, 16, 128, 8, 2)):
        assert_right(plan, model, args, plan.defaults() | {key: plan.backend.adapted(kernel, tile)})


def adapted(draw):
    rows, rank, outputs = draw.randint(2, 5), draw.randint(2, 4), draw.randint(80, 99)

    def dora(x, weight, up, down, size):
        direction = weight - 0.5 * (up @ down)
        return F.linear(x, size[:, None] * direction / direction.norm(dim=1, keepdim=True), size)

    return dora, *doubles((rows, 83), (outputs, 83), (outputs, rank), (rank, 83), (outputs,))


def linear_attention(draw):
    rows, keys, features = draw.randint(40, 60), draw.randint(40, 60), draw.randint(2, 6)
    shapes = (2, 3, rows, features), (2, 3, keys, features), (2, 3, keys, 5)
    return lambda q, k, v: (q @ k.mT / 3) @ v, *doubles(*shapes)


def turned_chain(draw):
    shapes = (draw.randint(1, 3), 31), (draw.randint(30, 40), 4), (4, 31)
    return lambda x, a, b: x @ (a @ b).T, *doubles(*shapes)


@pytest.mark.parametrize("family", [adapted, linear_attention, turned_chain])
@pytest.mark.parametrize(("language", "seed"), [("cpp", 0), ("cpp", 1), ("triton", 2)])
def test_chains_of_matmuls_are_reassociated(language, seed, family):
    plan = check(*family(random.Random(seed)), language=language, slack=4)
    assert techniques(plan) == ["chains"]
    undone = next(plan.alternatives())(plan)
    assert techniques(undone) == [] and undone.fits_in(plan), "so the tuner measures the chain as written"


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a, b: (x @ a) @ b,
        lambda x, a, b: x @ (a @ b).relu(),
        lambda x, a, b: x @ ((a @ b) * a[:, :1]),
        lambda x, a, b: x @ (1 / (a @ b)),
        lambda x, a, b: x @ (a @ b).view(20, 80).T.reshape(40, 40),
    ],
)
def test_other_chains_stay(function):
    assert not techniques(plan_for(function, doubles((9, 40), (40, 3), (3, 40)), "cpp"))


def lower(like, diagonal=0):
    return torch.ones(like.shape[-2], like.shape[-2], dtype=torch.bool, device=like.device).tril(diagonal)


def gated(q, k, v, a, b):
    kept = F.logsigmoid(a + 3).cumsum(-1)
    gates = (kept[..., None] - kept[..., None, :] + b[..., None, :]).masked_fill(~lower(q), -math.inf)
    return (q @ k.mT / 4 * gates.exp()) @ v


def growing(q, k, v, a, b):
    """Its exponents alone would overflow."""
    a, b = a + 900, b + 900
    return torch.where(lower(q, -1), (a[..., None] - b[..., None, :]).exp() * (q @ k.mT), 0) @ v


def scaled(q, k, v, a, b):
    return (q @ k.mT * a[..., None] / b[..., None, :].exp()).tril() @ v


def sequences(length):
    return doubles((2, length, 4), (2, length, 4), (2, length, 3), (2, length), (2, length))


@pytest.mark.parametrize("function", [gated, growing, scaled])
@pytest.mark.parametrize("language", LANGUAGES)
def test_causal_linear_attention_is_a_scan_over_chunks(language, function):
    q, k, v, a, b = sequences(256 if function is gated else random.Random(language).randint(193, 300))
    b[0, 150], b[1, :70] = math.nan, -math.inf if function is gated else 1  # no earlier row may see the NaN
    plan = check(function, q, k, v, a, b, language=language, slack=512 if function is growing else 16)
    assert techniques(plan) == ["linear attention"]


@pytest.mark.parametrize(
    "weigh",
    [
        lambda s: s.tril(1),
        lambda s: s.tril(-2),
        lambda s: s.triu(),
        lambda s: s.tril().triu(-70),
        lambda s: (s * s).tril(),
        lambda s: s.tril().exp(),
        lambda s: s.mT.tril(),
        lambda s: s.masked_fill(lower(s), 0),
    ],
)
def test_other_weights_are_not_chunked(weigh):
    assert "linear attention" not in techniques(
        plan_for(lambda q, k, v: weigh(q @ k.mT) @ v, sequences(256)[:3], "cpp")
    )


@pytest.mark.parametrize("language", LANGUAGES[: 2 - GPU])
def test_running_sums_that_are_compared_are_equal_where_nothing_was_added(language):
    def fading(x):
        total = x.cumsum(-1)
        return (total[..., None] - total[..., None, :]).tril().exp()

    check(fading, (1e7 * torch.randn(4, 70)).clamp(max=0), language=language)


def decoding(q, packed, scale):
    keys, values = (torch.cat([packed & 15, packed >> 4], -1) * scale).unbind()
    return F.scaled_dot_product_attention(q, keys, values, scale=0.01)


def bags(ids, table, weights):
    return F.embedding_bag(ids, table, mode="sum", per_sample_weights=weights), F.embedding_bag(ids, table)


def sampling(padding, aligned):
    grid = 2.6 * torch.rand(2, 5, 6, 2).double() - 1.3
    grid[0, 0, :5, 0] = torch.tensor([-1, 1, 1e20, math.nan, math.inf])
    return lambda x, grid: F.grid_sample(x, grid, "bilinear", padding, aligned) + 1, *doubles((2, 3, 7, 4)), grid


CALLS = {
    "near": lambda: (lambda x, y: torch.cdist(x, y).square().neg().exp(), *doubles((2, 1, 9, 3), (3, 7, 3))),
    "far": lambda: (torch.cdist, *doubles((30, 12), (7, 12))),
    "blocks": lambda: (lambda x, y: torch.cdist(x, y, 1), *doubles((30, 12), (7, 12))),
    "bags": lambda: (bags, torch.randint(9, (4, 5)), *doubles((9, 7), (4, 5))),
    "decoding": lambda: (
        decoding,
        *doubles((2, 3, 32)),
        torch.randint(256, (2, 2, 21, 16), dtype=torch.uint8),
        *doubles((2, 2, 21, 1)),
    ),
    "zeros": lambda: sampling("zeros", aligned=True),
    "unaligned": lambda: sampling("zeros", aligned=False),
    "border": lambda: sampling("border", aligned=False),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("language", LANGUAGES)
def test_calls_are_written_out(language, name):
    plan = check(*CALLS[name](), language=language, choices=Choices(family="direct"), slack=4)
    assert techniques(plan) == ["calls"]
    assert sum(isinstance(step, Library) for step in plan.steps.values()) == (name == "far")


@pytest.mark.parametrize(
    "function",
    [
        lambda ids, x: F.embedding_bag(ids, x, mode="max"),
        lambda ids, x: F.embedding_bag(ids, x, padding_idx=0),
        lambda ids, x: torch.cdist(x, x, 3),
    ],
)
def test_other_calls_stay(function):
    assert not techniques(plan_for(function, (torch.randint(9, (4, 5)), torch.randn(9, 7)), "cpp"))


def test_they_compile_for_hopper():
    model, args = masked_case("op")
    cases = [(model, [each.bfloat16() if each.is_floating_point() else each for each in args])]
    cases += [(function, [each.float() for each in args]) for function, *args in [sampling("zeros", GPU)]]
    plans = [plan_for(target, moved(args, device_for("triton")), "triton") for target, args in cases]
    assert_builds([(plan, plan.defaults()) for plan in plans], "sm_90")
