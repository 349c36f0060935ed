"""Stores whose addresses come from data."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from compiling import GPU, LANGUAGES, assert_builds, assert_same, backend_for, check, device_for, load, moved, plan_for
from random_graphs import compiled

from kernelwright.compiler.frontend.arguments import describe_arguments
from kernelwright.compiler.frontend.capture.parts import capture_forms
from kernelwright.compiler.fusion import Choices
from kernelwright.compiler.pipeline import Plan
from kernelwright.tasks.pickling import FunctionModule

pytestmark = pytest.mark.parametrize("language", LANGUAGES)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def left(plan):
    return [each.op for each in plan.left_to_pytorch()]


def sums(x, source, rows, places):
    return (
        x.index_add(0, rows, source.tanh(), alpha=2),
        x.scatter_add(0, places, source * 3),
        x.t().scatter_add(1, places[:9, :5].t(), source.t()),
        x.index_put((rows - 3,), source, accumulate=True),
        x.index_put((rows[:, None], places), source[0], accumulate=True),
        x.put(places * 5 - 7, source, accumulate=True),
        x.scatter(0, places, 2, reduce="add"),
        x[0, 0].index_add(0, rows[0] * 0, source[0, 0]),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_sums_with_repeated_positions(language, dtype):
    x, source = ((torch.randn(rows, 19) * 50).to(dtype) for rows in (7, 23))
    function = sums if dtype.is_floating_point else lambda x, s, rows, places: x.index_add(0, rows, s)
    plan = check(function, x, source, torch.randint(7, (23,)), torch.randint(7, (23, 19)), language=language, slack=4)
    assert not left(plan)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_reductions(language, dtype):
    kinds = ["sum", "mean", "amax", "amin"] + ["prod"] * (language == "cpp")

    def function(x, source, places):
        reduced = [x.scatter_reduce(1, places, source, y, include_self=own) for y in kinds for own in (True, False)]
        return reduced, x.index_reduce(1, places[0], source, "amax", include_self=False)

    x, source = ((torch.randn(5, count) * 4).to(dtype) for count in (12, 17))
    if dtype.is_floating_point:
        x[0, :4] = source[1, :4] = torch.tensor([math.nan, -math.nan, math.inf, -math.inf])
    assert not left(check(function, x, source, torch.randint(9, (5, 17)), language=language))


def test_plain_stores(language):
    def function(x, source, rows, flags):
        y = x.clone()
        y[:, rows] = source.transpose(0, 1)[:4]
        y[rows[:2] % 4, :, rows[2:4] % 5] = 7
        filled = x.index_fill(1, rows - 6, 3), flags.scatter(0, rows, True)
        return y, x.index_copy(1, rows, source.transpose(0, 1)[:4] + 1), filled

    x, source = torch.randn(4, 9, 5).half(), torch.randn(6, 9, 5).half()
    assert not left(check(function, x, source, torch.randperm(9)[:6], torch.rand(9) < 0.3, language=language))


def test_histograms(language):
    def function(x, y):
        return torch.histc(x, 7, -1, 2), torch.histc(y, 5), torch.histc(y * 0, 3), torch.histc(x * 2, 2, 0, 1)

    x = torch.cat([torch.randn(2500), torch.tensor([-1, 2, math.nan, math.inf])])
    plan = check(function, x, y := torch.randn(6, 11), language=language)
    assert not left(plan)
    if not GPU:
        with pytest.raises(RuntimeError, match="not finite"):
            load(plan, function).fast(x, y / 0)


def test_bincount_where_its_operand_is_bounded(language):
    def function(scores, ids):
        weights, experts = scores.topk(2)
        counts = torch.bincount(experts.flatten(), minlength=6), (ids % 5).bincount(ids.half(), 7)
        return counts, experts[:, 0].bincount(weights[:, 0], 6), scores.argmax(0).bincount(minlength=9)

    def longer(scores, ids):
        (experts := scores.argmax(1))[1:].add_(4)
        return experts.bincount(minlength=6), scores.argmax(0).bincount(minlength=6), ids.bincount(minlength=3)

    scores, ids = torch.randn(9, 6), torch.randint(50, (30,))
    assert not left(check(function, scores, ids, language=language))
    assert "bincount" in left(check(longer, scores, ids, language=language))


def test_a_producer_joins_the_scatter_and_a_chain_needs_no_copy(language):
    def function(x, gate, rows):
        total = x.new_zeros(5, 20).index_add_(0, rows, F.silu(x) * gate)
        return total.index_add_(0, 4 - rows, x.exp())

    plan = check(function, torch.randn(11, 20), torch.randn(11, 1), torch.randint(5, (11,)), language=language)
    assert len(plan.programs[0].steps) == (3 if language == "cpp" else 2)
    assert plan.programs[0].peak_bytes() == 5 * 20 * 4


def flat_cache(cache, new, slots):
    cache.view(-1, 8)[slots] = new * 2
    return cache.sum(1)


def two_halves(cache, new, slots):
    keys, values = cache[0], cache[1]
    keys[slots // 4, slots % 4] = new
    values.view(-1, 8).index_copy_(0, slots, -new)
    return keys + 1, values.amax()


def own_values(cache, new, slots):
    cache.view(-1, 8)[slots] = cache.view(-1, 8)[slots.flip(0)] + new


def old_values_too(cache, new, slots):
    before = cache * 2
    cache.view(-1, 8)[slots] = new
    return before + cache


def half_of_a_copy(cache, new, slots):
    copy = cache.clone()
    copy.view(-1, 8)[slots * 2] = new
    cache[0] = copy[0]


@pytest.mark.parametrize("function", [flat_cache, two_halves, own_values, old_values_too, half_of_a_copy])
def test_a_cache_is_written_where_it_lies(language, function):
    plan = check(function, torch.randn(2, 3, 4, 8), torch.randn(5, 8), torch.randperm(12)[:5], language=language)
    (program,) = plan.programs
    ((cache, value),) = program.updates.items()
    assert not left(plan)
    if function in (flat_cache, two_halves, own_values):
        assert program.homes[value] is cache and not any(x.bytes_moved > 1000 for x in program.kernels if x.scatter)
        assert sum(cache.numel == each.numel for x in program.kernels if not x.scatter for each in x.writes) == 0


@pytest.mark.skipif(GPU, reason="a failed assertion ends the process")
@pytest.mark.parametrize(("rows", "wrong"), [(6, 6), (6, -1), (1, 1)])
def test_a_position_out_of_range_raises_and_writes_nothing(language, rows, wrong):
    def function(cache, new, slots):
        cache.index_copy_(0, slots, new)

    cache, new = torch.zeros(rows, 3), torch.ones(1, 3)
    fast = load(plan_for(function, (cache, new, torch.tensor([0])), language), function).fast
    with pytest.raises(Exception, match="out of range"):
        fast(cache, new, torch.tensor([wrong]))
    assert not cache.any()


def test_empty_positions(language):
    check(
        lambda x, s, at: x.index_add(0, at, s) + 1,
        torch.ones(3, 2),
        torch.ones(0, 2),
        torch.arange(0),
        language=language,
    )


def test_gradients(language):
    def function(table, x, ids, places):
        rows = F.embedding(ids, table, padding_idx=2) * F.embedding(ids, table, scale_grad_by_freq=True)
        picked = x.gather(1, places) + x[:, ids[0]] + x.index_select(1, ids[1]).sin()
        return rows.sum() + picked.square().sum() + x.scatter_reduce(1, places, picked, "amax").sum()

    inputs = torch.randn(6, 9), torch.randn(4, 6), torch.randint(6, (3, 5)), torch.randint(6, (4, 5))
    inputs = [each.requires_grad_(each.is_floating_point()) for each in moved(inputs, device_for(language))]
    loaded, _ = compiled(function, inputs, language, trains=True)
    assert_same(*(torch.autograd.grad(each(*inputs), inputs[:2]) for each in (loaded.fast, function)), slack=4)
    assert loaded.runs and not any(f"aten.{op}" in loaded.source for op in ("scatter", "index", "embedding"))


def test_dynamic_sizes(language):
    def function(cache, new, slots):
        cache[slots] = new
        return new.new_zeros(4, 6).index_add(0, slots % 4, new)

    def inputs(count):
        return moved((torch.randn(9, 6), torch.randn(count, 6), torch.randperm(9)[:count]), device_for(language))

    example = inputs(5)
    form = describe_arguments(example, {}, {id(each): {0: "n"} for each in example[1:]})
    plan = Plan(
        capture_forms(FunctionModule(function), [form], device_for(language), False), Choices(), backend_for(language)
    )
    loaded = load(plan, function)
    for ours in (inputs(3), inputs(8)):
        theirs = moved(ours, device_for(language))
        assert_same((loaded.fast(*ours), ours), (function(*theirs), theirs))
    assert loaded.runs == [1, 1] and not left(plan)


def test_deterministic_algorithms(language):
    def function(x, rows):
        return x.new_zeros(3, 4).index_add(0, rows, x * 2), torch.histc(x, 4, -1, 1)

    inputs = moved((torch.randn(9, 4), torch.randint(3, (9,))), device_for(language))
    loaded = load(plan_for(function, inputs, language), function)
    with deterministic():
        if not GPU:  # where eager refuses histc
            assert_same(loaded.fast(*inputs), function(*inputs))
            assert bool(loaded.runs) == (language == "cpp")
        assert left(plan_for(function, inputs, language)) == ["index_add"] * (language == "triton")


def test_every_schedule(language):
    def function(x, source, rows, places):
        return x.index_add(1, rows, source), x.scatter_add(1, places, source), x[0].index_add(0, rows, source[0])

    shape = (3, 70, 90) if language == "cpp" else (2, 9, 20)
    inputs = (
        torch.randn(shape[0], 11, shape[2]),
        torch.randn(shape),
        torch.randint(11, shape[1:2]),
        torch.randint(11, shape),
    )
    inputs = moved(inputs, device_for(language))
    plan = plan_for(function, inputs, language)
    options = {
        key: [*plan.backend.seeds(x), *plan.backend.neighbours(x, plan.defaults()[key])]
        for key, x in plan.kernels.items()
    }
    for at in range(max(len(options[key]) for key, kernel in plan.kernels.items() if kernel.scatter)):
        schedules = {key: each[at % len(each)] for key, each in options.items()}
        check(function, *inputs, language=language, plan=plan, schedules=schedules)
        if language == "cpp":  # in eager's order, so to the last bit
            assert torch.equal(load(plan, function, schedules).fast(*inputs)[1], function(*inputs)[1])


def test_the_last_of_repeated_positions_stays_on_a_cpu_and_atomics_build(language):
    def function(x, source, places):
        kinds = ("sum", "amax", "amin")
        return x.scatter(1, places, source), [x.scatter_reduce(1, places, source, kind) for kind in kinds]

    inputs = torch.randn(3, 5), torch.randn(3, 40), torch.randint(5, (3, 40))
    if language == "cpp":
        check(function, *inputs, language=language)
    else:
        plan = plan_for(function, moved(inputs, device_for(language)), language)
        assert_builds([(plan, plan.defaults())], "sm_90")
