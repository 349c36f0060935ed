"""The C++ back end against float64: its maths functions on floats from every binade, and its sums."""

import pytest
import torch
from compiling import load, plan_for

from kernelwright.compiler.codegen.cpp.backend import CppBackend

ULPS = {"exp": 2, "expm1": 3, "log": 2, "log1p": 3, "tanh": 3, "erf": 3, "erfc": 7, "lgamma": 7, "sqrt": 1, "rsqrt": 2}
ULPS |= {"sin": 3, "cos": 3, "tan": 5, "asin": 4, "acos": 4, "atan": 3}
ULPS |= {"sinh": 4, "cosh": 3, "asinh": 4, "acosh": 4, "atanh": 4}
OF_TWO = {"atan2": 3, "hypot": 2, "pow": 3, "copysign": 0, "fmod": 0}
IN_DOUBLE = ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "hypot")


def functions(x, y):
    return {name: getattr(torch, name)(x, *[y] * (name in OF_TWO)) for name in ULPS | OF_TWO}


@pytest.fixture(scope="module")
def results():
    x = torch.arange(-(2**31), 2**31, 4099).int().view(torch.float32)  # subnormals and NaNs included
    peaks = torch.arange(-20_000, 20_000).double() * torch.pi / 2
    x = torch.cat([x, torch.linspace(-104, 89, 100_000), torch.linspace(0, 9, 100_000), peaks.float()])
    y = x * torch.randn(len(x), generator=torch.Generator().manual_seed(0))
    corners = torch.tensor([0.0, -0.0, 1.0, -1.0, 2.0, 1e-44, 3e38, torch.inf, -torch.inf, torch.nan])
    x, y = torch.cat([torch.stack([x, y], 1), torch.cartesian_prod(corners, corners)]).T.contiguous()
    loaded = load(plan_for(functions, (x, y), "cpp"), functions)
    ours = loaded.fast(x, y)
    assert loaded.runs == [1]
    return x, ours, functions(x.double(), y.double())


@pytest.mark.parametrize("name", ULPS | OF_TWO)
def test_errors_stay_within_a_few_units_in_the_last_place(name, results):
    x, ours, truth = results[0], results[1][name], results[2][name]
    rounded = truth.float()
    finite = rounded.isfinite()
    torch.testing.assert_close(ours[~finite], rounded[~finite], rtol=0, atol=0, equal_nan=True)
    unit = rounded.abs().double() - torch.nextafter(rounded.abs(), torch.tensor(-1.0)).double()
    errors = ((ours - truth).abs() / unit)[finite]
    assert errors.max() <= (ULPS | OF_TWO)[name], f"{errors.max():.2f} ulps at {x[finite][errors.argmax()]}"


def test_doubles_stay_near_the_libraries_results(results):
    def in_double(x, y):
        return [getattr(torch, name)(x, *[y] * (name in OF_TWO)) for name in IN_DOUBLE]

    x = torch.cat([results[0][::7].double() * torch.pi, torch.linspace(-750, 711, 20_000, dtype=torch.float64)])
    x = torch.cat([x, torch.arange(-9000, 9000).double() * 37 * torch.pi / 2, results[0][-100:], x[::9] * 1e280])
    loaded = load(plan_for(in_double, (x, x / 3), "cpp"), in_double)
    for name, ours, theirs in zip(IN_DOUBLE, loaded.fast(x, x / 3), in_double(x, x / 3), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=3 * 2**-52, atol=1e-322, equal_nan=True, msg=name)
    assert loaded.runs == [1]


def test_sines_stay_between_minus_one_and_one(results):
    """An arccosine or a square root may follow."""
    assert max(float(results[1][name].nan_to_num().abs().max()) for name in ("sin", "cos")) == 1


def test_the_mean_of_equal_values_does_not_drift():
    """A norm multiplies the drift by 316, where PyTorch gives zeros."""

    def centred(*tensors):
        return [x - x.mean(1, keepdim=True) for x in tensors]

    levels = 1 + torch.arange(203)[:, None, None] / 203
    tensors = [levels.expand(-1, *shape).contiguous() for shape in ((61, 16), (509, 1), (5003, 1))]
    loaded = load(plan_for(centred, tensors, "cpp"), centred)
    drifts = [float(each.abs().max()) / 2**-23 for each in loaded.fast(*tensors)]
    assert loaded.runs == [1] and max(drifts) <= 6, drifts  # a single sum drifts by over 12


def test_a_deep_matmul_rounds_as_a_shallow_one_does():
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Linear(768, 256), torch.nn.ReLU()), torch.randn(256, 768)
    with torch.no_grad():
        loaded = load(plan_for(model, (x,), "cpp"), model)
        ours, truth = loaded.fast(x), model.double()(x.double())
    assert loaded.runs == [1] and "multiply<" in loaded.source
    assert (ours - truth).norm() / truth.norm() < 3.5 * 2**-23  # one running sum gives 4.2


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_erf_holds_at_every_width_and_ends_at_exactly_one(lanes):
    """GELU multiplies 1 + erf by an argument of any size."""

    def erf(x):
        return x.erf()

    x = torch.cat([torch.linspace(-4.5, 4.5, 900_001), torch.tensor([-3e38, 3e38])])
    loaded = load(plan_for(erf, (x,), "cpp", backend=CppBackend(lanes)), erf)
    ours = loaded.fast(x)
    torch.testing.assert_close(ours.double(), x.double().erf(), rtol=2**-22, atol=0)
    assert loaded.runs == [1] and ours.abs().max() == 1 and (ours[x.abs() >= 4].abs() == 1).all()
