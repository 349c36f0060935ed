"""Attention within sequences: what it reads and stores, and its results for any lengths, layout and schedule."""

import math

import numpy
import pytest
import torch
import torch.nn.functional as F
from compiling import GPU, LANGUAGES, assert_builds, assert_same, backend_for, check, device_for, load, moved, plan_for

from kernelwright.compiler.api import Choices, Plan, describe_arguments
from kernelwright.compiler.emit import forward
from kernelwright.compiler.frontend.capture.training import capture_training
from kernelwright.compiler.templates.packed.triton_kernel import PackedTile
from kernelwright.tasks.pickling import FunctionModule

PAGE = 8


def packed(q, k, v, starts, key_starts):
    out, own, other = torch.full_like(q, 7), starts.tolist(), key_starts.tolist()
    for at in range(len(own) - 1):
        start, end, first, last = own[at], own[at + 1], other[at], other[at + 1]
        parts = (each.transpose(0, 1).float() for each in (q[start:end], k[first:last], v[first:last]))
        found = F.scaled_dot_product_attention(*parts, is_causal=end - start == last - first, enable_gqa=True)
        out[start:end] = found.transpose(0, 1).to(q.dtype)
    return out


def computed_in_the_loop(q, k, v, starts, key_starts):
    out, own, other = torch.zeros_like(q), starts.tolist(), key_starts.tolist()
    for at in range(len(own) - 1):
        rows, keys = slice(own[at], own[at + 1]), slice(other[at], other[at + 1])
        parts = (each.transpose(0, 1) for each in (q[rows].tanh(), k[keys] * 2, v[keys]))
        out[rows] = F.scaled_dot_product_attention(*parts, scale=0.1, enable_gqa=True).transpose(0, 1) * q[rows]
    return out


def paged(q, keys, values, table, sizes):
    """The cache holds each page's features before its tokens."""
    outs = []
    for at, size in enumerate(sizes.tolist()):
        places = torch.arange(size, device=q.device)
        slots = table[at, places // PAGE] * PAGE + places % PAGE
        k = keys.flatten(0, 1).index_select(0, slots)
        v = values.permute(0, 3, 1, 2).flatten(0, 1).index_select(0, slots)
        parts = (each.float().transpose(0, 1) for each in (q[at], k, v))
        outs.append(F.scaled_dot_product_attention(*parts, enable_gqa=True))
    return torch.stack(outs)


def latent(q, cache, sizes):
    out, first = q.new_empty(*q.shape[:2], 64), 0
    for at, size in enumerate(sizes.tolist()):
        rows = cache[first : first + size].expand(q.shape[1], size, -1)
        out[at] = F.scaled_dot_product_attention(q[at, :, None], rows, rows[..., :64])[:, 0]
        first += size
    return out


def windowed(q, k, v, starts, key_starts):
    """Queries are their sequence's last tokens."""
    out, own, other = torch.zeros_like(q), starts.tolist(), key_starts.tolist()
    for at in range(len(own) - 1):
        rows, count = own[at + 1] - own[at], other[at + 1] - other[at]
        keys, values = (each[other[at] : other[at + 1]].repeat_interleave(2, dim=1) for each in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[own[at] : own[at + 1]], keys).float()
        ones = torch.ones(rows, count, device=q.device)
        hidden = torch.triu(ones, diagonal=count - rows + 1).bool()
        hidden |= torch.triu(ones, diagonal=count - rows - 69).bool().logical_not()
        scores = 4 * torch.tanh(scores / 16)
        scores.masked_fill_(hidden, -math.inf)
        out[own[at] : own[at + 1]] = torch.einsum("hqk,khd->qhd", scores.softmax(-1).to(v.dtype), values)
    return out


def biased(q, k, v, starts, key_starts):
    """With a slope for each head, and a mask from the keys' own values."""
    out, own, other = torch.zeros_like(q), starts.tolist(), key_starts.tolist()
    for at in range(len(own) - 1):
        parts = q[own[at] : own[at + 1]], k[other[at] : other[at + 1]], v[other[at] : other[at + 1]]
        rows, keys = (torch.arange(len(each), device=q.device) for each in parts[:2])
        bias = (rows[:, None] - keys).abs() * torch.arange(4, device=q.device)[:, None, None] / -8
        bias = torch.where(parts[1][:, 0, 0] > -1, bias, -math.inf)
        found = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in parts), bias, enable_gqa=True)
        out[own[at] : own[at + 1]] = found.transpose(0, 1)
    return out


