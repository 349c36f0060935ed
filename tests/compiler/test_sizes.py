"""Kernels that take their sizes at run time."""

import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from compiling import LANGUAGES, assert_same, backend_for, device_for, load
from torch import nn

from kernelwright.compiler.frontend.arguments import describe_arguments, with_ones
from kernelwright.compiler.frontend.capture.parts import capture_forms
from kernelwright.compiler.fusion import Choices
from kernelwright.compiler.ir.index import Axis, Digit, expr, ravel, unravel
from kernelwright.compiler.ir.sizes import Symbol, Undecided, at_most, evaluate, guessing, size_of
from kernelwright.compiler.pipeline import Plan
from kernelwright.tasks.pickling import FunctionModule

A, B = Symbol("a", 6), Symbol("b", 20)
a, b = size_of(A), size_of(B)


def random_size(draw, depth=3):
    if not depth:
        return draw.choice([a, b, draw.randint(1, 9)]), None
    first, second = random_size(draw, depth - 1)[0], random_size(draw, draw.randrange(depth))[0]
    op = draw.choice(["+", "*", "//", "%"])
    second = draw.choice([2, 3, 16, a]) if op in ("//", "%") else second
    try:
        return eval(f"first {op} second"), (first, op, second)
    except Undecided:
        return first, None


def test_arithmetic_and_proofs_agree_with_integers():
    draw = random.Random(0)
    for _ in range(300):
        (size, recipe), other = random_size(draw), random_size(draw, 2)[0]
        for _ in range(4):
            values = {A: draw.randint(2, 40), B: draw.randint(2, 40)}
            value = evaluate(size, values)
            assert eval(str(size), {each.name: number for each, number in values.items()}) == value
            if recipe:
                assert value == eval(f"{evaluate(recipe[0], values)} {recipe[1]} {evaluate(recipe[2], values)}")
            assert not at_most(size, other) or value <= evaluate(other, values)


def test_an_order_that_is_not_certain_raises_unless_guessing():
    assert a < a * b and (a * b * 8) // (b * 4) == 2 * a
    with pytest.raises(Undecided):
        min(a, b)
    with guessing():
        assert min(a, b) == a


def test_a_reshape_and_its_inverse_leave_no_division():
    flat = expr(Axis("i", a * b * 64))
    index = unravel(flat, (a, b, 4, 16))
    assert any(isinstance(atom, Digit) for atom in index[1].atoms())
    assert ravel(index, (b * 64, 64, 16, 1)) == flat


def attend(q):
    k, v = q * 0.5, q.flip(-1)
    return F.scaled_dot_product_attention(
        *(each.unflatten(2, (2, 16)).transpose(1, 2) for each in (q, k, v)), is_causal=True
    )


def decode(x):
    cache, shown = x.unflatten(2, (2, 16)).transpose(1, 2), x[:, None, None, :, 0] > 0.9
    query = x[:, -1].view(-1, 2, 1, 16).repeat(1, 2, 1, 1)
    return F.scaled_dot_product_attention(query, cache, cache * 2, shown, enable_gqa=True)


def by_hand(x):
    scores = (x @ x.transpose(1, 2)) * 0.1
    mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
    return scores.masked_fill(~mask, -torch.inf).softmax(-1) @ x


CASES = {
    "pointwise": lambda x: F.gelu(x) * x[:, -1:] + 1,
    "norm": lambda x: F.layer_norm(x + 1, x.shape[-1:]),
    "softmax along the length": lambda x: x.softmax(1),
    "means": lambda x: (x.mean(1), x.var((0, 1)), x.amax()),
    "transpose": lambda x: x.permute(2, 0, 1).contiguous() * 2,
    "positions": lambda x: x + torch.arange(x.shape[1], device=x.device)[:, None] / x.shape[1] ** 0.5,
    "concatenation": lambda x: torch.cat([x, x[:, :1] * 2], 1).relu(),
    "shift": lambda x: F.pad(x[:, 1:] - x[:, :-1], (0, 0, 1, 0)),
    "every second": lambda x: x[:, ::2] * x.shape[0],
    "scan and argmax": lambda x: (x.cumsum(1), x.argmax(1)),
    "fused attention": attend,
    "decoding": decode,
    "attention by hand": by_hand,
    "layers": nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32), nn.LayerNorm(32)).eval(),
}


