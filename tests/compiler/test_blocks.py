"""Rewrites that leave a block with little but its GEMMs and convolutions."""

import random

import pytest
import torch
import torch.nn.functional as F
from compiling import GPU, device_for, hopper, moved, plan_for
from emulated_hopper import hopper_backend, prepared, product_of
from products import Net, assert_right, run
from torch import nn

from kernelwright.compiler.api import Plan, capture_forms, describe_arguments, run_source
from kernelwright.compiler.codegen.cuda.backend import CudaBackend
from kernelwright.compiler.passes import group_norms, upsampling
from kernelwright.compiler.templates.wgmma import cuda_config, norms

pytestmark = pytest.mark.skipif(GPU and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper, or no GPU")
WIDTH = 288


def block(function, norm, dtype=torch.bfloat16):
    torch.manual_seed(0)
    for each in norm.parameters():
        nn.init.normal_(each, 1, 0.5)
    model = Net(function, nn.Linear(64, WIDTH), norm, nn.Linear(WIDTH, 64)).to(dtype)
    return model, torch.randn(2, 17, 64).to(dtype), torch.randn(2, 17, WIDTH).to(dtype)


def pre_norm(x, residual, before, norm, after):
    return after(norm(before(x) + residual))


def adaptive(x, residual, before, norm, after):
    return after(norm(before(x) + residual) * (1 + residual[:, :1]))


@pytest.mark.parametrize("function", [pre_norm, adaptive])
def test_a_norm_is_done_by_its_gemms_and_follows_its_weights(function):
    model, x, residual = block(function, nn.RMSNorm(WIDTH, 1e-5))
    residual[:, 1] *= 1e6
    plan, model, args = prepared("wgmma norms", model, x, residual)
    assert norms.NOTE in plan.rewrites()
    assert all(each.dot for each in plan.kernels.values())
    assert_right(plan, model, args)
    for each in model.parameters():
        each.data.mul_(-2)
    assert_right(plan, model, args)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (pre_norm, torch.float16),
        (lambda x, y, a, norm, b: b(norm(a(x) + y) + 1), torch.bfloat16),
        (lambda x, y, a, norm, b: (b(z := norm(a(x) + y)), z), torch.bfloat16),
        (lambda x, y, a, norm, b: b(F.layer_norm(a(x) + y, [WIDTH], norm.weight)), torch.bfloat16),
        (lambda x, y, a, norm, b: b(norm(norm(a(x)) + y)), torch.bfloat16),
    ],
    ids=["fp16 could overflow", "a shift", "the caller gets it", "a mean", "a norm just before it"],
)
def test_other_norms_keep_their_kernels(function, dtype):
    model, *args = block(function, nn.RMSNorm(WIDTH, 1e-5), dtype)
    device = device_for("triton")
    plan = plan_for(model.to(device), moved(args, device), "triton", backend=hopper_backend())
    assert norms.NOTE not in plan.with_choices(family="wgmma norms").rewrites()


def test_an_epilogue_quantises_blocks_of_its_rows():
    def quantised(x, layer):
        blocks = layer(x).float().unflatten(-1, (-1, 64))
        scales = blocks.abs().amax(-1, keepdim=True) / 127
        return (blocks / scales).round().to(torch.int8), scales

    torch.manual_seed(0)
    plan, model, args = prepared("wgmma", Net(quantised, nn.Linear(64, 128)).bfloat16(), torch.randn(40, 64).bfloat16())
    (codes, scales), (their_codes, their_scales) = run(plan, model, args), model(*args)
    assert len(plan.kernels) == 1 and (codes.int() - their_codes).abs().max() <= 1
    torch.testing.assert_close(scales, their_scales, rtol=1e-2, atol=0)


