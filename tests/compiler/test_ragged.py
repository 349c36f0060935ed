"""Sizes and control flow that depend on data: one capture serves any valid data, and other data runs the original."""

import contextlib
import copy
import itertools
import warnings
from collections import Counter

import numpy
import pytest
import random_ragged
import torch
from compiler.guarded import Calling, optimised
from compiling import assert_builds, assert_same, backend_for, device_for, load, moved, plan_for
from ragged_cases import CASES, EXPERTS, SEQUENCES, TOKENS, WIDTH, checked, offsets
from torch import nn
from torch.utils._pytree import tree_leaves

from kernelwright.compiler.api import (
    Choices,
    Library,
    NotCapturable,
    Plan,
    capture_forms,
    describe_arguments,
    with_example,
)

HAVE_SIZES_FROM_DATA = """masked_result masked_sort tokens_by_expert attention_written_out padded_to_blocks"""
IN_TRITON = "experts_by_where packed_attention paged_decoding"
WITH_GRADIENTS = "masked_loss experts_by_where packed_attention ExpertModules"


def made(name):
    torch.manual_seed(0)
    target, draw = CASES[name]
    return target() if isinstance(target, type) else target, draw


def runs_kernels(result, target, *args):
    """Compares a call, and what it leaves in its arguments, with the original's."""
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    usage = type(result.fast).forward.__globals__["_USAGE"]
    before = usage.kernel_calls
    with torch.no_grad(), numpy.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        assert_same((result.fast(*ours), ours), (target(*theirs), theirs), slack=8)
    return usage.kernel_calls > before


def check_draws(name, language, draws):
    (target, draw), device = made(name), device_for(language)
    target = target.to(device) if isinstance(target, nn.Module) else target
    plan = plan_for(target, moved(draw(0), device), language)
    result = load(plan, target)
    assert all(runs_kernels(result, target, *moved(draw(at), device)) for at in draws)
    calls = [step.call.function for step in plan.programs[0].steps if isinstance(step, Library)]
    waits = any("_local_scalar_dense" in each or "sym_size" in each for each in calls)
    assert plan.kernels and waits == (name in HAVE_SIZES_FROM_DATA.split())
    return plan


@pytest.mark.parametrize("name", CASES)
def test_one_capture_serves_other_data(name):
    check_draws(name, "cpp", range(5))


@pytest.mark.parametrize("name", IN_TRITON.split())
def test_in_triton(name):
    check_draws(name, "triton", [1])


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name):
    check_draws(name, "triton", range(5))


def test_grouped_kernels_read_in_place_and_build_for_gpus():
    target, draw = made("experts_by_where")
    args = moved(draw(0), device_for("triton"))
    halves = [each.bfloat16() if each.is_floating_point() else each for each in args]
    plans = [plan_for(target, each, "triton") for each in (args, halves)]
    assert all("grouped" in plan.families.values() for plan in plans)
    assert_builds([(plan, plan.defaults()) for plan in plans], "sm_90")


@pytest.mark.parametrize("name", WITH_GRADIENTS.split())
def test_gradients(name):
    target, draw = made(name)
    result = optimised(target, *draw(0), backward=True)
    usage = type(result.fast).forward.__globals__["_USAGE"]
    weights = list(target.parameters()) if isinstance(target, nn.Module) else []
    for at in (0, 1 if name != "ExpertModules" else 2):
        args = [each.clone().requires_grad_(each.is_floating_point()) for each in draw(at)]
        trained, found = [*weights, *(each for each in args if each.requires_grad)], []
        for function in (result.fast, target):
            outputs = [each for each in tree_leaves(function(*args)) if each.requires_grad]
            loss = sum(each.nan_to_num().sin().sum() for each in outputs)
            found.append(torch.autograd.grad(loss, trained))
        assert_same(*found, slack=64)
    assert usage.kernel_calls == 2


def test_a_nan_stays_out_of_a_neighbours_gradient():
    def paired(x, keys, starts):
        bounds = starts.tolist()
        return torch.stack([(x[a:b] @ keys[a:b].T).logsumexp(1).sum() for a, b in itertools.pairwise(bounds)])

    x, keys, starts = torch.randn(TOKENS, 4), torch.randn(TOKENS, 4, requires_grad=True), offsets(0, least=2)
    result = optimised(paired, x, keys, starts, backward=True)
    x[0] = torch.nan
    assert_same(*(torch.autograd.grad(each(x, keys, starts).sum(), keys) for each in (result.fast, paired)), slack=8)
    assert type(result.fast).forward.__globals__["_USAGE"].kernel_calls == 1