def plan_with_sizes(target, x, dims, language, choices=None):
    module = target if isinstance(target, nn.Module) else FunctionModule(target)
    forms = with_ones(describe_arguments((x,), {}, {id(x): dims}))
    return Plan(capture_forms(module, forms, x.device, False), choices or Choices(), backend_for(language))


def assert_right_at(plan, target, shapes, device):
    loaded = load(plan, target)
    for count, shape in enumerate(shapes, 1):
        x = torch.randn(shape, device=device)
        with torch.no_grad(), numpy.errstate(all="ignore"):
            assert_same(loaded.fast(x), target(x), slack=4)
        assert len(loaded.runs) == count, f"the guards refused {shape}"


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize("name", CASES)
def test_one_build_serves_other_sizes(name, language):
    target, device = CASES[name], device_for(language)
    target = target.to(device) if isinstance(target, nn.Module) else target
    x = torch.randn(3, 24, 32, device=device)
    plan = plan_with_sizes(
        target,
        x,
        {0: "batch", 1: "length"},
        language,
        Choices(family="fp16x3" if language == "triton" else "prepacked"),
    )
    assert plan.regions[0].sizes and plan.kernels
    assert not [each for each in plan.left_to_pytorch() if "dynamic" in each.reason or "depends" in each.reason]
    assert_right_at(plan, target, [(3, 24, 32), (2, 7, 32), (5, 67, 32), (1, 33, 32)], device)


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize(("rows", "outputs"), [(2048, 1), (2048, 16), (2048, 200), (2, 200)])
def test_whatever_the_tuner_may_try_can_be_printed(rows, outputs, language):
    model = nn.Sequential(nn.Linear(64, outputs), nn.Softmax(-1)).to(device_for(language))
    first = plan_with_sizes(model, torch.randn(rows, 64, device=device_for(language)), {0: "rows"}, language)
    backend = first.backend
    for kernel in {key: each for plan in first.by_family() for key, each in plan.kernels.items()}.values():
        starts = backend.seeds(kernel)
        assert all(
            backend.render(kernel, x, "kernel").functions for x in [*starts, *backend.neighbours(kernel, starts[0])]
        )


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize("family", ["library", "channels_last", "prepacked", "fp16"])
def test_convolutions_take_any_batch(family, language):
    device = device_for(language)
    layers = nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1)
    model = nn.Sequential(*layers).eval().to(device)
    plan = plan_with_sizes(
        model, torch.randn(2, 8, 6, 6, device=device), {0: "batch"}, language, Choices(family=family)
    )
    loaded = load(plan, model)
    for batch in (1, 2, 5):
        x = torch.randn(batch, 8, 6, 6, device=device)
        with torch.no_grad():
            torch.testing.assert_close(loaded.fast(x), model(x), atol=2e-3, rtol=2e-3)
    assert len(loaded.runs) == 3


def test_a_branch_on_a_size_is_guarded():
    def target(x):
        return x * 2 if x.shape[0] % 3 == 0 and x.shape[0] < 20 else x + 1

    loaded = load(plan_with_sizes(target, torch.randn(6, 8), {0: "rows"}, "cpp"), target)
    for rows in (6, 9, 7, 21, 1, 0):
        x = torch.randn(rows, 8)
        assert torch.equal(loaded.fast(x), target(x))
    assert len(loaded.runs) == 3


@pytest.mark.parametrize("language", LANGUAGES)
def test_bags_may_hold_any_number_of_indices(language):
    device = device_for(language)
    model = nn.EmbeddingBag(50, 6, mode="mean").to(device)

    def bags(count):
        starts = torch.randint(count, (7,)).sort().values
        return torch.randint(50, (count,), device=device), (starts - starts[0]).to(device)

    example = bags(90)
    forms = [describe_arguments(example, {}, {id(example[0]): {0: "count"}})]
    plan = Plan(capture_forms(model, forms, device, False), Choices(), backend_for(language))
    loaded = load(plan, model)
    for call in map(bags, (90, 3, 701)):
        with torch.no_grad():
            assert_same(loaded.fast(*call), model(*call))
    assert loaded.runs == [1] * 3 and any(each.is_segmented for each in plan.kernels.values())
