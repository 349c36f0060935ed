"""Whatever `forward` reads is guarded, and whatever it writes or calls for effect is reproduced or ends the region."""

import collections
import copy
import dataclasses
import functools
import gc
import logging
import os
import random
import sys
import time
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compiler.guarded import Calling, kernels_ran, optimised
from compiling import assert_same, backend_for, load, plan_for
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from kernelwright.compiler.frontend.capture.parts import capture_parts, record_calls
from kernelwright.compiler.frontend.guards import NotCapturable
from kernelwright.compiler.fusion import Choices
from kernelwright.compiler.pipeline import Plan

settings = types.ModuleType("settings")
settings.scale = 2.0
ACTIVATION, UNSET, TABLE = F.relu, object(), torch.tensor([1.0, 2.0])
LOG, FEATURES = [], {}


def helper(x, by=2.0, *, shift=1.0):
    return x * by + shift


def scaled_by(factor):
    return lambda x: x * factor


class Config:
    scale = 2.0


class Slotted:
    __slots__ = ("scale",)

    def __init__(self):
        self.scale = 2.0


class Base(nn.Module):
    def inherited(self, x):
        return x + 1


class Reader(Base):
    kind = 3.0

    def __init__(self):
        super().__init__()
        self.ordered, self.flags, self.nested = collections.OrderedDict(scale=2.0), {"relu"}, {"a": [{"b": 2.0}]}
        self.number, self.table, self.zero = np.float32(2), np.array([2.0]), 0.0
        self.named = collections.namedtuple("Named", "scale")(2.0)
        self.function, self.whole, self.closure = (lambda x: x * 2), 2, scaled_by(2.0)
        self.partial, self.space = functools.partial(helper, by=3.0), types.SimpleNamespace(scale=2.0)
        self.slotted, self.config, self.marker, self.name = Slotted(), Config(), object(), "gelu"
        self.queue, self.shaped, self.layer = collections.deque([2.0]), torch.empty(3), nn.Tanh()

    def inherited(self, x):
        return super().inherited(x) * 2

    @property
    def twice(self):
        return 2.0

    def forward(self, x):
        import math

        numbers = (
            settings.scale, Config.scale, type(self).kind, self.ordered["scale"], self.nested["a"][0]["b"],
            float(self.number), float(self.table[0]), self.named.scale, self.space.scale, self.slotted.scale,
            self.config.scale, self.twice, getattr(self, "absent", 2.0), self.queue[0], len(self.shaped),
            len(list(self.children())),
            math.copysign(1, self.zero), 1 + (self.marker is UNSET), float(os.environ.get("STATE_TEST_SCALE", 2)),
            1 + ("relu" in self.flags), 1 + torch.backends.cudnn.benchmark,
            1 + torch.are_deterministic_algorithms_enabled(),
        )  # fmt: skip
        calls = ACTIVATION, self.function, self.closure, self.partial, helper, self.inherited, getattr(F, self.name)
        return (
            [x * each for each in numbers],
            [each(x) for each in (*calls, self.layer, torch.sin)],
            (x > 0).long() * self.whole,
            torch.ones(2) + TABLE,
            x.cos(),
        )


def set_setting(getter, setter, value):
    def change(model, patch):
        patch._setattr.append((holder := Restorer(setter), "value", getter()))
        holder.value = value

    return change


class Restorer:
    def __init__(self, setter):
        vars(self)["setter"] = setter

    def __setattr__(self, name, value):
        self.setter(value)


