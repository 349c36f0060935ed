"""One result for the calls that a program makes; its usage, strictness and shipping."""

import copy
import inspect
import os
import pickle
import random
import subprocess
import sys

import pytest
import torch
from torch import nn

import kernelwright
from kernelwright import KernelwrightError, referee
from kernelwright.api.examples import Example, described, drawn
from kernelwright.api.progress import status_line
from kernelwright.api.record import stop_recording
from kernelwright.core.policy import Policy
from kernelwright.core.verdict import Verdict
from kernelwright.search import run
from kernelwright.toolchain import workers

QUICK = {"budget": 0, "timing": False, "baselines": ("eager",)}


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.drop = nn.Linear(8, 8), nn.Dropout(0.0)

    def forward(self, x, mask=None):
        y = self.drop(self.layer(x).tanh()) * (2 if self.training else 1)
        return (y if mask is None else y * mask[..., None]).sum(1)


def program(model, sizes):
    """Trains with a mask, then evaluates without."""
    torch.manual_seed(1)
    found = []
    for batch, length in sizes:
        model.zero_grad()
        model.train()(torch.randn(batch, length, 8), mask=torch.rand(batch, length) > 0.3).square().sum().backward()
        found.append(model.layer.weight.grad.clone())
    with torch.inference_mode():
        return [*found, *(model.eval()(torch.randn(batch, 5, 8)) for batch, _ in sizes)]


@pytest.fixture(scope="module")
def recorded():
    with kernelwright.record(model := Pooled()) as calls:
        program(model, [(6, 5), (6, 9), (6, 12), (3, 4)])
    return model, kernelwright.optimize(model, calls, **QUICK)


def test_one_result_serves_every_kind_of_call_at_new_sizes(recorded):
    model, fast = recorded
    before, sizes = fast.usage.kernel_calls, [(7, 30), (1, 11), (2, 1)]
    torch.testing.assert_close(program(fast, sizes), program(model, sizes), rtol=1e-4, atol=1e-4)
    assert fast.usage.kernel_calls - before == 6 and not model.training and "forward" not in vars(model)
    assert {probe["name"].startswith("call 2: ") for probe in fast.report.probes} == {False, True}
    with torch.no_grad(), pytest.warns(UserWarning, match="dimension 1 of `x` was 5"):
        fast(torch.randn(3, 6, 8))


def test_a_saved_result_is_strict_and_is_judged_again(recorded, tmp_path, monkeypatch):
    model, fast = recorded
    fast.save(tmp_path)
    strict = kernelwright.load(tmp_path, model, strict=True)
    with torch.no_grad(), pytest.raises(KernelwrightError, match=r"`x` was torch\.float32"):
        strict(torch.randn(3, 5, 8)), strict(torch.randn(3, 5, 8).double())
    assert strict.usage.kernel_calls == 1
    assert kernelwright.verify(tmp_path, Pooled(), timing=False).accepted
    (other := Pooled()).drop.p = 1e-9
    verdict = kernelwright.verify(tmp_path, other, timing=False)
    assert not verdict.accepted and "model.drop.p has changed" in verdict.reason
    with pytest.raises(KernelwrightError, match="made for other code"):
        kernelwright.load(tmp_path, nn.ReLU(), strict=True)


def test_a_result_runs_its_kernels_in_another_process(tmp_path):
    model, x = nn.Sequential(nn.LayerNorm(8), nn.GELU()).eval(), torch.randn(4, 8)
    (tmp_path / "fast").write_bytes(pickle.dumps((kernelwright.optimize(model, (x,), **QUICK), x, model(x).detach())))
    script = "import pickle, torch; fast, x, y = pickle.load(open('fast', 'rb')); torch.set_grad_enabled(False)\n"
    script += "torch.testing.assert_close(fast(x), y); print(fast.usage.kernel_calls)"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == "1", done.stderr


def test_giving_the_original_back_is_never_silent():
    def branching(x):
        return x if round(x.sum().item(), 9) > 0 else -x

    with pytest.warns(UserWarning, match=r"Running plain PyTorch: .* at test_record.py:\d+: its control flow"):
        fast = kernelwright.optimize(branching, (torch.ones(3),), **QUICK)
    fast(torch.ones(3))
    assert (fast.usage.kernel_calls, fast.usage.fallback_calls, len(fast.usage.reasons)) == (0, 1, 1)


