"""The warp-specialised GEMM, with each kind of operand, epilogue and schedule."""

import random

import pytest
import torch
import torch.nn.functional as F
from compiling import GPU, device_for, hopper
from emulated_hopper import hopper_backend, prepared, product_of
from products import Net, after, assert_right, run, unpruned
from torch import nn

from kernelwright.compiler.api import Choices, Plan, describe_arguments, run_source
from kernelwright.compiler.codegen.cuda.backend import CudaBackend
from kernelwright.compiler.frontend.capture.inference import capture
from kernelwright.compiler.templates.wgmma import cuda_config

pytestmark = pytest.mark.skipif(GPU and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper, or no GPU")


def halves(*shapes):
    return (torch.randn(shape).bfloat16() for shape in shapes)


def layers(count, *sizes, **more):
    return (nn.Linear(*sizes, **more).bfloat16() for _ in range(count))


def convolved(layer, *shape):
    model, x = Net(lambda x, layer: layer(x).relu(), layer).bfloat16(), torch.randn(shape).bfloat16()
    return model.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)


def heads(x, size):
    return x.unflatten(-1, (-1, size)).transpose(1, 2)


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def interleaved(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def with_rope(rotate, size, angles):
    model = Net(lambda x, cos, sin, query: rotate(heads(query(x), size), cos, sin), *layers(1, 64, 3 * size))
    return model, *halves((2, 35, 64), (35, angles), (35, angles))


def over_largest(x):
    return x / x.abs().amax(-1, keepdim=True)


RUNS = {
    "rope": lambda: with_rope(rotated, 64, 64),
    "interleaved rope": lambda: with_rope(interleaved, 32, 16),
    "normed rope": lambda: with_rope(lambda x, *angles: rotated(F.rms_norm(x, [128], eps=1e-6), *angles), 128, 128),
    "block scales": lambda: (Net(lambda x, a: over_largest(heads(a(x), 32)), *layers(1, 64, 96)), *halves((1, 70, 64))),
    "narrow norm": lambda: (Net(lambda x, a: F.layer_norm(a(x), [96]), *layers(1, 64, 96)), *halves((70, 64))),
}
CASES = {
    **RUNS,
    "residual": lambda: (
        Net(lambda x, y, up: F.gelu(up(x)) + y, *layers(1, 136, 104)),
        *halves((3, 50, 136), (50, 104)),
    ),
    "swiglu": lambda: (Net(lambda x, a, b: F.silu(a(x)) * b(x), *layers(2, 64, 160, bias=False)), *halves((140, 64))),
    "three": lambda: (Net(lambda x, q, k, v: q(x) * k(x) - v(x), *layers(3, 72, 64)), *halves((70, 72))),
    "long": lambda: (Net(lambda a, b: (a @ b.T).relu()), *halves((130, 904), (96, 904))),
    "transposed": lambda: (Net(lambda a, b: (a.T @ b).relu()), *(x.half() for x in halves((80, 136), (80, 200)))),
    "batched": lambda: (Net(lambda a, b: (a[..., 8:] @ b).relu().mT.contiguous()), *halves((3, 40, 72), (3, 64, 72))),
    "convolution": lambda: convolved(nn.Conv2d(64, 40, 3, padding=1), 2, 64, 9, 7),
    "strided": lambda: convolved(nn.Conv2d(128, 32, (3, 2), (2, 3), (2, 0), (2, 1)), 3, 128, 12, 19),
    "pointwise": lambda: convolved(nn.Conv2d(64, 64, 1, 2), 5, 64, 14, 9),
    "few channels": lambda: convolved(nn.Conv2d(3, 32, 7, 2, 3), 2, 3, 17, 14),
    "patches": lambda: convolved(nn.Conv2d(3, 32, 12, 12), 2, 3, 38, 48),
    "one dimension": lambda: (after(nn.Conv1d(80, 32, 3, 2, 1).bfloat16(), F.relu), *halves((2, 80, 37))),
    "joined": lambda: (
        Net(lambda x, y, layer: layer(torch.cat([x, x.abs(), y], 1)).relu(), nn.Conv2d(168, 32, 2).bfloat16()),
        *halves((2, 64, 6, 5), (2, 40, 6, 5)),
    ),
    "upsampled": lambda: convolved(nn.Sequential(nn.Upsample(None, 2), nn.Conv2d(64, 24, 3, padding=1)), 2, 64, 8, 9),
    "unaligned": lambda: (Net(lambda a, b: (a[:, 3:] @ b.T).relu()), *halves((40, 67), (64, 64))),
}


@pytest.mark.parametrize("name", CASES)
def test_schedules_are_right_and_nvrtc_builds_them(name):
    torch.manual_seed(0)
    plan, model, args = prepared("wgmma", *CASES[name]())
    key, kernel = product_of(plan)
    assert len(kernel.dots) == {"swiglu": 2, "three": 3}.get(name, 1)
    assert [each for each in plan.kernels.values() if "relu" in each.ops or "silu" in each.ops] in ([], [kernel])
    assert len(kernel.dot["a"]) == (3 if name == "joined" else 1)
    assert name not in RUNS or (len(plan.kernels), kernel.run > 1) == (1, True)
    configs = cuda_config.ranked(kernel, plan.backend.target)
    for config in random.Random(name).sample(configs, 4 if GPU else 1 if name in RUNS else 2):
        assert_right(plan, model, args, plan.defaults() | {key: config})
    backend = CudaBackend(plan.backend.target)
    assert run_source(backend.section(backend.render(kernel, config, "gemm").functions))["_cuda"].compile()


@pytest.fixture
def in_tf32():
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize(
    "name", ["residual", "swiglu", "transposed", "strided", "few channels", "joined", "upsampled", "unaligned"]
)
def test_fp32_where_tf32_is_allowed(name, in_tf32):
    torch.manual_seed(0)
    model, *args = CASES[name]()
    model = model.float()._apply(lambda each: each * 1.001)  # so that they fill all of their bits
    plan, model, args = prepared("wgmma", model, *(each.float() * 1.001 for each in args))
    (key, kernel), backend = product_of(plan), CudaBackend(plan.backend.target)
    assert plan.programs[0].precision_flags
    for config in random.Random(name).sample(cuda_config.ranked(kernel, plan.backend.target), 4 if GPU else 1):
        assert_right(plan, model, args, plan.defaults() | {key: config})
    assert run_source(backend.section(backend.render(kernel, config, "gemm").functions))["_cuda"].compile()


def test_tf32_operands_are_rounded_and_not_truncated(in_tf32):
    plan, model, args = prepared("wgmma", Net(lambda a, b: (a @ b.T).relu()), *(1 + torch.rand(2, 64, 256)))
    exact = args[0].double() @ args[1].double().T
    assert abs((run(plan, model, args) / exact).mean() - 1) < 5e-5


def test_fp32_stays_off_tensor_cores_that_would_round_it():
    plan = unpruned(
        Net(lambda a, b: a @ b.T), [*torch.randn(2, 64, 256, device=device_for("triton"))], "triton", hopper_backend()
    )
    assert not any("wgmma" in each for each in plan.candidates.values())


def test_any_number_of_rows():
    model = CASES["swiglu"]()[0].to(device := device_for("triton"))
    (x,) = (each.to(device) for each in halves((2, 70, 64)))
    region = capture(model, describe_arguments((x,), {}, {id(x): {0: "batch", 1: "length"}}), x.device)
    plan = Plan([region], Choices(family="wgmma"), hopper_backend())
    assert [len(each.dots) for each in plan.kernels.values()] == [2]
    for shape in [(2, 2, 64), (3, 101, 64), *[(50, 777, 64), (2, 600, 64)] * GPU]:
        assert_right(plan, model, [each.to(device) for each in halves(shape)])


def test_every_number_of_rows_has_one_kernel():
    x, model = torch.empty(300, 768).bfloat16(), Net(lambda x, up: up(x).relu(), *layers(1, 768, 768))
    region = capture(
        nn.Sequential(model, model, model, model), describe_arguments((x,), {}, {id(x): {0: "rows"}}), x.device
    )
    plan = Plan([region], Choices(family="wgmma"), CudaBackend(hopper(132)))
    (built,) = plan.render(plan.defaults()).values()
    conditions = [each.when for each in built.rendered.functions]
    assert conditions[1:] and compile(plan.source("", plan.render(plan.defaults())), "result", "exec")
    assert {sum(eval(each, {"n_rows": rows}) for each in conditions) for rows in range(2, 5000)} == {1}


def test_an_infinity_reaches_only_the_outputs_that_read_it():
    model, x = CASES["few channels"]()
    x[0, 1, 8, 6] = torch.inf
    assert_right(*prepared("wgmma", model, x))