def latent_written_out(q, cache, sizes):
    out, first = q.new_empty(*q.shape[:2], 64), 0
    for at, size in enumerate(sizes.tolist()):
        rows = cache[first : first + size].float()
        out[at] = ((q[at].float() * 0.1) @ rows.T).softmax(-1) @ rows[:, :64]
        first += size
    return out


def sequences(dtype, features=72, starts=(3, 3, 90, 95, 140), key_starts=(0, 9, 96, 96, 150)):
    """With rows that no sequence has, an empty sequence, and one with no keys."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(150, heads, features, dtype=dtype) for heads in (4, 2, 2))
    return q, k, v, torch.tensor(starts), torch.tensor(key_starts)


def pages(dtype, queries=1, sizes=(29, 1, 40)):
    """What no sequence uses is NaN."""
    torch.manual_seed(0)
    table, keys, values = torch.randperm(15).view(3, 5), *torch.randn(2, 15, PAGE, 2, 16, dtype=dtype)
    for used, size in zip(table, sizes, strict=True):
        for place in range(size, 5 * PAGE):
            keys[used[place // PAGE], place % PAGE] = values[used[place // PAGE], place % PAGE] = torch.nan
    q = torch.randn(3, queries, 6, 16, dtype=dtype)
    return q, keys, values.permute(0, 2, 3, 1).contiguous(), table, torch.tensor(sizes)


def latents(dtype, sizes=(45, 20)):
    torch.manual_seed(0)
    return torch.randn(2, 20, 80, dtype=dtype), torch.randn(70, 80, dtype=dtype), torch.tensor(sizes)


def attention_in(plan):
    (found,) = (key for key, kernel in plan.kernels.items() if kernel.dot)
    return found


@pytest.mark.parametrize(
    ("target", "args", "language"),
    [
        (packed, sequences(torch.float16), "triton"),
        (packed, sequences(torch.float16, 16, (5, 140), (0, 135)), "cpp"),
        (computed_in_the_loop, sequences(torch.float32, 16), "triton"),
        (paged, pages(torch.float16), "triton"),
        (paged, pages(torch.float32, queries=3), "cpp"),
        (latent, latents(torch.float16), "cpp"),
        (latent_written_out, latents(torch.float16, (0, 61)), "triton"),
        (windowed, sequences(torch.float32, 16, (3, 3, 110, 111, 140), (0, 2, 112, 120, 150)), "cpp"),
        (biased, sequences(torch.float32, 16), "triton"),
    ],
)
def test_results(target, args, language):
    plan = check(target, *args, language=language, slack=8 if target is paged or args[0].dtype == torch.float32 else 1)
    assert plan.applied[0].name == "packed attention"


@pytest.mark.parametrize("tile", [PackedTile(64, 32, 4, 2, 2), PackedTile(32, 32, 4, 2, has_one_loop=True)])
def test_a_nan_stays_in_its_own_sequence_under_any_schedule(tile):
    q, k, v, *bounds = args = moved(sequences(torch.float16, 16), device_for("triton"))
    q[92] = k[:9] = v[:9] = torch.nan
    plan = plan_for(packed, args, "triton")
    with torch.no_grad():
        expected = packed(q.nan_to_num(), k, v, *bounds)
        assert expected.isfinite().all()
        assert_same(load(plan, packed, plan.defaults() | {attention_in(plan): tile}).fast(*args), expected)


def test_scores_that_are_all_minus_infinity_give_nan_as_in_fp32_on_a_gpu():
    tensors = (*(torch.randn(40, 2, 16).half() for _ in range(3)), *(torch.tensor([0, 25, 25, 40]) for _ in range(2)))
    args = moved(tensors, device_for("triton"))
    args[0][0, 0, 0], args[1][0, 0, 0] = -torch.inf, 1
    plan = plan_for(packed, args, "triton", choices=Choices(family="split weights"))
    with torch.no_grad(), numpy.errstate(all="ignore"):
        is_nan = load(plan, packed).fast(*args).isnan()
    assert is_nan[0, 0].all() and is_nan.sum() == is_nan[0, 0].numel()


def test_a_window_bounds_the_keys_that_are_read():
    args = moved(sequences(torch.float32, 16, (0, 0, 100), (0, 0, 150)), device_for("triton"))
    plan = plan_for(windowed, args, "triton")
    assert plan.kernels[attention_in(plan)].dot["skipped"]
    schedules = plan.defaults() | {attention_in(plan): PackedTile(32, 16, 4, 2, 2)}
    check(windowed, *args, language="triton", plan=plan, schedules=schedules, slack=8)


@pytest.mark.parametrize("language", LANGUAGES)
def test_gradients_store_no_scores(language):
    device, module = device_for(language), FunctionModule(packed)
    args = moved(sequences(torch.float32, 16), device)
    trained = [each.requires_grad_() for each in args[:3]]
    plan = Plan(capture_training(module, describe_arguments(args, {}), device), Choices(), backend_for(language))
    assert max(each.numel for step in plan.steps.values() for each in step.writes) < 2 * args[0].numel()
    with torch.no_grad():
        args[0][:3] = args[0][140:] = torch.nan
    with numpy.errstate(all="ignore"):
        found = [torch.autograd.grad(f(*args).sin().sum(), trained) for f in (load(plan, module).fast, packed)]
    assert_same(*found, slack=16)


def test_long_fp32_sequences_are_scaled_into_fp16_and_keep_a_nan_to_themselves():
    q, k, v, *bounds = sequences(torch.float32, 16, (3, 70, 140), (9, 76, 140))
    q, k, v = (torch.cat([each] * 2) for each in (q, k, v))
    k[:9] = v[:9] = v[76] = v[140:] = torch.nan
    plan = check(packed, q, k, v, *bounds, language="triton", slack=8)
    assert set(plan.families.values()) == {"fp16x3"}


def test_other_forms_pad_their_keys(monkeypatch):
    monkeypatch.setattr("kernelwright.compiler.frontend.capture.ragged.packed.MAX_FEATURES", 0)
    plan = check(packed, *sequences(torch.float32, 16), language="triton", slack=8)
    assert set(plan.families.values()) == {"grouped"}


def test_a_nan_stays_in_its_own_sequence_on_a_cpu():
    q, k, v, *bounds = sequences(torch.float32, 16)
    q[95] = k[:9] = v[:9] = v[96] = torch.nan
    check(packed, q, k, v, *bounds, language="cpp", slack=8)


def test_a_gpu_reads_its_flag_without_waiting_for_attention(monkeypatch):
    monkeypatch.setattr(forward, "LONG_BYTES", 1)
    q, k, v, starts, key_starts = args = moved(sequences(torch.float16), device_for("triton"))
    plan = check(packed, *args, language="triton")
    if GPU:
        with torch.no_grad():
            broken = (q, k, v, starts, key_starts + 3 * (key_starts > 0))  # its last range is cut short
            assert_same(load(plan, FunctionModule(packed)).fast(*broken), packed(*broken))
    plan.regions[0].graph.device = torch.device("cuda")
    host = forward.Forward(plan.regions[0], plan.programs[0], "", [])
    ((at, _),) = host.host.early_flags.items()
    assert attention_in(plan) in [each.fingerprint for each in plan.programs[0].steps[at + 1 :]]
    source = plan.source("", plan.render(plan.defaults()))
    assert source.count("_mark_ready(") == source.count("_holds(") == 2, "each is defined, and called"


def test_a_gpu_stores_nothing_but_tables_and_the_result():
    cases = [(packed, sequences(torch.bfloat16)), (paged, pages(torch.float16)), (latent, latents(torch.bfloat16))]
    plans = [plan_for(target, moved(args, device_for("triton")), "triton") for target, args in cases]
    for plan in plans:
        stored = [each for step in plan.programs[0].steps for each in step.writes if each.dtype.is_floating_point]
        assert stored == plan.kernels[attention_in(plan)].writes and len(stored) == 1
    assert [set(plan.families.values()) for plan in plans] == [{"plain"}, {"split weights"}, {"packed"}]
    assert_builds([(plans[0], plans[0].defaults())], "sm_90")


@pytest.mark.parametrize("is_rounded", [False, True])
def test_dense_attention_takes_operands_as_they_were_before_widening(is_rounded):
    def attend(*parts):
        found = F.scaled_dot_product_attention(*(each.float() for each in parts), is_causal=True)
        return found.half() if is_rounded else found

    torch.manual_seed(0)
    plan = check(attend, *torch.randn(3, 1, 2, 70, 72).half(), language="triton", slack=1 if is_rounded else 4)
    assert set(plan.families.values()) == {"plain" if is_rounded else "split weights"}
    assert not any(each.dtype.is_floating_point for step in plan.programs[0].steps[:-1] for each in step.writes)
