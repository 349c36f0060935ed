"""Gradients through loops that data ends: eager's for any number of steps, from one capture."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from compiler.guarded import Calling, optimised
from compiler.test_data_loops import drawn, keeps_its_steps, nested, returns_early, sinkhorn
from compiling import assert_same, backend_for, device_for, load, moved
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from kernelwright.compiler.api import Choices, Plan, capture_forms, describe_arguments


def planned(target, *args, language="cpp", dynamic=None):
    module = target if isinstance(target, nn.Module) else Calling(target)
    regions = capture_forms(module, [describe_arguments(args, {}, dynamic or {})], args[0].device, True)
    return Plan(regions, Choices(), backend_for(language)), module


def trains_alike(result, target, *args):
    """Compares results and gradients with the original's, and says whether the kernels ran."""
    usage = type(result.fast).forward.__globals__["_USAGE"]
    weights, before, found = list(getattr(target, "parameters", list)()), usage.kernel_calls, []
    for function in (result.fast, target):
        given = [each.detach().clone().requires_grad_(each.requires_grad) for each in args]
        with warnings.catch_warnings(action="ignore"):
            outputs = tree_leaves(function(*given))
        loss = sum(each.sin().sum() for each in outputs if getattr(each, "requires_grad", False))
        trained = [*weights, *(each for each in given if each.requires_grad)]
        found.append((outputs, torch.autograd.grad(loss, trained, allow_unused=True)))
    assert_same(*found, slack=64)
    return usage.kernel_calls > before


def newton_root(x):
    """The root needs a gradient only after a step. The error has none, and an infinite derivative at the end."""
    root, error = torch.ones(6), torch.ones(())
    while error > 0:
        last, root = root, torch.minimum(root * 3, x)
        error = (root - last).square().sum().sqrt()
    return root * x


def conjugate_gradients(x):
    """It has work after its `break`, which would divide zero by zero."""
    matrix = torch.diag(x.log1p().floor() + 1) * x.mean().sigmoid()
    solution, residual, direction = torch.zeros(6), x.sin(), x.sin()
    for _ in range(20):
        size, image = residual @ residual, matrix @ direction
        rate = size / (direction @ image)
        solution, residual = solution + rate * direction, residual - rate * image
        if residual.norm() < 1e-3:
            break
        direction = residual + (residual @ residual / size) * direction
    return solution


def stops_before_a_root(x):
    for _ in range(30):
        x = x * 0.5 - 0.1
        if x.min() < 0:
            break
        x = x + x.sqrt() * 0.01
    return x


def in_place(x):
    x, peaks, at = x * 1, torch.zeros(20), 0
    while x.max() > 0.2:
        x /= 2
        peaks[at] = x.sum().log()
        at += 1
    return x, peaks


def solves(x):
    matrix, y = torch.eye(6) * 2 + x.sigmoid() * 0.1, x * 1
    while y.abs().max() > 0.1:
        y = torch.linalg.solve(matrix + y.tanh()[:, None] * 0.1, y)
    return y * 3


def to_the_longest(x):
    state, lengths = torch.zeros(6), x.log1p().long()
    for step in range(int(lengths.max()) + 1):
        state = torch.where(step < lengths, torch.tanh(state + x.log() / 9), state)
    return state


def few_steps(x):
    for _ in range(4):
        x = x.log()
        if x.min() < 0:
            break
    return x


class Equilibrium(nn.Module):
    def __init__(self):
        super().__init__()
        self.inject, self.mix, self.norm = nn.Linear(6, 6), nn.Linear(6, 6), nn.LayerNorm(6)

    def forward(self, x):
        state = torch.zeros(6)
        for step in range(50):
            new = self.norm(F.gelu(self.mix(state) * 0.3 + self.inject(x.sin())))
            if (new - state).norm() * x.max() < 1e-2:
                return new
            state = state + (new - state) / (1 + step * 0.01)
        return state


