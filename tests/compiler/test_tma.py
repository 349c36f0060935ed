"""Matmuls whose operands come by TMA, and persistent grids."""

import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from compiling import GPU, assert_builds, device_for, load, moved
from products import Net, after, assert_right, plans_for
from torch import nn

from kernelwright.compiler.codegen.triton.backend import TritonBackend
from kernelwright.compiler.templates.gemm import triton_config

pytestmark = pytest.mark.skipif(GPU and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper, or no GPU")


@pytest.fixture(autouse=True)
def tma_at_any_size(monkeypatch):
    monkeypatch.setattr(triton_config, "TMA_PAYS", 0)


def halves(*shapes):
    return (torch.randn(shape).half() for shape in shapes)


CASES = {
    "ragged": lambda: ("fp16x3", after(nn.Linear(37, 45), F.gelu), torch.randn(3, 50, 37)),
    "both transposed": lambda: ("fp16x3", Net(lambda a, b: a.T @ b), torch.randn(48, 32), torch.randn(48, 80)),
    "streamed": lambda: ("fp16x3 streamed", after(nn.Linear(80, 20), torch.tanh), torch.randn(140, 80)),
    "split-K": lambda: ("fp16x3", after(nn.Linear(1024, 7)), torch.randn(8, 1024)),
    "batched": lambda: ("plain", Net(lambda a, b: (a @ b).softmax(-1)), *halves((3, 20, 48), (3, 48, 32))),
    "triangular": lambda: ("fp16x3", Net(lambda a, b: a.tril() @ b), torch.randn(160, 160), torch.randn(160, 16)),
}


def by_tma(family, model, *args):
    model, args = model.to(device_for("triton")), moved(args, device_for("triton"))
    plan = next(each for each in plans_for(model, args, "triton") if each.choices.family == family)
    chosen = {key: plan.backend.seeds(kernel)[1] for key, kernel in plan.kernels.items() if kernel.dot}
    assert chosen and all(each.tma for each in chosen.values())
    return plan, model, args, plan.defaults() | chosen


@pytest.mark.parametrize("name", CASES)
def test_they_give_the_product(name):
    torch.manual_seed(0)
    plan, model, args, schedules = by_tma(*CASES[name]())
    assert_right(plan, model, args, schedules)
    if name == "ragged":
        args[0][1, 2, 3] = math.inf
        assert_right(plan, model, args, schedules)


def test_an_operand_may_start_anywhere_and_a_new_thread_may_call():
    plan, model, (a, b), schedules = by_tma("plain", Net(torch.matmul), *halves((20, 48), (48, 32)))
    shifted, loaded = torch.cat([a.new_zeros(1), a.flatten()])[1:].view_as(a), load(plan, model, schedules)
    call = torch.no_grad()(loaded.fast)
    expected = call(a, b).clone()
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(call, a, b).result(), expected)
    assert torch.equal(call(shifted, b), expected) and loaded.runs == [1, 1, 1]


def test_they_are_offered_only_where_a_descriptor_says_where_operands_lie():
    plan = next(each for each in plans_for(*convolution(), "triton") if each.choices.family == "fp16")
    kernel = next(each for each in plan.kernels.values() if each.dot)
    assert not plan.backend.adapted(kernel, dataclasses.replace(plan.backend.seeds(kernel)[0], tma=True)).tma


def convolution():
    return nn.Conv2d(8, 16, 3, padding=1).to(device_for("triton")), (torch.randn(2, 8, 6, 6).to(device_for("triton")),)


def test_they_compile_for_hopper():
    jobs = (by_tma(*CASES[name]()) for name in ("both transposed", "batched"))
    assert_builds([(plan, schedules) for plan, _, _, schedules in jobs], "sm_90")


SIDE = 1100 if GPU else 150
PERSISTENT = {
    "fp16x3": lambda: ("fp16x3", after(nn.Linear(176, 45), F.gelu), torch.randn(3, SIDE, 176)),
    "reduction": lambda: ("plain", Net(lambda a, b: (a @ b).softmax(-1)), *halves((3, SIDE, 160), (3, 160, 64))),
    "convolution": lambda: ("fp16", nn.Conv2d(16, 24, 3, padding=1), torch.randn(2, 16, 4, SIDE // 2)),
}


def persistent(name, tma):
    family, model, *args = PERSISTENT[name]()
    model, args = model.to(device_for("triton")), moved(args, device_for("triton"))
    plan = next(each for each in plans_for(model, args, "triton") if each.choices.family == family)
    plan = dataclasses.replace(plan, backend=TritonBackend(dataclasses.replace(plan.backend.target, sm_count=1)))
    ((key, kernel),) = [pair for pair in plan.kernels.items() if pair[1].dot]
    first = dataclasses.replace(plan.backend.seeds(kernel)[0], block_m=64, block_k=32, stages=3, tma=tma)
    (tile,) = [each for each in plan.backend.neighbours(kernel, first) if each.persistent]
    return plan, model, args, plan.defaults() | {key: tile}


@pytest.mark.parametrize(
    ("name", "tma"), [("fp16x3", False), ("fp16x3", True), ("reduction", True), ("convolution", False)]
)
def test_a_persistent_grid_does_every_tile(name, tma):
    torch.manual_seed(0)
    plan, model, args, schedules = persistent(name, tma)
    args[0].view(-1)[-3] = math.nan
    assert_right(plan, model, args, schedules)


def test_a_persistent_grid_compiles_for_hopper():
    plan, _, _, schedules = persistent("fp16x3", tma=True)
    assert_builds([(plan, schedules)], "sm_90")
