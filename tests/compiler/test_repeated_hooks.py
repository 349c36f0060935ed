"""Hooks that a library adds again at each run."""

import torch
from compiler.guarded import kernels_ran, optimised
from torch import nn


def test_only_a_hook_that_does_nothing_the_second_time_may_be_repeated():
    def asks(module, args, output):
        output.requires_grad_(True)

    def doubles(module, args, output):
        output.mul_(2)

    def counts(module, args, output):
        return output * len(module._forward_hooks)

    for hooks, may_repeat in (([asks], True), ([doubles], False), ([counts, asks], False)):
        model, x = nn.Sequential(nn.Embedding(5, 3), nn.Sigmoid()), torch.arange(5)
        for hook in hooks:
            model[0].register_forward_hook(hook)
        result = optimised(model, x)
        assert kernels_ran(result, model, x)
        model[0].register_forward_hook(hooks[-1])
        assert kernels_ran(result, model, x) == may_repeat
        model[0].register_forward_hook(doubles)
        assert not kernels_ran(result, model, x)