CHANGES = {
    "a Python module's attribute": lambda m, p: p.setattr(settings, "scale", 3.0),
    "a class's attribute": lambda m, p: p.setattr(Config, "scale", 3.0),
    "the module's class's attribute": lambda m, p: p.setattr(Reader, "kind", 4.0),
    "an attribute that hides a class's": lambda m, p: p.setattr(m.config, "scale", 3.0),
    "a global function": lambda m, p: p.setitem(globals(), "ACTIVATION", F.gelu),
    "an OrderedDict's item": lambda m, p: p.setitem(m.ordered, "scale", 3.0),
    "a nested item": lambda m, p: p.setitem(m.nested["a"][0], "b", 3.0),
    "a new child": lambda m, p: m.add_module("more", nn.Identity()),
    "a set": lambda m, p: m.flags.clear(),
    "a deque": lambda m, p: m.queue.appendleft(5.0),
    "a NumPy number": lambda m, p: p.setattr(m, "number", np.float32(3)),
    "a NumPy array, in place": lambda m, p: m.table.fill(3),
    "a namedtuple": lambda m, p: p.setattr(m, "named", m.named._replace(scale=3.0)),
    "a namespace": lambda m, p: p.setattr(m.space, "scale", 3.0),
    "a slot": lambda m, p: p.setattr(m.slotted, "scale", 3.0),
    "another lambda": lambda m, p: p.setattr(m, "function", lambda x: x * 3),
    "another closure": lambda m, p: p.setattr(m, "closure", scaled_by(3.0)),
    "a cell": lambda m, p: p.setattr(m.closure.__closure__[0], "cell_contents", 3.0),
    "a partial's keyword": lambda m, p: p.setitem(m.partial.keywords, "by", 4.0),
    "a default": lambda m, p: p.setattr(helper, "__defaults__", (3.0,)),
    "a keyword's default": lambda m, p: p.setitem(helper.__kwdefaults__, "shift", 3.0),
    "a function's code": lambda m, p: p.setattr(helper, "__code__", (lambda x, by, *, shift: x).__code__),
    "a method": lambda m, p: p.setattr(Reader, "inherited", lambda self, x: x * 3),
    "a method behind super()": lambda m, p: p.setattr(Base, "inherited", lambda self, x: x * 3),
    "a property": lambda m, p: p.setattr(Reader, "twice", property(lambda self: 3.0)),
    "a new attribute": lambda m, p: p.setattr(m, "absent", 3.0, raising=False),
    "a new attribute of the class": lambda m, p: p.setattr(Base, "absent", 3.0, raising=False),
    "2 becomes 2.0": lambda m, p: p.setattr(m, "whole", 2.0),
    "the sign of zero": lambda m, p: p.setattr(m, "zero", -0.0),
    "a sentinel": lambda m, p: p.setattr(m, "marker", UNSET),
    "a tensor's shape": lambda m, p: p.setattr(m, "shaped", torch.empty(4)),
    "a shadowed builtin": lambda m, p: p.setitem(globals(), "len", lambda each: 9),
    "a function found by name": lambda m, p: p.setattr(F, "gelu", F.silu),
    "a function of torch": lambda m, p: p.setattr(torch, "sin", torch.cos),
    "a function that a layer calls": lambda m, p: p.setattr(torch, "tanh", torch.cos),
    "a method of tensors": lambda m, p: p.setattr(torch.Tensor, "cos", torch.Tensor.sin),
    "a layer's class": lambda m, p: p.setattr(nn.Tanh, "forward", lambda self, x: x),
    "a layer's __call__": lambda m, p: p.setattr(nn.Tanh, "__call__", lambda self, x: x),
    "the environment": lambda m, p: p.setenv("STATE_TEST_SCALE", "3"),
    "a back end's flag": set_setting(bool, torch._C._set_cudnn_benchmark, True),
    "the default dtype": set_setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "a setting that it asks for": set_setting(bool, torch.use_deterministic_algorithms, True),
}


@pytest.fixture(scope="module")
def reader():
    result = optimised(Reader(), torch.randn(5))
    return result.make, result.runs


@pytest.mark.parametrize("name", CHANGES)
def test_what_forward_read_is_guarded(name, reader, monkeypatch):
    model, x = Reader(), torch.randn(5)
    result = types.SimpleNamespace(fast=reader[0](model), runs=reader[1])
    assert kernels_ran(result, model, x)
    CHANGES[name](model, monkeypatch)
    assert not kernels_ran(result, model, x)


