"""The tuner times a large model's steps with weights that have left the cache."""

import torch
from compiling import plan_for
from torch import nn

from kernelwright.search.autotune.cold import ColdWeights, large_weights


def test_each_call_reads_other_memory_only_where_weights_outgrow_the_cache():
    def cold_for(width):
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(5)))
        plan = plan_for(model, (torch.randn(8, width),), "cpp")
        assert large_weights(plan) == set(plan.programs[0].prepared)
        return ColdWeights(plan)

    def addresses(*tensors):
        return [each.data_ptr() for each in tensors]

    x, weight = torch.ones(8, 1024), torch.ones(1024, 1024)
    call = cold_for(1024).around(addresses, [1])
    inputs, weights = zip(*(call(x, weight) for _ in range(10)), strict=True)
    assert (len(set(inputs)), len(set(weights))) == (1, 5)
    assert cold_for(256).around(addresses, [1]) is addresses
