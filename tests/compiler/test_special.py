"""Special functions and bit-level ops over their whole range, against PyTorch's float64."""

import functools
import math

import pytest
import torch
from compiling import LANGUAGES, check, device_for, load, plan_for
from torch import special

pytestmark = pytest.mark.parametrize("language", LANGUAGES)
SIZES = torch.cat([torch.logspace(-30, 30, 200), torch.linspace(0.01, 9, 700), torch.linspace(9, 80, 100)])
EDGES = torch.tensor([0.0, -0.0, math.inf, math.nan])
CHANCES = torch.cat([torch.logspace(-37, 0, 300), 1 - torch.logspace(-7, 0, 300), torch.linspace(-0.1, 1.1, 400)])
BESSEL_K = [getattr(special, f"{scaled}modified_bessel_k{order}") for scaled in ("", "scaled_") for order in (0, 1)]
POLYGAMMAS = [functools.partial(torch.polygamma, n) for n in (1, 2, 5)]
FAMILIES = {
    # The functions, their arguments, and the size below which an error is judged as absolute.
    "bessel": ([torch.i0, special.i0e, special.i1, special.i1e], torch.cat([SIZES, -SIZES]).clamp(-88, 88), 1e-37),
    "scaled": ([special.i0e, special.i1e, special.erfcx, *BESSEL_K], torch.cat([SIZES, -SIZES[:300:9] / 4]), 1e-37),
    "quantiles": ([torch.erfinv, special.ndtri], CHANCES, 1e-37),
    "normal": ([special.log_ndtr, special.spherical_bessel_j0], torch.cat([SIZES, -SIZES]).clamp(-1e15, 1e4), 0.01),
    "digamma": ([torch.digamma], torch.cat([SIZES, -SIZES]), 1),
    "polygamma": (POLYGAMMAS, SIZES, 1e-37),
    "reflected": (POLYGAMMAS, -torch.linspace(0.1, 0.4, 50) - torch.arange(50) % 2, 1),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_accuracy(language, family):
    functions, x, floor = FAMILIES[family]

    def function(x):
        return [each(x) for each in functions]

    x = torch.cat([x, EDGES[: 2 if family in ("polygamma", "reflected") else 4]]).to(device_for(language))
    plan = plan_for(function, (x,), language)
    assert not plan.left_to_pytorch()
    for ours, wide in zip(load(plan, function).fast(x), function(x.double()), strict=True):
        torch.testing.assert_close(ours, wide.float(), rtol=2e-6, atol=2e-6 * floor, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_signs_exponents_and_last_places_are_exact(language, dtype):
    def function(x, y, powers):
        return x.frexp(), x.signbit(), x.nextafter(y), x.float().ldexp(powers), x.angle()

    limits = torch.finfo(dtype)
    x = torch.tensor([0, 1, 1.5, limits.tiny, limits.tiny / 8, limits.max, math.inf, math.nan], dtype=dtype)
    x = torch.cat([x, -x])
    powers = torch.arange(16, dtype=torch.int32) * 9 - 60
    assert not check(function, x[:, None], x, powers, language=language, slack=0).left_to_pytorch()
