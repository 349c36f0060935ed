"""Random modules, changed at random between calls. A result must give eager's answers, and have eager's effects.

A module's source is run three times. Kernels are made from one copy and put on the second; the third is eager.
"""

import contextlib
import random
import re
import types

import numpy
import torch
from compiling import backend_for, device_for, load
from random_graphs import Outcome
from torch.utils._pytree import tree_flatten, tree_map_only

from kernelwright.compiler.frontend.arguments import describe_arguments
from kernelwright.compiler.frontend.capture.parts import capture_forms, capture_parts, record_calls
from kernelwright.compiler.frontend.guards import NotCapturable
from kernelwright.compiler.fusion import Choices
from kernelwright.compiler.pipeline import Plan

STEPS = 20
HEAD = """
import collections, dataclasses, enum, functools, random, types
import numpy as np, torch, torch.nn.functional as F
from torch import nn
LOG, SEEN, HANDLES, settings = [], {}, [], types.ModuleType("settings")
def shifting(by): return lambda module, args, out: out + by
def recording(name):
    def hook(module, args, out): SEEN[name] = out.detach()
    return hook
"""
# Where a number is kept: what stands at the top of the file, what stands in the constructor, how `forward` reads it,
# and how it is changed. `$` is a fresh name, `#` the number, and `self` its module.
PLACES = [
    ("", "self.$ = #", "self.$", "self.$ = #"),
    ("$ = #", "", "$", "$ = #"),
    ("settings.$ = #", "", "settings.$", "settings.$ = #"),
    ("class $: value = #", "", "$.value", "$.value = #"),
    ("class $: value = #", "self.$ = $()", "self.$.value", "$.value = #|self.$.value = #"),
    ("", "type(self).$ = #", "type(self).$", "type(self).$ = #"),
    ("", "", "getattr(self, '$', 0.5)", "self.$ = #|type(self).$ = #|self.__dict__.pop('$', 0)"),
    ("", "self.$ = {'a': [1, {'b': #}]}", "self.$['a'][1]['b']", "self.$['a'][1]['b'] = #|self.$['a'] = [0, {'b': #}]"),
    ("$ = collections.OrderedDict(a=#, b=1)", "", "next(iter($.values()))", "$['a'] = #|$.move_to_end('a')"),
    ("$ = collections.defaultdict(float, a=#)", "", "$.get('b', $['a'])", "$['b'] = #|$['a'] = #"),
    ("", "self.$ = [#]", "sum(self.$)", "self.$.append(#)|self.$[0] = #"),
    ("", "self.$ = {#}", "max(self.$)", "self.$.add(#)"),
    ("", "self.$ = np.array([1.0, #])", "float(self.$.sum())", "self.$[1] = #|self.$ = np.array([#])"),
    ("", "self.$ = np.float32(#)", "float(self.$)", "self.$ = np.float32(#)"),
    ("", "self.$ = types.SimpleNamespace(a=#)", "self.$.a", "self.$.a = #"),
    ("@dataclasses.dataclass(slots=True)\nclass $: a: float", "self.$ = $(#)", "self.$.a", "self.$.a = #"),
    ("$ = enum.Enum('$', {'A': 0.5, 'B': 2})", "self.$ = $.A", "self.$.value", "self.$ = $.B|self.$ = $.A"),
    ("", "self.$ = (lambda a: lambda: a)(#)", "self.$()", "self.$.__closure__[0].cell_contents = #|self.$ = lambda: #"),
    ("def $(a=#): return a", "", "$()", "$.__defaults__ = (#,)|$ = lambda a=1: #"),
    ("", "self.$ = functools.partial(max, #)", "self.$(-9)", "self.$ = functools.partial(max, #)"),
    ("", "type(self).$ = lambda self: #", "self.$()", "type(self).$ = lambda self: #|self.$ = lambda: #"),
    ("", "type(self).$ = property(lambda self: #)", "self.$", "type(self).$ = property(lambda self: #)"),
    ("$ = torch.tensor(#)", "", "$", "$.fill_(#)|$ = torch.tensor(#)"),
    ("", "self.$ = torch.full((8,), #)", "self.$.to(x.device)", "self.$.numpy()[3] = #|self.$ = torch.full((1,), #)"),
    ("", "self.register_buffer('$', torch.full((8,), #))", "self.$", "self.$.mul_(#)|self.$ = self.$ * #"),
    ("", "self.$ = nn.Parameter(torch.full((8,), #))", "self.$", "self.$.data[2] = #|self.$.requires_grad_(False)"),
    ("", "self.$ = nn.Parameter(torch.full((8,), #))", "self.$.data", "self.$.data = self.$.data * #"),
    ("", "", "(2 if self.training else 0.5)", "self.training = not self.training"),
    ("", "", "(2 if torch.is_grad_enabled() else 0.5)", ""),
    ("", "", "(1 + x.requires_grad)", ""),
    ("", "", "(torch.arange(8, device=x.device) / 8)", ""),
]
LAYERS = {
    "nn.Linear(8, 8)": "@.weight.data[1, 2] = #|@.weight.data.tril_()|@.bias = None"
    "|nn.utils.parametrizations.weight_norm(@)",
    "nn.LayerNorm(8)": "@.eps = abs(#)|@.weight.data.mul_(#)",
    "nn.BatchNorm1d(8)": "@.running_mean.add_(#)|@.train()|@.eval()",
    "nn.LeakyReLU(0.1)": "@.negative_slope = #",
    "nn.Sequential(nn.Tanh(), nn.SiLU())": "@.append(nn.Softsign())|@[0] = nn.Sigmoid()",
    "nn.GELU()": "@.approximate = 'tanh'|@.forward = torch.sin",
}
OF_ANY_LAYER = (
    "HANDLES.append(@.register_forward_hook(shifting(#)))|HANDLES.append(@.register_forward_hook(recording('$')))"
    "|HANDLES.append(@.register_forward_pre_hook(lambda module, args: args[0] * #))"
    "|HANDLES.append(@.register_full_backward_hook(lambda module, given, upstream: LOG.append('backward')))"
    "|@ = nn.Softplus()|HANDLES and HANDLES.pop(0).remove()"
)
EFFECTS = ["LOG.append(x.mean())", "SEEN['$'] = x.amax(1)", "self.$ = x + 1", "self.$ = #"]
ENDINGS = [
    "x = x * random.choice([1, 2])",
    "x = x + np.random.rand()",
    "self.calls = getattr(self, 'calls', 0) + 1; x = x * (self.calls % 3)",
    "x = -x if x.sum() > 1e6 else x",
    "LOG.append(len(LOG))",
]
ANYWHERE = ["model.train()", "model.eval()", "model.unread = object()", "HANDLES and HANDLES.pop().remove()"]
NUMBERS = (0.5, 1.5, 2.0, 2, -1.0, 0.0, -0.0, 0.75)


