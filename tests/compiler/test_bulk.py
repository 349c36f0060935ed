"""Matmuls whose operands come by bulk copies."""

import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from compiling import GPU, assert_builds, device_for, load, moved
from products import Net, after, assert_right, plans_for
from torch import nn

pytestmark = pytest.mark.skipif(GPU and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper, or no GPU")


def halves(*shapes):
    return (torch.randn(shape).half() for shape in shapes)


CASES = {
    "ragged": lambda: ("split", after(nn.Linear(37, 45), F.gelu), torch.randn(3, 50, 37)),
    "both turned": lambda: ("split", Net(lambda a, b: a.T @ b), torch.randn(48, 32), torch.randn(48, 80)),
    "streamed": lambda: ("split streamed", after(nn.Linear(80, 20), torch.tanh), torch.randn(140, 80)),
    "in pieces": lambda: ("split", after(nn.Linear(1024, 7)), torch.randn(8, 1024)),
    "batched": lambda: ("plain", Net(lambda a, b: (a @ b).softmax(-1)), *halves((3, 20, 48), (3, 48, 32))),
    "triangular": lambda: ("split", Net(lambda a, b: a.tril() @ b), torch.randn(160, 160), torch.randn(160, 16)),
}


def in_bulk(family, model, *args):
    model, args = model.to(device_for("triton")), moved(args, device_for("triton"))
    plan = next(each for each in plans_for(model, args, "triton") if each.choices.family == family)
    plan.backend.tiles.bulk_from = 0
    chosen = {key: plan.backend.starts(kernel)[1] for key, kernel in plan.kernels.items() if kernel.dot}
    assert chosen and all(each.bulk for each in chosen.values())
    return plan, model, args, plan.defaults() | chosen


@pytest.mark.parametrize("name", CASES)
def test_they_give_the_product(name):
    torch.manual_seed(0)
    plan, model, args, schedules = in_bulk(*CASES[name]())
    assert_right(plan, model, args, schedules)
    if name == "ragged":
        args[0][1, 2, 3] = math.inf
        assert_right(plan, model, args, schedules)


def test_an_operand_may_start_anywhere_and_a_new_thread_may_call():
    plan, model, (a, b), schedules = in_bulk("plain", Net(torch.matmul), *halves((20, 48), (48, 32)))
    shifted, loaded = torch.cat([a.new_zeros(1), a.flatten()])[1:].view_as(a), load(plan, model, schedules)
    call = torch.no_grad()(loaded.fast)
    expected = call(a, b).clone()
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(call, a, b).result(), expected)
    assert torch.equal(call(shifted, b), expected) and loaded.runs == [1, 1, 1]


def test_they_are_offered_only_where_a_descriptor_says_where_operands_lie():
    plan = next(each for each in plans_for(*convolution(), "triton") if each.choices.family == "half")
    plan.backend.tiles.bulk_from = 0
    kernel = next(each for each in plan.kernels.values() if each.dot)
    assert not plan.backend.adapted(kernel, dataclasses.replace(plan.backend.starts(kernel)[0], bulk=True)).bulk


def convolution():
    return nn.Conv2d(8, 16, 3, padding=1).to(device_for("triton")), (torch.randn(2, 8, 6, 6).to(device_for("triton")),)


def test_they_compile_for_hopper():
    jobs = (in_bulk(*CASES[name]()) for name in ("both turned", "batched"))
    assert_builds([(plan, schedules) for plan, _, _, schedules in jobs], "sm_90")
