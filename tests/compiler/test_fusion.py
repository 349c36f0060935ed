"""How many kernels a program takes, what it keeps in memory, and random graphs against eager."""

import random

import pytest
import torch
import torch.nn.functional as F
from compiling import LANGUAGES, check, device_for, load, plan_for

from kernelwright.compiler.fusion import Choices


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(len(shape) + sum(shape)))


def rope(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def adam(p, g, m, v, lr):
    m.mul_(0.9).add_(g, alpha=0.1)
    v.mul_(0.999).addcmul_(g, g, value=0.001)
    p.addcdiv_(m, v.abs().sqrt() + 1e-3, value=-lr)


def jacobi(u):
    for _ in range(6):
        new = u.clone()
        new[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4
        u = new
    return u


def recurrence(x):
    out, state = torch.zeros_like(x), torch.zeros_like(x[:, 0])
    for step in range(x.shape[1]):
        state = torch.tanh(0.9 * state + x[:, step])
        out[:, step] = state
    return out


def overwritten_rows(x):
    out = x * 2
    for row in (0, 2, 4, 6, 2):
        out[row] = out[row + 1].exp() + out[0]
    return out


COUNTS = {
    "channel softmax": (lambda x: (x * 2).softmax(1).tanh(), [(2, 5, 6, 7)], 1),
    "group norm, then pooling": (lambda x: F.max_pool2d(F.group_norm(x, 2).relu(), 2), [(2, 4, 6, 8)], 2),
    "masked cumsum": (lambda x, y: (x * (y > 0)).cumsum(1) + y, [(5, 33), (5, 33)], 1),
    "linear, then sum": (lambda x, w: (F.linear(x, w).sigmoid() / 2).sum(1), [(5, 8), (20, 8)], 1),
    "residual and norm": (lambda x, y: (x + y, F.layer_norm(x + y, (40,))), [(3, 5, 40), (3, 5, 40)], 1),
    "siblings": (lambda x: (x.sum(1), x.amax(1), x.exp()), [(6, 40)], 1),
    "unrelated but small": (lambda x, y: (x.exp(), y.sin()), [(6, 40), (40, 6)], 1),
    "rows, then columns": (lambda x: x.softmax(1).sum(0), [(20, 30)], 2),
    "through a transpose": (lambda x: x.softmax(1).t().contiguous(), [(20, 30)], 1),
    "rope": (rope, [(2, 5, 32), (5, 32), (5, 32)], 1),
    "stencil chain": (jacobi, [(12, 20)], 6),
    "recurrence": (recurrence, [(7, 30)], 1),
}


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize("name", COUNTS)
def test_kernel_counts(name, language):
    function, shapes, count = COUNTS[name]
    plan = check(function, *(randn(*shape) + at for at, shape in enumerate(shapes)), language=language, slack=2)
    assert len(plan.programs[0].kernels) == count


@pytest.mark.parametrize("language", LANGUAGES)
def test_an_optimiser_step_writes_in_place(language):
    plan = check(adam, *(randn(9, 20) + at for at in range(4)), 0.01, language=language, slack=4)
    assert len(plan.programs[0].kernels) == 1
    assert plan.programs[0].peak_bytes() == 0


@pytest.mark.parametrize("language", LANGUAGES)
def test_updates_that_read_their_own_neighbours(language):
    def smear(x, y):
        x[1:] += x[:-1].clone()
        y.copy_(y.flip(1))
        return x, y[0]

    check(smear, randn(9, 20), randn(20, 9).t(), language=language)
    check(overwritten_rows, randn(8, 20) / 4, language=language)


def test_an_epilogue_reuses_the_librarys_output():
    plan = plan_for(lambda x, w: F.gelu(x @ w) * 2, (randn(64, 8), randn(8, 64)), "cpp")
    assert plan.programs[0].peak_bytes() == 64 * 64 * 4


def test_a_running_total_does_not_keep_every_term_alive():
    def total(x, w):
        return sum(x @ (w + step) for step in range(12))

    plan = plan_for(total, (randn(1024, 8), randn(8, 512)), "cpp")
    assert plan.programs[0].peak_bytes() < 2.1 * 1024 * 512 * 4


def test_a_refusal_gives_its_reason():
    plan = plan_for(lambda x: x.softmax(1).sum(0), (randn(20, 30),), "cpp")
    assert any("another row" in reason for reason in plan.programs[0].refusals)


def random_function(seed):
    """A seeded chain of ops over a pool of tensors, whose shapes are all permutations of one."""

    draws = random.Random(seed).choices(range(1 << 20), k=59)

    def function(x):
        left, pool = list(draws), [x, x.tanh()]

        def choice(among):
            return among[left.pop() % len(among)]

        for _ in range(14):
            a, b, dim = choice(pool[-3:]), choice(pool), choice(range(3))
            b = b.reshape(a.shape)
            moves = [
                lambda a, b, dim: a + b / 2,
                lambda a, b, dim: torch.maximum(a, b.flip(dim)),
                lambda a, b, dim: a * b.sigmoid(),
                lambda a, b, dim: a.softmax(dim) * 3,
                lambda a, b, dim: a - b.mean(dim, keepdim=True),
                lambda a, b, dim: a.tanh().cumsum(dim) / 2,
                lambda a, b, dim: a.transpose(dim, 0),
                lambda a, b, dim: a.reshape(a.shape[::-1]),
                lambda a, b, dim: a.roll(1, dim) - b,
                lambda a, b, dim: F.avg_pool2d(a, 3, 1, 1),
                lambda a, b, dim: torch.cat([a.narrow(dim, 1, a.shape[dim] - 1), b.amax(dim, True)], dim),
                lambda a, b, dim: F.layer_norm(a + b.sin(), a.shape[1:]),
                lambda a, b, dim: a.sort(dim).values,
            ]
            pool.append(choice(moves)(a, b, dim))
        return pool[-1], choice(pool[2:]).sum(choice(range(3))), choice(pool[2:])

    return function


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize("seed", range(8))
def test_random_graphs(seed, language):
    choices = [Choices(), Choices(recompute=80), Choices(recompute=2, unrolled_taps=0), Choices(horizontal=False)]
    check(random_function(seed), randn(4, 6, 18), language=language, choices=choices[seed % 4], slack=16)


@pytest.mark.parametrize("language", LANGUAGES)
def test_many_updates_share_a_launch_and_autograd_still_sees_each(language):
    def rotate(*tensors):
        new = [each.flip(0) + other for each, other in zip(tensors, tensors[::-1], strict=True)]
        for each, value in zip(tensors, new, strict=True):
            each.copy_(value)
        return tensors[0], new[1] * 2

    tensors = [torch.randn(5, device=device_for(language)) for _ in range(6)]
    loaded = load(check(rotate, *tensors, language=language), rotate)
    with torch.no_grad():
        assert loaded.fast(*tensors)[0].data_ptr() == tensors[0].data_ptr()
    assert loaded.source.count("_foreach_copy_") == 1 and all(each._version for each in tensors)
