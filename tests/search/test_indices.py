"""A step that follows indices is timed on the task's own."""

import types

import pytest
import torch

from kernelwright import tasks
from kernelwright.compiler.api import step_key
from kernelwright.compiler.codegen.cpp.backend import CppBackend
from kernelwright.core.policy import Policy
from kernelwright.core.verdict import Target
from kernelwright.search.autotune.in_place import InPlace
from kernelwright.search.autotune.indices import OwnIndices
from kernelwright.search.autotune.tuner import Tuner
from kernelwright.search.capturing import first_plan
from kernelwright.search.job import Job
from kernelwright.store import Store

TASK = """
import torch

class Model(torch.nn.Module):
    def forward(self, matrix, x):
        return (matrix @ x).relu()

def get_inputs():
    return [torch.eye(50).roll({shift}, 1).to_sparse_csr(), torch.randn(50)]
"""


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_product_is_timed_on_its_own_matrix_and_remembered_for_it(write, tmp_path):
    def timed_on(shift):
        """The integers that its kernel is given; none if its time is recalled."""
        task, policy, seen = tasks.read_task(write("task.py", TASK.format(shift=shift))), Policy(device="cpu"), []
        plan, job = first_plan(task, policy, CppBackend())[1], Job(task, policy, tmp_path, 60, None)
        target = Target(device="cpu", name="any", torch_version="")
        tuner = Tuner(plan, target, [Store(tmp_path / "timings.sqlite")], job, 0.0, print)
        (subject,) = tuner.subjects_of(plan, plan.kernels)
        subject.built[subject.best] = types.SimpleNamespace(run=lambda *tensors: seen.extend(tensors), resources=())
        tuner.measure([(subject, [subject.best])])
        return {tuple(each.tolist()) for each in seen if each.dtype == torch.int64}

    assert timed_on(1) == {tuple(range(51)), (*range(1, 50), 0)}
    assert not timed_on(1)
    assert timed_on(0) == {tuple(range(51)), tuple(range(50))}


PACKED = """
import torch

class Model(torch.nn.Module):
    def forward(self, x, starts):
        out, bounds = torch.zeros_like(x), starts.tolist()
        for at in range(2):
            part = x[None, bounds[at] : bounds[at + 1]]
            out[bounds[at] : bounds[at + 1]] = torch.nn.functional.scaled_dot_product_attention(part, part, part)[0]
        return out

def get_inputs():
    return [torch.randn(50, 16), torch.tensor([0, 13, 50])]
"""


def test_attention_is_timed_on_the_tables_that_its_own_lengths_give(write, tmp_path):
    task, policy = tasks.read_task(write("task.py", PACKED)), Policy(device="cpu")
    plan, indices = first_plan(task, policy, CppBackend())[1], OwnIndices(Job(task, policy, tmp_path, 60, None))
    indices.find_in(plan)
    (attention,) = (each for each in plan.kernels.values() if each.dot)
    tables = [indices.tensor(each) for each in attention.reads if not each.dtype.is_floating_point]
    assert {value for each in tables for value in each.flatten().tolist()} == {0, 13, 37}


PADDED = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 64)

    def forward(self, x, mask):
        return (self.layer(x) * mask[..., None]).sum(1)

def get_inputs():
    return [torch.randn(2, 20, 64), torch.arange(20) < torch.tensor([[5], [20]])]
"""


@pytest.mark.parametrize(("dynamic", "counts"), [((), {(40, 15)}), (("*:1",), {(40, 15), (20, 15), (60, 30)})])
def test_a_gemm_is_timed_on_the_examples_own_padding(write, tmp_path, dynamic, counts):
    task, policy, seen = tasks.read_task(write("task.py", PADDED)), Policy(device="cpu", dynamic=dynamic), []
    plan, job = first_plan(task, policy, CppBackend())[1], Job(task, policy, tmp_path, 60, None)
    target = Target(device="cpu", name="any", torch_version="")
    tuner = Tuner(plan, target, [Store(tmp_path / "timings.sqlite")], job, 0.0, print)
    subject = next(each for each in tuner.subjects_of(plan, plan.kernels) if each.step.dead_tables)

    def record(*tensors):
        seen.extend(tensors)

    subject.built[subject.best] = types.SimpleNamespace(run=record, resources=())
    tuner.measure([(subject, [subject.best])])
    tables = [each for each in seen if torch.is_tensor(each) and each.dtype == torch.int32]
    assert {(len(each) - 1, int(each[-1])) for each in tables} == counts
    seen.clear()
    InPlace("cpu", tuner.padding.tables).sequence(plan.programs[0], {step_key(subject.step): record})()
    assert [int(each[-1]) for each in seen if torch.is_tensor(each) and each.dtype == torch.int32] == [15]