@pytest.mark.parametrize("activation", [F.gelu, F.silu])
def test_an_epilogue_s_activation_is_as_exact_as_its_result(activation):
    x = torch.linspace(-12, 12, 4096).half().view(64, 64)
    x[0], x[1] = -6e4, 6e4
    plan, model, args = prepared("wgmma", Net(lambda x, w: activation(x @ w.T)), x, torch.eye(64).half())
    torch.testing.assert_close(run(plan, model, args).double(), activation(args[0].double()), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("pairs", [lambda x: x.chunk(2, -1), lambda x: (x[..., ::2], x[..., 1::2])])
def test_an_epilogue_packs_two_codes_in_a_byte(pairs):
    def packed(x, layer):
        blocks = layer(x).float().unflatten(-1, (-1, 64))
        low, high = pairs(((blocks / blocks.abs().amax(-1, keepdim=True) * 7).round() + 8).to(torch.uint8))
        return low | high << 4

    torch.manual_seed(0)
    plan, model, args = prepared("wgmma", Net(packed, nn.Linear(64, 128)).bfloat16(), torch.randn(40, 64).bfloat16())
    ours, theirs = (torch.stack([each & 15, each >> 4]).int() for each in (run(plan, model, args), model(*args)))
    assert len(plan.kernels) == 1 and (ours - theirs).abs().max() <= 1


def gated(x, layer):
    gate, up = layer(x).chunk(2, -1)
    return F.silu(gate) * up


def queries_by_keys(x, layer):
    queries, keys, values = layer(x).split([128, 64, 64], -1)
    return torch.cat([queries.unflatten(-1, (2, 64)).flip(-1).flatten(-2), keys * values], -1)


@pytest.mark.parametrize(("function", "products"), [(gated, [2]), (queries_by_keys, [1, 2])])
def test_a_layer_that_is_read_in_slices_is_a_product_for_each(function, products):
    torch.manual_seed(0)
    model, x = Net(function, nn.Linear(64, 256)).bfloat16(), torch.randn(2, 65, 64).bfloat16()
    plan, model, args = prepared("wgmma", model, x)
    assert sorted(len(each.dots) for each in plan.kernels.values() if each.dot) == products
    assert_right(plan, model, args)


def test_large_layers_and_many_convolutions_start_on_the_warp_specialised_gemm():
    def first_families(model, *shape):
        device = device_for("triton")
        x = torch.empty(shape, dtype=torch.bfloat16, device=device)
        plan = plan_for(model.bfloat16().to(device), (x,), "triton", backend=hopper_backend())
        return list(Plan.initial(plan.regions, plan.backend).families.values())

    assert first_families(nn.Sequential(nn.Linear(64, 512), nn.Linear(512, 64)), 1024, 64) == ["wgmma", "library"]
    joins_heads = Net(lambda x, layer: layer(x.transpose(0, 1).flatten(1)), nn.Linear(128, 512))
    assert first_families(joins_heads, 2, 1024, 64) == ["wgmma"]
    layers = [*(nn.Conv2d(64, 64, 1) for _ in range(4)), nn.Conv2d(64, 64, 3, groups=2)]
    assert first_families(nn.Sequential(*layers), 2, 64, 8, 8) == ["wgmma", "channels_last"]


def library_plan(model, x):
    model, args = model.to(device_for("triton")), moved([x], device_for("triton"))
    return plan_for(model, args, "triton").with_choices(family="channels_last"), model, args


def test_a_convolution_reads_its_image_before_upsampling():
    torch.manual_seed(0)
    model = Net(lambda x, layer: layer(F.interpolate(x, scale_factor=2)).relu(), nn.Conv2d(32, 5, 3, padding=1))
    plan, model, args = library_plan(model, torch.randn(2, 32, 8, 9))
    assert upsampling.NOTE in plan.rewrites()
    assert_right(plan, model, args)


@pytest.mark.parametrize(("channels", "groups", "sides"), [(32, 8, (4, 6)), (72, 3, (5, 8)), (64, 4, (12, 14))])
def test_a_convolution_sums_for_the_group_norm_after_it(channels, groups, sides, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(group_norms, "LEAST_ELEMENTS", 0)
    layers = nn.Conv2d(64, channels, 3, padding=1), nn.GroupNorm(groups, channels)
    model = Net(lambda x, step, skip, conv, norm: F.silu(norm(conv(x) + step + skip)), *layers).bfloat16()
    x, step, skip = torch.randn(3, 64, *sides), 2 + torch.randn(3, channels, 1, 1), torch.randn(3, channels, *sides)
    plan, model, args = prepared("wgmma", model, *(each.bfloat16() for each in (x, step, skip)))
    plan = plan.with_pass("group norms in epilogues")
    (key, product), backend = product_of(plan), CudaBackend(plan.backend.target)
    (image,) = (each for each in product.writes if each.numel == skip.numel())
    readers = [x for kernel in plan.kernels.values() for x in kernel.members if image in x.reads]
    assert len(product.writes) == 3 and len(readers) == 1
    for config in random.Random(channels).sample(cuda_config.ranked(product, plan.backend.target), 4 if GPU else 1):
        assert_right(plan, model, args, plan.defaults() | {key: config})
    assert run_source(backend.section(backend.render(product, config, "conv").functions))["_cuda"].compile()


def test_a_group_norm_sums_its_channels_first(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(group_norms, "LEAST_ELEMENTS", 0)
    model = Net(lambda x, layer, norm: norm(layer(x) + 3), nn.Conv2d(8, 12, 1), nn.GroupNorm(4, 12))
    plan, model, args = library_plan(model, torch.randn(2, 8, 24, 20) + torch.arange(20.0) / 4)
    assert group_norms.NOTE in plan.rewrites()
    assert_right(plan, model, args)


def test_residuals_after_a_transposed_input_lie_by_rows():
    def two_blocks(x, first, second):
        x = x.mT + 1
        for layer in (first, second, first):
            x = x + layer(F.layer_norm(x, [WIDTH]))
        return x

    model = Net(two_blocks, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)).bfloat16()
    plan, model, args = prepared("wgmma", model, torch.randn(2, WIDTH, 24).bfloat16())
    products = [each for each in plan.programs[0].kernels if each.dot]
    assert [each.writes[0].strides[-1] == 1 for each in products[:2]] == [True, True]
    assert_right(plan, model, args)


def test_backward_gemms_take_wgmma_but_for_weights_gradients():
    model = nn.Sequential(nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 1024)).bfloat16()
    example = describe_arguments((torch.randn(1024, 1024).bfloat16(),), {})
    plan = Plan.initial(capture_forms(model, [example], torch.device("cpu"), True), CudaBackend(hopper(132)))
    assert sorted(plan.families.items()) == [
        ("bfloat16 [1, 1024, 1024] by [1, 1024, 1024]", "wgmma"),
        ("bfloat16 [1, 1024, 1024] by [1, 1024, 1024], A transposed", "library"),
    ]
