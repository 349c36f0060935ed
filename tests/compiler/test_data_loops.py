"""Loops that data ends: the body is compiled once, and runs as often as in eager."""

import pytest
import torch
from compiler.guarded import Calling, optimised
from compiler.test_ragged import runs_kernels
from compiling import assert_same, backend_for, device_for, load, moved, plan_for
from torch import nn

from kernelwright.compiler.api import Choices, NotCapturable, Plan, capture_forms, describe_arguments


def halved(x):
    x, steps = x.clone(), 0
    while x.max() > 20:
        x /= 2
        steps += 1
    return x, steps


def sinkhorn(x, most=100):
    kernel, u = torch.exp(-(x[:, None] - x).abs() / x.max()), torch.ones_like(x)
    for _ in range(most):
        last, v = u, 1 / (kernel.t() @ u)
        u = 1 / (kernel @ v)
        if (u - last).abs().max() < 1e-2:
            break
    return u[:, None] * kernel * v


def returns_early(x):
    history = torch.zeros(12)
    for step in range(0, 24, 2):
        x = x * 0.7
        if step % 4:
            continue
        history[step // 2] = x.max()
        if x.max() < 1:
            return history * step
    else:
        history = -history
    return history + 1


def nested(x):
    count = 0
    while x.max() > 1:
        pair = x, x * 2
        while pair[1].sum().item() > 3:
            pair, count = (pair[1], pair[0] * 0.3), count + 1
        x = x * 0.25 + pair[1] * 0.1
    return x * count


def to_the_longest(x):
    state, lengths = torch.zeros(6), x.log1p().long()
    for step in range(int(lengths.max())):
        state = torch.where(step < lengths, torch.tanh(state + x), state)
    return state


def few_steps(x):
    for scale in (0.5, 0.25, 0.1):
        x = x * scale
        if torch.allclose(x, torch.zeros(6), atol=1):
            break
    return x + scale


def power_iteration(x):
    """`last` starts as a number, and becomes a tensor after the `break`."""
    matrix, vector, last = torch.diag(x / x.max()), torch.ones(6), float("inf")
    for _ in range(99):
        size = (vector := matrix @ vector).norm()
        if abs(size - last) < 1e-2:
            break
        vector, last = vector / size, size
    return vector * last


def sums_from_zero(x):
    total, counts, state = 0, torch.zeros(3), None
    while x.max() > 0.1:
        x = x / 2
        last = x.log()
        total = total + last.sum()
        counts[x.argmin().item() % 3] += x.max()
    for _ in range(int(counts.max()) + 1):
        state = x if state is None else state.cos()
    return total * last, counts, state + 1


def keeps_its_steps(x):
    steps, errors = [x + 1], []
    for _ in range(30):
        x = x / 2
        errors.append(x.max().item())
        if x.max() < 0.1:
            break
        steps.append(x.log())
    return torch.stack(steps, 1), steps[-1] * len(steps) + sum(errors)


def suppressed(x):
    keep = torch.ones(6, dtype=torch.bool)
    for at in range(6):
        if keep[at]:
            keep[at + 1 :] &= x[at + 1 :] > x[at] / 2
    return x * keep


def drawn(size):
    return (torch.rand(6, generator=torch.Generator().manual_seed(size)) + 0.1) * 4**size


@pytest.mark.parametrize(
    ("loop", "language", "bodies"),
    [
        (halved, "cpp", 1),
        (sinkhorn, "cpp", 1),
        (returns_early, "cpp", 1),
        (nested, "cpp", 2),
        (to_the_longest, "cpp", 1),
        (few_steps, "cpp", 0),
        (power_iteration, "cpp", 1),
        (sums_from_zero, "cpp", 2),
        (keeps_its_steps, "cpp", 1),
        (suppressed, "cpp", 0),
        (halved, "triton", 1),
        (sinkhorn, "triton", 1),
    ],
)
def test_one_capture_serves_any_number_of_steps(loop, language, bodies):
    device = device_for(language)
    plan = plan_for(loop, moved((drawn(2),), device), language)
    result = load(plan, loop)
    assert [bool(x.kernels) for region, x in zip(plan.regions, plan.programs, strict=True) if region.is_body] == [
        True
    ] * bodies
    assert all(runs_kernels(result, loop, moved(drawn(size), device)) for size in (0, 2, 3, 6))


def test_the_trace_does_not_grow_with_the_most_steps():
    def ops(most):
        plan = plan_for(lambda x: sinkhorn(x, most), (drawn(1),), "cpp")
        return [len(each.graph.nodes()) for each in plan.regions]

    assert ops(20) == ops(10**6)


def test_an_argument_that_no_step_replaces_is_returned_itself():
    def shrunk(x):
        while x.max() > 2:
            x = x / 2
        return x

    result, small = optimised(shrunk, drawn(3)), drawn(0)
    assert runs_kernels(result, shrunk, drawn(4))
    with pytest.warns(Warning):
        assert result.fast(small) is small


def test_an_argument_is_returned_itself_only_if_every_step_keeps_it():
    def adaptive(x):
        size = 1.0
        for _ in range(9):
            if x.max() * size < 4:
                x = x + size
            size /= 2
            if size * x.min() < 0.01:
                break
        return x

    result, large = optimised(adaptive, drawn(1)), drawn(9)
    assert all(runs_kernels(result, adaptive, drawn(size)) for size in (0, 2, 3))
    with pytest.warns(Warning):
        assert result.fast(large) is large


def test_a_step_that_writes_out_of_range_raises():
    def noted(x):
        peaks, at = torch.zeros(4), 0
        while x.max() > 1:
            x = x / 2
            peaks[at] = x.max()
            at += 1
        return peaks

    result = optimised(noted, drawn(1))
    assert runs_kernels(result, noted, drawn(1))
    with pytest.raises((IndexError, RuntimeError)):
        result.fast(drawn(6))


def test_a_loop_that_ends_before_a_variable_has_its_type_runs_the_original():
    def summed(x):
        total = 0
        while x.max() > 2:
            x, total = x / 2, total + x.sum()
        return x * 2, total

    result = optimised(summed, drawn(3))
    assert [runs_kernels(result, summed, drawn(size)) for size in (0, 4)] == [False, True]


def test_a_loop_follows_a_dynamic_size():
    x, module = drawn(3), Calling(halved)
    form = describe_arguments((x,), {}, {id(x): {0: "size"}})
    result = load(Plan(capture_forms(module, [form], x.device, False), Choices(), backend_for("cpp")), module)
    assert all(runs_kernels(result, halved, drawn(5).repeat(count)) for count in (1, 7))


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(6, 6)

    def forward(self, x):
        scores = self.gate(x)
        with torch.no_grad():
            weights = sinkhorn(scores.sigmoid())
        return weights @ scores


def test_a_loop_without_gradients_is_part_of_a_training_step():
    torch.manual_seed(0)
    result = optimised(model := Routed(), drawn(0), backward=True)
    found = [torch.autograd.grad(each(drawn(1)).sin().sum(), model.gate.weight) for each in (result.fast, model)]
    assert result.runs
    assert_same(*found, slack=8)


def keeps_a_list(x):
    peaks = []
    while x.max() > 1:
        x = x / 2
        peaks.append(x.max())
    return x * len(peaks)


def draws(x):
    while x.max() > 1:
        x = x * torch.rand(6)
    return x + 1


def grows(x):
    while x.sum() < 100:
        x = torch.cat([x, x])
    return x + 1


@pytest.mark.parametrize("loop", [keeps_a_list, draws, grows])
def test_what_a_body_cannot_carry_is_not_captured(loop):
    with pytest.raises(NotCapturable, match="depends on the values"):
        optimised(loop, drawn(1))
