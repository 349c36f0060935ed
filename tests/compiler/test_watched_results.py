"""What autograd shows of a result: whether it needs a gradient, and what a hook on it sees."""

import pytest
import torch
from compiler.guarded import optimised


def selected(x, w):
    rows = (x * w)[x[:, 0] > 0]
    return rows, rows.sin().sum()


def selected_columns(x, w):
    columns = (x * w).t()[:, x[:, 0] > 0]
    return columns.square().mean(), columns


def selected_twice(x, w):
    rows = (x * w)[x[:, 0] > 0]
    return rows, rows.sin().sum(), rows


def selected_from_a_result(x, w):
    whole = x * w
    rows = whole[x[:, 0] > 0]
    later = rows.tanh()
    return later.amax(), later, rows, whole


def selected_beside_another_loss(x, w):
    whole = x * w
    return whole[x[:, 0] > 0], whole.sin().sum()


def from_a_branch(x, w):
    if x.sum() > 0:
        z = x * w
        loss = z.sin().sum()
    else:
        z = x + w
        loss = z.cos().mean()
    return z, loss


def from_a_loop(x, w):
    z, loss = x * w, w.sum()
    while x.abs().max() > 0.5:
        z, x = (z * w).tanh(), x / 2
        loss = loss + z.square().sum()
    return z, loss


def from_a_loop_that_breaks(x, w):
    z, loss = x * w, w.sum()
    for _ in range(20):
        z, x = (z * w).tanh(), x / 2
        loss = loss + z.square().sum()
        if x.abs().max() < 0.5:
            break
    return z, loss


def from_the_step_before(x, w):
    z, before = x * w, x + w
    while x.abs().max() > 0.5:
        before, z, x = z, (z * w).tanh(), x / 2
    return before, z.sum()


def last_of_a_list(x, w):
    kept, loss = [x * w], w.sum()
    for _ in range(20):
        if x.abs().max() < 0.5:
            break
        z, x = (x * w).tanh(), x / 2
        kept.append(z)
        loss = loss + z.square().sum()
    return kept[-1], loss


def written_in_a_branch(x, w):
    z = x * w
    loss = (z * 2).sin().sum()
    if x.sum() <= 0:
        z[0] = w
    return z, loss


def added_to_in_a_loop(x, w):
    z, loss = x * w, w.sum()
    while x.abs().max() > 0.5:
        z += w
        loss, x = loss + (z * 2).sin().sum(), x / 2
    return z, loss


def examples():
    torch.manual_seed(0)
    x, w = torch.randn(9, 4), torch.randn(4, requires_grad=True)
    return [(x, w), (-x, w)]


@pytest.mark.parametrize(
    "function",
    [
        selected,
        selected_columns,
        selected_twice,
        selected_from_a_result,
        selected_beside_another_loss,
        from_a_branch,
        from_a_loop,
        from_a_loop_that_breaks,
        from_the_step_before,
        last_of_a_list,
        written_in_a_branch,
        added_to_in_a_loop,
    ],
)
def test_a_result_that_depends_on_data_gets_the_gradient_of_its_loss(function):
    def seen(forward, x, w):
        found = []
        for use in ("plain", "retain_grad", "hook", "grad", "create_graph"):
            results, w.grad = forward(x, w), None
            loss, tensors = next(each for each in results if not each.dim()), [each for each in results if each.dim()]
            if use == "grad":
                found.append(torch.autograd.grad(loss, tensors, allow_unused=True))
                continue
            for each in tensors:
                each.retain_grad() if use == "retain_grad" else each.register_hook(torch.sin) if use == "hook" else None
            total = loss + tensors[0].cos().sum()
            if use == "create_graph":
                total = torch.autograd.grad(total, w, create_graph=True)[0].square().sum()
            total.backward()
            found.append([results, w.grad, [each.grad for each in tensors if each.retains_grad]])
        return found

    loaded = optimised(function, *examples()[0], backward=True)
    for args in examples():
        torch.testing.assert_close(seen(loaded.fast, *args), seen(function, *args), rtol=1e-4, atol=1e-4)
    assert loaded.runs


def test_a_hook_raises_if_data_decides_which_result_follows_from_which():
    def either_way(x, w):
        if x.sum() > 0:
            a = x * w
            b = a.sin()
        else:
            b = x + w
            a = b.cos()
        return a, b

    loaded = optimised(either_way, *(args := examples()[0]), backward=True)
    ours, theirs = (torch.autograd.grad(sum(f(*args)).sum(), args[1]) for f in (loaded.fast, either_way))
    torch.testing.assert_close(ours, theirs)
    for each in (results := loaded.fast(*args)):
        each.retain_grad()
    with pytest.raises(RuntimeError, match="data decides"):
        sum(results).sum().backward()


def test_a_result_needs_a_gradient_only_if_what_it_follows_from_does():
    def apart(x, w):
        return x.sin(), (y := x.sqrt() * w), y.sum(), w.exp(), x.detach() * 2

    x, w = torch.arange(4.0), torch.arange(4.0) / 3
    loaded = optimised(apart, x, w, backward=True)
    for needs in [(False, True), (True, False), (True, True), (False, False)]:
        args = [each.clone().requires_grad_(flag) for each, flag in zip((x, w), needs, strict=True)]
        ours, theirs = loaded.fast(*args), apart(*args)
        assert [each.requires_grad for each in ours] == [each.requires_grad for each in theirs]
        if wanted := [each for each in args if each.requires_grad]:
            found = [torch.autograd.grad(sum(each).sum(), [*wanted, each[1]]) for each in (ours, theirs)]
            torch.testing.assert_close(*found, equal_nan=True)
    assert len(loaded.runs) >= 4