def test_what_it_did_not_read_is_not(reader, monkeypatch):
    model = Reader()
    result = types.SimpleNamespace(fast=reader[0](model), runs=reader[1])
    model.train(), model.layer.train(), model.ordered.update(scale=float("2")), model.shaped.fill_(3)
    model.unread, model.config.unread, model.closure = open, iter([]), scaled_by(2.0)
    monkeypatch.setitem(globals(), "TABLE", torch.randn(2))
    assert kernels_ran(result, model, torch.randn(5))


def steer(by):
    return lambda module, args, out: out + by


def test_hooks_count_by_what_they_do():
    model, x = nn.Sequential(nn.Tanh(), nn.Sigmoid()), torch.randn(5)
    first, _ = model[0].register_forward_hook(steer(1.0)), model[0].register_forward_hook(lambda m, a, out: out * 2)
    result = optimised(model, x)
    assert kernels_ran(result, model, x)
    model[0]._forward_hooks.move_to_end(first.id)
    assert not kernels_ran(result, model, x)
    for by in (-1.0, 1.0):
        first.remove()
        first = model[0].register_forward_hook(steer(by), prepend=True)
        assert kernels_ran(result, model, x) == (by == 1)


def test_backward_hooks_and_what_a_backward_function_reads():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            return scaled(gradient)

    scaled, x = torch.neg, torch.randn(5, requires_grad=True)
    model = nn.Sequential(nn.Tanh(), Calling(Reversed.apply))
    result = optimised(model, x, backward=True)

    def kernels_ran():
        result.runs.clear()
        assert_same(*(torch.autograd.grad(each(x).sum(), x) for each in (result.fast, model)), slack=4)
        return bool(result.runs)

    assert kernels_ran()
    for register in (
        model[0].register_full_backward_hook,
        model[0].register_full_backward_pre_hook,
        nn.modules.module.register_module_full_backward_hook,
    ):
        with register(lambda module, first, *rest: (first[0] * 0.5,)):
            assert not kernels_ran()
            with pytest.raises(NotCapturable, match="backward hook"):
                optimised(model, x, backward=True)
    nn.modules.module._global_is_full_backward_hook = None
    factor = [2.0]
    scaled = functools.partial(torch.mul, other=2)
    assert not kernels_ran()
    scaled = lambda gradient: gradient * factor[0]  # noqa: E731
    with pytest.raises(NotCapturable, match="backward function reads factor"):  # as it is then, not at the forward pass
        optimised(model, x, backward=True)


class Recorder(nn.Module):
    def __init__(self):
        super().__init__()
        self.act, self.history, self.last = nn.Tanh(), [], None
        self.act.register_forward_hook(self.record)

    def record(self, module, args, out):
        FEATURES["middle"] = out.detach()

    def forward(self, x):
        y = self.act(x * 2)
        self.history.append(y.mean())
        LOG.append(("seen", y.amax()))
        self.last, self.is_used = y + 1, True
        return y * x


@pytest.mark.parametrize("backward", [False, True])
def test_recording_is_reproduced(backward):
    model = Recorder()
    LOG.clear(), FEATURES.clear()
    result = optimised(model, torch.randn(5), backward=backward)
    assert (model.history, model.last, LOG, FEATURES) == ([], None, [], {}) and not hasattr(model, "is_used")
    for x in torch.randn(3, 5):
        seen = []
        for each in (result.fast, model):
            model.is_used = False
            output = each(x.requires_grad_(backward))
            seen.append([output, model.history[-1], LOG[-1], model.last, model.is_used, dict(FEATURES)])
            seen[-1] += torch.autograd.grad(model.last.sum(), x) if backward else ()
        assert_same(*seen, slack=4)
    assert (len(result.runs), len(model.history), len(LOG)) == (3, 6, 6)


