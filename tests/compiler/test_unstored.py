"""Tensors that are never stored: all pairs, unpacked weights, a matmul's reduced result, and short loops' iterates."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from compiling import GPU, LANGUAGES, assert_builds, check, device_for, load, moved, plan_for
from products import Net, assert_right, each_method

from kernelwright.compiler.codegen.cpp.backend import CppBackend
from kernelwright.compiler.fusion import Choices
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Matmul
from kernelwright.compiler.ir.graph import own_index
from kernelwright.compiler.ir.values import Load, walk
from kernelwright.compiler.templates import selection
from kernelwright.compiler.templates.base import Candidate
from kernelwright.compiler.templates.gemm import reduction_epilogue as reduced


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def largest_stored(plan):
    return max(buffer.numel for step in plan.steps.values() for buffer in step.writes)


def gravity(position, mass):
    offset = position[None] - position[:, None]
    return (offset * (mass * (offset.square().sum(-1) + 0.1).rsqrt() ** 3)[..., None]).sum(1)


@pytest.mark.parametrize(("language", "bodies", "dims"), [("cpp", 131, 3), ("cpp", 200, 2), ("triton", 97, 3)])
def test_all_pairs_are_never_stored_and_a_few_sums_share_their_terms(language, bodies, dims):
    plan = check(gravity, torch.randn(bodies, dims).double(), torch.rand(bodies).double(), language=language)
    (kernel,) = plan.kernels.values()
    assert (kernel.rows, len(kernel.stores)) == (bodies, dims)
    stored = plan.with_choices(streams=False, short_axes=False)
    assert largest_stored(stored) == bodies**2
    assert stored.fits_in(plan), "so the tuner measures it"


def sinkhorn(x):
    x = x.softmax(-1)
    for _ in range(3):
        x = x / x.sum(-2, keepdim=True)
        x = x / x.amax(-1, keepdim=True)
    return x, x.sum(-1)


def lattice(f):
    f = torch.stack([each.roll((at % 3 - 1, at // 3), (0, 1)) for at, each in enumerate(f)])
    density = f.sum(0)
    return f + 0.3 * (density * f.square().sum(0).rsqrt() - f)


@pytest.mark.parametrize(
    ("language", "function", "shape"),
    [
        ("cpp", sinkhorn, (259, 3, 5)),
        ("cpp", sinkhorn, (20, 17, 4, 4)),
        ("cpp", lattice, (6, 17, 21)),
        ("triton", sinkhorn, (259, 3, 2)),
        ("triton", lattice, (5, 17, 21)),
    ],
)
def test_a_loop_over_short_axes_is_one_kernel(language, function, shape):
    x = torch.rand(shape).double()
    x.view(-1)[7] = math.nan
    assert len(check(function, x, language=language).programs[0].steps) == 1


def nibbles(x, words, scale):
    codes = (words[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32, device=x.device)) & 15
    return F.linear(x, ((codes.view(*scale.shape[:2], -1) - 8) * scale).flatten(1), scale[:, 0, 0]).relu()


def halves_of_bytes(x, packed, scale):
    return x @ (torch.cat([packed << 4 >> 4, packed >> 4], -1).to(x.dtype) / scale).flatten(-2).mT


def kernel_matrix(x, y, v):
    return (-(x[:, None] - y).square().sum(-1)).exp() @ v


def words_for(rows, dtype=torch.float32):
    words = torch.randint(-(2**31), 2**31, (37, 15), dtype=torch.int32)
    return nibbles, torch.randn(rows, 120).to(dtype), words, torch.randn(37, 3, 1).to(dtype)


def bytes_for(rows):
    packed = torch.randint(-128, 128, (2, 41, 3, 16), dtype=torch.int8)
    return halves_of_bytes, torch.randn(2, rows, 96), packed, 1 + torch.rand(2, 41, 3, 1)


OPERANDS = {
    "nibbles": lambda: words_for(19),
    "bytes": lambda: bytes_for(9),
    "pairs": lambda: (kernel_matrix, torch.randn(150, 2), torch.randn(131, 2), torch.randn(131, 6)),
}


@pytest.mark.parametrize("name", OPERANDS)
@pytest.mark.parametrize("language", LANGUAGES)
def test_a_matmul_computes_its_operand(language, name):
    function, *args = OPERANDS[name]()
    plan = each_method(Net(function), *args, language=language, only="prologue")["prologue"]
    (product,) = (kernel.dot for kernel in plan.kernels.values() if kernel.dot)
    sources = {value.buffer for value in walk(product["computed"]) if isinstance(value, Load)}
    assert sources and sources <= set(plan.programs[0].inputs.values())


def test_a_computed_operand_in_half_precision_and_beyond_its_range():
    function, *args = words_for(3, torch.bfloat16 if GPU else torch.float16)
    each_method(Net(function), *args, language="triton", only="prologue")
    divides = Net(lambda x, codes, scale: x @ (codes / scale).T)  # past the end of the depth, that would be 0 / 0
    each_method(divides, args[0], args[1].char().repeat(1, 8), 99 + args[0][0], language="triton", only="prologue")
    function, x, words, scale = words_for(5)
    scale[3], scale[4, 1], x[2, 7] = 1e30, 1e-30, math.inf
    each_method(Net(function), x, words, scale, language="triton", only="prologue", dims=0)


def test_a_rescaled_argument_is_computed_but_not_another_matmul_of_its_shape():
    def states(b, x, decay):
        added = b.mT @ (x * decay.exp()[..., None])
        return b @ added

    dtype = torch.bfloat16 if GPU else torch.float16
    args = (torch.randn(shape).to(dtype) for shape in ((3, 1, 32, 32), (3, 5, 32, 24), (3, 5, 32)))
    plan = each_method(Net(states), *args, language="triton", only="prologue")["prologue"]
    assert sorted(plan.families.values()) == ["library", "prologue"]
    plain = plan.with_choices(family="plain")
    assert ["plain", "prologue"] in (sorted(each(plain).families.values()) for each in plain.alternatives())
    (product,) = (kernel.dot for kernel in plan.kernels.values() if kernel.dot)
    assert list(plan.programs[0].inputs.values())[1] in {
        each.buffer for each in walk(product["computed"]) if isinstance(each, Load)
    }


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_few_rows_unpack_inside_their_sums(language):
    function, x, packed, scale = bytes_for(2)
    packed, scale = packed.repeat(1, 2, 1, 1), scale.repeat(1, 2, 1, 1)
    plan = check(function, x.double(), packed, scale.double(), language=language, choices=Choices(family="direct"))
    (kernel,) = plan.kernels.values()
    assert not any(each.conditions for each in kernel.loads), "the concatenation costs no mask"


def loss(x, weight, bias, target):
    return F.cross_entropy(F.linear(x, weight, bias).flatten(0, 1), target.flatten(), reduction="none")


def nearest(x, weight, bias, target):
    return (bias - 2 * x @ weight.T).min(-1)


def capped(x, weight, bias, target):
    scores = 3 * (torch.einsum("bik,bjk->bij", x, torch.stack([weight, -weight])) / 3).tanh()
    scores = scores.masked_fill(bias > 1, -math.inf)
    return scores.logsumexp(-1) - scores.gather(-1, target.clamp(min=0)[..., None])[..., 0].clamp(min=-9)


def moments(x, weight, bias, target):
    scores = x @ weight.T
    return (scores + bias).norm(dim=-1), (1 + scores.sin() / 99).prod(-1), scores.abs().argmax(-1)


def rows_for(columns, dtype=torch.float32):
    target = torch.randint(columns, (2, 9))
    target[0, 0], target[1, 1] = -100, columns - 1
    return *(torch.randn(shape, dtype=dtype) for shape in ((2, 9, 21), (columns, 21), (columns,))), target


@pytest.mark.parametrize("function", [loss, nearest, capped, moments])
def test_reducing_by_tiles_in_float64(function, monkeypatch):
    """Tiled kernels are for fp32 at most, so plain sums stand in for the matmul."""

    def plain_sums(algorithm, expansion, tiler, node):
        space, columns = (*node.shape, node.a.shape[2]), node.b.shape[1]
        batch, tile, row, within, depth = own_index(space)
        column = (tile * algorithm.tile).capped(columns - algorithm.tile) + within
        left, right = (node.a, [batch, row, depth]), (node.b, [batch, column, depth])
        terms = (build.reindex(each, space, at) for each, at in (left, right))
        return build.reshape(build.reduce("sum", build.mul(*terms), [4], window=True), node.shape)

    draw = random.Random(function.__name__)
    tile = draw.randint(20, 100)
    candidate = Candidate("reduction", reduced.WithReductionEpilogue(tile=tile), 0)
    monkeypatch.setattr(selection, "PROPOSERS", [(Matmul, lambda node, target: [candidate])])
    monkeypatch.setattr(reduced.WithReductionEpilogue, "sums", plain_sums)
    x, *rest = rows_for(draw.randint(257, 400), torch.float64)
    x[0, 2, 3], x[1, 3] = math.nan, 300 * x[1, 3]
    plan = check(function, x, *rest, language="cpp", choices=Choices(family="reduction"), slack=8)
    assert any("tile by tile" in note for note in plan.rewrites())


@pytest.mark.parametrize(("function", "columns"), [(loss, 300), (nearest, 384), (capped, 257), (moments, 301)])
@pytest.mark.parametrize("language", LANGUAGES)
def test_a_matmul_is_reduced_in_its_own_kernel(language, function, columns):
    plan = check(function, *rows_for(columns), language=language, choices=Choices(family="reduction"), slack=8)
    (kernel,) = (each for each in plan.kernels.values() if each.dot)
    assert max(buffer.numel for buffer in kernel.writes) <= 18 * math.ceil(columns / 64)
    assert "library" in next(iter(plan.candidates.values())), "so the tuner measures it"


def best_scores(x, weight, bias, target):
    return tuple((3 * F.linear(x, weight, bias)).masked_fill(bias > 1, -math.inf).topk(2))


def best_of_runs(x, weight, bias, target):
    scores = torch.einsum("bik,bjk->bij", x, torch.stack([weight, -weight])).tanh()
    runs = scores[..., : len(weight) // 16 * 16].unflatten(-1, (-1, 16))
    return runs.sum(-1), scores.gather(-1, target.clamp(min=0).flatten().expand(2, 9, -1))


@pytest.mark.parametrize(
    ("function", "columns"), [(best_scores, 1024), (best_scores, 2061), (best_of_runs, 320), (best_of_runs, 301)]
)
@pytest.mark.parametrize("language", LANGUAGES)
def test_a_matmul_reduces_runs_in_its_own_kernel_and_keeps_its_tiles(language, function, columns):
    x, weight, bias, target = rows_for(columns)
    weight[-1], weight[-17], bias[-1] = x[0, 0], x[0, 1], 0  # the best lie in the last tiles, which overlap
    plan = check(function, x, weight, bias, target, language=language, choices=Choices(family="reduction"), slack=8)
    assert reduced.RUNS_NOTE in plan.rewrites()
    (kernel,) = (each for each in plan.kernels.values() if each.dot)
    maxima, *_, tiles = sorted(kernel.writes, key=lambda buffer: buffer.numel)
    assert tiles.numel >= 18 * columns > 8 * maxima.numel
    readers = [each for each in plan.kernels.values() if tiles in each.reads]
    assert readers and all(load.operands for each in readers for load in each.loads if load.buffer == tiles)


def test_a_class_that_is_out_of_range_still_raises():
    *args, target = rows_for(300)
    fast = load(plan_for(loss, (*args, target), "cpp", choices=Choices(family="reduction")), loss).fast
    with pytest.raises(IndexError), torch.no_grad():
        fast(*args, torch.full_like(target, 300))


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y.softmax(-1),
        lambda y: y.var(-1),
        lambda y: (y.amax(-1), y),
        lambda y: y.amax(0),
        lambda y: (y[:, :288].unflatten(1, (9, 32)).amax(-1), y.amax(-1)),
        lambda y: y[:, 12:].unflatten(1, (9, 32)).amax(-1),
        lambda y: y[:, :288].unflatten(1, (9, 32)).softmax(-1),
        lambda y: (y - y.amax(0)).exp().sum(-1),
    ],
)
def test_a_matmul_that_is_needed_whole_is_not_offered_tiles(function):
    plan = plan_for(lambda a, b: function(a @ b), (torch.randn(9, 8), torch.randn(8, 300)), "cpp")
    assert not any("reduction" in methods for methods in plan.candidates.values())


@pytest.mark.parametrize("lanes", [4, 16])
def test_other_vector_widths_and_panels(lanes):
    for family, (function, *args) in (("prologue", words_for(19)), ("reduction", (loss, *rows_for(300)))):
        plan = plan_for(Net(function), args, "cpp", choices=Choices(family=family), backend=CppBackend(lanes))
        key, kernel = next((key, kernel) for key, kernel in plan.kernels.items() if kernel.dot)
        schedule = plan.backend.generator(kernel).shaped(kernel.dot.tiling, vectors=3, depth=40, height=24, count=1)
        assert_right(plan, Net(function), args, plan.defaults() | {key: schedule})


def test_they_compile_for_hopper():
    cases = [
        ("prologue", words_for(3, torch.bfloat16)),
        ("prologue", bytes_for(9)),
        ("reduction", (loss, *rows_for(300, torch.bfloat16))),
        ("reduction", (best_scores, *rows_for(2061))),
        ("", (sinkhorn, torch.rand(259, 2, 2))),
    ]
    device = device_for("triton")
    plans = [plan_for(f, moved(args, device), "triton", choices=Choices(family=name)) for name, (f, *args) in cases]
    assert_builds([(plan, plan.defaults()) for plan in plans], "sm_90")
