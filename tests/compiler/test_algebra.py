"""Each rewrite, on random shapes and settings, against PyTorch in float64."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from compiling import LANGUAGES, check, plan_for
from products import Net, after, each_method
from torch import nn

from kernelwright.compiler.fusion import Choices


def convolution(draw, rank, transposed):
    def each(*options):
        return tuple(draw.choice(options) for _ in range(rank))

    groups, stride = draw.choice([1, 1, 2]), each(1, 2)
    settings = {"stride": stride, "padding": each(0, 1), "dilation": each(1, 1, 2), "groups": groups}
    settings |= {"output_padding": tuple(draw.randrange(step) for step in stride)} if transposed else {}
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    layer = kind(2 * groups, 3 * groups, each(2, 3), bias=draw.random() < 0.7, **settings)
    return layer, torch.randn(2, 2 * groups, *each(17, 20))


def summed_linear(draw):
    dims, scale = draw.choice([(0,), (1,), (2,), (0, 2), (0, 1, 2)]), draw.gauss()
    return after(nn.Linear(7, 12), lambda y: (y / 3 - 1).mean(dims) * scale), torch.randn(4, 5, 7)


def pooled_linear(draw):
    window = draw.choice([2, 3, 5])
    return after(nn.Linear(7, 31), lambda y: F.avg_pool1d(y[:, None], window).tanh()), torch.randn(6, 7)


def summed_positions(draw):
    rank = draw.choice([1, 2])
    layer, x = convolution(draw, rank, draw.random() < 0.5)
    dims = draw.sample(range(2, 2 + rank), draw.randint(1, rank))
    return after(layer, lambda y: (y * 2).mean(dims).sigmoid()), x


def summed_channels(draw):
    return after(nn.Conv2d(3, 5, draw.randint(1, 3), padding=draw.randint(0, 1)), lambda y: y.sum(1)), torch.randn(
        2, 3, 6, 7
    )


def pooled_taps(draw):
    kind = draw.choice([nn.Conv2d, nn.ConvTranspose2d])
    layer = kind(
        4, 6, draw.randint(3, 4), stride=1 + (kind is nn.ConvTranspose2d), padding=draw.randint(0, 2), groups=2
    )
    window = draw.choice([2, 4])
    return after(layer, lambda y: F.avg_pool2d(y, window)), torch.randn(2, 4, 13, 10)


def pooled_pointwise(draw):
    window = (draw.randint(1, 3), draw.randint(2, 3))
    return after(nn.Conv2d(3, 5, 1), lambda y: F.avg_pool2d(y, window)), torch.randn(2, 3, 7, 8)


FAMILIES = [summed_linear, pooled_linear, summed_positions, summed_channels, pooled_taps, pooled_pointwise]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", FAMILIES)
def test_a_sum_moves_in_front_of_its_product(family, seed):
    torch.manual_seed(seed)
    model, x = family(random.Random(seed))
    assert any("moved in front" in note for note in check(model.double(), x.double(), language="cpp").rewrites())


@pytest.mark.parametrize(
    "function",
    [lambda y: y.relu().sum(1), lambda y: (y * y).sum(1), lambda y: (1 / y).sum(1), lambda y: (y.sum(1), y)],
)
def test_a_sum_stays_where_moving_it_is_wrong_or_saves_nothing(function):
    assert not plan_for(Net(lambda a, b: function(a @ b)), (torch.randn(9, 8), torch.randn(8, 7)), "cpp").rewrites()


MONOTONE = [torch.tanh, torch.sigmoid, F.relu, F.hardtanh, lambda x: x * -0.3, lambda x: 2 - x, lambda x: x / 4 + 1]


@pytest.mark.parametrize("seed", range(6))
def test_monotone_ops_move_behind_a_maximum(seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    first, second, (size, stride) = *draw.sample(MONOTONE, 2), draw.choice([(2, 2), (3, 2), (3, 1)])
    x = torch.randn(2, 3, 9, 11).double()
    x[0, 0, 2, 3], x[1, 1, 4, 4], x[1, 2, 0, 0] = math.nan, math.inf, -math.inf
    plan = check(lambda x: F.max_pool2d(second(first(x)), size, stride), x, language="cpp")
    assert any("monotone" in note for note in plan.rewrites())


@pytest.mark.parametrize("function", [F.gelu, torch.abs, torch.reciprocal, lambda x: x * x[:, :1, :1, :1]])
def test_other_ops_stay_in_front_of_a_maximum(function):
    assert not plan_for(lambda x: F.max_pool2d(function(x), 2), (torch.randn(2, 3, 8, 8),), "cpp").rewrites()


@pytest.mark.parametrize("seed", range(3))
def test_pools_of_pools_are_merged(seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    first, second = (draw.randint(2, 3), draw.randint(1, 2), draw.randint(0, 1)), draw.randint(2, 3)
    plan = check(
        lambda x: F.max_pool2d(F.max_pool2d(x, *first), second), torch.randn(2, 3, 17, 14).double(), language="cpp"
    )
    assert plan.rewrites() == ("two pools were merged",)


@pytest.mark.parametrize("seed", range(4))
def test_a_diagonal_matrix_scales(seed):
    torch.manual_seed(seed)
    offset = seed - 1
    diagonal, other = torch.randn(7 - abs(offset)).double(), torch.randn(7, 7).double()
    product = (lambda d, x: d.diag(offset) @ x) if seed % 2 else (lambda d, x: F.linear(x, d.diag(offset), x[0]))
    assert not check(product, diagonal, other, language="cpp").candidates


@pytest.mark.parametrize("seed", range(4))
def test_tiles_skip_the_zeros_of_triangles(seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    masks = [(draw.choice([torch.tril, torch.triu]), draw.randint(-40, 40)) for _ in range(3)]

    def product(a, b):
        first, second, last = (
            lambda x, at=at: masks[at][0](x, masks[at][1]) if seed in (at, 3) else x for at in range(3)
        )
        return last(first(a) @ second(b))

    args = torch.randn(150, 192), torch.randn(192, 140)
    check(product, *(each.double() for each in args), language="cpp")
    for plan in each_method(Net(product), *args, language="triton", only="fp16x3").values():
        assert any(kernel.dot and kernel.dot["hidden"] for kernel in plan.kernels.values())


@pytest.mark.parametrize("language", LANGUAGES)
def test_sibling_matmuls_are_merged(language):
    torch.manual_seed(0)
    model = Net(
        lambda x, a, b, c: (a(x).relu() * b(x), c(x)), nn.Linear(9, 6), nn.Linear(9, 6, bias=False), nn.Linear(9, 5)
    )
    plan = check(model.double(), torch.randn(2, 7, 9).double(), language=language, choices=Choices(extra=("siblings",)))
    assert list(plan.candidates) == ["float64 [1, 14, 9] by [1, 17, 9]"]