class Constrained(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.clamp(-1, 1)
        return super().forward(x)


def counting(x):
    global CALLS
    CALLS += 1
    return x * 2


def hooked(x):
    x.register_hook(torch.neg)
    return x * 2


def marking(x):
    (y := x * 2).is_doubled = True
    return y


CALLS, COUNTS, STREAM, LOGGER = 0, np.zeros(1), iter(range(1000)), logging.getLogger(__name__)
GENERATOR, SEEN = np.random.default_rng(0), set()
ENDINGS = {
    "random.random": lambda x: x * (random.random() < 2),
    "np.random.rand": lambda x: x * (np.random.rand() < 2),
    "Generator whose state": lambda x: x * (GENERATOR.random() < 2),
    "time.time": lambda x: x * (time.time() > 0),
    "print": lambda x: print(end="") or x * 2,
    "logging": lambda x: LOGGER.debug("here") or x * 2,
    "warn": lambda x: warnings.warn("here", stacklevel=1) or x * 2,
    "manual_seed": lambda x: (torch.manual_seed(5), x * 2)[1],
    "iterator whose state": lambda x: x * (next(STREAM) >= 0),
    "changes the attribute globals.CALLS": counting,
    "changes the attribute COUNTS": lambda x: COUNTS.fill(1) or x * 2,
    "changes the attribute SEEN": lambda x: SEEN.add(1) or x * 2,
    "changes the attribute LOG": lambda x: LOG.append(1) or x * len(LOG),
    "changes the environment": lambda x: os.environ.update(STATE_TEST="") or x * 2,
    "assigns to a tensor's .data": Constrained(5, 5),
    "hook on a tensor": hooked,
    "is_doubled": marking,
    "depends on the values": lambda x: x * round(TABLE.tolist()[0], 9),
    "which a tracer changes": lambda x: x * torch.backends.mkldnn.enabled,
    "data_ptr": lambda x: x * (x.data_ptr() > 0),
}


@pytest.mark.parametrize("reason", ENDINGS)
def test_other_effects_and_unknown_state_end_the_region(reason):
    before = copy.deepcopy((CALLS, COUNTS.tolist(), SEEN, len(LOG)))
    with pytest.raises(NotCapturable, match=reason):
        optimised(ENDINGS[reason], torch.randn(5))
    assert (CALLS, COUNTS.tolist(), SEEN, len(LOG)) == before


@pytest.mark.parametrize("same", [False, True])
def test_the_identity_of_arguments(same):
    def attend(query, key):
        return query.exp() if query is key else query * key

    x, y = torch.randn(2, 5)
    result = optimised(attend, x, x if same else y)
    assert [kernels_ran(result, attend, y, y), kernels_ran(result, attend, y, x)] == [same, not same]
    indifferent = optimised(torch.mul, x, x if same else y)
    assert kernels_ran(indifferent, torch.mul, y, y) and kernels_ran(indifferent, torch.mul, y, x)


def test_what_is_asked_of_a_tensor():
    def asking(x):
        return x.data * (1 + x.requires_grad + x.storage_offset() + getattr(x, "scale", 0))

    result, marked = optimised(asking, torch.randn(5)), torch.randn(5)
    marked.scale = 2
    calls = torch.randn(5), torch.randn(5, requires_grad=True), torch.randn(6)[1:], marked
    assert [kernels_ran(result, asking, x) for x in calls] == [True, False, False, False]


def test_the_classes_of_arguments(monkeypatch):
    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor

        def scaled(self):
            return self.x * 2

    def use(batch, pair):
        return batch.scaled() - pair.low

    Pair, Turned = collections.namedtuple("Pair", "low high"), collections.namedtuple("Pair", "high low")
    x, y, z = torch.randn(3, 5)
    result = optimised(use, Batch(x), Pair(y, z))
    assert kernels_ran(result, use, Batch(y), Pair(z, x))
    assert not kernels_ran(result, use, Batch(y), Turned(z, x))
    monkeypatch.setattr(Batch, "scaled", lambda self: self.x * 3)
    assert not kernels_ran(result, use, Batch(y), Pair(z, x))


def test_a_mode_sees_the_originals_ops():
    model, x = nn.Sequential(nn.Linear(5, 5), nn.Tanh()), torch.randn(2, 5)
    result = optimised(model, x)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        result.fast(x)
    assert counter.get_total_flops() == 100 and not result.runs
    with torch.device("cpu"):
        assert kernels_ran(result, model, x)


def test_the_file_notices_other_code():
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    model, x = nn.Sequential(nn.LayerNorm(5), nn.GELU()), torch.randn(2, 5)
    result = optimised(model, x)
    result.fast = result.make(other := Residual(*model))
    assert not kernels_ran(result, other, x)


def test_under_another_python_functions_count_by_their_source(monkeypatch):
    x = torch.randn(5)
    result = optimised(helper, x)
    state = type(result.fast).forward.__globals__["_STATE"]
    state.table = state.table._replace(python=(3, 0))
    assert kernels_ran(result, helper, x)
    monkeypatch.setattr(helper, "__code__", (lambda x, by, *, shift: x).__code__)
    assert not kernels_ran(result, helper, x)


def test_a_users_torch_compile_sees_changes_too(monkeypatch):
    model, x, graphs = nn.Sequential(nn.LayerNorm(5), Calling(helper)), torch.randn(2, 5), []
    fast = optimised(model, x).fast
    outer = torch.compile(lambda x: fast(x) * 2, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    with torch.no_grad():
        assert_same(outer(x), model(x) * 2, slack=4)
        model[0].weight = nn.Parameter(torch.randn(5))
        assert_same(outer(x), model(x) * 2, slack=4)
        monkeypatch.setattr(helper, "__defaults__", (5.0,))
        assert_same(outer(x), model(x) * 2, slack=4)
    assert "kernelwright_" in graphs[-2].code and "kernelwright_" not in graphs[-1].code


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.scale = nn.Sequential(nn.Sequential(nn.LayerNorm(5), nn.LeakyReLU()), Calling(bool)), 2.0

    def forward(self, x):
        return self.blocks[0](x) * self.scale if round(x.sum().item()) < 1e9 else x


def test_a_result_in_parts_follows_every_change_to_its_module():
    model, x = Branching().eval(), torch.randn(2, 5)
    _, regions = capture_parts(model, record_calls(model, [((x,), {})]), x.device)
    result = load(Plan(regions, Choices(), backend_for("cpp")), model)
    model.scale, model.blocks[0] = 3.0, copy.deepcopy(model.blocks[0])
    assert kernels_ran(result, model, x) and type(model.blocks[0]) is nn.Sequential
    assert result.fast.blocks[0] is result.fast.blocks[0] and list(result.fast.state_dict()) == list(model.state_dict())
    twin = types.SimpleNamespace(fast=copy.deepcopy(result.fast), runs=result.runs)
    assert result.fast.train().blocks.training and model.blocks.training and not twin.fast.training
    assert kernels_ran(twin, model, x)
    model.blocks[0][1].negative_slope = 0.5
    assert not kernels_ran(result, model, x)
    result.fast.blocks.insert(0, nn.Tanh())
    assert not kernels_ran(result, model, x) and len(model.blocks) == 3


@pytest.mark.parametrize("make", [Recorder, lambda: nn.Sequential(nn.LayerNorm(5), nn.Tanh())])
def test_the_guard_keeps_no_module_alive(make):
    result = optimised(model := make(), torch.randn(5))
    assert kernels_ran(result, model, torch.randn(5))
    child = weakref.ref(next(model.children()))
    del model, result
    gc.collect()
    assert child() is None


def test_tracing_leaves_no_mark():
    tracer, names = sys.gettrace(), set(globals())
    plan_for(Reader(), (torch.randn(5),), "cpp")
    assert sys.gettrace() is tracer and set(globals()) == names and gc.isenabled()
    assert "__getattribute__" not in {*vars(nn.Module), *vars(Config)}
