"""What audio and image code is made of: complex numbers, resizing, patches, and values that lie side by side."""

import random

import pytest
import torch
import torch.nn.functional as F
from compiling import LANGUAGES, assert_builds, assert_same, check, hopper, load, plan_for

from kernelwright.compiler.codegen.cpp.backend import CppBackend
from kernelwright.compiler.codegen.triton.backend import TritonBackend
from kernelwright.compiler.fusion import Choices


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def left(plan):
    return {each.op for each in plan.left_to_pytorch()}


def complex_arithmetic(z, w, x, number):
    turned = torch.polar(x.abs(), x) * torch.exp(1j * x) + torch.complex(x, -x) / 2 - z.conj()
    return (
        (z * w, z / w, 1 / z, 1 - z, z / x, z * number, number - z, z**2, z.abs(), z.angle(), z.sgn(), z.log()),
        (turned.real * turned.imag, turned.sum(1), turned.mean(0), turned.cumsum(1), z.mH * 2, -x.to(z.dtype)),
        (torch.cat([turned, x]), torch.stack([z, turned], -1), F.pad(turned, (1, 2)), torch.fft.fftshift(z)),
        (torch.where(x > 0, z, 2j), z.masked_fill(x < 0, 0), turned.T.reshape(-1)[3:] + 1, z.to(torch.cdouble) + 1),
        torch.view_as_real(turned[1:] * w[0]).flatten(1).square(),
    )


@pytest.mark.parametrize(
    ("language", "dtype"), [*((language, torch.cfloat) for language in LANGUAGES), ("cpp", torch.cdouble)]
)
def test_complex_arithmetic_runs_in_kernels(language, dtype):
    z, w = torch.randn(5, 19, dtype=dtype), torch.randn(19, 5, dtype=dtype).T
    plan = check(complex_arithmetic, z, w, torch.randn(5, 19, dtype=dtype.to_real()), 0.75, language=language)
    assert left(plan) == set()


def test_complex_quotients_and_sizes_keep_the_whole_range():
    def function(z, w):
        return z / w, z.abs()

    scales = torch.tensor([1e-35, 1e-20, 1, 1e20, 1e35])[:, None]
    z, w = torch.randn(2, 5, 40, dtype=torch.cfloat) * scales
    loaded = load(plan_for(function, (z, w), "cpp"), function)
    for ours, truth in zip(loaded.fast(z, w), function(z.cdouble(), w.cdouble()), strict=True):
        assert ((ours - truth).abs() / truth.abs()).max() < 4 * 2**-23
    assert loaded.runs == [1]


def test_a_spectrum_is_filtered_between_the_transforms_and_a_conjugate_view_is_read_rightly():
    def filtered(x, gain):
        spectrum = torch.fft.rfft(x)
        return torch.fft.irfft(spectrum * gain / (1 + spectrum.abs()))

    x, gain = torch.randn(3, 64), torch.randn(33, dtype=torch.cfloat)
    plan = check(filtered, x, gain, language="cpp")
    assert left(plan) == {"fft_rfft", "fft_irfft"}
    assert_same(load(plan, filtered).fast(x, gain.conj()), filtered(x, gain.conj()))
    assert {"abs", "mul"} <= left(check(filtered, x, gain, language="cpp", choices=Choices(without=("complex",))))


@pytest.mark.parametrize("without", [(), ("complex",)])
def test_the_imaginary_part_of_a_conjugate_has_its_sign(without):
    def function(z):
        return (z * z).conj().imag + 1, z.conj().imag * 2, z[0].conj().imag * 2

    check(function, torch.randn(20, dtype=torch.cfloat), language="cpp", choices=Choices(without=without))


def test_complex_views_and_updates_share_memory_as_in_pytorch():
    def function(z, x):
        z.mul_(torch.view_as_complex(x))
        doubled = z * 2
        return torch.view_as_complex(x)[1:], doubled, doubled.imag, torch.view_as_real(doubled[1:])

    z, x = torch.randn(4, 9, dtype=torch.cfloat), torch.randn(4, 9, 2)
    viewed, *doubled = load(check(function, z, x, language="cpp"), function).fast(z, x)
    assert viewed.untyped_storage().data_ptr() == x.untyped_storage().data_ptr()
    assert len({each.untyped_storage().data_ptr() for each in doubled}) == 1


def resizings(seed):
    """Random cases of each mode, as (shape, options)."""
    draw = random.Random(seed)
    modes = [("linear", 1), ("bilinear", 2), ("bilinear", 2), ("trilinear", 3), ("bicubic", 2), ("bicubic", 2)]
    for mode, rank in modes + [(mode, rank) for mode in ("nearest", "nearest-exact") for rank in (1, 2, 3)]:
        shape = (2, 3, *(draw.choice([1, 4, 7, 18]) for _ in range(rank)))
        factors = [draw.choice([2, 3, 4, 1.5] if size == 1 else [0.5, 1, 2, 3, 2.5]) for size in shape[2:]]
        options = {"scale_factor": factors} if draw.random() < 0.5 else {"size": [draw.randint(1, 21) for _ in factors]}
        yield shape, options | {"mode": mode} | ({} if "nearest" in mode else {"align_corners": draw.random() < 0.4})