class Source:
    def __init__(self, seed):
        self.rng, self.top, self.changes, self.count = random.Random(seed), [HEAD], [*ANYWHERE], 0
        self.trains = self.rng.random() < 0.25
        root = self.module("model", depth=0)
        self.text = "\n".join([*self.top, f"model = {root}().train({self.trains})"])

    def name(self):
        self.count += 1
        return f"n{self.count}"

    def module(self, path, depth):
        rng, kind, init, body = self.rng, self.name().title(), ["super().__init__()"], []
        for _ in range(rng.randint(2, 5)):
            name, number, choice = self.name(), str(rng.choice(NUMBERS[:3])), rng.random()
            if choice < 0.5:
                top, made, read, changes = (each.replace("$", name) for each in rng.choice(PLACES))
                self.top.append(top.replace("#", number))
                init.append(made.replace("#", number))
                body.append(f"x = {rng.choice(['x * ', 'x.sin() + ', 'x - '])}{read}")
            elif choice < 0.85:
                layer = rng.choice(list(LAYERS)) if depth > 1 or choice < 0.72 else None
                init.append(f"self.{name} = {layer or self.module(f'{path}.{name}', depth + 1) + '()'}")
                if rng.random() < 0.25:
                    hook = rng.choice([f"shifting({number})", f"recording('{name}')"])
                    init.append(f"HANDLES.append(self.{name}.register_forward_hook({hook}))")
                body.append(f"x = self.{name}(x)")
                changes = f"{LAYERS.get(layer, '')}|{OF_ANY_LAYER}".replace("@", f"self.{name}").replace("$", name)
            else:
                effect, changes = rng.choice(EFFECTS if choice < 0.96 else ENDINGS), "LOG.clear()|SEEN.clear()"
                body.append(effect.replace("$", name).replace("#", number))
            own = [re.sub(r"(?<!lambda )\bself\b", path, each) for each in changes.split("|") if each]
            self.changes += [rng.choice(own) for _ in own[:2]]
        if not depth:
            body.append(rng.choice(["x = x + y", "x = x + (y.cos() if y is first else y)"]))
        self.top.append(
            f"class {kind}(nn.Module):\n    def __init__(self):\n        "
            + "\n        ".join(init)
            + f"\n    def forward(self, x{', y' * (not depth)}):\n        first = x\n        "
            + "\n        ".join([*body, "return x.tanh()"])
        )
        return kind

    def run(self, device):
        space = vars(types.ModuleType("random_module"))
        torch.manual_seed(0)
        exec(self.text, space)
        space["model"].to(device)
        return space


