import dataclasses
import inspect
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from kernelwright import tasks
from kernelwright.core.errors import TaskError
from kernelwright.core.policy import Policy
from kernelwright.core.task import Candidate

TASK = """\
import torch
width = 4
class Model(torch.nn.Linear):
    pass
def get_init_inputs():
    return [width, 2]
def get_inputs():
    base = torch.rand(6, 8, generator=torch.Generator().manual_seed(torch.initial_seed()))
    return [base[1::2, 1:5], {"alias": base.t(), "ids": torch.arange(3)}, (base > 0.5, 2.5)]
"""
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def load(source=TASK, **policy):
    return tasks.load(tasks.task_from_source(source, "task"), Policy(**policy))


def test_a_seed_fixes_weights_and_inputs():
    loaded = load()
    torch.manual_seed(42)
    assert torch.equal(torch.nn.Linear(4, 2).weight, loaded.reference(42).weight)
    assert torch.equal(loaded.inputs(1)[0][0], loaded.inputs(1)[0][0])
    assert not torch.equal(loaded.inputs(1)[0][0], loaded.inputs(2)[0][0])


@pytest.mark.parametrize("device", DEVICES)
def test_casting_keeps_strides_aliases_integers_and_scalars(device):
    loaded = load(dtype="bfloat16", device=device)
    (view, named, (mask, scalar)), _ = loaded.inputs(0)
    assert (view.dtype, view.stride(), view.device.type) == (torch.bfloat16, (16, 1), device)
    assert (named["ids"].dtype, mask.dtype, scalar) == (torch.int64, torch.bool, 2.5)
    view[0, 0] = 7
    assert named["alias"][1, 1] == 7
    assert loaded.reference(0).weight.dtype == torch.bfloat16


def test_the_mode_follows_the_policy():
    assert not load().reference(0).training
    assert load(train=True).reference(0).training


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("import no_such_module", "line 10.*Install no_such_module"),
        ("raise SystemExit(1)", "line 10.*__main__"),
        ("def get_inputs(): return 1 / 0", r"line 10: get_inputs\(\) raised ZeroDivisionError"),
        ("def get_inputs(): return [torch.empty(2**60)]", "too little memory"),
        ("def get_inputs(): pass", "returned NoneType"),
        ("def get_init_inputs(): return []", "constructor's arguments"),
    ],
)
def test_a_fault_in_the_task_names_its_line_and_a_remedy(addition, message):
    with pytest.raises(TaskError, match=message):
        loaded = load(TASK + addition)
        loaded.reference(0)
        loaded.inputs(0)


def test_a_candidate_sees_the_tasks_globals_and_its_own_source():
    source = "class ModelNew(Model):\n    def size(self):\n        return width\n"
    loaded = load()
    model_class = tasks.load_candidate(Candidate(name="new", source=source), loaded)
    module = loaded.construct(model_class, 3)
    assert module.size() == 4
    assert torch.equal(module.weight, loaded.reference(3).weight)
    assert inspect.getsource(model_class) == source


def test_a_candidate_may_use_triton_jit():
    pytest.importorskip("triton")
    source = "import triton\n@triton.jit\ndef fill(out):\n    pass\nclass ModelNew(Model):\n    kernel = fill\n"
    kernel = tasks.load_candidate(Candidate(name="new", source=source), load()).kernel
    assert "def fill(out)" in inspect.getsource(kernel.fn)


@dataclasses.dataclass
class Batch:
    x: torch.Tensor


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(3.0))

    def forward(self, batch, other):
        assert isinstance(batch, Batch)
        return batch.x * self.scale + other.sum()


@pytest.mark.parametrize("device", DEVICES)
def test_a_pickled_task_keeps_views_and_leaves_the_original_alone(device):
    module, base = Scaled().to(device), torch.ones(4, 4, device=device)
    task = tasks.pickle_task(module, [Batch(base.t()[::2])], {"other": base})
    loaded = tasks.load(task, Policy(device=device, dtype="float64"))
    (batch,), kwargs = loaded.inputs(0)
    assert loaded.reference(0)(batch, **kwargs).tolist() == [[19.0] * 4] * 2
    assert (batch.x.stride(), batch.x.dtype) == ((2, 4), torch.float64)
    batch.x.zero_()
    assert kwargs["other"].sum() == 8
    assert loaded.inputs(0)[1]["other"].sum() == 16
    assert module.training and module.scale.dtype == torch.float32


def test_a_pickle_is_named_by_content_and_loads_where_its_class_cannot_be_imported():
    task, same, other = (tasks.pickle_task(Scaled(), [Batch(torch.ones(n)), torch.ones(1)]) for n in (1, 1, 2))
    assert task == same != other
    code = (
        "import sys; from kernelwright import tasks; from kernelwright.core import policy, task\n"
        "loaded = tasks.load(task.Task.model_validate_json(sys.argv[1]), policy.Policy())\n"
        "assert loaded.reference(0)(*loaded.inputs(0)[0]) == 4\n"
        "print(tasks.pickle_task(lambda x: x, [1]).pickle_path)"
    )
    command = [sys.executable, "-P", "-c", code, task.model_dump_json()]
    theirs = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    assert theirs.endswith(".pt") and not Path(theirs).exists()
    assert Path(task.pickle_path).exists()


def test_a_function_becomes_a_module():
    loaded = tasks.load(tasks.pickle_task(lambda x, by: x * by, [torch.ones(1)], {"by": 5}), Policy())
    args, kwargs = loaded.inputs(0)
    assert loaded.init_args(0)[0](*args, **kwargs) == 5


def test_what_cannot_be_pickled_gets_a_message():
    module = Scaled()
    module.lock = threading.Lock()
    with pytest.raises(TaskError, match="Cannot copy Scaled"):
        tasks.pickle_task(module, [])


@pytest.mark.parametrize("mapped", [False, True])
def test_each_reference_has_large_parameters_of_its_own(mapped):
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(3)))
    model[1].weight = model[0].weight
    model[2].weight.requires_grad_(False)
    loaded = tasks.load(tasks.pickle_task(model, (torch.randn(256),)), Policy())
    for _ in range(2):
        copy = loaded.reference(0, mapped)
        torch.testing.assert_close(copy.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert copy[1].weight is copy[0].weight
        assert [layer.weight.requires_grad for layer in copy] == [True, True, False]
        copy[0].weight.data.zero_()
