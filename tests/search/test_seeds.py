"""A winner is tried first on kernels of nearby sizes, and only where it is valid."""

import pytest
import torch
from compiling import LANGUAGES, check, device_for, moved, plan_for

from kernelwright.search.autotune.seeds import Seeds
from kernelwright.store import Store


def softmax(x):
    return x.softmax(-1)


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_winner_seeds_nearby_shapes_only(language, tmp_path):
    def kernel_for(*shape):
        plan = plan_for(softmax, moved((torch.empty(shape),), device_for(language)), language)
        return plan, *next(iter(plan.kernels.items()))

    plan, _, kernel = kernel_for(16, 256)
    seeds, starts = Seeds(Store(tmp_path / "store"), plan.backend, "context"), plan.backend.seeds(kernel)
    winner = next(each for each in plan.backend.neighbours(kernel, starts[0]) if each not in starts)
    seeds.keep(kernel, winner)
    near, key, kernel = kernel_for(18, 250)
    assert seeds.added_to(near.backend.seeds(kernel), kernel)[1] == winner
    check(softmax, torch.randn(18, 250), language=language, plan=near, schedules={key: winner})
    far, _, kernel = kernel_for(16, 5000)
    assert seeds.added_to(far.backend.seeds(kernel), kernel) == far.backend.seeds(kernel)