class Alternating(nn.Module):
    def __init__(self):
        super().__init__()
        self.even, self.odd = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        steps, state = 0, x.sin()
        while x.max() > 4.0**steps * 2:
            state = self.odd(state) if steps % 2 else self.even(state).tanh()
            steps += 1
        return state * x


FUNCTIONS = (sinkhorn, returns_early, nested, to_the_longest, newton_root, conjugate_gradients, stops_before_a_root)


@pytest.mark.parametrize(
    ("loop", "language"),
    [
        *((each, "cpp") for each in (*FUNCTIONS, keeps_its_steps, in_place, solves, few_steps, Equilibrium)),
        (sinkhorn, "triton"),
        (stops_before_a_root, "triton"),
    ],
)
def test_one_capture_serves_any_number_of_steps(loop, language):
    torch.manual_seed(0)
    device = device_for(language)
    loop = loop().to(device) if isinstance(loop, type) else loop
    plan, module = planned(loop, moved(drawn(2), device).requires_grad_(), language=language)
    result = load(plan, module)
    assert all(trains_alike(result, module, moved(drawn(size), device).requires_grad_()) for size in (1, 2, 3, 5))


def test_no_step_gives_the_first_states_gradient():
    def shrunk(x):
        y = x.square()
        while y.max() > 2:
            y = y / (2 + x)
        return y * 3

    result = optimised(shrunk, drawn(2).requires_grad_(), backward=True)
    assert all(trains_alike(result, shrunk, drawn(size).requires_grad_()) for size in (0, 3))


def test_a_weight_that_no_step_reads_has_no_gradient():
    torch.manual_seed(0)
    result = optimised(model := Alternating(), drawn(3).requires_grad_(), backward=True)
    assert [
        trains_alike(result, model, torch.full((6,), size, requires_grad=True)) for size in (1.0, 3.0, 9.0, 999.0)
    ] == [0, 0, 1, 1]


def test_both_sides_of_a_branch_have_gradients():
    def folded(x):
        return x.log() if x.min() > 0 else x.square()

    result = optimised(folded, drawn(0).requires_grad_(), backward=True)
    assert all(trains_alike(result, folded, x.requires_grad_()) for x in (drawn(1), torch.arange(6.0)))


def test_a_weight_that_only_a_variable_of_one_side_holds_has_no_gradient_on_the_other():
    def chosen(x, weight):
        scaled = x * weight
        return (scaled if x.max() > 2 else x * 2).sin()

    weight = drawn(0).requires_grad_()
    result = optimised(chosen, drawn(3).requires_grad_(), weight, backward=True)
    assert [trains_alike(result, chosen, drawn(size).requires_grad_(), weight) for size in (0, 2)] == [False, True]


def test_the_trace_does_not_grow_with_the_most_steps():
    def ops(most):
        plan, _ = planned(lambda x: sinkhorn(x, most), drawn(1).requires_grad_())
        return [len(each.graph.nodes()) for each in plan.regions]

    assert ops(20) == ops(10**6)


def test_a_dynamic_size():
    x = drawn(3).requires_grad_()
    plan, module = planned(sinkhorn, x, dynamic={id(x): {0: "size"}})
    result = load(plan, module)
    assert all(trains_alike(result, module, drawn(5).repeat(count).requires_grad_()) for count in (1, 3))


def test_the_tape_serves_two_backward_passes_and_a_checkpoint():
    result = optimised(nested, x := drawn(3).requires_grad_(), backward=True)
    wanted, loss = torch.autograd.grad(nested(x).sum(), x), result.fast(x).sum()
    for each in (loss, loss, checkpoint(result.fast, x, use_reentrant=False).sum()):
        assert_same(torch.autograd.grad(each, x, retain_graph=True), wanted, slack=8)
    assert type(result.fast).forward.__globals__["_USAGE"].kernel_calls >= 2
