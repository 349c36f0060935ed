"""What eager's backward pass does not reach for some data: its gradient stays None, and it sends no 0 * inf on."""

import warnings

import pytest
import torch
from compiler.guarded import optimised
from random_data_loops import with_gradients

from kernelwright.compiler.api import NotCapturable

SIZES = 0.5, 1.5, 2.5, 3.5, 5.0, 12.0, 20.0
"""Halving takes 0, 1, 2, 2, 3, 4 and 5 steps to bring these under 1."""


def chain(x, w, v):
    a, b, c, d = x * 1, x * 2, x * 3, x * 4
    while x.max() > 1:
        a, b, c, d, x = b.sin(), c.sin(), d.sin(), d * w, x / 2
    return a * v


def chain_in_place(x, w, v):
    a, b, c = x * 1, x * 1, x * 1
    while x.max() > 1:
        a += b
        b += c
        c += w
        x = x / 2
    return a * v


def swapped(x, w, v):
    a, b = x * w, x * 2
    while x.max() > 1:
        a, b, x = b.sin(), a.cos(), x / 2
    return a * v


def never_mixed(x, w, v):
    a, b = x * w, x * v
    while x.max() > 1:
        a, b, x = a.sin(), b.cos(), x / 2
    return a * 2, b * 2


def dropped_by_a_branch(x, w, v):
    a = x * v
    while x.max() > 1:
        a, x = a * w if x.max() < 9 else x * w, x / 2
    return a * w


def nested(x, w, v):
    a, b, c = x * 1, x * 2, x * 3
    while x.max() > 1:
        y, x = x * 1, x / 2
        while y.max() > 4:
            a, b, c, y = b.sin(), c.sin(), c * w, y / 3
    return a * v


def last_of_a_list(x, w, v):
    kept = [x * w]
    for _ in range(30):
        if x.max() < 1:
            break
        kept.append(x * v * w if x.max() > 1.4 else x * v)
        x = x / 2
    return kept[-1] * v


def one_of_two_results(x, w, v):
    return (x * w if x.max() > 3 else x * 2).sin(), w * v


def chosen_for_each_sequence(x, w, v):
    a, b, out = w * 2, v * 2, []
    for i in range(4):
        weight = a if x[i] > x.mean().clamp(max=4) else b
        out.append(weight * x[: int(x[i].clamp(1, 3))].sum())
    return torch.stack(out)


def root(x, w):
    """From 3 on it is zero, and its derivative infinite."""
    return ((3 - x).relu() * w * w).sqrt()


def root_before_a_branch(x, w, v):
    norm = root(x, w).sum()
    return (x * w / norm if norm > 0 else x * w) * v


def root_before_a_loop(x, w, v):
    y = root(x, w)
    while x.max() > 2:
        y, x = x * w, x / 2
    return y * v


def root_that_a_later_step_drops(x, w, v):
    y = x * w
    while x.max() > 1:
        y, x = (y * 2 if x.max() > 2 else x * w) + root(x, w), x / 2
    return y * v


def root_in_an_unused_loop(x, w, v):
    y, z = x * w, x * 1
    while z.max() > 1:
        y, z = y + root(z, w), z / 2
    return (y if x.max() < 3 else x * w) * v


def root_for_each_sequence(x, w, v):
    out = torch.zeros_like(x)
    for i in range(4):
        part = ((x[i] - x.mean()) * w * w)[: int(x[i].clamp(1, 3))]
        roots = part.sqrt()
        if part.min() > 0:
            out[i] = roots.sum()
    return out * v


def drawn(size):
    x = size - torch.tensor([0.0, 0.01, 0.04, 0.05])
    return [each.double().requires_grad_() for each in (x, torch.randn(4), torch.randn(4))]


