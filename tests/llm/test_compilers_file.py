"""A writer goes on from the file that the compiler really makes."""

import pytest

from kernelwright import tasks
from kernelwright.core.policy import Policy
from kernelwright.core.record import silent
from kernelwright.llm.replies import candidate_in
from kernelwright.mcp_server.agent_state import AgentState

CHAIN = """\
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        for _ in range(12):
            x = x.abs() * 0.5 + 1
        return x

def get_inputs():
    return [torch.randn(64, 256)]
"""


@pytest.mark.parametrize(
    ("device", "right", "wrong", "complaint"),
    [
        ("cpu", "return 0;", "return zero;", "was not declared"),
        pytest.param("cuda:0", "tl.store(", "tl.stor(", "It has: store", marks=pytest.mark.gpu),
    ],
)
def test_it_is_shown_without_its_helpers_and_a_broken_edit_gets_the_build_error(device, right, wrong, complaint):
    agent = AgentState(tasks.task_from_source(CHAIN, "chain"), Policy(device=device, baselines=("eager",)), None)
    assert "Its whole file is candidate 1" in agent.compile(0, silent)
    shown = candidate_in(agent.read(1))
    assert len(shown) < 0.7 * len(agent.evaluator.tree[1].code)
    assert "the same code" in agent.submit(shown, 1, silent)
    assert complaint in agent.submit(shown.replace(right, wrong), 1, silent)
    verdict = agent.submit(f"{shown}VERSION = 2\n", 1, silent)
    assert "Accepted" in verdict and agent.evaluator.tree[3].verdict.kernel_share, verdict
