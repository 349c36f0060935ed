"""A saved training step still loads."""

from pathlib import Path

import torch

import kernelwright


def test_a_step_of_the_first_format_updates_its_weights():
    weight = torch.nn.Parameter(torch.ones(4))
    optimizer = torch.optim.SGD([weight], 0.25)

    def step():
        weight.sum().backward()
        optimizer.step()

    (fast := kernelwright.load(Path(__file__).with_name("step_v1"), step))()
    assert weight.tolist() == [0.75] * 4 and fast.usage.fused_updates == 1
