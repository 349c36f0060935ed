"""A few rows times a matrix, on a CPU."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from compiling import plan_for
from products import Net, after, assert_right
from torch import nn

from kernelwright.compiler.codegen.cpp.backend import CppBackend
from kernelwright.compiler.fusion import Choices


@pytest.mark.parametrize("seed", range(6))
def test_it_is_right_at_awkward_sizes_and_takes_its_epilogue(seed):
    draw, dtype = random.Random(seed), (torch.float32, torch.bfloat16, torch.float16)[seed % 3]
    torch.manual_seed(seed)
    rows, columns, k = draw.randint(1, 8), draw.randint(1, 70), draw.choice([64, 77, 2048 + 13])
    model, x = after(nn.Linear(k, columns), F.silu).to(dtype), torch.randn(k, rows).to(dtype).T
    x[-1, -1] = math.nan if rows > 1 else 1
    backend = CppBackend((4, 8, 16)[seed // 2])
    plan = plan_for(model, (x,), "cpp", choices=Choices(family="gemv"), backend=backend)
    ((key, kernel),) = plan.kernels.items()
    assert "gemv" in plan.families.values() and not plan.left_to_pytorch()
    for config in [*backend.seeds(kernel), *backend.neighbours(kernel, backend.seeds(kernel)[0])[:1]]:
        assert_right(plan, model, (x,), {key: config})


def test_a_batch_of_queries_reads_its_keys_where_they_lie():
    model, args = Net(lambda q, keys: q @ keys[:, :, 3:40].mT), (torch.randn(2, 3, 1, 64), torch.randn(2, 3, 50, 64))
    plan = plan_for(model, args, "cpp", choices=Choices(family="gemv"))
    assert list(plan.families.values()) == ["gemv"] and len(plan.kernels) == 1
    assert_right(plan, model, args)


@pytest.mark.parametrize(("rows", "transposed"), [(9, False), (1, True)])
def test_it_is_not_offered_for_many_rows_or_a_matrix_that_lies_by_columns(rows, transposed):
    matrix = torch.randn(80, 80).T if transposed else torch.randn(80, 80)
    (candidates,) = plan_for(F.linear, (torch.randn(rows, 80), matrix), "cpp").candidates.values()
    assert "gemv" not in candidates
