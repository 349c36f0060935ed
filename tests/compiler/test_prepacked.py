"""Weights that are packed ahead of time: right at every width, and never stale."""

import copy
import gc
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_same, load, plan_for
from products import Net, after, assert_right
from torch import nn

from kernelwright.compiler.codegen.cpp.backend import CppBackend
from kernelwright.compiler.codegen.loader import run_source


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def source():
    plan = plan_for(nn.Linear(40, 24), (torch.randn(9, 40),), "cpp")
    assert set(plan.families.values()) == {"prepacked"}
    assert len(plan.kernels) == 1, "the tuner must not see the packing"
    return load(plan, nn.Linear(40, 24)).source


@pytest.fixture
def names(source):
    """The generated file's globals, with `packings`, which grows whenever weights are packed."""
    names = run_source(source)
    names["packings"], pack = [], names["_packed"].pack
    names["_packed"].pack = lambda *weights: names["packings"].append(1) or pack(*weights)
    return names


CHANGES = {
    "in_place": lambda layer: layer.weight[3, 7].add_(1),
    "loaded": lambda layer: layer.load_state_dict(nn.Linear(40, 24).state_dict()),
    "replaced": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(24, 40))),
    "new_data": lambda layer: setattr(layer.weight, "data", torch.randn(24, 40)),
    "swapped": lambda layer: torch.utils.swap_tensors(layer.weight, nn.Parameter(torch.randn(24, 40))),
    "through_data": lambda layer: layer.weight.data.neg_(),
    "row_through_data": lambda layer: layer.weight.data[23].zero_(),
    "column_through_numpy": lambda layer: layer.weight.detach().numpy()[:, 39].fill(2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_weights_are_packed_once_and_again_after_a_change(names, change):
    layer, x = nn.Linear(40, 24), torch.randn(9, 40)
    fast = names["ModelNew"](layer)
    for packings in (1, 2):
        for _ in range(2):
            assert_same(fast(x), layer(x))
        assert len(names["packings"]) == packings
        CHANGES[change](layer)


def test_copies_and_threads_get_their_own_weights_and_free_them(names):
    x, first = torch.randn(9, 40), names["ModelNew"](nn.Linear(40, 24))
    first(x)
    second = copy.deepcopy(first)
    second.weight.mul_(2)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(lambda model: model(x)), [first, second] * 8))
    assert_same(results, [F.linear(x, each.weight, each.bias) for each in (first, second)] * 8)
    assert len(names["packings"]) == len(names["_packed"].kept) == 2
    del first, second
    gc.collect()
    assert not names["_packed"].kept


def test_only_steady_weights_are_prepared():
    def drifting(x, layer):
        layer.weight.mul_(0.5)
        return layer(x)

    x = torch.randn(9, 40)
    assert not plan_for(Net(drifting, nn.Linear(40, 24)), (x,), "cpp").programs[0].prepared
    assert not plan_for(Net(lambda a, b: a @ b.T), (x, x.clone()), "cpp").programs[0].prepared
    twice = Net(lambda x, layer: layer(layer(x).tanh()), nn.Linear(40, 40))
    assert len(plan_for(twice, (x,), "cpp").programs[0].prepared) == 1


@pytest.mark.parametrize("lanes", [16, 8, 4])
def test_every_width_gives_the_product(lanes):
    norm = nn.BatchNorm2d(80).eval()
    norm.running_var.uniform_(0.5, 2)
    layers = nn.Sequential(nn.Conv2d(5, 80, 3, 2, 1), norm, nn.ReLU(), nn.Conv2d(80, 16, 1), nn.Conv2d(16, 20, 3, 1, 1))
    model = after(nn.Sequential(layers, nn.Flatten(), nn.Linear(20 * 7 * 6, 150)))
    args = (torch.randn(13, 5, 13, 11),)
    plan = plan_for(model, args, "cpp", backend=CppBackend(lanes))
    for family in ("prepacked", "prepacked winograd"):
        assert_right(plan.with_choices(family=family), model, args)


@pytest.mark.parametrize(("lanes", "window", "size"), [(16, 2, (11, 14)), (8, (1, 2), (10, 9)), (4, 4, (13, 12))])
def test_a_pool_joins_a_winograd_convolution(lanes, window, size):
    model = after(nn.Conv2d(16, 40, 3, padding=1), lambda y: F.max_pool2d(y * y, window) + 1)
    args = (torch.randn(2, 16, *size),)
    plan = plan_for(model, args, "cpp", backend=CppBackend(lanes)).with_choices(family="prepacked winograd wide")
    assert plan.programs[0].steps[-1].dot and plan.programs[0].steps[-1].sweeps
    assert_right(plan, model, args)
    args[0][0, 0, 3, 4], args[0][1, 2, 5, 5] = math.nan, 1e9
    assert_right(plan, model, args, dims=1)


def test_large_tensors_ask_for_huge_pages():
    x = torch.randn(1100, 1024)
    loaded = load(plan_for(torch.neg, (x,), "cpp"), torch.neg)
    assert "= _in_huge_pages(" in loaded.source
    assert_same(loaded.fast(x), -x)