def test_recording_is_bounded_and_ties_only_sizes_that_moved_together():
    model = Pooled().eval()
    signature = inspect.signature(model.forward)
    with kernelwright.record(model) as calls, torch.no_grad():
        for step in range(300):
            model.forward(torch.randn(2 + step % 2, 3 + step % 7, 8), torch.ones(2 + step % 2, 3 + step % 7))
        (twin := copy.deepcopy(model)).layer.weight.zero_(), twin.layer.bias.zero_()
        with pytest.raises(RuntimeError):
            model(torch.randn(2, 3, 9))
        assert not twin(torch.randn(2, 3, 8)).any() and inspect.signature(model.forward) == signature
    (kind,) = calls.kinds.values()
    stop_recording(twin)
    assert "forward" not in vars(twin) and len(calls) == 300 and len(kind.samples) == 4
    assert kind.dynamic() == ("#0:0=size1", "#0:1=size2", "#1:0=size1", "#1:1=size2")


def test_misuse_of_a_recording_is_refused_at_once():
    with kernelwright.record(model := Pooled()) as calls, pytest.raises(KernelwrightError, match="has not ended"):
        kernelwright.optimize(model, calls)
    for module, message in ((model, "No call was recorded"), (Pooled(), "another module")):
        with pytest.raises(KernelwrightError, match=message):
            kernelwright.optimize(module, calls)
    with pytest.raises(KernelwrightError, match="Expected a module"), kernelwright.record(torch.sin):
        pass


def test_saved_examples_keep_forms_and_structure_but_no_data():
    ids, values, mask = torch.randint(1000, 2000, (4, 30)), torch.rand(6, 5).T + 3, torch.rand(4, 30) > 0.5
    given = (ids, values.requires_grad_(), mask, torch.tensor([0, 3, 9]), torch.randn(3).expand(2, 3), ids)
    given += (ids[:, :1] + torch.arange(4)[:, None] * 999, torch.tensor([83250.0, 41.0]))
    (again,) = drawn(described([Example(given, {"how": "sin"}, Policy())]), "cpu")
    assert [(x.shape, x.stride(), x.dtype, x.requires_grad) for x in again.args] == [
        (x.shape, x.stride(), x.dtype, x.requires_grad) for x in given
    ]
    assert [torch.equal(*pair) for pair in zip(given, again.args, strict=True)] == [False] * 2 + [True] * 2 + [
        False
    ] * 4
    assert again.args[0] is again.args[5] and 1000 <= again.args[0].min() <= again.args[0].max() < 2000
    assert again.args[1].min() >= 3 and again.kwargs == {"how": "sin"}


DISTRIBUTED = """
import sys, torch, torch.distributed as distributed, kernelwright
from torch import nn
distributed.init_process_group("gloo", init_method=f"file://{sys.argv[1]}/store", rank=int(sys.argv[2]), world_size=2)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8))
fast, found = kernelwright.load(sys.argv[1], model, strict=True), []
torch.manual_seed(int(sys.argv[2]))
x = torch.randn(4, 8)
for each in (fast, model):
    model.zero_grad()
    (wrapped := nn.parallel.DistributedDataParallel(each))(x).sin().sum().backward()
    found.append([weight.grad.clone() for weight in model.parameters()])
    del wrapped
torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
print(fast.usage.kernel_calls, float(found[0][0].sum()))
distributed.destroy_process_group()
"""


def test_distributed_data_parallel_averages_the_kernels_gradients(tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8))
    kernelwright.optimize(model, (torch.randn(4, 8),), backward=True, **QUICK).save(tmp_path)
    command, settings = [sys.executable, "-c", DISTRIBUTED, tmp_path], os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE, text=True, env=settings) for rank in "01"]
    try:
        first, second = (each.communicate(timeout=200)[0].splitlines()[-1] for each in ranks)
    finally:
        for each in ranks:
            each.kill()
    assert first == second and first.startswith("1 ")


