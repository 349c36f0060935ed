"""Python as people write it in `forward`: it keeps its kernels where it can, and is never answered wrongly."""

import argparse
import copy
import dataclasses
import functools
import operator
import types

import einops
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compiler.guarded import kernels_ran, optimised
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations, parametrize

from kernelwright.compiler.frontend.guards import NotCapturable

X = torch.linspace(-2, 2, 16).reshape(4, 4)


class Holder(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.scale, self.dirty, self.slots = body, 2.0, False, [None]
        self.first, self.second, self.w = nn.Linear(4, 4), nn.Linear(4, 4), nn.Parameter(torch.ones(4))
        self.options, self.chosen = types.SimpleNamespace(kind="a", scale=2.0), {"layer": self.first}
        self.mapped, self.cast = torch.vmap(running_sum), torch.autocast("cpu", enabled=False)(squared)
        self.eval()

    def forward(self, x):
        return self.body(self, x).float().tanh() * 2


def running_sum(x):
    return x.cumsum(0)


def squared(x):
    return x @ x


def matched(self, x):
    match self.options:
        case types.SimpleNamespace(kind="a"):
            return x
    return -x


def scaled_if_marked(self, x):
    try:
        return x * self.w.scale
    except AttributeError:
        return x


def emptying(self, x):
    self.slots[0] = None
    return x


def choosing(self, x):
    self.chosen["layer"] = self.first
    return x


def as_buffer(model):
    del model.w
    model.register_buffer("w", torch.ones(4))


CHANGES = {
    "the eager branch": (lambda m, x: x * (2.0 if torch.compiler.is_compiling() else m.scale), "m.scale = 3.0"),
    "eval in forward": (lambda m, x: m.first.eval()(x), "m.train()"),
    "setattr of the same value": (lambda m, x: setattr(m, "dirty", False) or x, "m.dirty = True"),
    "an item set to the same value": (emptying, "m.slots[0] = 1"),
    "an entry set to the same layer": (choosing, "m.chosen['layer'] = None"),
    "vmap's dimensions": (lambda m, x: m.mapped(x), "m.mapped = torch.vmap(running_sum, 1, 1)"),
    "a decorator's setting": (lambda m, x: m.cast(x), "m.cast = torch.autocast('cpu')(squared)"),
    "weights tied later": (lambda m, x: x * sum(p.mean() for p in m.parameters()), "m.second.bias = m.first.bias"),
    "a parameter made a buffer": (lambda m, x: x * m.w * (1 + isinstance(m.w, nn.Parameter)), "as_buffer(m)"),
    "attrgetter": (lambda m, x: x * operator.attrgetter("options.scale")(m), "m.options.scale = 3.0"),
    "match": (matched, "m.options.kind = 'b'"),
    "a tensor's attribute": (scaled_if_marked, "m.w.scale = 3.0"),
    "another class": (lambda m, x: x * m.w, "parametrize.register_parametrization(m, 'w', nn.Tanh())"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(name):
    result = optimised(model := Holder(CHANGES[name][0]), X)
    assert kernels_ran(result, model, X)
    exec(CHANGES[name][1], {**globals(), "m": model, "parametrize": parametrize})
    assert not kernels_ran(result, model, X)


def labelled(self, x):
    with torch.profiler.record_function("block"), sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(x[None], x[None], x[None])


SCRIPTED = torch.jit.script(squared)
KEPT = {
    "einops": lambda m, x: einops.rearrange(x, "a (b c) -> a b c", c=2),
    "TorchScript": lambda m, x: SCRIPTED(x),
    "from_numpy": lambda m, x: x * torch.from_numpy(np.arange(4, dtype="f")),
    "contexts": labelled,
    "weight_norm": lambda m, x: m.first(x),
}


@pytest.mark.parametrize("name", KEPT)
def test_it_keeps_its_kernels(name):
    model = Holder(KEPT[name])
    parametrizations.weight_norm(model.first)
    assert kernels_ran(optimised(model, X), model, X)


@functools.lru_cache
def options():
    return types.SimpleNamespace(scale=2.0)


def retrying(self, x):
    try:
        with torch.no_grad():
            return torch.linalg.cholesky(x)
    except RuntimeError:
        return x


@pytest.mark.parametrize(("body", "reason"), [(lambda m, x: x * options().scale, "cache"), (retrying, "would catch")])
def test_it_is_left_to_pytorch(body, reason):
    with pytest.raises(NotCapturable, match=reason):
        optimised(Holder(body), torch.eye(4))


def test_what_is_recorded_goes_where_it_would():
    def recording(self, x):
        self.slots[0] = self.last = x * 2
        return x

    result = optimised(model := Holder(recording), X)
    assert kernels_ran(result, model, X) and len(model.slots) == 1
    del model.last
    model.register_buffer("last", X)
    with torch.no_grad():
        result.fast(X + 1)
    assert torch.equal(model.state_dict()["last"], (X + 1) * 2) and torch.equal(model.slots[0], model.last)


def test_a_result_stands_for_its_module_as_a_key():
    result, seen = optimised(model := Holder(lambda m, x: x), X), {}
    model.register_forward_hook(lambda module, *_: seen.update({module: True}))
    with torch.no_grad():
        result.fast(X)
    assert result.runs and seen[model] and model in [result.fast] and result.fast != Holder(None)


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: x * m.w[m.step],
        lambda m, x: x * (m.step + 1).item(),
        lambda m, x: x.tril(m.step),
        lambda m, x: x.roll((m.step,), (1,)),
        lambda m, x: x + torch.arange(m.step, m.step + 4),
        lambda m, x: torch.add(x, x, alpha=m.step.view(1)[0]),
    ],
)
def test_a_number_from_a_plain_tensor_is_not_frozen(body):
    model = Holder(body)
    model.step = torch.tensor(1)
    result = optimised(model, X)
    for change in (lambda: None, lambda: model.step.add_(1), lambda: setattr(model, "step", torch.tensor(3))):
        change()
        assert kernels_ran(result, model, X)


def test_unused_draws_and_assertions_still_happen():
    def body(model, x):
        torch._assert_async((x < 5).all())
        return torch.rand(3), x + torch.rand(4)

    result, answers = optimised(model := Holder(lambda m, x: body(m, x)[1]), X), []
    with torch.no_grad():
        for each in (result.fast, model):
            torch.manual_seed(0)
            answers.append(each(X))
        torch.testing.assert_close(*answers)
        with pytest.raises(RuntimeError, match="nonzero"):
            result.fast(X + 9)
    assert len(result.runs) == 2


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.seen = nn.Buffer(torch.arange(32.0).view(8, 4)), []
        self.before, self.mean, self.cache = (nn.Buffer(torch.zeros(each)) for each in (1, (4, 4), (6, 4)))

    def forward(self, ids):
        self.seen.append(self.before.add_(1) * 2)
        self.mean.copy_(self.mean * 0.5 + self.table[ids])
        return self.cache.index_copy_(0, ids, self.mean).sum(0)


@pytest.mark.parametrize("bad", [7, 9])
def test_an_error_leaves_the_state_as_eager_does(bad):
    ours, theirs, ids = Remembering(), Remembering(), torch.arange(4)
    result = optimised(ours, ids)
    for each in (result.fast, theirs):
        with torch.no_grad():
            each(ids)
            with pytest.raises(IndexError):
                each(torch.tensor([5, bad, 0, 1]))
    torch.testing.assert_close([ours.state_dict(), ours.seen], [theirs.state_dict(), theirs.seen])
    assert len(result.runs) == 2


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 2.0


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy])
@pytest.mark.parametrize("make", [Slotted, lambda: argparse.Namespace(scale=2.0)])
def test_what_is_read_of_a_copy_is_guarded(copier, make):
    model = Holder(lambda m, x: x * copier(m.options).scale)
    model.options = copier(make())
    assert kernels_ran(result := optimised(model, X), model, X)
    model.options.scale = 0.1
    assert not kernels_ran(result, model, X)


SETTINGS = {"scale": 2.0}


@functools.cache
def cached_scale():
    return SETTINGS["scale"]


@functools.cache
def cached_table():
    return torch.arange(4.0)


def test_a_warm_cache_hides_nothing(monkeypatch):
    (model := Holder(lambda m, x: x * cached_scale()))(X)
    assert kernels_ran(result := optimised(model, X), model, X)
    monkeypatch.setitem(SETTINGS, "scale", 0.1)
    cached_scale.cache_clear()
    assert not kernels_ran(result, model, X)
    for _ in ("cold", "warm"):
        with pytest.raises(NotCapturable, match="cache holds a tensor"):
            optimised(Holder(lambda m, x: x * cached_table()), X)
        assert cached_table().tolist() == [0, 1, 2, 3]


def test_a_later_overload_is_seen():
    @functools.singledispatch
    def activation(kind, x):
        return x.relu()

    activation.register(str, lambda kind, x: x.sin())
    assert kernels_ran(
        result := optimised(model := Holder(lambda m, x: activation(1, x) + activation("", x)), X), model, X
    )
    activation.register(int, lambda kind, x: -x)
    assert not kernels_ran(result, model, X)
