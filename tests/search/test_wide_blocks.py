"""The tuned plan has a more accurate stand-in, for when the referee rejects Winograd's F(4x4)."""

import types

import torch
from compiling import plan_for
from torch import nn

from kernelwright.search.tuner import Tuner


def test_wide_blocks_are_given_up_once():
    plan = plan_for(nn.Conv2d(16, 16, 3), (torch.randn(1, 16, 14, 14),), "cpp")
    tuner = types.SimpleNamespace(plan=plan.with_choices(family="prepared winograd wide"))
    assert Tuner.give_up_wide_blocks(tuner)
    assert list(tuner.plan.families.values()) == ["prepared winograd"]
    assert not Tuner.give_up_wide_blocks(tuner)