def compiled(model, example, language, trains):
    """Whole or in parts, as `optimize` does it. None if nothing can be captured."""
    device = device_for(language)
    try:
        regions = capture_forms(model, [describe_arguments(example, {})], device, trains)
    except NotCapturable as reason:
        calls = {**record_calls(model, [(example, {})], backward=trains), "": reason}
        parts = capture_parts(model, calls, device, trains)
        regions = [region for part in parts if isinstance(part, list) for region in part]
    return Plan(regions, Choices(), backend_for(language)) if regions else None


def inputs(kind, seed, device):
    x, y = torch.randn(2, 9, 8, generator=torch.Generator().manual_seed(seed)).to(device)
    first = {"offset": x[5:], "strided": x[:8:2], "turned": x[:8, :4].T}.get(kind, x[:4].clone())
    return first, first if kind == "same" else y[:4].clone()


def observed(space, model, call, device):
    """All that a call gives and leaves behind."""
    kind, seed, mode, default = call
    random.seed(seed), numpy.random.seed(seed)
    x, y = inputs(kind, seed, device)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mode())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(default)
        model.zero_grad()
        try:
            result = model(x.requires_grad_(torch.is_grad_enabled()), y)
            if result.requires_grad:
                result.square().sum().backward()
        except Exception as error:
            return type(error)
    owners = space["model"].named_modules()
    attributes = {
        f"{at}.{k}": v for at, each in owners for k, v in vars(each).items() if re.fullmatch(r"n\d+|calls", k)
    }
    attributes = {name: each for name, each in attributes.items() if isinstance(each, torch.Tensor | float | int)}
    gradients = [x.grad, *(each.grad for each in model.parameters())]
    seen = result, gradients, space["LOG"], dict(sorted(space["SEEN"].items())), attributes, dict(model.state_dict())
    return tree_map_only(torch.Tensor, lambda each: (each.detach(), each.requires_grad), seen)


def run_case(seed, language):
    source, device = Source(seed), device_for(language)
    rng, mode = source.rng, torch.enable_grad if source.trains else torch.no_grad
    usual = rng.choice(["plain", "plain", "same"])
    example = inputs(usual, 0, device)
    example[0].requires_grad_(source.trains)
    if not (plan := compiled(source.run(device)["model"], example, language, source.trains)):
        return Outcome(remark="not captured")
    ours, theirs, steps = source.run(device), source.run(device), []
    result = load(plan, ours["model"])
    runs = 0
    for step in range(STEPS):
        if step and len(result.runs) == runs and rng.random() < 0.7:  # else no later change would meet the guards
            ours, theirs, steps = source.run(device), source.run(device), []
            result.fast = result.make(ours["model"])
            for space, model in ((ours, result.fast), (theirs, theirs["model"])):
                observed(space, model, [usual, 0, mode, torch.float32], device)
        runs = len(result.runs)
        call = [usual, step, mode, torch.float32]
        if step and rng.random() < 0.4:  # this call alone differs
            at = rng.choice([0, 0, 2, 3])
            others = (
                ["plain", "same", "offset", "strided", "turned"],
                (),
                [torch.enable_grad, torch.no_grad],
                [torch.float64],
            )
            call[at] = rng.choice(others[at])
        elif step:
            steps.append(change := rng.choice(source.changes).replace("#", str(rng.choice(NUMBERS))))
            for space in (ours, theirs):
                with contextlib.suppress(Exception):  # its layer has been replaced
                    exec(change, space)
        steps.append(f"call{tuple(call)}")
        actual, expected = observed(ours, result.fast, call, device), observed(theirs, theirs["model"], call, device)
        try:
            _assert_close(actual, expected)
        except AssertionError as error:
            return Outcome(bool(result.runs), "\n".join([str(error)[:600], source.text[len(HEAD) :], *steps]))
    return Outcome(bool(result.runs), remark="" if result.runs else "the guards refused every call")


def _assert_close(actual, expected):
    """Rounding grows through the layers, and a gradient may be all cancellation. A missed change is far larger."""
    (actual, ours), (expected, theirs) = tree_flatten(actual), tree_flatten(expected)
    assert ours == theirs, f"{ours} where eager has {theirs}"
    for one, other in zip(actual, expected, strict=True):
        if isinstance(other, torch.Tensor):
            torch.testing.assert_close(
                one, other, rtol=1e-3, atol=1e-3 + 1e-4 * float(other.nan_to_num(0, 0, 0).abs().max()), equal_nan=True
            )
        else:
            assert one == other, f"{one} where eager has {other}"
