"""Forward and backward passes behind autograd."""

import copy
import random
import re
import weakref

import numpy
import pytest
import torch
import torch.nn.functional as F
from compiling import LANGUAGES, assert_same, backend_for, check, device_for, load, plan_for
from torch import nn

from kernelwright.compiler.frontend.arguments import describe_arguments, with_ones
from kernelwright.compiler.frontend.capture.causal_masks import drop_causal_masks
from kernelwright.compiler.frontend.capture.parts import capture_forms
from kernelwright.compiler.fusion import Choices
from kernelwright.compiler.pipeline import Plan


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Stops(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.frozen = nn.Parameter(torch.randn(16)), nn.Parameter(torch.randn(16), requires_grad=False)

    def forward(self, x):
        with torch.no_grad():
            peak = (x * self.weight).amax()
        return Doubling.apply(x * 3) * self.weight / peak + x.detach() * self.frozen, x.argmax(-1)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 16), nn.Linear(16, 20, bias=False)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, 0.1, "gelu", batch_first=True)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return F.cross_entropy(self.head(self.layer(self.embed(ids))).flatten(0, 1), ids.roll(1, 1).flatten())


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = nn.Parameter(torch.randn(9, 2))

    def forward(self, x):
        spectrum = torch.fft.rfft(x) * torch.view_as_complex(self.gains)
        return F.interpolate(torch.fft.irfft(spectrum / (1 + spectrum.abs())), scale_factor=2, mode="linear")


class Pools(nn.ModuleList):
    def forward(self, x):
        return torch.cat([pool(x).flatten() for pool in self])


def convolutions():
    layers = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2), nn.Conv2d(8, 4, 1)
    return nn.Sequential(*layers)


CASES = {
    "layers": (lambda: nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Dropout(0.2), nn.RMSNorm(32)), (4, 6, 16)),
    "stopped and custom gradients": (Stops, (4, 16)),
    "batch norm": (convolutions, (4, 3, 8, 8)),
    "transformer": (Classifier, (4, 6)),
    "complex numbers": (Spectral, (4, 3, 16)),
}


def draw(name, shape, device):
    return torch.randint(20, shape, device=device) if name == "transformer" else torch.randn(shape, device=device)


def trainable(model, x, language, dims=None):
    forms = with_ones(describe_arguments((x,), {}, {id(x): dims or {}}))
    return load(Plan(capture_forms(model, forms, x.device, True), Choices(), backend_for(language)), model)


def step(model, x):
    torch.manual_seed(1)
    x = x.clone().requires_grad_(x.is_floating_point())
    result = model(x)
    first = result[0] if isinstance(result, tuple) else result
    sources = [each for each in (x, *model.parameters()) if each.requires_grad]
    upstream = torch.arange(first.numel(), device=x.device).cos().view(first.shape).to(first.dtype)
    return result, torch.autograd.grad(first, sources, upstream), dict(model.state_dict())


@pytest.mark.parametrize(("language", "dims"), [*((each, {}) for each in LANGUAGES), ("cpp", {0: "batch"})])
@pytest.mark.parametrize("name", CASES)
def test_results_gradients_and_statistics_are_eagers(name, language, dims):
    torch.manual_seed(0)
    make, shape = CASES[name]
    model = make().to(device := device_for(language))
    reference, loaded = copy.deepcopy(model), trainable(model, draw(name, shape, device), language, dims)
    for batch in (4, 7) if dims else (4,):
        x, runs = draw(name, (batch, *shape[1:]), device), len(loaded.runs)
        with numpy.errstate(all="ignore"), torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
            assert_same(step(loaded.fast, x), step(reference, x), slack=4096 if x.is_cuda and x.dim() == 4 else 32)
        assert len(loaded.runs) == runs + 1