def test_a_test_with_or_has_a_guard_in_training():
    def clamped(x):
        if x.isinf().any() or x.isnan().any():
            x = x.clamp(-9, 9)
        return x.sin()

    x = torch.randn(5, requires_grad=True)
    with with_example(lambda: contextlib.nullcontext((clamped, (x,), {}))):
        result = optimised(clamped, x, backward=True)
    assert_same(*(torch.autograd.grad(each(x).sum(), x) for each in (result.fast, clamped)))
    assert type(result.fast).forward.__globals__["_USAGE"].kernel_calls


def test_random_programs():
    assert Counter(map(random_ragged.compare, range(300)))["equal"] > 240


def test_the_trace_does_not_grow_with_the_number_of_sequences():
    def ops(count):
        def pooled(x, starts):
            bounds = starts.tolist()
            return torch.stack([x[bounds[at] : bounds[at + 1]].sum(0) for at in range(count)])

        return len(
            plan_for(pooled, (torch.randn(TOKENS, WIDTH), offsets(0, count=count)), "cpp").regions[0].traced.nodes
        )

    assert ops(12) == ops(300)


def test_experts_follow_a_dynamic_number_of_tokens():
    target, draw = made("experts_by_where")
    args, module = draw(0), Calling(target)
    form = describe_arguments(args, {}, {id(args[at]): {0: "tokens"} for at in (0, 3, 4)})
    plan = Plan(capture_forms(module, [form], torch.device("cpu"), False), Choices(), backend_for("cpp"))
    result = load(plan, module)
    assert set(plan.families.values()) == {"grouped"}
    for count in (3, 50, 3 * TOKENS):
        resized = [torch.cat([x] * 3)[:count].clone() if len(x) == TOKENS else x for x in draw(1)]
        assert runs_kernels(result, target, *resized)


def test_experts_need_no_flag_from_the_device():
    target, draw = made("experts_by_where")
    assert not plan_for(target, draw(0), "cpp").regions[0].changes


@pytest.mark.parametrize("starts", [[0, 40, 10, 60, 20, 70], [0, 5, 9, 20, 30, 99], [-9, 5, 9, 20, 30, 70]])
def test_ranges_that_overlap_or_are_cut_short_run_the_original_and_write_once(starts):
    def count(x, totals, starts):
        for at in range(SEQUENCES):
            totals[at] += x[starts[at] : starts[at + 1]].sum(0)
        return totals * 2

    x, totals = torch.randn(TOKENS, WIDTH), torch.randn(SEQUENCES, WIDTH)
    result = optimised(count, x, totals, offsets(0))
    assert runs_kernels(result, count, x, totals, offsets(1))
    assert not runs_kernels(result, count, x, totals, torch.tensor(starts).int())


@pytest.mark.parametrize(("name", "at"), [("paged_decoding", 3), ("masked_loss", 2), ("cache_write", 2)])
def test_an_index_out_of_range_raises(name, at):
    target, draw = made(name)
    result, args = optimised(target, *draw(0)), draw(2)
    args[at].view(-1)[0] = 5000
    with pytest.raises((IndexError, RuntimeError)), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        result.fast(*args)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "sized",
    [
        lambda x, ids: torch.ops.aten.bincount(ids) * x,
        lambda x, ids: torch.ops.aten._unique2(ids, True, False, True)[2] * x,
        lambda x, ids: torch.eye(ids.max().item() + 1) * x,
        lambda x, ids: torch.ones(ids.max().item() + 1) * x,
        lambda x, ids: ids[:16].repeat_interleave((torch.arange(16) <= ids.max()).long()) * x,
    ],
)
def test_a_size_from_data_that_must_match_a_fixed_one_is_checked(sized, backward):
    x, ids = torch.randn(8, requires_grad=backward), torch.arange(TOKENS)
    result = optimised(sized, x, ids % 8, backward=backward)
    assert_same(result.fast(x, ids.flip(0) % 8), sized(x, ids.flip(0) % 8))
    assert result.runs
    for count in (7, 9):
        with pytest.raises(RuntimeError), warnings.catch_warnings(action="ignore"):
            result.fast(x, ids % count)
    with warnings.catch_warnings(action="ignore"):
        assert_same(result.fast(x, ids * 0), sized(x, ids * 0))  # a size of 1 is broadcast


def test_nonzero_lies_as_in_eager():
    x = torch.randn(5, 4).relu()
    with torch.no_grad():
        assert optimised(lambda x: x.nonzero(), x).fast(x).stride() == x.nonzero().stride()


def test_a_buffer_that_counts_calls_is_updated_beside_a_branch():
    class Peak(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.tensor(0))
            self.register_buffer("peak", torch.tensor(0.0))

        def forward(self, x):
            if x.max() > self.peak:
                self.peak.copy_(x.max())
            self.calls += 1
            return x * self.calls / self.peak

    result, twin = optimised(Peak(), torch.ones(4)), Peak()
    assert all(runs_kernels(result, twin, torch.rand(4) * scale) for scale in (1, 9, 2))


