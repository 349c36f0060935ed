"""Compiles a module in this process, and tells whether its guards let a call through."""

import torch
from compiling import assert_same, backend_for, load
from torch import nn

from kernelwright.compiler.frontend.arguments import describe_arguments
from kernelwright.compiler.frontend.capture.parts import capture_forms
from kernelwright.compiler.fusion import Choices
from kernelwright.compiler.pipeline import Plan


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def optimised(target, *args, backward=False):
    module = target if isinstance(target, nn.Module) else Calling(target)
    regions = capture_forms(module, [describe_arguments(args, {})], torch.device("cpu"), backward)
    return load(Plan(regions, Choices(), backend_for("cpp")), module)


def kernels_ran(result, target, *args):
    """Compares a call with the original's."""
    result.runs.clear()
    with torch.no_grad():
        assert_same(result.fast(*args), target(*args), slack=4)
    return bool(result.runs)