def random_pool(draw, rank, is_max):
    sizes = [draw.randint(1, 4) for _ in range(rank)]
    settings = sizes, [draw.randint(1, 3) for _ in sizes], [draw.randint(0, size // 2) for size in sizes]
    more = {"dilation": draw.choice([1, 2])} if is_max else {"count_include_pad": draw.random() < 0.5}
    return getattr(nn, f"{'Max' if is_max else 'Avg'}Pool{rank}d")(*settings, ceil_mode=draw.random() < 0.5, **more)


@pytest.mark.parametrize(("language", "rank"), [("cpp", 1), ("cpp", 2), ("cpp", 3), ("triton", 2)])
def test_a_pools_gradient_is_gathered_in_our_kernels(language, rank):
    draw = random.Random(rank)
    model = Pools(random_pool(draw, rank, is_max) for is_max in (True, False) * 2)
    x = torch.randn(2, 3, *(draw.randint(8, 11) for _ in range(rank)), device=device_for(language)).round()
    loaded = trainable(model, x.requires_grad_(), language)
    assert_same(step(loaded.fast, x), step(model, x))
    assert loaded.runs == [1] and not re.search(r"aten\.\w*pool", loaded.source)


def test_a_convolution_and_its_gradient_share_one_channels_last_copy():
    x, layer = torch.randn(2, 8, 6, 6), nn.Conv2d(8, 4, 3, bias=False)
    regions = capture_forms(layer, with_ones(describe_arguments((x,), {})), x.device, True)
    forward = Plan(regions, Choices(family="channels_last"), backend_for("cpp")).programs[0]
    assert [each.shape for kernel in forward.all_kernels for each in kernel.writes].count(x.shape) == 1


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_channels_last_pool_reads_its_window_once_for_values_and_positions(language):
    x = torch.randn(2, 8, 12, 10).contiguous(memory_format=torch.channels_last)
    plan = check(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), x, language=language)
    assert [len(kernel.loads) for kernel in plan.kernels.values()] == [9]


def test_what_a_pool_pads_and_stores_stays_channels_last():
    x, y = (torch.randn(2, 8, 9, 9).to(memory_format=torch.channels_last) for _ in range(2))
    plan = plan_for(lambda x, y: F.avg_pool2d((x + y).tanh(), 3, 1, 1), (x, y), "cpp")
    stored = [each for kernel in plan.kernels.values() for each in kernel.writes]
    assert [(each.shape[2], each.strides[1]) for each in stored] == [(11, 1), (9, 1)]


@pytest.mark.parametrize("name", ["transformer", "batch norm"])
def test_200_steps_follow_eagers_loss(name):
    torch.manual_seed(0)
    make, shape = CASES[name]
    reference, batches = copy.deepcopy(model := make()), [draw(name, shape, "cpu") for _ in range(8)]
    loaded = trainable(model, batches[0], "cpp")

    def curve(module):
        torch.manual_seed(1)
        optimiser, losses = torch.optim.SGD(module.parameters(), 0.02, momentum=0.5), []
        for number in range(200):
            loss = module(batches[number % 8]).square().mean().sqrt()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        return torch.tensor(losses)

    ours, theirs = curve(loaded.fast), curve(reference)
    assert len(loaded.runs) == 200 and theirs[-8:].mean() < 0.7 * theirs[:8].mean()
    torch.testing.assert_close(ours, theirs, rtol=0.01, atol=1e-3)


def test_a_gradient_may_arrive_as_a_negated_view():
    model, x = nn.SiLU(), torch.randn(8, 16, requires_grad=True)
    loaded, upstream = trainable(model, x, "cpp"), torch._neg_view(torch.randn(8, 16))
    assert_same(*(torch.autograd.grad(each(x), x, upstream) for each in (loaded.fast, model)))
    assert loaded.runs == [1]


def test_autocast_is_part_of_the_call():
    model, x = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32)), torch.randn(8, 16)
    with torch.autocast("cpu", torch.bfloat16):
        loaded = trainable(model, x, "cpp")
        ours, theirs = step(loaded.fast, x), step(model, x)
    torch.testing.assert_close(ours, theirs, rtol=0.05, atol=0.1)
    assert loaded.fast(x).dtype == torch.float32 and loaded.runs == [1]


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.first, self.second = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        return self.first(hidden := self.trunk(x).tanh()), x.argmax(1), self.second(hidden)


@pytest.mark.parametrize("used", [0, 2])
def test_weights_behind_an_unused_result_get_no_gradient(used):
    reference, x = copy.deepcopy(model := Heads()), torch.randn(4, 8)
    loaded = trainable(model, x, "cpp")
    for module in (loaded.fast, reference):
        module(x)[used].square().sum().backward()
    assert_same(*([each.grad for each in module.parameters()] for module in (model, reference)))
    assert loaded.runs == [1] and sum(each.grad is None for each in model.parameters()) == 2


def penalised_step(model, x):
    """The input comes from a weight, whose gradient must not count that path twice."""
    torch.manual_seed(1)
    x = x * next(model.parameters()).mean().exp()
    slopes = torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()], create_graph=True)
    curvature = torch.autograd.grad(sum(each.square().sum() for each in slopes), list(model.parameters()))
    return slopes, curvature, dict(model.state_dict()), torch.rand(1)


def test_a_second_derivative_is_eagers_unless_the_module_has_changed():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 2))
    reference, x = copy.deepcopy(model), torch.randn(5, 6, requires_grad=True)
    loaded = trainable(model, x, "cpp")
    assert_same(penalised_step(loaded.fast, x), penalised_step(reference, x), slack=64)
    assert loaded.runs
    for change in (lambda: x.detach().add_(1), model.eval):
        result = loaded.fast(x).sum()
        change()
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(result, x, create_graph=True)


