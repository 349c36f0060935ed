"""Python loops over time, which are traced once."""

import pytest
import torch
from compiling import assert_builds, check, plan_for
from loop_cases import ON_HOST, ROLLED, UNROLLED

from kernelwright.compiler.ir.loops import Loop, LoopKernel


def inputs(steps=18, width=6, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype) for shape in [(3, steps, width), (3, steps, width), (3, width)]]


def loops(plan):
    return [
        each for each in plan.programs[0].kernels if isinstance(each, LoopKernel) or (each.dot and each.dot["next"])
    ]


IN_TRITON = ["delta_rule", "chunks_with_a_short_last_one", "heads_with_a_normaliser", "cell"]


@pytest.mark.parametrize(("name", "language"), [*((x, "cpp") for x in ROLLED), *((x, "triton") for x in IN_TRITON)])
def test_a_loop_is_one_kernel(name, language):
    plan = check(ROLLED[name], *inputs(), language=language, slack=8)
    assert len(loops(plan)) == 1 + (name == "two_layers")
    if (name, language) == ("chunks_with_a_short_last_one", "triton"):
        assert_builds([(plan, plan.defaults())], "sm_90")
        assert plan.source("", plan.render(plan.defaults())).count('input_precision="ieee"') == 2


def test_the_graph_does_not_grow_with_the_steps():
    plans = [plan_for(ROLLED["delta_rule"], inputs(steps), "cpp") for steps in (100, 5000)]
    assert len({(len(plan.regions[0].traced.nodes), len(plan.programs[0].steps)) for plan in plans}) == 1


def test_a_short_loop_in_16_bits_as_a_kernel_and_unrolled():
    function, args = ROLLED["gated_average"], inputs(16, dtype=torch.bfloat16)
    plan = check(function, *args, language="cpp")
    unrolled = check(function, *args, language="cpp", plan=plan.without(["short loops over time"]))
    assert loops(plan) and not loops(unrolled)


@pytest.mark.parametrize("name", UNROLLED)
def test_a_step_that_stands_for_no_other_is_unrolled(name):
    plan = plan_for(UNROLLED[name], inputs(), "cpp")
    assert not any(isinstance(each, Loop) for each in plan.regions[0].graph.nodes())


@pytest.mark.parametrize("name", ON_HOST)
def test_the_host_repeats_any_other_step(name):
    plan = check(ON_HOST[name], *inputs(70), 0.5, language="cpp", slack=64)
    assert [each.frequency for each in plan.regions] == [1, 70]


def test_steps_with_no_state_run_at_once():
    def each_alone(x, y, h):
        for t in range(x.shape[1]):
            y[:, t] = (x[:, t] @ h.T).softmax(1) @ h

    plan = check(each_alone, *inputs(), language="cpp", slack=8)
    assert not loops(plan) and len(plan.programs[0].steps) < 6