def test_progress_shows_in_a_terminal_and_not_in_a_log(capsys, monkeypatch):
    with status_line() as show:
        show("Capturing")
    assert capsys.readouterr().err == ""
    reading, writing = os.openpty()
    with open(writing, "w") as terminal, open(reading, "rb", buffering=0) as screen:
        monkeypatch.setattr(sys, "stderr", terminal)
        with status_line() as show:
            show("Capturing\nthe module")
            assert screen.read(4096).startswith(b"\rkernelwright, 0 s: Capturing the module")


def test_each_recorded_layout_is_served():
    model, row = nn.Tanh(), torch.randn(8)
    given = [torch.randn(4, 8), torch.randn(8, 4).T, row.expand(4, 8)]
    with kernelwright.record(model) as calls:
        expected = list(map(model, given))
    fast = kernelwright.optimize(model, calls, strict=True, **QUICK)
    torch.testing.assert_close(list(map(fast, given)), expected, check_stride=True)


def test_a_rejected_kind_costs_the_others_no_kernels(monkeypatch):
    monkeypatch.setattr("kernelwright.toolchain.workers.call", in_this_process)
    plain = referee.judge

    def judge(task, candidate, policy, progress):
        is_refused = policy.backward and "_USAGE" in candidate.source
        return (
            Verdict(verdict="rejected", reason="scripted") if is_refused else plain(task, candidate, policy, progress)
        )

    monkeypatch.setattr(referee, "judge", judge)
    with kernelwright.record(model := Pooled()) as calls:
        program(model, [(6, 5)])
    with pytest.warns(UserWarning, match="Some recorded calls get no kernels"):
        fast = kernelwright.optimize(model, calls, **QUICK)
    program(fast, [(6, 5)])
    assert (fast.usage.kernel_calls, fast.usage.fallback_calls) == (1, 1) and "scripted" in fast.report.notes[0]


def in_this_process(target, *args, plain=workers.call, **options):
    return run.search(*args, options["progress"]) if target.endswith("run:search") else plain(target, *args, **options)


def test_a_result_is_optimised_again_as_its_module_would_be(tmp_path):
    model, x, mask = Pooled().eval(), torch.randn(4, 5, 8), torch.rand(4, 5) > 0.5
    old = kernelwright.optimize(model, (x,), **QUICK)
    with kernelwright.record(old) as calls, torch.no_grad(), pytest.warns(UserWarning, match="runs the original"):
        expected = old(x, mask)
    (new := kernelwright.optimize(old, calls, **QUICK)).save(tmp_path)
    for each in (new, kernelwright.load(tmp_path, model), kernelwright.load(tmp_path, old)):
        with torch.no_grad():
            torch.testing.assert_close(each(x, mask), expected)
        assert (each.usage.kernel_calls, each.usage.fallback_calls) == (1, 0)


def test_an_optimizer_from_before_a_conversion_never_steps_in_vain():
    model, x = Pooled().eval(), torch.randn(4, 5, 8)
    fast, optimizer = kernelwright.optimize(model, (x,), **QUICK), torch.optim.SGD(model.parameters(), 0.1)
    with pytest.warns(UserWarning, match="runs the original"):
        fast.double()(x.double()).sum().backward()
    with pytest.raises(KernelwrightError, match="would train nothing"):
        optimizer.step()
    model(x).sum().backward()
    optimizer.step()
    assert not torch.equal(model.layer.weight.double(), fast.layer.weight)


class Tasked(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.task, self.table, self.steps = nn.LayerNorm(8), None, None, 0

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(8.0)
        if self.task == "counted":
            self.steps += random.randrange(2)
        return self.norm(x).tanh() * self.table if self.task is None else self.norm(x).sigmoid()


def test_none_is_a_switch_but_a_filled_cache_is_not_and_a_kind_in_parts_is_announced():
    model, x = Tasked().eval(), torch.randn(4, 8)
    with kernelwright.record(model) as calls, torch.no_grad():
        for model.task in (None, None, "counted", "other"):
            model(x)
    assert len(calls.kinds) == 3
    with pytest.warns(UserWarning, match="Some recorded calls run partly as the original"):
        fast = kernelwright.optimize(model, calls, **QUICK)
    for model.task in (None, "other"):
        with torch.no_grad():
            torch.testing.assert_close(fast(x), model(x))
    assert (fast.usage.kernel_calls, fast.usage.fallback_calls) == (2, 0)
