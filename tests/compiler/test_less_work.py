"""Work that is left out or rolled up: a narrowed topk, weights that meet zeros, and a loop over time."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiling import LANGUAGES, assert_builds, check, device_for, load, moved, plan_for

from kernelwright.compiler.fusion import Choices
from kernelwright.compiler.passes import fft as transforms
from kernelwright.compiler.passes import topk as selection
from kernelwright.compiler.templates.recurrent import rolling as recurrences


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("language", "length", "largest"), [("cpp", 1024, True), ("cpp", 1013, False), ("triton", 777, True)]
)
def test_topk_searches_few_runs(language, length, largest):
    x = torch.randn(2, 3, length)
    x[0, 0, -1], x[0, 1, 5], x[0, 2, -1], x[1, 0, 40:45] = 9, math.nan, -9, 9 + torch.arange(5)
    x[1, 1] = math.nan if not largest else x[1, 1]
    x[1, 1, [3, 99, 300, 500, 700]] = torch.tensor([math.inf, 4, 5, 6, 7])
    choices = Choices(without=("topk by ranks",))
    plan = check(lambda x: tuple((2 * x).topk(5, largest=largest)), x, language=language, choices=choices)
    assert selection.NOTE in plan.rewrites()


@pytest.fixture
def few_ranked(monkeypatch):
    """So that a short row is narrowed more than once, on any device."""
    monkeypatch.setattr(selection, "LONGEST_ON_CPU", math.inf)
    monkeypatch.setattr(selection, "MOST_RANKED", 64)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(("language", "length", "k"), [("cpp", 13, 13), ("cpp", 5013, 3), ("triton", 1613, 5)])
def test_topk_by_ranks_needs_no_library(few_ranked, language, length, k, largest):
    x = torch.randn(2, 3, length)
    x[0, 0, -1], x[0, 1, 5], x[0, 1, 2], x[0, 2, -1], x[0, 2, 0] = 9, math.nan, math.inf, -9, -math.inf
    plan = check(lambda x: tuple((2 * x).topk(k, largest=largest)), x, language=language)
    assert selection.RANKS_NOTE in plan.rewrites()
    assert not plan.left_to_pytorch()


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("length", [24, 700])
def test_topk_by_ranks_takes_each_of_equal_values_once(few_ranked, length, dtype, largest):
    def best(x):
        values, places = x.topk(4, largest=largest)
        return values, x.gather(-1, places), places.sort().values.diff().ne(0)

    few = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0], dtype=dtype)
    x = torch.stack([few[torch.randint(kinds, (length,))] for kinds in range(1, 7)])
    x = torch.cat([x, x.nan_to_num(0), x[:1].index_fill(1, torch.tensor([5, 9, 11, 20]), math.inf)])
    by_ranks = check(best, x, language="triton", choices=Choices(without=("topk by sorting",)))
    assert selection.RANKS_NOTE in by_ranks.rewrites()
    if length == 24:  # by default, a sweep picks each
        check(best, x, language="triton")


@pytest.mark.parametrize("dim", [0, -1])
def test_padding_and_scaling_leave_an_fft(dim):
    def filtered(x):
        return torch.fft.irfft(torch.fft.rfft(x.sin(), 45, dim).square(), 45, dim)[:9, :12] + x

    assert transforms.NOTE in check(filtered, torch.randn(9, 12).double(), language="cpp", slack=4).rewrites()


def test_a_shared_divisor_gives_the_same_bits():
    divisor = torch.cat([torch.randn(24) * torch.logspace(-42, 37, 24), torch.tensor([0, math.inf, math.nan])])[:, None]
    x = torch.cat(
        [torch.randn(27, 124) * divisor * 1e8, torch.tensor([-0.0, 3e38, math.inf, math.nan]).expand(27, 4)], 1
    )

    def halves(x, divisor):
        return (x / divisor).round() + 0 * x.amax(1, keepdim=True).isnan()

    assert "divide(" in load(check(halves, x, divisor, language="triton", slack=0), halves).source


def gated(x, gate, up, down, bias):
    return (F.linear(x, gate).relu() * F.linear(x, up, bias)) @ down


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_nan_among_weights_that_meet_zeros_is_passed_on(language):
    x, bias, (gate, up, down) = torch.randn(1, 70).double(), torch.randn(67).double(), torch.randn(3, 67, 70).double()
    args = moved((x, gate, up, down, bias), device_for(language))
    args[3][(args[1] @ args[0][0]).argmin(), 5] = math.nan
    assert gated(*args).isnan().sum() == 1
    check(gated, *args, language=language)


def lstm(gates, matrix, cell):
    hidden, outputs = torch.zeros_like(cell), []
    for given in gates:
        keep, new, show = torch.baddbmm(given, hidden, matrix).chunk(3, -1)
        cell = keep.sigmoid() * cell + 0.5 * new.tanh()
        outputs.append(hidden := show.sigmoid() * cell.tanh())
    return torch.stack(outputs, 1), cell


def backwards(inputs, matrix, hidden):
    for time in reversed(range(inputs.shape[1])):
        hidden = (F.linear(hidden, matrix, matrix[0]) + inputs[:, time].sin()).tanh()
    return hidden + 1


def uneven(inputs, matrix, hidden):
    for time in (0, 1, 2, 4, 3, 5, 6):
        hidden = (hidden @ matrix + inputs[:, time]).tanh()
    return hidden


def mixing(inputs, matrix, hidden):
    for time in range(7):
        hidden = (hidden @ matrix + inputs[:, time]).tanh().flip(0)
    return hidden


def test_a_loop_over_time_is_one_kernel():
    args = torch.randn(6, 2, 19, 60), torch.randn(2, 20, 60) / 4, torch.randn(2, 19, 20)
    plan = check(lstm, *args, language="triton", slack=4)
    assert sum(bool(each.dot) for each in plan.programs[0].kernels) == 1
    assert len(plan.programs[0].steps) <= 3
    half = plan_for(lstm, moved([each.bfloat16() for each in args], device_for("triton")), "triton")
    assert recurrences.NOTE in half.rewrites()
    assert_builds([(half, half.defaults())], "sm_90")


@pytest.mark.parametrize(("function", "rolls"), [(backwards, True), (uneven, False), (mixing, False)])
def test_only_regular_steps_are_rolled_up(function, rolls):
    args = torch.randn(3, 7, 16), torch.randn(16, 16) / 4, torch.randn(3, 16)
    assert (recurrences.NOTE in check(function, *args, language="triton", slack=4).rewrites()) == rolls
