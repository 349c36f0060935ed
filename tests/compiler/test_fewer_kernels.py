"""Launches that are shared, values that are recomputed, and integers that are narrowed."""

import pytest
import torch
from compiling import LANGUAGES, assert_builds, check, load, plan_for
from products import Net

from kernelwright.compiler.ir.intervals import held_in, op_range
from kernelwright.compiler.ir.values import Checked

both = pytest.mark.parametrize("language", LANGUAGES)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def launches(plan):
    return len(plan.programs[0].steps)


def values_in(plan):
    return [value for kernel in plan.programs[0].kernels for value in kernel.values]


def test_normalised_pieces_of_a_concatenation_share_a_launch():
    def function(x):
        first, second, rest = x.split([64, 32, 32], -1)
        normed = (each.reshape(-1, 16).softmax(-1).view(each.shape) for each in (first, second))
        return torch.cat([*normed, rest], -1)

    plan = check(function, torch.randn(3, 128), language="triton")
    assert launches(plan) == 1
    assert_builds([(plan, plan.defaults())], "sm_90")


def test_a_shared_launch_keeps_the_order_of_what_overwrites():
    def function(x, y, cache, rows):
        before = x.sum(1)
        x.mul_(2)
        cache[rows] = y + 1
        return before, y.amax(0), cache.sum(0), x.t() + 1

    plan = check(
        function, torch.randn(5, 20), torch.randn(3, 7), torch.randn(6, 7), torch.tensor([4, 0, 2]), language="triton"
    )
    assert launches(plan) < sum(len(each.members) for each in plan.programs[0].kernels)


def test_the_weights_of_layers_far_apart_are_laid_out_in_one_launch():
    def function(x, *layers):
        for layer in layers:
            x = x @ layer.weight.t().contiguous().tanh()
        return x

    plan = check(
        Net(function, *(torch.nn.Linear(n, n + 1) for n in range(8, 14))), torch.randn(9, 8), language="triton"
    )
    assert [len(each.members) for each in plan.programs[0].kernels] == [4, 2]


def test_a_tiny_table_is_recomputed():
    def function(q, k, place):
        angles = place[:, None] / 100 ** (torch.arange(8, device=q.device) / 8)
        angles = torch.cat([angles, angles], -1)
        return [x * angles.cos() + torch.cat([-x[:, 8:], x[:, :8]], -1) * angles.sin() for x in (q, k)]

    assert launches(check(function, torch.randn(6, 16), torch.randn(2, 16), torch.tensor([3]), language="triton")) == 1


@both
def test_four_stages_of_a_butterfly_share_a_kernel(language):
    def function(x):
        for half in (2**stage for stage in range(8)):
            first, second = x.reshape(-1, 2, half).unbind(1)
            x = torch.stack([first + second, first - second], 1)
        return x

    assert launches(check(function, torch.randn(17, 256), language=language)) == 2


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_router_is_one_kernel(language, dtype):
    def function(x):
        best, places = x.topk(4)
        return best / best.sum(-1, True), places.int()

    x = torch.stack([torch.randperm(40) - 9 for _ in range(7)]).to(dtype)
    x[0, 3], x[1, 5] = torch.nan, -torch.inf
    assert launches(check(function, x, language=language)) == 1
    check(lambda x: tuple(x.topk(3, 0, largest=False)), x.t(), language=language)


@both
def test_a_stack_that_is_reduced_is_never_stored(language):
    def function(x):
        around = torch.stack([x[a : a + 7, b : b + 9] for a in range(3) for b in range(3)])
        return around.amax(0), around.sum(0)

    x = torch.randn(9, 11)
    x[4, 4] = torch.nan
    assert check(function, x, language=language).programs[0].peak_bytes() == 2 * 7 * 9 * 4


@both
def test_counts_are_narrow_and_a_remainder_needs_no_check(language):
    def function(ids, table):
        repeats = (ids[:, :, None] == ids[:, None, :]).tril().sum(-1)
        return repeats, table[(ids * 2654435761) % 10], table[ids % 8], ids // 4, ids // 3, repeats * 2**30 + 2**31

    ids = torch.randint(-3, 4, (2, 70)) * (2**33 + 1)
    plan = check(function, ids, torch.randn(10), language=language)
    assert not any(isinstance(each, Checked) for each in values_in(plan))
    assert {each.dtype for each in values_in(plan) if getattr(each, "kind", "") == "sum"} == {torch.int32}


def test_an_index_that_may_be_outside_still_raises():
    def function(ids, table):
        return table[ids % 11] >= 0

    ids, table = torch.tensor([3, 4]), torch.arange(10, dtype=torch.uint8)
    with pytest.raises((IndexError, RuntimeError)), torch.no_grad():
        load(plan_for(function, (ids, table), "cpp"), function).fast(ids + 6, table)


OPS = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "minimum", "maximum", "lt", "le", "eq", "ne")},
    **{name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor")},
    **{f"shift_{side}": getattr(torch, f"bitwise_{side}_shift") for side in ("left", "right")},
    "quotient": lambda a, b: a.div(b, rounding_mode="trunc"),
    "remainder": torch.fmod,
}


def test_a_range_holds_every_result():
    for ranges in torch.randint(-12, 34, (200, 2, 2)).sort().values.tolist():
        a, b = (torch.arange(low, high + 1, dtype=torch.int32) for low, high in ranges)
        for name, op in OPS.items():
            low, high = held_in(op_range(name, list(map(tuple, ranges)), torch.int32), torch.int32)
            results = op(a[:, None], b[b != 0] if name in ("quotient", "remainder") else b).long()
            assert ((low <= results) & (results <= high)).all(), (name, ranges)


@both
def test_scatters_into_zeros_share_a_tensor(language):
    def function(x, rows):
        first, *rest = (x.new_zeros(50, 2).index_add(0, (rows + at) % 50, x * at) for at in range(1, 4))
        return sum(rest, first)

    plan = check(function, torch.randn(9, 2), torch.randint(50, (9,)), language=language)
    assert launches(plan) == (4 if language == "cpp" else 2) and plan.programs[0].peak_bytes() == 50 * 2 * 4


@both
def test_counts_of_runs_of_each_length_share_a_kernel(language):
    def function(ids):
        equal = runs = ids[:, :, None] == ids[:, None, :]
        counts = [equal.sum(-1)]
        for length in (1, 2):
            runs = runs[:, :-1, :-1] & equal[:, length:, length:]
            counts.append(runs.sum(-1))
        return torch.cat(counts, 1)

    plan = check(function, torch.randint(3, (14, 70)), language=language)
    assert sum(bool(x.inner) for kernel in plan.programs[0].kernels for x in kernel.members) == 1
