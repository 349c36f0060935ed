"""`kernelwright.optimize` on live modules and functions."""

import json
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import kernelwright

QUICK = {"budget": 0, "baselines": ("eager",)}


class Gated(nn.Module):
    """Enough passes over memory that one fused kernel is kept, however busy the machine is."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(256))

    def forward(self, x, rate):
        for _ in range(12):
            x = (x * self.gain + rate).clamp(-2, 2)
        return {"y": x, "total": x.sum(1)}


def ops_run_by(call):
    with torch.profiler.profile() as profile:
        call()
    return {event.name for event in profile.events()}


@pytest.fixture(scope="module")
def optimised():
    model = Gated().eval()
    return model, kernelwright.optimize(model, (torch.randn(64, 256), 0.5), **QUICK)


def test_the_result_is_a_drop_in_that_shares_the_weights(optimised):
    model, fast = optimised
    x = torch.randn(64, 256)
    assert isinstance(fast, Gated) and type(model) is Gated and not hasattr(model, "report")
    with torch.no_grad():
        model.gain.uniform_(-1, 1)
        torch.testing.assert_close(fast(x, -0.25), model(x, -0.25))
        assert "aten::clamp" not in ops_run_by(lambda: fast(x, -0.25))
        torch.testing.assert_close(fast(x[:5], 1.0), model(x[:5], 1.0))
    fast(x, 0.5)["total"].sum().backward()
    assert model.gain.grad is not None


class Lazy(nn.Module):
    table, width = None, 0

    def forward(self, x):
        if self.width != x.shape[1]:
            self.table, self.width = torch.arange(x.shape[1]).cos(), x.shape[1]
        return (x * self.table).clamp(-1, 1).softmax(1)


def test_a_module_that_sets_itself_up_in_its_first_call_has_kernels_from_the_second():
    model, x, narrow = Lazy(), torch.randn(8, 32), torch.randn(8, 5)
    fast = kernelwright.optimize(model, x, budget=0, timing=False)
    assert model.table is None and fast.report.kernel_share > 0 and not fast.report.left_to_pytorch
    for given in (x, narrow, x):
        torch.testing.assert_close(fast(given), Lazy()(given))
    assert "aten::clamp" not in ops_run_by(lambda: fast(x))
    torch.testing.assert_close(fast(x), Lazy()(x))


def test_kernels_are_not_used_where_this_process_has_patched_a_library(monkeypatch):
    monkeypatch.setattr(nn.Softsign, "forward", lambda _, x: x.cos())
    model, x = nn.Sequential(nn.Softsign(), nn.Tanh()), torch.randn(8, 32)
    with pytest.warns(UserWarning, match="patched library"):
        fast = kernelwright.optimize(model, x, budget=0, timing=False)
    assert torch.equal(fast(x), x.cos().tanh()) and not fast.report.improved


def test_mistakes_are_named(optimised, tmp_path):
    model, fast = optimised
    mistakes = {
        "budget is '10s'": lambda: kernelwright.optimize(model, (torch.randn(2, 256), 0.5), budget="10s"),
        "Expected a folder": lambda: kernelwright.load(model, "fast"),
        "path of a task file": lambda: kernelwright.verify(model, "candidate.py"),
        "Give the folder first": lambda: kernelwright.verify(model, fast),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(kernelwright.KernelwrightError, match=message):
            mistake()


def test_save_writes_the_report_and_a_file_that_wraps_the_module(optimised, tmp_path):
    model, fast = optimised
    fast.save(tmp_path / "new")
    assert fast.report == json.loads((tmp_path / "new/report.json").read_text())
    assert (fast.report.verdict, len(fast.report["kernels"])) == ("accepted", 1)
    assert (tmp_path / "new/report.html").is_file()
    again, x = runpy.run_path(str(tmp_path / "new/model_new.py"))["ModelNew"](model), torch.randn(64, 256)
    with torch.no_grad():
        torch.testing.assert_close(again(x, 0.5), fast(x, 0.5), rtol=0, atol=0)


def test_a_modules_own_save_is_not_hidden(tmp_path):
    class Saving(nn.LayerNorm):
        def save(self, path):
            torch.save(self.state_dict(), path)

    fast = kernelwright.optimize(Saving(8).eval(), (torch.randn(4, 8),), budget=0, timing=False)
    fast.save(tmp_path / "weights.pt")
    fast.kernelwright.save(tmp_path)
    assert "weight" in torch.load(tmp_path / "weights.pt") and (tmp_path / "model_new.py").exists()
    assert fast.report is fast.kernelwright.report


def test_a_function_with_keywords_that_updates_its_argument():
    def step(weight, *, gradient, rate):
        return weight.sub_(rate * gradient.tanh()).norm()

    weight, gradient = torch.randn(2, 5000)
    before = weight.clone()
    fast = kernelwright.optimize(step, (weight,), {"gradient": gradient, "rate": 0.1}, **QUICK)
    assert torch.equal(weight, before)
    torch.testing.assert_close(fast(weight, gradient=gradient, rate=0.3), step(before, gradient=gradient, rate=0.3))
    torch.testing.assert_close(weight, before)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.part = Gated()

    def forward(self, x):
        y = self.part(x, 0.5)["y"]
        return F.relu(y) if round(x.sum().item(), 9) > 0 else -y


def test_a_module_that_cannot_be_captured_whole_has_its_parts_done():
    model, x = Branching().eval(), torch.rand(64, 256)
    fast = kernelwright.optimize(model, x, **QUICK)
    assert "depends on the values" in fast.report.left_to_pytorch[0]["reason"]
    with torch.no_grad():
        assert "aten::clamp" not in ops_run_by(lambda: fast(x))
        torch.testing.assert_close((fast(x), fast(-x)), (model(x), model(-x)))


def test_a_function_that_cannot_be_captured_is_returned_as_it_was_with_the_reason():
    def signed(x):
        return x + 1 if round(x.sum().item(), 9) > 0 else x - 1

    fast = kernelwright.optimize(signed, torch.rand(9), **QUICK)
    assert (fast.report.improved, fast.report.kernels) == (False, [])
    assert "Nothing beat PyTorch." in fast.report.notes
    assert "depends on the values" in fast.report.left_to_pytorch[0]["reason"]
    assert fast(-torch.ones(9)).tolist() == [-2] * 9


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (Gated, {}, "not the class Gated"),
        (torch.exp, {"budget": -1}, "budget"),
        (torch.exp, {"fast_math": True}, "Bad option fast_math"),
        (torch.exp, {"dtype": torch.float16}, "Cast the module"),
        (torch.exp, {"device": "cuda"}, "Move them first"),
        (lambda x: x @ torch.ones(5), {}, "RuntimeError"),
    ],
)
def test_bad_input_raises_one_kind_of_error(target, options, message):
    with pytest.raises(kernelwright.KernelwrightError, match=message):
        kernelwright.optimize(target, torch.randn(3), **(QUICK | options))


class Neighbours(nn.Module):
    def __init__(self, edges):
        super().__init__()
        self.register_buffer("edges", edges)

    def forward(self, matrix, x):
        return torch.relu(self.edges @ (matrix @ x + 1)) * 2


def test_sparse_examples_and_buffers():
    edges, matrix = (torch.randn(32, 32).relu().to_sparse_csr() for _ in range(2))
    model, x = Neighbours(edges).eval(), torch.randn(32, 16)
    fast = kernelwright.optimize(model, (matrix, x), budget=0, timing=False)
    assert fast.report.verdict == "accepted"
    with torch.no_grad():
        expected = model(matrix, x)
        torch.testing.assert_close(fast(matrix, x), expected)
        torch.testing.assert_close(fast.double()(matrix.double(), x.double()).float(), expected, rtol=1e-4, atol=1e-4)
    assert model.edges.dtype == torch.float32


class Vocoder(nn.Module):
    """Its branch on a value keeps it from being captured whole, so each layer gets kernels of its own."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(parametrizations.weight_norm(nn.Conv1d(8, 8, 3)) for _ in range(2))

    def forward(self, x):
        x = self.layers[0](x)
        return self.layers[1](x.tanh() if round(x.abs().max().item()) < 99 else x)


