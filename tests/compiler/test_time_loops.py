"""Python loops over time, which are traced once."""

import pytest
import torch
from compiling import LANGUAGES, check
from loop_cases import ROLLED, UNROLLED

from kernelwright.compiler.ir.loops import Loop, LoopKernel


def inputs(steps=18, width=6, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype) for shape in [(3, steps, width), (3, steps, width), (3, width)]]


def loops(plan):
    return [
        each for each in plan.programs[0].kernels if isinstance(each, LoopKernel) or (each.dot and each.dot["next"])
    ]


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize("name", ROLLED)
def test_a_loop_is_one_kernel(name, language):
    plan = check(ROLLED[name], *inputs(), language=language, slack=8)
    assert len(loops(plan)) == 1 + (name == "two_layers")


@pytest.mark.parametrize("name", UNROLLED)
def test_a_step_that_stands_for_no_other_is_unrolled(name):
    plan = check(UNROLLED[name], *inputs(), language="cpp", slack=8)
    assert not any(isinstance(each, Loop) for each in plan.regions[0].graph.nodes())
