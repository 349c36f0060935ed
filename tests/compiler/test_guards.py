"""The kernels run for the calls that they were made for. Every other call runs the original, and gives its answer."""

import copy
import enum
import functools

import pytest
import torch
import torch.nn.functional as F
from compiling import LANGUAGES, assert_same, check, device_for, load, plan_for
from torch import nn

from kernelwright.compiler.codegen.loader import run_source

OFFSET = 0.25


class Mode(enum.Enum):
    ADD = 1
    SUBTRACT = 2


class Block(nn.Module):
    gain = 2.0

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6), nn.LeakyReLU(0.1))
        self.again = self.layers[2]
        self.activation, self.mode, self.options, self.title = F.silu, Mode.ADD, {"power": 2}, "unread"
        self.register_buffer("shift", torch.randn(6))
        self.loose = torch.randn(6)

    @torch.no_grad()
    def scaled(self, x):
        return x * self.gain + OFFSET

    def forward(self, x, scale=1.0):
        shift = self.shift if self.mode is Mode.ADD else -self.shift
        y = self.activation(self.again(self.layers(x)) + shift) ** self.options["power"]
        return y * scale + self.scaled(self.loose)


@pytest.fixture(scope="module")
def source():
    plan = plan_for(Block().eval(), (torch.randn(4, 6), 0.5), "cpp")
    return plan.source("", plan.render(plan.defaults()))


@pytest.fixture
def kernels_ran(source):
    """kernels_ran(*args) makes a call, compares it with the original's, and says which path it took."""
    namespace, runs, model = run_source(source), [], Block().eval()
    run, fast = namespace["_run"], namespace["ModelNew"](model)
    namespace["_run"] = lambda *operands: runs.append(1) or run(*operands)

    def call(*args, gradients=False, **kwargs):
        runs.clear()
        with torch.set_grad_enabled(gradients):
            expected, actual = model(*args, **kwargs), fast(*args, **kwargs)
        assert_same(actual, expected, slack=4)
        assert actual.requires_grad == expected.requires_grad
        return bool(runs)

    call.model, call.fast = model, fast
    assert call(torch.randn(4, 6), 0.5)
    return call


def test_other_arguments(kernels_ran):
    x = torch.randn(4, 6)
    assert kernels_ran(x, -3.75)
    assert kernels_ran(torch.randn(25)[1:].view(4, 6), 1e-3)
    assert kernels_ran(torch.randn(6, 4).t(), 0.5) and kernels_ran(x[:1].expand(4, 6), 0.5) and kernels_ran(x)
    assert not kernels_ran(torch.randn(5, 6), 0.5) and not kernels_ran(x._neg_view(), 0.5)
    assert not kernels_ran(x, torch.tensor(0.5))
    assert not kernels_ran(x, 0.5, gradients=True)
    with torch.autocast("cpu"):
        assert not kernels_ran(x, 0.5)
    with torch.inference_mode():
        assert kernels_ran(torch.randn(4, 6), 0.5)
    kernels_ran.model.requires_grad_(False)
    assert kernels_ran(x, 0.5, gradients=True)
    assert not kernels_ran(x.requires_grad_(), 0.5, gradients=True)


def test_changed_weights_are_seen(kernels_ran):
    model = kernels_ran.model
    changes = [
        lambda: model.load_state_dict(Block().state_dict()),
        lambda: model.load_state_dict(Block().state_dict(), assign=True),
        lambda: model.layers[1].running_var.mul_(3),
        lambda: model.layers[0].weight.data.mul_(2),
        lambda: setattr(model.layers[0].weight, "data", torch.randn(6, 6)),
        lambda: setattr(model, "loose", torch.randn(6)),
        lambda: model.layers.__setitem__(0, nn.Linear(6, 6, bias=False)),
        lambda: setattr(model, "title", "still unread"),
    ]
    for change in changes:
        change()
        assert kernels_ran(torch.randn(4, 6), 0.5)


