"""The table of schedules that won on real devices."""

import torch
from compiling import hopper, plan_for

from kernelwright.compiler.api import Choices, describe
from kernelwright.compiler.codegen import seeds
from kernelwright.compiler.codegen.cuda.backend import CudaBackend


def test_a_winner_comes_first_where_it_is_valid(monkeypatch):
    args = [torch.empty(512, 1024, dtype=torch.bfloat16) for _ in range(2)]
    plan = plan_for(lambda a, b: a @ b.T, args, "cpp", None, Choices(family="wgmma"), CudaBackend(hopper(132)))
    (kernel,) = plan.kernels.values()
    kind, starts = plan.backend.kind_of(kernel), plan.backend.seeds(kernel)
    assert kind == "wgmma WarpSpecialised bfloat16 plain a b 512x512x1024"
    for schedule, is_used in (("rows=128 columns=192", True), ("rows=48 columns=32", False), ("block_m=64", False)):
        monkeypatch.setattr(seeds, "_table", lambda schedule=schedule: {kind: schedule})
        assert list(map(describe, plan.backend.seeds(kernel))) == [schedule] * is_used + list(map(describe, starts))
