"""Changes of layout in C++ kernels, and masks that are built from positions."""

import pytest
import torch
import torch.nn.functional as F
from compiling import LANGUAGES, check, plan_for

from kernelwright.compiler.codegen.cpp.backend import CppBackend
from kernelwright.compiler.fusion import Choices
from kernelwright.compiler.ir.graph import Gather


def relaid(x, y, mask, q):
    padded = F.pad(x, (1, 2)).transpose(1, 2).contiguous()
    pooled = F.max_pool1d(y.transpose(1, 2), 2).contiguous()
    mixed = torch.where(mask.T, x[0].T, y[0]).contiguous().bfloat16()
    return padded, pooled, mixed, F.scaled_dot_product_attention(q, y, y, mask.T.contiguous()[:19, :1] | mask[:19])


@pytest.mark.parametrize("lanes", [16, 8, 4])
def test_squares_are_turned_at_every_width(lanes):
    torch.manual_seed(0)
    args = (torch.randn(2, 21, 37), torch.randn(2, 37, 21), torch.rand(21, 37) > 0.3, torch.randn(2, 19, 21))
    plan = check(relaid, *args, language="cpp", plan=plan_for(relaid, args, "cpp", backend=CppBackend(lanes)))
    assert sum("transpose(" in each.rendered.source for each in plan.render(plan.defaults()).values()) >= 3


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_mask_from_positions_needs_no_gather(language):
    def masks(shown):
        batch, rows, keys = torch.arange(3, device=shown.device), *[torch.arange(9, device=shown.device)] * 2
        picked = shown[batch[:, None, None], (keys + 1)[None, None]]
        return (rows[:, None] >= 0) & picked, (keys - 2 <= rows[:, None]) & picked, shown[:, keys - 4] & (keys < 9)

    plan = check(masks, torch.rand(3, 10) > 0.5, language=language)
    assert sum(isinstance(node, Gather) for node in plan.simplified[0].nodes()) == 1  # negative positions wrap round


@pytest.mark.parametrize("language", LANGUAGES)
def test_channels_stay_innermost_through_permutations(language):
    def block(x, first, second):
        y = F.layer_norm(F.conv2d(x, first).permute(0, 2, 3, 1), [16]).permute(0, 3, 1, 2)
        return y + F.conv2d(y, second)

    args = (torch.randn(2, 8, 5, 6), torch.randn(16, 8, 1, 1), torch.randn(16, 16, 1, 1))
    plan = check(block, *args, language=language, choices=Choices(family="channels_last"), slack=4096)
    stored = [each for kernel in plan.kernels.values() if "layer_norm" in kernel.ops for each in kernel.writes]
    assert [each.strides[each.shape.index(16)] for each in stored] == [1]


def test_convolutions_that_share_an_input_turn_it_once():
    def branches(x, first, second):
        return F.conv2d(x, first).relu(), F.conv2d(x, second).relu()

    args = (torch.randn(2, 8, 5, 6), torch.randn(4, 8, 1, 1), torch.randn(6, 8, 1, 1))
    plan = check(branches, *args, language="cpp", choices=Choices(family="channels_last"))
    assert sum(each.shape == args[0].shape for step in plan.programs[0].steps for each in step.writes) == 1
