"""What a comparison within a tolerance misses: exact values, signs of zero, strides, aliasing and errors."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiling import GPU, LANGUAGES, assert_same, check, device_for, load, moved, plan_for
from random_graphs import compiled, layout_fault
from torch import nn

from kernelwright.compiler.frontend.guards import NotCapturable


@pytest.fixture(params=[pytest.param(each, marks=[pytest.mark.gpu] * (GPU and each == "triton")) for each in LANGUAGES])
def language(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def fast_form(function, *example, language="cpp", trains=False):
    with torch.set_grad_enabled(trains):
        loaded, has_kernels = compiled(function, example, language, trains)
    assert has_kernels
    return loaded


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_exact_powers_are_exact(dtype, language):
    def powers(k, twos, tens, n, bases):
        return twos.log2(), k.exp2(), 2.0**k, tens.log10(), bases**n

    k, n = torch.arange(-120, 128, dtype=dtype), torch.arange(11, dtype=dtype)
    twos = torch.tensor([2.0**each for each in k.tolist()], dtype=dtype)
    bases = torch.tensor([[2], [3], [4], [0.5], [5], [10]], dtype=dtype)
    inputs = moved((k, twos, 10**n, n, bases), device_for(language))
    *results, raised = fast_form(powers, *inputs, language=language).fast(*inputs)
    if language == "cpp":
        assert [each.tolist() for each in results] == [each.tolist() for each in (k, twos, twos, n)]
        assert raised.tolist() == [[base**at for at in range(11)] for (base,) in bases.tolist()]
    else:  # a GPU's own maths library is not exact everywhere
        exact = k, twos, twos, n, (bases.double() ** n.double()).to(dtype)
        for ours, eagers, right in zip([*results, raised], powers(*inputs), exact, strict=True):
            assert ((ours == eagers).cpu() | (ours.cpu() == right)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_sign_of_zero_is_kept(dtype, language):
    def zeros(x, y):
        names = ["expm1", "log1p", "sin", "tan", "tanh", "sinh", "asin", "asinh", "atan", "atanh", "erf", "sqrt", "neg"]
        others = F.elu(x), x // y, x // -y, y * -0.0, F.pad(x, (1, 1), value=-0.0), x.masked_fill(y > 0, -0.0)
        sums = [x[:1].expand(count, -1).sum(0) for count in (1, 3, 32)] + [x.T[:, :1].repeat(1, 16).mean(1)]
        return *(getattr(torch, name)(x) for name in names), *others, *sums, x.cumsum(0), x.cumsum(1)

    x = torch.tensor([[-0.0, 0.0] * 16], dtype=dtype, device=device_for(language))
    inputs = x, torch.ones_like(x)
    ours, theirs = fast_form(zeros, *inputs, language=language).fast(*inputs), zeros(*inputs)
    on_cpu = zeros(*(each.cpu() for each in inputs))  # PyTorch's scans differ between devices
    signs = [[each.signbit().tolist() for each in side] for side in (ours, theirs, on_cpu)]
    assert [at for at, (mine, *eagers) in enumerate(zip(*signs, strict=True)) if mine not in eagers] == []


def test_strides_are_eagers_where_meta_kernels_differ(language):
    def ops(turned, plain, image):
        masked = (turned * 2).masked_fill_(plain > 0, 0)
        pointwise = F.logsigmoid(turned), plain // turned, torch.copysign(plain, turned), torch.xlogy(plain, turned)
        return *pointwise, masked, torch.logaddexp(turned, plain), image.roll(-1, 0).as_strided((5, 10), (4, 1)) * 2

    image = torch.randn(2, 4, 4, 5).contiguous(memory_format=torch.channels_last)
    inputs = moved((torch.rand(6, 5).t() + 1, torch.randn(5, 6), image), device_for(language))
    ours = fast_form(ops, *inputs, language=language).fast(*inputs)
    assert layout_fault(ours, ops(*inputs)) == ""
    assert_same(ours, ops(*inputs))


def sharing(x):
    y = x.tanh()
    of_input = x, x.contiguous(), x.to(x.dtype), F.dropout(x, 0.5, False), x[1:].T, x.detach(), x.clone(), x * 1
    return *of_input, y, y[:, 1::2], y.expand(2, -1, -1), y.detach(), x.tanh(), y.clone(), (x + 1)[1:, :2]


@pytest.mark.parametrize("trains", [False, True])
def test_outputs_share_memory_as_in_eager(trains):
    x = torch.randn(3, 4, 6)[1].requires_grad_(trains)
    loaded = fast_form(sharing, x, trains=trains)
    ours, theirs = loaded.fast(x), sharing(x)
    assert loaded.runs == [1]
    assert layout_fault([x, *ours], [x, *theirs]) == ""
    assert [each is x for each in ours] == [each is x for each in theirs]
    assert_same(ours, theirs)
    if trains:
        assert_same(*(torch.autograd.grad(sum(y.square().sum() for y in each), x) for each in (ours, theirs)))


def test_a_view_that_has_its_own_gradient_keeps_it():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))
        backward = staticmethod(lambda ctx, gradient: -gradient)

    x = torch.randn(5, requires_grad=True)
    fast = fast_form(lambda x: Reversed.apply(x * 2)[1:].view(2, 2), x, trains=True).fast
    assert torch.autograd.grad(fast(x).sum(), x)[0].tolist() == [0, -2, -2, -2, -2]
    with pytest.raises(NotCapturable, match="a view of an input"):
        fast_form(lambda x: (Reversed.apply(x), x.exp()), x, trains=True)


def test_trained_convolutions_give_eagers_strides():
    def convolve(x, weight):
        y = F.conv2d(x, weight)
        return y.relu(), y.tanh().permute(0, 2, 3, 1)

    inputs = torch.randn(2, 3, 6, 6), torch.randn(4, 3, 3, 3, requires_grad=True)
    assert layout_fault(fast_form(convolve, *inputs, trains=True).fast(*inputs), convolve(*inputs)) == ""


def windows(x):
    x.as_strided((2, 2), (5, 2)).mul_(2)
    x.fill_diagonal_(7)
    tall = x[:, :3].repeat(3, 1).fill_diagonal_(0, wrap=True)
    scattered = torch.as_strided_scatter(x, x[0, :2], (2,), (3,))
    return x.clone().fill_diagonal_(-math.inf).softmax(1), x[1:].as_strided((3, 3), (1, 2)) + 1, tall, scattered


@pytest.mark.parametrize(
    ("function", "runs"),
    [
        (windows, 3),
        (lambda x: x.as_strided((3, 3), (1, 2), 2) + 1, 1),
        (lambda x: x.as_strided((3, 3), (1, 2), x.storage_offset() + 2) + 1, 1),
        (lambda x: (x * 2).as_strided((3, 3), (1, 2), 2) + 1, 3),
    ],
)
def test_as_strided_is_right_at_any_offset(function, runs):
    loaded = fast_form(function, torch.randn(4, 4))
    ours, theirs = (batch := torch.randn(3, 4, 4)), batch.clone()
    for at in range(3):
        assert_same(loaded.fast(ours[at]), function(theirs[at]))
    assert torch.equal(ours, theirs)
    assert len(loaded.runs) == runs


def test_an_in_place_op_keeps_its_targets_layout():
    def reordered(x, out):
        y = (x * 2).t().tril_()
        y.t().view(-1)[0], (z := y * 2).reshape(-1)[1] = 5, 7  # only the first is a view
        torch.cumsum(z, 0, out=out).t().view(-1)[2] = 9
        return y, z

    assert check(reordered, torch.randn(5, 7), torch.empty(5, 7).t(), language="cpp").kernels


def test_a_write_through_unfold_is_left_to_pytorch():
    with pytest.raises(NotCapturable, match="unfold"):
        fast_form(lambda x: x.unfold(0, 2, 3).mul_(2), torch.randn(9))


CHANCES, IDS = torch.linspace(0.1, 0.9, 12).view(3, 4), torch.tensor([0, 2, 1])
DOMAINS = {
    "probability": (F.binary_cross_entropy, (CHANCES, CHANCES), (CHANCES + 1, CHANCES)),
    "target": (F.binary_cross_entropy, (CHANCES, CHANCES), (CHANCES, CHANCES * math.nan)),
    "alpha": (F.celu, (CHANCES, 1.5), (CHANCES, 0.0)),
    "overflow": (lambda x, n: x.masked_fill(x > 0.5, n) * 2, (CHANCES.half(), 1.0), (CHANCES.half(), -1e9)),
    "class": (lambda ids: F.one_hot(ids, 3) * 2, (IDS,), (IDS + 1,)),
    "index": (lambda x, ids: x.index_select(0, ids), (CHANCES, IDS), (CHANCES, IDS - 1)),
    "index whose row is cut off": (lambda x, ids: x[ids][2:] * 2, (CHANCES, IDS), (CHANCES, IDS + 1)),
    "index of a broadcast": (lambda x, ids: x[:1].expand(3, 4)[ids], (CHANCES, IDS), (CHANCES, IDS + 1)),
    "divisor": (lambda a, b: (a // b + 1, a % b), (IDS, IDS + 1), (IDS, IDS)),
    "singular matrix": (lambda x: torch.linalg.inv(x * 2).tanh(), (torch.eye(3),), (torch.zeros(3, 3),)),
}


@pytest.mark.parametrize("name", DOMAINS)
def test_values_outside_a_domain_raise_as_in_eager(name):
    function, good, bad = DOMAINS[name]
    loaded = fast_form(lambda *args: function(*args), *good)
    assert_same(loaded.fast(*good), function(*good))
    with pytest.raises((RuntimeError, IndexError)) as eagers:
        function(*bad)
    with pytest.raises(eagers.type):
        loaded.fast(*bad)
    assert loaded.runs == [1, 1]


def test_a_checked_loss_on_each_back_end(language):
    assert check(lambda x, y: F.binary_cross_entropy(x, y), CHANCES, 1 - CHANCES, language=language).kernels


def test_ops_at_the_edge_of_lowering_cost_no_kernels(language):
    def ops(x, mask):
        pieces = torch.cat([each.exp() for each in x.split([3, 5, 0], 2)], 2)
        solved = torch.linalg.solve(x[:, 0] @ x[:, 0].T + torch.eye(4, device=x.device), x[:, 0])
        return torch.fmax(mask, x > 0), torch.fmin(mask, x > 0), pieces, x.exp().masked_select(mask), solved.tanh()

    assert check(ops, torch.randn(4, 1, 8), torch.rand(8, 8) > 0.2, language=language, slack=8).kernels


def test_ops_whose_code_looks_at_values_stay_one_call_each():
    def ops(x, targets, lengths):
        rows, chances = x[0].tanh(), x.log_softmax(2)
        losses = [F.ctc_loss(chances, targets, lengths, lengths // 2, reduction=each) for each in ("none", "mean")]
        return rows.cov() * 2, rows[0].cov(correction=0), torch.corrcoef(rows) + 1, torch.combinations(rows[0]), losses

    plan = check(ops, torch.randn(6, 2, 4), torch.randint(1, 4, (2, 3)), torch.tensor([6, 5]), language="cpp", slack=4)
    assert plan.kernels
    assert sum(each.count for each in plan.left_to_pytorch()) == 6


def test_an_op_with_an_error_check_is_trained():
    def inverse(x):
        return torch.linalg.inv(x * 2).tanh()

    x = (torch.eye(3) + torch.rand(3, 3) / 4).requires_grad_()
    fast = fast_form(inverse, x, trains=True).fast
    assert_same(*(torch.autograd.grad(each(x).sum(), x) for each in (fast, inverse)), slack=8)
    with pytest.raises(torch.linalg.LinAlgError):
        fast(x * 0)


def with_entropy(x):
    chances = (logits := x * 2).softmax(-1)
    return logits, -(chances * chances.log()).sum(-1).mean(), x.sqrt()


def test_a_result_that_the_loss_leaves_out_adds_no_nan(language):
    x = torch.rand(4, 8, device=device_for(language), requires_grad=True)
    fast = fast_form(with_entropy, x, language=language, trains=True).fast
    confident = (x.detach() * 400 - 100).requires_grad_()
    for given, used in ((confident, [0]), (x, [1]), (x, [0, 2]), (x, [0, 1, 2])):
        losses = (sum(each(given)[at].sum() for at in used) for each in (fast, with_entropy))
        assert_same(*(torch.autograd.grad(loss, given) for loss in losses), slack=32)


def test_a_gradient_is_none_only_where_eagers_is():
    inputs = [torch.randn(4, requires_grad=True) for _ in range(2)]
    fast = fast_form(lambda x, y: (x.round(), y.exp()), *inputs, trains=True).fast
    rounded, other = torch.autograd.grad(fast(*inputs)[0].sum(), inputs, allow_unused=True)
    assert (rounded.tolist(), other) == ([0] * 4, None)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_batched_gradients(language):
    def smooth(x, y):
        return x.tanh() * y, (x * y).sum()

    inputs = tuple(torch.randn(5, device=device_for(language), requires_grad=True) for _ in range(2))
    fast = fast_form(smooth, *inputs, language=language, trains=True).fast
    assert_same(*(torch.autograd.functional.jacobian(each, inputs, vectorize=True) for each in (fast, smooth)))

    def rows(function):
        y = function(*inputs)[0]
        return torch.vmap(lambda row: torch.autograd.grad(y, inputs, row, retain_graph=True))(torch.eye(5).to(y))

    assert_same(rows(fast), rows(smooth))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("mask_check", [True, False])
def test_an_encoder_zeroes_padding_where_eager_does(mask_check):
    layer, norm = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), nn.LayerNorm(16)
    nn.init.normal_(norm.bias)
    model, x = nn.TransformerEncoder(layer, 1, norm, mask_check=mask_check).eval(), torch.randn(3, 6, 16)
    at_end = torch.arange(6) >= torch.tensor([[6], [4], [1]])
    with_hole = at_end.index_put((torch.tensor(0), torch.tensor(2)), torch.tensor(True))
    loaded = load(plan_for(model, (x,), "cpp", {"src_key_padding_mask": at_end}), model)
    with torch.no_grad():
        for padding in (at_end & False, at_end, with_hole):
            assert_same(*(each(x, src_key_padding_mask=padding) for each in (loaded.fast, model)), slack=4)
    assert loaded.runs == [1, 1, 1]


def test_a_write_through_expand_is_exact():
    def cleared(x):
        (y := x.exp()).expand(1, -1).zero_()
        return y + 1

    def cleared_many_times(x):
        (y := x.exp()).expand(3, -1)[1].zero_()
        return y + 1

    x = torch.tensor([1.0, 1e3])
    assert fast_form(cleared, x).fast(x).tolist() == [1, 1]
    with pytest.raises(NotCapturable, match="through expand"):
        fast_form(cleared_many_times, x)


def test_a_norm_drops_a_dimension_of_one():
    def norms(x):
        return x.norm(dim=-2), torch.norm(x, 1, -2), torch.linalg.vector_norm(x, 3, [-2]), x.exp()

    x = torch.randn(3, 1, 4)
    assert_same(fast_form(norms, x).fast(x), norms(x))


def test_what_a_cpp_compiler_has_been_seen_to_get_wrong():
    def function(x):
        return x.all(), x.long().float(), x.double().long().double()

    x = torch.tensor([1, 2, -0.0, -0.5, 5, 6, 7, 8])
    every, *whole = fast_form(function, x).fast(x)
    assert every.view(torch.uint8) == 0 and not any(each.signbit().any() for each in whole)


def test_the_norm_of_a_constant():
    def function(x):
        return x * torch.full_like(x, 2).norm(dim=-1)

    assert fast_form(function, torch.ones(4)).fast(torch.ones(4)).tolist() == [4] * 4


def test_an_index_is_checked_where_the_rows_share_their_memory():
    x = torch.ones(3).expand(4, 3)
    fast = fast_form(lambda x, at: x.index_select(0, at), x, torch.tensor([1, 3])).fast
    with pytest.raises(IndexError):
        fast(x, torch.tensor([1, 4]))


def test_an_einsum_of_one_operand_is_a_view():
    def function(x):
        torch.einsum("ii->i", y := x.exp()).zero_()
        return y

    x = torch.randn(3, 3)
    assert_same(fast_form(function, x).fast(x), function(x))


def test_a_function_has_one_value_whether_it_is_computed_in_lanes_or_alone():
    def function(x):
        return (y := x.sin()) == y[:, :1].gather(0, x[:1, :1].long() * 0), y.exp().log()

    fast = fast_form(function, torch.ones(4, 40)).fast
    assert all(fast(torch.full((4, 40), each))[0].all() for each in torch.randn(50).tolist())


def test_softshrink_drops_an_infinite_gradient():
    def function(x):
        return 1 / F.softshrink(x)

    x = torch.tensor([0.1, 1.5], requires_grad=True)
    assert torch.autograd.grad(fast_form(function, x, trains=True).fast(x).sum(), x)[0].tolist() == [0, -1]


def test_a_view_that_was_written_to_keeps_its_strides_in_training():
    def function(x):
        return x.repeat_interleave(2, -1).diagonal().mul_(3)

    x = torch.randn(8, 2, requires_grad=True)
    ours, theirs = fast_form(function, x, trains=True).fast(x), function(x)
    assert ours.stride() == theirs.stride() == (5,)
    assert_same(*([each, *torch.autograd.grad(each.square().sum(), x)] for each in (ours, theirs)))


def test_a_trained_scatter_into_a_tensor_with_gaps_is_left_to_pytorch():
    x = torch.randn(4, 6)[:, ::2].requires_grad_()
    with pytest.raises(NotCapturable, match="keeps the gaps"):
        fast_form(lambda x: x.select_scatter(x[0].sin(), 0, 2), x, trains=True)


@pytest.mark.parametrize("write", [lambda w, x: w.mul_(3).neg_(), lambda w, x: w.copy_(x[:4].view(2, 2).cos())])
def test_a_write_through_as_strided_leaves_the_other_elements_their_gradients(write):
    def function(x):
        y = x.sin()
        write(y.as_strided((2, 2), (1, 4), 1), x)
        return y

    x = torch.randn(9, requires_grad=True)
    made = fast_form(function, x, trains=True)
    assert_same(*([each, *torch.autograd.grad(each.square().sum(), x)] for each in (made.fast(x), function(x))))


def test_a_write_through_overlapping_windows_is_left_to_pytorch():
    with pytest.raises(NotCapturable, match="may overlap"):
        fast_form(lambda x: (x + 1).as_strided((3, 3), (1, 1)).mul_(2), torch.randn(9))


def test_a_trained_as_strided_scatter_keeps_pytorchs_gradient():
    with pytest.raises(NotCapturable, match="gradient of its own"):
        fast_form(lambda x: x.as_strided_scatter(x[:2].sin(), (2,), (3,)), torch.randn(9).requires_grad_(), trains=True)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    "lookup",
    [
        lambda x, at: x[at],
        lambda x, at: x.index_select(0, at),
        lambda x, at: x.take(at),
        lambda x, at: F.embedding(at, x),
        lambda x, at: x.index_add(0, at, x[:2]),
        lambda x, at: x.clone().__setitem__(at, 0),
        lambda x, at: F.cross_entropy(x[:2], at),
    ],
)
def test_a_lookup_raises_though_nothing_uses_it(lookup, trains):
    def function(x, at):
        lookup(x, at)
        return x.exp() * 2

    x, at = torch.randn(4, 3, requires_grad=trains), torch.tensor([0, 2])
    fast = fast_form(function, x, at, trains=trains).fast
    with torch.set_grad_enabled(trains):
        torch.testing.assert_close(fast(x, at), function(x, at))
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            fast(x, at + 40)