def test_a_finished_backward_pass_holds_no_argument():
    loaded = trainable(nn.Tanh(), torch.randn(5, requires_grad=True), "cpp")
    loss = loaded.fast(x := torch.randn(5, requires_grad=True) * 2).sum()
    watcher = weakref.ref(x)
    del x
    loss.backward()
    assert loaded.runs == [1] and watcher() is None


def test_a_thawed_weight_runs_the_original():
    loaded = trainable(model := Stops(), x := torch.randn(4, 16), "cpp")
    loaded.fast(x)
    model.frozen.requires_grad_()
    loaded.fast(x)[0].sum().backward()
    assert loaded.runs == [1] and model.frozen.grad is not None


def test_a_weight_that_is_never_used_keeps_no_call_from_the_kernels():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.randn(4, 8)
    model.mask_token = nn.Parameter(torch.randn(8))
    reference, loaded = copy.deepcopy(model), trainable(model, x, "cpp")
    for module in (loaded.fast, reference):
        module(x).square().sum().backward()
    assert_same(*([each.grad for each in module.parameters()] for module in (model, reference)))
    assert loaded.runs == [1] and model.mask_token.grad is None


class AsksForTheMode(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh() * (2 if torch.is_grad_enabled() else 3)


@pytest.mark.parametrize("backward", [False, True])
def test_kernels_are_for_one_gradient_mode_if_the_code_asks_which(backward):
    model, x = AsksForTheMode(8, 8).requires_grad_(backward), torch.randn(4, 8)
    with torch.set_grad_enabled(backward):
        loaded = trainable(model, x, "cpp") if backward else load(plan_for(model, (x,), "cpp"), model)
    for mode in (backward, not backward):
        with torch.set_grad_enabled(mode):
            assert_same(loaded.fast(x), model(x))
        assert loaded.runs == [1]


def test_a_result_can_be_changed_in_place():
    model, x = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.Dropout(0.0)), torch.randn(2, 4, 8)
    reference, loaded = copy.deepcopy(model), trainable(model, x, "cpp")
    for module in (loaded.fast, reference):
        module(x).mul_(2).relu_().sum().backward()
    assert_same(*([each.grad for each in module.parameters()] for module in (model, reference)))
    assert loaded.runs == [1]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.total = nn.Sequential(layer := nn.Linear(8, 8), nn.Tanh(), layer), nn.Buffer(torch.zeros(8))

    def forward(self, x):
        y = self.layers(x)
        return y * self.total.add_(y.detach().mean(0)).tanh()


def test_training_a_layer_that_is_registered_twice_and_reads_an_updated_buffer():
    x, found = torch.randn(4, 8, requires_grad=True), []
    loaded = trainable(model := Counting(), x, "cpp")
    for each in (loaded.fast, model):
        model.total.zero_()
        found.append(torch.autograd.grad((each(x) + each(x)).sum(), [x, *model.parameters()]))
    assert_same(*found, slack=4)
    assert loaded.runs == [1, 1]


class Masked(nn.Module):
    def __init__(self, ahead):
        super().__init__()
        self.ahead = ahead

    def forward(self, x):
        at = torch.arange(x.shape[2], device=x.device)
        return F.scaled_dot_product_attention(x, x.sin(), x.cos(), at[:, None] + self.ahead >= at)


@pytest.mark.parametrize("ahead", [0, 1])
def test_only_a_causal_mask_is_dropped_from_attention_and_its_gradient(ahead):
    torch.manual_seed(0)
    language = "triton" if torch.cuda.is_available() else "cpp"
    x = torch.randn(2, 2, 16, 8, device=device_for(language))
    loaded = trainable(model := Masked(ahead), x, language)
    assert_same(step(loaded.fast, x), step(model, x), slack=4)
    assert loaded.runs == [1] and ("16, 16)" in loaded.source) == bool(ahead)


def test_cudnns_form_of_a_causal_mask_is_dropped_too():
    aten, graph = torch.ops.aten, torch.fx.Graph()
    x, filled = (
        graph.placeholder("x"),
        graph.call_function(aten.full.default, ([4, 4], -65504.0), {"dtype": torch.bfloat16}),
    )
    mask = graph.call_function(aten.triu.default, (filled, 1))
    mask.meta["val"] = torch.empty(4, 4, dtype=torch.bfloat16)
    forward = graph.call_function(aten._scaled_dot_product_cudnn_attention.default, (x, x, x, mask, True))
    operands = (*[x] * 8, mask, x, x, 4, 4, 0.0, False)
    backward = graph.call_function(aten._scaled_dot_product_cudnn_attention_backward.default, operands)
    drop_causal_masks(graph)
    assert (forward.args[3], forward.kwargs) == (None, {"is_causal": True})
    assert (backward.args[8], backward.args[14]) == (None, True)