CHANGES = {
    "train mode": lambda model: model.layers[1].train(),
    "a setting": lambda model: setattr(model.layers[2], "negative_slope", 0.5),
    "a class's setting": lambda model: setattr(model, "gain", 3.0),
    "a dict's entry": lambda model: model.options.update(power=3),
    "an enum": lambda model: setattr(model, "mode", Mode.SUBTRACT),
    "a function": lambda model: setattr(model, "activation", F.gelu),
    "a new bias": lambda model: setattr(model.layers[0], "bias", nn.Parameter(torch.ones(6))),
    "a new layer": lambda model: model.layers.append(nn.Tanh()),
    "another layer": lambda model: model.layers.__setitem__(1, nn.Tanh()),
    "a layer no longer shared": lambda model: setattr(model, "again", nn.LeakyReLU(0.7)),
    "a hook": lambda model: model.layers[0].register_forward_hook(lambda module, args, result: result * 2),
    "a patched forward": lambda model: setattr(model.layers[0], "forward", torch.sin),
    "a weight's strides": lambda model: setattr(model.layers[0].weight, "data", torch.randn(6, 6).t()),
    "a parametrisation": lambda model: nn.utils.parametrizations.weight_norm(model.layers[0]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_module_runs_the_original(name, kernels_ran):
    CHANGES[name](kernels_ran.model)
    assert not kernels_ran(torch.randn(4, 6), 0.5)


def test_changed_globals_run_the_original(kernels_ran, monkeypatch):
    with nn.modules.module.register_module_forward_pre_hook(lambda module, args: None):
        assert not kernels_ran(torch.randn(4, 6), 0.5)
    monkeypatch.setitem(globals(), "OFFSET", 7.0)
    assert not kernels_ran(torch.randn(4, 6), 0.5)


def test_a_copy_has_its_own_weights(kernels_ran):
    twin, x = copy.deepcopy(kernels_ran.fast), torch.randn(4, 6)
    twin.shift.add_(1)
    with torch.no_grad():
        assert_same(twin(x, 0.5), Block.forward(twin, x, 0.5), slack=4)
        assert not torch.equal(twin(x, 0.5), kernels_ran.fast(x, 0.5))


@pytest.mark.parametrize("flag", ["cudnn", "matmul"])
def test_kernels_that_use_tf32_need_its_flag(flag, request):
    old = torch.backends.cudnn if flag == "cudnn" else torch.backends.cuda.matmul
    new = old.conv if flag == "cudnn" else old
    request.addfinalizer(functools.partial(setattr, old, "allow_tf32", old.allow_tf32))
    old.allow_tf32 = True
    plan = plan_for(torch.exp, (x := torch.randn(3),), "cpp")
    plan.programs[0].precision_flags = frozenset([flag])
    result = load(plan, torch.exp)
    changes = [(old, "allow_tf32", False), (old, "allow_tf32", True), (new, "fp32_precision", "ieee")]
    for change, runs in zip(changes, (0, 1, 1), strict=True):
        setattr(*change)
        assert_same(result.fast(x), x.exp())
        assert len(result.runs) == runs


@pytest.mark.parametrize("step", [1, 2])
def test_results_that_view_an_updated_argument_share_its_memory(step):
    def double(x):
        return x.mul_(2), x[1:], x.T

    x = torch.randn(6, 40)[:, ::step]
    same, *views = load(check(double, x, language="cpp"), double).fast(x)
    assert same is x and views[0].is_set_to(x[1:]) and views[1].is_set_to(x.T)


def test_updated_arguments_must_not_overlap():
    def accumulate(total, term):
        return total.add_(term.flip(0)).sum()

    result = load(plan_for(accumulate, (torch.randn(40), torch.randn(40)), "cpp"), accumulate)
    ours, theirs = torch.arange(60.0), torch.arange(60.0)
    assert_same((result.fast(ours[:40], ours[20:]), ours), (accumulate(theirs[:40], theirs[20:]), theirs))
    assert result.runs == []


@pytest.mark.parametrize("language", LANGUAGES)
def test_literals_are_made_once_and_never_handed_out(language):
    def with_literals(x):
        table = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=x.device)
        return x * table.t(), table

    x = torch.randn(2, 2, device=device_for(language))
    result = load(check(with_literals, x, language=language), with_literals)
    result.fast(x)[1].zero_()
    assert_same(result.fast(x), with_literals(x))
    assert "torch.tensor(" not in result.source.partition("def _run")[2]