@pytest.mark.parametrize(("language", "seed"), [("cpp", 0), ("cpp", 1), ("triton", 2)])
def test_resizing_follows_pytorch(language, seed):
    cases = list(resizings(seed))

    def function(*images):
        return [F.interpolate(image, **options) for image, (_, options) in zip(images, cases, strict=True)]

    plan = check(function, *(torch.randn(shape) for shape, _ in cases), language=language, slack=3)
    assert sum(each.count for each in plan.left_to_pytorch()) <= 2


def test_a_nan_is_resized_no_further_than_in_pytorch_and_layouts_are_kept():
    def function(x):
        return F.interpolate(x, scale_factor=3, mode="bilinear"), F.interpolate(x, scale_factor=2)

    x = torch.randn(2, 8, 6, 20, dtype=torch.float64).contiguous(memory_format=torch.channels_last)
    fast = load(check(function, x, language="cpp", slack=8), function).fast
    x[0, 0, 2, 3] = torch.nan
    for ours, theirs in zip(fast(x), function(x), strict=True):
        assert ours.isnan().any() and not (ours.isnan() & ~theirs.isnan()).any()


def test_a_nan_beside_an_edge_spreads_as_in_pytorch():
    """An argmax may follow."""

    def function(x):
        options = [{"scale_factor": 2}, {"size": (23, 40)}, {"size": (11, 25), "align_corners": True}]
        return [F.interpolate(x, mode=mode, **each).isnan() for mode in ("bilinear", "bicubic") for each in options]

    x = torch.randn(1, 2, 6, 7)
    x[0, 0, 1, 1] = x[0, 1, -2, -2] = torch.nan
    check(function, x, language="cpp")


@pytest.mark.parametrize("language", LANGUAGES)
def test_patches_are_laid_out_and_added_up(language):
    def function(x):
        settings = [(3, 1, 1, 1), ((2, 5), 1, (0, 2), (1, 3)), (3, (2, 3), 2, 1), (2, 1, 0, 3), ((1, 7), 1, 0, (1, 2))]
        patches = [F.unfold(x, *each) for each in settings]
        images = [F.fold(each.sin(), x.shape[2:], *setting) for each, setting in zip(patches, settings, strict=True)]
        return patches, images, F.fold(F.unfold(x[0], 2) * 2, x.shape[2:], 2)

    assert left(check(function, torch.randn(2, 3, 8, 21), language=language)) == set()


@pytest.mark.parametrize("language", LANGUAGES)
def test_bisection_gives_pytorchs_places_whether_or_not_the_edges_are_sorted(language):
    def function(x, edges, rows):
        return (
            (torch.bucketize(x, edges), torch.bucketize(x, edges[:1], right=True, out_int32=True)),
            (torch.searchsorted(rows, x), torch.searchsorted(rows, x, side="right")),
        )

    x, edges, rows = (torch.randn(*shape).mul(3).round() for shape in ((3, 37), (8,), (3, 13)))
    x[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert left(check(function, x, edges.sort().values, rows, language=language)) == set()


@pytest.mark.parametrize("language", LANGUAGES)
def test_windows_that_overlap_much_are_pooled_a_dimension_at_a_time(language):
    def function(x):
        plain = F.max_pool2d(x, 9, 1, 4), F.avg_pool2d(x, (5, 11), (1, 2), 2, True, False), F.avg_pool3d(x[None], 5, 1)
        return plain, F.max_pool2d(x, (5, 7), 1, 2, (2, 1), return_indices=True)

    x = torch.randn(5, 13, 24)
    x[1, 2, 3] = torch.nan
    assert left(check(function, x, language=language)) == set()


def side_by_side(*records):
    return [torch.stack([each[..., -1 - at] * (at + 2) for at in range(each.shape[-1])], -1) for each in records]


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_records_of_a_few_values_are_read_and_written_in_whole_vectors(lanes):
    records = [torch.randn(3, 53, count) for count in (2, 3, 4)] + [torch.randint(99, (45, 3))]
    records += [torch.randint(99, (45, 3)).to(dtype) for dtype in (torch.uint8, torch.int8)]
    plan = plan_for(side_by_side, records, "cpp", backend=CppBackend(lanes))
    check(side_by_side, *records, language="cpp", plan=plan)
    assert lanes < 16 or "weave(" in load(plan, side_by_side).source


@pytest.mark.parametrize("lanes", [8, 16])
def test_lookups_of_close_neighbours_in_any_order(lanes):
    def function(x, places):
        return x[places], F.pad(x[places], (3, 2))

    x = torch.randn(70)
    steps = torch.randint(2, (37,)).cumsum(0)
    for places in (steps, 69 - steps, steps + 69 - steps[-1], steps * 2 % 70, steps + torch.randint(3, (37,))):
        plan = plan_for(function, (x, places.int()), "cpp", backend=CppBackend(lanes))
        check(function, x, places.int(), language="cpp", plan=plan)


def test_the_triton_kernels_build_for_real_gpus():
    def function(z, x):
        image = F.interpolate((z / z.roll(1, 0)).angle()[None, None], scale_factor=2, mode="bicubic")
        return F.fold(F.unfold(image, 3, stride=2), image.shape[2:], 3, stride=2), torch.bucketize(z.abs(), x), z.exp()

    arguments = torch.randn(12, 40, dtype=torch.cfloat), torch.rand(9)
    plan = plan_for(function, arguments, "cpp", backend=TritonBackend(hopper(4)))
    assert left(plan) == set()
    assert_builds([(plan, plan.defaults())], "sm_90", "gfx942")
