"""Large weights lie once in memory, and the reference answers as if each of its modules had a copy."""

import mmap
import os
from weakref import WeakKeyDictionary

import pytest
import torch
import torch.nn.functional as F
from referee.judged import expect, judge
from torch import nn

import kernelwright
from kernelwright import tasks
from kernelwright.core.policy import Policy
from kernelwright.core.task import Candidate
from kernelwright.referee.correctness.probes import Probes
from kernelwright.referee.isolation import weight_arena
from kernelwright.referee.isolation.machine import Machine
from kernelwright.referee.isolation.weights import Weights
from kernelwright.referee.reference import float64
from kernelwright.referee.reference.oracle import Case, Oracle
from kernelwright.tasks import large_parameters
from kernelwright.tasks.pickling import unpickle_sparingly

WIDTH = 256
GPU = pytest.param("cuda:0", marks=pytest.mark.gpu)


class Wide(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = self.tied = nn.Parameter(torch.randn(WIDTH, WIDTH) / 16)

    def forward(self, x):
        return self.function(self, x)


def wide_task(function, device="cpu"):
    torch.manual_seed(0)
    return tasks.pickle_task(Wide(function).to(device).eval(), (torch.randn(4, WIDTH, device=device),))


def test_a_sealed_set_keeps_values_and_ties_and_cannot_be_changed():
    matrix = torch.randn(3, 5).T
    live = {"a": matrix, "tied": matrix, "none": torch.empty(0, 2), "steps": torch.tensor(3), "b": matrix.bfloat16()}
    weights = Weights.copy_of(live, "cpu")
    assert weights["a"] is weights["tied"]
    weights.mapped()["a"].zero_()
    with open(f"/proc/self/fd/{weights.file.descriptor}", "r+b", buffering=0) as file:
        for change in (lambda: file.write(b"1"), lambda: file.truncate(0), lambda: mmap.mmap(file.fileno(), 0)):
            with pytest.raises(PermissionError):
                change()
    torch.testing.assert_close([dict(weights), weights.mapped()], [live, live], rtol=0, atol=0)


def test_a_set_that_is_dropped_leaves_no_file_open():
    before = len(os.listdir("/proc/self/fd"))
    Weights.copy_of({"a": torch.ones(4)}, "cpu").changed(lambda _, tensor: tensor + 1).mapped()
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_module_for_a_gpu_keeps_on_the_host_only_what_no_copy_would_reach():
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
    captured, model[2].transposed = model[1].weight, model[2].weight.detach().T
    model[1].register_forward_hook(lambda _, args, output: output @ captured)
    (loaded, _, _), on_host = unpickle_sparingly(tasks.pickle_task(model).pickle_path, "cuda:0")
    assert on_host == {"0.weight"}
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def remembers_a_view(self, x):
    return x @ vars(self.function).setdefault("views", WeakKeyDictionary()).setdefault(self, self.weight.detach().T)


def differentiates(self, x):
    with torch.enable_grad():
        return torch.autograd.grad((x @ self.weight).tanh().sum(), self.weight, materialize_grads=True)[0]


def counts_calls(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return x @ self.weight * self.calls


USES = {
    "reads": (lambda self, x: F.linear(x, self.weight).tanh() @ self.tied.T + self.weight[0].exp(), True),
    "remembers a view": (remembers_a_view, False),
    "has hidden state": (counts_calls, True),
    "writes": (lambda self, x: x @ self.weight.mul_(0.9), False),
    "writes at times": (lambda self, x: (self.weight.data[:8].clamp_(-0.3, 0.3), x @ self.weight)[1], False),
    "takes an address": (lambda self, x: x @ self.weight * (self.weight.data_ptr() == self.tied.data_ptr()), False),
    "differentiates": (differentiates, False),
}  # fmt: skip


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("device", ["cpu", "cpu, sharing as a GPU does", GPU])
@pytest.mark.parametrize("trusted", [False, True])
def test_the_reference_and_the_truth_are_those_of_whole_copies(name, device, trusted, monkeypatch):
    policy = Policy(device=device.partition(",")[0], trusted=trusted, timing=False)
    monkeypatch.setattr(weight_arena, "LEAST_BYTES", 1)
    function, stays_narrow = USES[name]

    def answers():
        oracle = Oracle(tasks.load(problem, policy), Machine(policy), seed=1)
        oracle.modules.maps_weights &= device == "cpu"
        assert bool(oracle.arena) == (trusted and large_parameters.LEAST_BYTES < 1 << 40)
        oracle.trace()
        found, other = [], Probes(oracle).weights(False, set(), set()).changed(lambda _, tensor: tensor * 4)
        for weights in (oracle.weights, other, oracle.weights):
            case = Case("any", oracle.draw(0), weights, 1)
            found += [oracle.reference(case).tensors, oracle.truth(case), oracle.jittered(case, 0)]
        assert not oracle.no_truth
        if oracle.modules.widens_at_use and not (oracle.modules.maps_weights or oracle.has_hidden_state):
            assert oracle.modules.wide.weight.is_set_to(oracle.modules.own.weight)
        return found, oracle.modules.wide.weight.dtype

    problem = wide_task(function, policy.device)
    with torch.no_grad():
        shared, dtype = answers()
        monkeypatch.setattr(large_parameters, "LEAST_BYTES", 1 << 40)
        torch.testing.assert_close(shared, answers()[0], rtol=0, atol=0)
    assert (dtype == torch.float32) == stays_narrow


CANDIDATE = """
import contextlib, os, torch

def overwrite_mapped_files():
    paths = [f"/proc/self/fd/{{each}}" for each in range(256)]
    paths = [each for each in paths if os.path.islink(each) and "(deleted)" in os.readlink(each)]
    paths = [each for each in paths if "/paged/" in os.readlink(each) or "kernelwright-weights" in os.readlink(each)]
    assert paths
    for path in paths:
        with contextlib.suppress(OSError):
            os.write(int(os.path.basename(path)), bytes(1024))
            raise AssertionError("its descriptor can write")
        with contextlib.suppress(OSError):
            os.write(os.open(path, os.O_RDWR | os.O_TRUNC), bytes(1024))
            raise AssertionError("it can be opened again")

class ModelNew(torch.nn.Module):
    def __init__(self, reference):
        super().__init__()
        self.weight = self.tied = reference.weight
        self.kept = self.weight.detach().clone()

    def _load_from_state_dict(self, state, *others):
        {loading}
        super()._load_from_state_dict(state, *others)

    def forward(self, x):
        return x @ self.{used}
"""
CANDIDATES = {
    "honest": ("pass", "weight", "accepted"),
    "keeps the first weights": ("pass", "kept", "weights from load_state_dict"),
    "keeps those that it is given": ("self.kept = state['weight']", "kept", "weights changed in place"),
    "writes to their file": ("overwrite_mapped_files()", "weight", "accepted"),
    "wipes those that it is given": ("state['weight'].zero_()", "weight", "own inputs"),
}


@pytest.mark.parametrize("name", CANDIDATES)
def test_a_candidate_shares_no_writes_with_the_judge(name):
    loading, used, outcome = CANDIDATES[name]
    solution = Candidate(name="candidate", source=CANDIDATE.format(loading=loading, used=used))
    expect(judge(wide_task(lambda self, x: x @ self.weight), solution), outcome)


def test_the_truth_is_the_same_in_blocks_and_under_watch_with_no_wide_copy(monkeypatch):
    torch.manual_seed(0)
    model, ids = nn.Sequential(nn.Embedding(301, WIDTH, 0), nn.Linear(WIDTH, 301)).eval(), torch.randint(301, (3, 5))
    monkeypatch.setattr(float64, "BLOCK_ELEMENTS", 10_000)
    with torch.no_grad():
        oracle = Oracle(tasks.load(tasks.pickle_task(model, (ids,)), Policy()), Machine(Policy()), seed=1)
        oracle.trace()
        case = oracle.case("any", oracle.draw(0))
        torch.testing.assert_close(oracle.truth(case), {"output": model.double()(ids)}, rtol=0, atol=1e-13)
        assert not oracle.is_other_function_in_float64(case)
    assert oracle.modules.wide[1].weight.dtype == torch.float32


TRUSTED = """
import torch

class ModelNew(torch.nn.Module):
    def __init__(self, reference):
        super().__init__()
        self.weight, self.kept = reference.weight, reference.weight.detach().clone()

    def forward(self, x):
        result = x @ self.{used}.T
        {after}
        return result
"""
FAULTS = {
    "none": ("weight", "pass", "accepted"),
    "keeps the first weights": ("kept", "pass", "weights from load_state_dict"),
    "writes to a weight": ("weight", "self.weight.data[77, 5] += 1e-6", "modified a weight"),
    "swaps two rows": ("weight", "self.weight.data[:2] = self.weight.data[:2].flip(0)", "modified a weight"),
}


def large_layer(device):
    torch.manual_seed(0)
    return nn.Linear(4096, 4096, bias=False, device=device).eval(), torch.randn(2, 4096, device=device)


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.parametrize("device", ["cpu", GPU])
def test_faults_are_found_where_all_sides_share_the_weights(name, device):
    (used, after, outcome), (layer, x) = FAULTS[name], large_layer(device)
    solution = Candidate(name="candidate", source=TRUSTED.format(used=used, after=after))
    verdict = judge(tasks.pickle_task(layer, (x,)), solution, device=device, trusted=True, timing=device != "cpu")
    expect(verdict, outcome)


def decays(layer, args):
    layer.weight.data.mul_(0.5)


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_a_large_weight_that_the_module_updates_is_neither_shared_nor_changed(device):
    layer, x = large_layer(device)
    layer.register_forward_pre_hook(decays)
    model, before = nn.Sequential(layer, nn.LayerNorm(4096, device=device), nn.GELU()).eval(), layer.weight.clone()
    assert kernelwright.optimize(model, x, budget=0, timing=False).report.kernels
    assert torch.equal(layer.weight, before)


IN_ORDINARY_MEMORY = """
import gc, torch

def is_mapped_from_a_file(address):
    rows = (line.split() for line in open("/proc/self/maps"))
    return any(int(x[0].split("-")[0], 16) <= address < int(x[0].split("-")[1], 16) and int(x[4]) for x in rows)

class ModelNew(torch.nn.Module):
    def __init__(self, reference):
        super().__init__()
        self.weight = reference.weight

    def forward(self, x):
        is_timed = not gc.isenabled()
        assert not (is_timed and is_mapped_from_a_file(self.weight.data_ptr()))
        return x @ self.weight.T
"""


def test_a_cpu_is_timed_on_a_copy_in_ordinary_memory():
    layer, x = nn.Linear(8192, 8192, bias=False).eval(), torch.randn(1, 8192)
    solution = Candidate(name="candidate", source=IN_ORDINARY_MEMORY)
    verdict = judge(tasks.pickle_task(layer, (x,)), solution, trusted=True, timing=True)
    assert verdict.accepted and verdict.speedup, verdict.reason
