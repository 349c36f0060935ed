"""Runs each method for a model's products, against PyTorch in float64."""

import copy
import math
from dataclasses import replace
from functools import cached_property

import numpy
import torch
from compiling import GPU, backend_for, device_for, load, moved, plan_for
from torch import nn

from kernelwright.compiler.pipeline import Plan
from kernelwright.compiler.templates.selection import candidates_for

COARSE = ("fp16", "tf32", "plain")


class Net(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *args):
        return self.function(*args, *self.layers)


def after(layer, function=lambda y: y):
    return Net(lambda x, layer: function(layer(x)), layer)


class Unpruned(Plan):
    """With the candidates that pay only at sizes too large for a test."""

    @cached_property
    def candidates(self):
        found = {signature: {} for signature in self.contractions}
        for signature, node in self.contractions.items():
            for each in candidates_for(node, self.backend.target):
                found[signature][each.family + " widened" * (each.family in found[signature])] = each
        return found


def unpruned(model, args, language, backend):
    plan = plan_for(model, args, language, backend=backend)
    return Unpruned(plan.regions, plan.choices, backend)


def plans_for(model, args, language):
    backend = backend_for(language)
    if language == "triton":
        backend = type(backend)(replace(backend.target, sm_count=8))
    return unpruned(model, args, language, backend).by_family()


def run(plan, model, args, schedules=None):
    loaded = load(plan, model, schedules)
    with torch.no_grad(), numpy.errstate(all="ignore"):
        result = loaded.fast(*args)
    assert loaded.runs == [1]
    return result


def assert_right(plan, model, args, schedules=None, dims=None):
    """Errors are measured against the typical size of the finite, nonzero results, along `dims` if given."""
    result = run(plan, model, args, schedules)
    with torch.no_grad():
        truth = copy.deepcopy(model).double()(*(each.double() if each.is_floating_point() else each for each in args))
        assert result.stride() == model(*args).stride() or 1 in result.shape
    names = {word for family in plan.families.values() for word in family.split()}
    convolves = result.dim() > 2 or any(isinstance(each, nn.modules.conv._ConvNd) for each in model.modules())
    may_round = GPU and (convolves or torch.backends.cuda.matmul.allow_tf32)
    may_round |= "TF32" in plan.describe()
    tolerance = 6e-3 if names & set(COARSE) or may_round or result.dtype == torch.float16 else 5e-6
    tolerance = 4e-2 if result.dtype == torch.bfloat16 else tolerance
    if "winograd wide" in plan.choices.family:  # F(4x4, 3x3) has up to three times the rounding error of a plain sum
        tolerance *= 3
    scale = truth.abs().where(truth.isfinite() & (truth != 0), math.nan).nanmean(dims, keepdim=True).nan_to_num()
    wrong = ((result - truth).abs() > tolerance * (truth.abs() + scale)) | (result.isnan() != truth.isnan())
    wrong |= truth.isinf() & (result != truth)
    assert not wrong.any(), f"{plan.describe()}: {int(wrong.sum())} of {wrong.numel()} are wrong"


def each_method(model, *args, language, only="", dims=None):
    model, args = model.to(device_for(language)), moved(args, device_for(language))
    plans = [plan for plan in plans_for(model, args, language) if only in plan.choices.family]
    assert plans
    for plan in plans:
        assert_right(plan, model, args, dims=dims)
    return {plan.choices.family: plan for plan in plans}