def test_a_number_that_must_match_a_size_is_guarded():
    def ramp(x, count):
        return x * torch.arange(count)

    result = optimised(ramp, x := torch.randn(8), 8)
    assert runs_kernels(result, ramp, x, 8) and not runs_kernels(result, ramp, x, 1)


def test_the_last_iteration_that_writes_a_place_wins():
    def write(cache, rows, slots):
        for at, slot in enumerate(slots.tolist()):
            if slot >= 0:
                cache[slot] = rows[at]
        return cache.sum()

    cache, rows = torch.randn(9, 4), torch.randn(4, 4)
    result = optimised(write, cache, rows, torch.tensor([1, 2, 3, 4]))
    assert runs_kernels(result, write, cache, rows, torch.tensor([8, -1, 0, 4]))
    assert runs_kernels(result, write, cache, rows, torch.tensor([-1, -1, -1, -1]))
    assert not runs_kernels(result, write, cache, rows, torch.tensor([3, 2, 3, -1]))


def test_a_token_that_names_an_expert_twice_is_added_to_as_in_eager():
    target, draw = made("experts_that_are_hit")
    result, args = optimised(target, *draw(0)), draw(0)
    args[-1][:] = EXPERTS - 1
    runs_kernels(result, target, *args)


def test_a_check_that_raises_in_eager_raises():
    result = optimised(checked, torch.rand(5))
    assert runs_kernels(result, checked, torch.rand(5))
    for x, error in ((-torch.ones(5), ValueError), (torch.full((5,), 9.0), AssertionError)):
        with pytest.raises(error), warnings.catch_warnings(action="ignore"):
            result.fast(x)


def test_sides_that_cannot_both_run_get_a_guard_for_the_examples():
    def uneven(x):
        return (x.exp() if x.sum() > 0 else x[:2].sin()) * 2

    x = -torch.rand(5)
    with with_example(lambda: contextlib.nullcontext((uneven, (x,), {}))):
        result = optimised(uneven, x)
    assert runs_kernels(result, uneven, x - 1)
    assert not runs_kernels(result, uneven, -x)


def test_a_branch_that_returns_its_argument_returns_that_very_tensor():
    def clipped(x):
        if (norm := x.norm()) > 1:
            x = x / norm
        return x

    result, small = optimised(clipped, torch.ones(5)), torch.zeros(5)
    assert runs_kernels(result, clipped, torch.ones(5) * 3)
    with warnings.catch_warnings(action="ignore"):
        assert result.fast(small) is small


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.log = []

    def forward(self, x):
        if x.sum() > 0:
            self.log.append("positive")
        return x * 2


def draws_if_positive(x):
    if x.sum() > 0:
        x = x + torch.rand_like(x)
    return x * 2


def catches(x):
    try:
        scale = [1, 2][int(x.sum())]
    except Exception:
        scale = 3
    return x * scale


@pytest.mark.parametrize("target", [Counting(), draws_if_positive, catches])
def test_effects_under_a_condition_are_not_captured(target):
    with pytest.raises(NotCapturable, match="depends on the values"):
        optimised(target, torch.ones(3))


SCALE = 2


def test_rewritten_code_is_guarded_and_put_back(monkeypatch):
    def scaled(x):
        return x * SCALE if x.sum() > 0 else x - 1

    code, x = scaled.__code__, torch.ones(4)
    result = optimised(scaled, x)
    assert scaled.__code__ is code and runs_kernels(result, scaled, x)
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert not runs_kernels(result, scaled, x)


def test_each_of_the_stacked_modules_is_guarded():
    model, draw = made("ExpertModules")
    result = optimised(model, *draw(0))
    for change in (
        lambda experts: setattr(experts[2][1], "approximate", "tanh"),
        lambda experts: experts[3].register_forward_hook(lambda module, args, out: out * 2),
        lambda experts: experts[1].__setitem__(1, nn.ReLU()),
        lambda experts: setattr(experts[2][0], "forward", lambda x: x.repeat(1, 2)[:, :24]),
    ):
        result.fast = result.make(twin := copy.deepcopy(model))
        twin.experts[2][0].weight.data.mul_(2)
        assert runs_kernels(result, twin, *draw(0))
        change(twin.experts)
        assert not runs_kernels(result, twin, *draw(0))


def test_a_number_from_a_global_tensor_follows_it(monkeypatch):
    def scaled(x):
        return x * SCALE.tolist()[0]

    monkeypatch.setitem(globals(), "SCALE", torch.tensor([2.0]))
    result = optimised(scaled, x := torch.ones(3))
    SCALE[0] = 7
    assert runs_kernels(result, scaled, x)