def calls_served(program):
    """Compares it with eager at each size, and says at which the kernels ran."""
    torch.manual_seed(0)
    fast, ran = optimised(program, *drawn(40), backward=True).fast, ""
    usage = type(fast).forward.__globals__["_USAGE"]
    for args in map(drawn, SIZES):
        before = usage.kernel_calls
        with warnings.catch_warnings(action="ignore"):
            torch.testing.assert_close(with_gradients(fast, args), with_gradients(program, args))
        ran += str(usage.kernel_calls - before)
    return ran


@pytest.mark.parametrize(
    ("program", "served"),
    [
        (chain, "0000011"),
        (chain_in_place, "0000111"),
        (swapped, "1011010"),
        (never_mixed, "1111111"),
        (dropped_by_a_branch, "1111100"),
        (nested, "0000001"),
        (last_of_a_list, "1101010"),
        (one_of_two_results, "0001111"),
        (chosen_for_each_sequence, "1111000"),
        (root_before_a_branch, "1111111"),
        (root_before_a_loop, "1111111"),
        (root_that_a_later_step_drops, "1111111"),
        (root_in_an_unused_loop, "1111111"),
        (root_for_each_sequence, "1111111"),
    ],
)
def test_gradients_are_eagers_and_the_kernels_run_if_none_is_missing(program, served):
    assert calls_served(program) == served


def first_of_a_list(x, w, v):
    kept = [x * w]
    for _ in range(30):
        if x.max() < 1:
            break
        kept.append(x * v)
        x = x / 2
    return kept[0] * 2


def first_of_the_sequences(x, w, v):
    a, b, out = w * 2, v * 2, []
    for i in range(4):
        weight = a if x[i] > x.mean() else b
        out.append(weight * x[: int(x[i].clamp(1, 3))].sum())
    return out[0] * 2


@pytest.mark.parametrize("program", [first_of_a_list, first_of_the_sequences])
def test_an_element_gets_no_gradient_for_the_others_weights(program):
    with pytest.raises(NotCapturable, match=r"it trains (an|one) element"):
        optimised(program, *drawn(40), backward=True)


def loop_under_no_grad(x, w, v):
    y = x * w
    with torch.no_grad():
        while x.max() > 1:
            y, x = y / 2, x / 2
    return y * v


def branch_under_no_grad(x, w, v):
    y = x * w
    with torch.no_grad():
        if x.max() > 2:
            y = y / 2
    return y * v


def parts(x):
    first = (x[0] > 2).long() + 1
    return torch.stack([first, 4 - first]).tolist()


def handed_on_under_no_grad(x, w, v):
    pieces, sums = (x * w).split(parts(x)), []
    with torch.no_grad():
        for piece in pieces:
            sums.append(piece)
    return torch.cat(sums) * v


def split_under_no_grad(x, w, v):
    with torch.no_grad():
        pieces = w.split(parts(x))
    return torch.stack([piece.sum() for piece in pieces]) * v[:2]


def read_under_no_grad(x, w, v):
    sums = [piece.sum() for piece in w.split(parts(x))]
    with torch.no_grad():
        last = sums[-1]
    return last * v


def summed_under_no_grad(x, w, v):
    total = w * 2
    for piece in w.split(parts(x)):
        with torch.no_grad():
            total = total + piece.sum()
    return total * v


def data_of_a_selection(x, w, v):
    rows = (x * w)[v > v.min()]
    return (rows - rows.data.mean()).square().sum() + rows.real.sum()


@pytest.mark.parametrize(
    "program",
    [
        loop_under_no_grad,
        branch_under_no_grad,
        handed_on_under_no_grad,
        split_under_no_grad,
        read_under_no_grad,
        summed_under_no_grad,
        data_of_a_selection,
    ],
)
def test_no_grad_stops_the_gradients_that_it_does_in_eager(program):
    assert "1" in calls_served(program)


def test_a_write_under_no_grad_does_not_stop_a_selections_gradient():
    def straight_through(x, w, v):
        rows = (x * w)[v > 0]
        with torch.no_grad():
            rows.clamp_(-1, 1)
        return rows.square().sum()

    with pytest.raises(NotCapturable):
        optimised(straight_through, *drawn(40), backward=True)
