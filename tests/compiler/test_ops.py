"""One table of ops, crossed with back ends and dtypes. Each group is compiled as one function with many outputs."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiling import LANGUAGES, check

SPECIALS = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.5, 20.0, -30.0, 100.0, -110.0, 1e-6, math.inf, -math.inf, math.nan]


def floats(*shape, dtype=torch.float32, specials=True, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = 2 * torch.randn(*shape, generator=generator, dtype=torch.float64)
    if specials:
        spots = torch.randperm(x.numel(), generator=generator)[: len(SPECIALS)]
        x.view(-1)[spots] = torch.tensor(SPECIALS, dtype=torch.float64)[: len(spots)]
    return x.to(dtype)


def integers(*shape, dtype=torch.int64, low=-50, high=50, seed=0):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def all_in_kernels(plan):
    assert plan.left_to_pytorch() == []
    assert plan.kernels


UNARY = """exp expm1 log log1p log2 log10 exp2 tanh erf erfc sin cos tan asin acos atan sinh cosh asinh acosh atanh sqrt
rsqrt abs neg reciprocal floor ceil trunc round sign sigmoid relu square isnan isinf isfinite nan_to_num logical_not"""
ACTIVATIONS = (
    "gelu silu elu selu celu mish softplus softsign hardswish hardsigmoid hardtanh relu6 leaky_relu logsigmoid"
)


def unary(x):
    return {name: getattr(torch, name)(x) for name in UNARY.split()}


def activations(x):
    x = torch.where(x.isinf(), 3.0, x)  # PyTorch's own devices disagree at infinity
    named = {name: getattr(F, name)(x) for name in ACTIVATIONS.split()}
    if x.is_cuda and x.dtype == torch.float64:  # PyTorch's CUDA kernels multiply by a float32 1/6; the CPU checks ours
        del named["hardswish"], named["hardsigmoid"]
    return named, F.gelu(x, approximate="tanh"), F.threshold(x, 0.5, -2.0), F.softshrink(x), F.hardshrink(x)


def binary(x, y):
    return (
        (x + y, x - y, x * y, x / y, 2 - x, torch.add(x, y, alpha=0.5), x**2, x**3, x**-1, x.abs() ** 0.3, 1.5**x),
        (torch.maximum(x, y), torch.minimum(x, y), x.clamp(-1, 2), x.clamp(max=y), torch.fmax(x, y), torch.atan2(x, y)),
        (x < y, x >= 0.5, x == y, x != x, torch.where(x > y, x, 0.0), x.masked_fill(y < 0, -math.inf)),
        (torch.fmod(x, y), x % 3, x // 0.5, torch.copysign(x, y.nan_to_num(1.0)), torch.xlogy(x, y)),
    )


def reductions(x):
    dims = [(0,), (1,), (2,), (0, 2), (1, 2)]
    plain = [(x.sum(dim), x.mean(dim, keepdim=True), x.amax(dim), x.amin(dim)) for dim in dims]
    positions = [(x.argmax(dim), x.min(dim), (x > 3).any(dim), (x > -5).all(dim)) for dim in (1, 2)]
    return plain, positions, x.sum(), x.argmin(), x.prod(0), x.var(1), x.std(2, correction=0), x.norm(dim=2), x.norm(1)


def norms(x):
    return (
        [(x.softmax(dim), x.log_softmax(dim), x.logsumexp(dim)) for dim in (1, 2)],
        F.layer_norm(x, x.shape[1:], x[0], x[1]),
        F.rms_norm(x, x.shape[2:], x[0, 0]),
        F.group_norm(x, 2, x[0, :, 0], x[1, :, 0]),
        F.instance_norm(x),
        F.batch_norm(x, None, None, training=True),
        F.normalize(x, dim=1),
    )


def movement(x):
    return (
        (x.permute(2, 0, 1).contiguous(), x[1:, ::2, 3:-2] * 2, x.flip(0, 2), x.roll((1, -5), (1, 2)), x.roll(7)),
        (
            torch.cat([x, -x[:, :3]], 1),
            torch.stack([x, x * 2], -1),
            torch.cat(x.split(4, 2)[::-1], 2),
            x.repeat(2, 1, 2),
        ),
        (
            F.pad(x, (2, 3, -1, 1), value=1.5),
            F.pad(x, (3, 2), mode="reflect"),
            F.pad(x, (1, 2, 2, 0), mode="replicate"),
        ),
        (x.unfold(2, 5, 3) + 1, x.diagonal(1, 1, 2) + 1, x.triu(1), x.tril(-2), x.transpose(0, 1).reshape(3, -1) + 1),
    )


def windows(x):
    return (
        (F.max_pool2d(x, 2), F.max_pool2d(x, 3, 2, 1, return_indices=True), F.max_pool1d(x[0], 4, 1, 2, 2)),
        (F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, (2, 3), ceil_mode=True), F.avg_pool1d(x[0], 3, 1, 1, False, False)),
        (F.max_pool3d(x, 2, 1, ceil_mode=True), F.avg_pool2d(x, 9, 2), F.adaptive_avg_pool2d(x, (3, 1))),
    )


def losses(x, y, target):
    chances = x.sigmoid()
    return (
        (F.cross_entropy(x, target), F.cross_entropy(x, target, y[0].abs(), ignore_index=2, reduction="none")),
        (F.mse_loss(x, y), F.l1_loss(x, y), F.smooth_l1_loss(x, y, reduction="sum"), F.huber_loss(x, y, delta=2.0)),
        (F.binary_cross_entropy_with_logits(x, y.sigmoid()), F.binary_cross_entropy(chances, y.sigmoid())),
        (F.kl_div(chances.log(), y.softmax(1), reduction="batchmean"), F.triplet_margin_loss(x, y, x * y)),
    )


def gathers(x, at):
    return (
        (x[at], x[:, at[0]] + 1, x[at, at - 5], F.embedding(at, x).mean(1), x.gather(1, at), x.index_select(1, at[1])),
        (F.interpolate(x[None, None], scale_factor=2), F.pad(x[at - 1 + 1], (0, 0, 1, 1))),
    )


def whole_numbers(a, b):
    return (
        (a + b, a * b, a // 7, a % -7, torch.div(a, 3, rounding_mode="trunc"), a / 4, a**2, a.abs(), -a, a.clamp(0, 9)),
        (a & b, a | 5, a ^ b, ~a, a << 2, a >> 1, (a > b) | (a == 3), ~(a < 0), (a > 0) * 1.5, a.float().long()),
        (
            a.sum(1),
            a.amax(0),
            a.argmin(1),
            a.cumsum(1),
            a.to(torch.uint8),
            a.bool(),
            (a > 0).sum(),
            a + torch.arange(19, device=a.device),
        ),
    )


@pytest.fixture(params=LANGUAGES)
def language(request):
    return request.param


ALL_FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", ALL_FLOATS, ids=str)
@pytest.mark.parametrize("function", [unary, activations])
def test_pointwise(function, dtype, language):
    all_in_kernels(check(function, floats(131, dtype=dtype), language=language))


@pytest.mark.parametrize("dtype", ALL_FLOATS[:3], ids=str)
def test_binary_with_broadcasting(dtype, language):
    all_in_kernels(
        check(binary, floats(17, 1, dtype=dtype), floats(33, dtype=dtype, seed=1), language=language, slack=2)
    )


@pytest.mark.parametrize(("dtype", "specials"), [(torch.float32, False), (torch.float32, True), (torch.float16, False)])
@pytest.mark.parametrize("function", [reductions, norms])
def test_reductions(function, dtype, specials, language):
    x = floats(3, 10, 37, dtype=dtype, specials=specials)
    if function is norms:
        x = torch.where(x == math.inf, -math.inf, x)
        x = x.nan_to_num(math.nan, neginf=math.nan)
    all_in_kernels(check(function, x, language=language, slack=4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_movement(dtype, language):
    x = floats(3, 6, 17, dtype=dtype) if dtype.is_floating_point else integers(3, 6, 17, dtype=dtype)
    all_in_kernels(check(movement, x, language=language))


@pytest.mark.parametrize("specials", [False, True])
def test_windows(specials, language):
    all_in_kernels(check(windows, floats(2, 3, 9, 19, specials=specials), language=language))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_scans(dtype, language):
    def scans(x):
        exclusive = torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1].cumsum(1)], 1)
        return x.cumsum(0), x.cumsum(1), (1 + x / 99).cumprod(1), x.flip(1).cumsum(1).flip(1), exclusive

    all_in_kernels(check(scans, floats(18, 67, dtype=dtype, specials=False), language=language, slack=4))


def test_losses(language):
    x, y = floats(13, 21, specials=False), floats(13, 21, specials=False, seed=1)
    all_in_kernels(check(losses, x, y, integers(13, low=0, high=21), language=language, slack=4))


def test_gathers(language):
    all_in_kernels(check(gathers, floats(11, 19, specials=False), integers(3, 18, low=0, high=11), language=language))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8], ids=str)
def test_integers(dtype, language):
    all_in_kernels(
        check(whole_numbers, integers(5, 19, dtype=dtype), integers(19, dtype=dtype, seed=1), language=language)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_assignment_through_a_mask(dtype, language):
    def cleared(x):
        rows, columns, labels = x * 2, x * 3, x.argmax(2)
        rows[x[:, 0, 0] > 0], columns[:, x[0, :, 0] > 0], labels[x[..., 0] < 0] = 0.1, x[0, 0, 0], -1
        x[x < 0] = -math.inf
        return rows, columns, labels

    all_in_kernels(check(cleared, floats(5, 7, 9, dtype=dtype, specials=False), language=language))


def test_ops_on_lists_of_tensors(language):
    def step(weights, gradients, rate):
        torch._foreach_mul_(gradients, [0.5, 2.0])
        torch._foreach_lerp_(weights, gradients, 0.1)
        sizes = torch._foreach_add(torch._foreach_sqrt(torch._foreach_abs(gradients)), 1e-3)
        torch._foreach_addcdiv_(weights, gradients, sizes, [-0.1, 0.3])
        torch._foreach_addcmul_(weights, gradients, gradients, value=rate)
        torch._foreach_sub_(weights, torch._foreach_maximum(gradients, 0.5), alpha=rate)
        return torch._foreach_norm(weights), torch._foreach_pow(2.0, sizes), torch._foreach_div(sizes, weights[1][0])

    weights, gradients = ([floats(*s, specials=False, seed=seed) for s in [(5, 7), (19,)]] for seed in (0, 1))
    plan = check(step, weights, gradients, 0.25, language=language, slack=4)
    all_in_kernels(plan)
    assert not plan.regions[0].fixed_numbers


def test_single_elements(language):
    def tiny(x, s):
        return x.softmax(0) + s, x.sum(), x.argmax(), s.sum() * 2, x.cumsum(0), s.expand(5).sum(), F.layer_norm(x, (1,))

    all_in_kernels(check(tiny, torch.tensor([1.5]), torch.tensor(-2.0), language=language))
