"""Batches of small factorisations and solves, in registers."""

import pytest
import torch
from compiling import LANGUAGES, assert_builds, assert_same, check, device_for, load, moved, plan_for
from random_graphs import compiled
from torch import linalg

pytestmark = pytest.mark.parametrize("language", LANGUAGES)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def shuffled(count, size, dtype=torch.float32):
    """Well conditioned, but only with pivoting."""
    a = torch.randn(count, size, size, dtype=dtype) * (1 - torch.eye(size)) / size + 2 * torch.eye(size)
    return a * torch.randn(count, size, 1).sign() if size == 1 else torch.stack([x[torch.randperm(size)] for x in a])


def only_checks_are_left(plan):
    return all("check_errors" in x.call.function for x in plan.programs[0].steps if hasattr(x, "call"))


@pytest.mark.parametrize(("size", "dtype"), [(1, torch.float32), (3, torch.float64), (4, torch.float32)])
def test_with_pivoting(language, size, dtype):
    def function(a, b):
        solutions = linalg.solve(a, b), linalg.solve(a[0], b.mT, left=False), linalg.solve(a, b[..., 0])
        return solutions, linalg.inv(a), a.det(), a.slogdet(), linalg.lu_factor_ex(a), linalg.lu(b)

    a, b = shuffled(19, size, dtype), torch.randn(19, size, 2, dtype=dtype)
    assert only_checks_are_left(check(function, a, b, language=language, slack=4))


def test_solving_with_given_factors(language):
    def function(lu, pivots, b):
        return [linalg.lu_solve(lu, pivots, b, left=x, adjoint=y) for x in (True, False) for y in (True, False)]

    plan = check(function, *linalg.lu_factor(shuffled(9, 3)), torch.randn(9, 3, 3), language=language, slack=4)
    assert not plan.left_to_pytorch()


def test_positive_definite(language):
    def function(a, b):
        lower = linalg.cholesky(a)
        triangular = (
            linalg.solve_triangular(a, b, upper=True),
            linalg.solve_triangular(a, b.mT, upper=False, left=False),
        )
        return linalg.cholesky(a.triu(), upper=True), b.cholesky_solve(lower), lower.cholesky_inverse(), triangular

    a = shuffled(11, 3)
    assert only_checks_are_left(check(function, a @ a.mT, torch.randn(2, 1, 3, 2), language=language, slack=4))


def test_one_kernel_takes_in_what_makes_the_matrices(language):
    def function(a, b):
        return linalg.solve(a * 0.5 + torch.eye(6, device=a.device) * 9, b.exp())

    plan = check(function, torch.randn(40, 6, 6), torch.randn(40, 6), language=language)
    assert [len(each.reads) for each in plan.kernels.values() if len(each.values) > 100] == [2]
    if language == "triton":
        assert_builds([(plan, plan.defaults())], "sm_90")


@pytest.mark.parametrize("op", [linalg.inv, linalg.cholesky, lambda a: linalg.solve(a, a[..., 0])])
def test_a_singular_matrix_raises_as_in_eager(language, op):
    def function(a):
        return op(a * 2)

    a = torch.eye(3, device=device_for(language)).repeat(5, 1, 1)
    loaded = load(plan_for(function, (a,), language), function)
    a[3] = torch.tensor([[2.0, 2, 0], [2, 2, 0], [0, 0, 1]])
    with pytest.raises(linalg.LinAlgError) as theirs:
        function(a)
    with pytest.raises(linalg.LinAlgError) as ours:
        loaded.fast(a)
    assert loaded.runs and str(ours.value) == str(theirs.value)


def test_a_singular_determinant(language):
    a = torch.tensor([[[1.0, 2], [2, 4]], [[0, 0], [0, 0]], [[0, 1], [1, 0]]])
    check(lambda a: (a.det(), a.slogdet(), linalg.inv_ex(a).info), a, language=language)


def test_gradients(language):
    def function(a, b):
        return (
            linalg.solve(a, b).sin().sum() + linalg.inv(a).exp().sum() + linalg.cholesky(a @ a.mT).sum() + a.det().sum()
        )

    inputs = [x.requires_grad_() for x in moved([shuffled(6, 3), torch.randn(6, 3, 2)], device_for(language))]
    loaded, _ = compiled(function, inputs, language, trains=True)
    assert_same(*(torch.autograd.grad(each(*inputs), inputs) for each in (loaded.fast, function)), slack=8)
    assert loaded.runs and not any(f"aten.linalg_{op}" in loaded.source for op in ("inv_ex", "cholesky_ex", "lu_solve"))