@pytest.mark.parametrize("build", [Vocoder, lambda: parametrizations.weight_norm(nn.Conv1d(8, 8, 3))])
def test_modules_with_parametrizations(build):
    model, x = build().eval(), torch.randn(2, 8, 40)
    fast = kernelwright.optimize(model, (x,), budget=0, timing=False)
    assert fast.report.kernels
    assert not fast.report.notes
    assert fast.state_dict().keys() == model.state_dict().keys()
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(fast(x), model(x))
            for each in model.parameters():
                each.add_(0.25)


@pytest.mark.parametrize(
    ("prepare", "device", "cause"),
    [(torch.jit.script, "cpu", "TorchScript"), (nn.Module.eval, "meta", "no kernels for the device meta")],
)
def test_what_has_no_kernels_is_refused_by_name(prepare, device, cause):
    with pytest.raises(kernelwright.KernelwrightError, match=cause):
        kernelwright.optimize(prepare(nn.Linear(4, 4, device=device)), torch.ones(4, device=device))


def test_kernels_whose_dropout_falls_elsewhere_are_kept():
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Tanh(), nn.Dropout(0.5), nn.Conv2d(8, 8, 1, bias=False))
    fast = kernelwright.optimize(model, torch.randn(2, 8, 12, 12), backward=True, budget=0, timing=False)
    assert any("its own random numbers" in each for each in fast.report.warnings)
    assert fast.report.kernels
