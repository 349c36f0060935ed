"""Rows that cannot reach a result are skipped, and no result changes."""

import math

import numpy
import pytest
import torch
import torch.nn.functional as F
from compiling import GPU, assert_builds, assert_same, backend_for, device_for, load, moved, plan_for
from emulated_hopper import hopper_backend, product_of
from products import Net, Unpruned, run
from torch import nn

from kernelwright.compiler.api import Choices, build_step, describe_arguments, run_source
from kernelwright.compiler.codegen.cuda.backend import CudaBackend
from kernelwright.compiler.frontend.capture.inference import capture
from kernelwright.compiler.ir.contractions import Attention, Matmul
from kernelwright.compiler.templates.gemm.dead_rows import NOTE
from kernelwright.compiler.templates.wgmma import cuda_config

WIDTH, LEAST = 48, torch.finfo(torch.float32).min
FAMILIES = {"cpp": "prepacked", "triton": "fp16x3"}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def planned(model, args, language, family="", dims=None, backend=None):
    arguments = describe_arguments(args, {}, {id(each): dims for each in args} if dims else {})
    choices = Choices(family=family or FAMILIES[language], extra=("dead rows",))
    return Unpruned([capture(model, arguments, device_for(language))], choices, backend or backend_for(language))


def marks(plan):
    """For each linear layer, whether it is told of dead rows."""
    return [bool(node.dead) for node in plan.simplified[0].nodes() if isinstance(node, Matmul) and node.a.shape[0] == 1]


def masks(batch, length):
    at, lengths = torch.arange(length), torch.randint(1, length, (batch, 1))
    right, left, holes = at < lengths, at >= lengths, torch.rand(batch, length) < 0.4
    one_empty = right & (torch.arange(batch) > 0)[:, None]
    others = torch.randint(-1, 3, (batch, length))
    return [each.long() for each in (torch.ones_like(right), right, left, holes, one_empty, others, 0 * others)]


def assert_right_for_any_mask(plan, model, shape, device):
    loaded, cases = load(plan, model), masks(*shape)
    cases = cases if plan.backend.target.is_cpu or GPU else cases[2:5:2]
    for mask in cases:
        args = moved((torch.randn(*shape, WIDTH), mask), device)
        with torch.no_grad(), numpy.errstate(all="ignore"):
            assert_same(loaded.fast(*args), model(*args), slack=8)
    assert len(loaded.runs) == len(cases)


def fused(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask[:, None, None].bool())


def finite(q, k, v, mask):
    return (q @ k.mT + (mask == 0)[:, None, None] * LEAST).softmax(-1) @ v


def two_finite(q, k, v, mask):
    """A query in left padding has each key hidden by one mask or the other."""
    causal = torch.full((q.shape[2], q.shape[2]), LEAST, device=q.device).triu(1)
    return (q @ k.mT + causal + torch.where(mask[:, None, None] != 0, 0, LEAST)).softmax(-1) @ v


def moderate(q, k, v, mask):
    return (q @ k.mT - 5.0 * (mask[:, None, None] == 0)).softmax(-1) @ v


def by_logarithm(q, k, v, mask):
    """Where a score hides each key that the mask shows, the others get the weight."""
    return ((q @ k.mT).sub(0.2).relu().log() + (mask == 0)[:, None, None] * LEAST).softmax(-1) @ v


def mean(h, mask):
    return (h * mask[..., None]).sum(1) / mask.abs().sum(1, keepdim=True).clamp(min=1)


def unit(x):
    """NaN for a row that was skipped, since the factor overflows."""
    return x * (1 / (x.square().sum(-1, keepdim=True).sqrt() + 1e-42))


def encoder(attend, head, unit=unit):
    def forward(x, mask, first, qkv, last):
        x = x + unit(first(x))
        q, k, v = (unit(each.unflatten(2, (3, -1)).transpose(1, 2)) for each in qkv(x).chunk(3, -1))
        return head(unit(last(attend(q, k, v, mask).transpose(1, 2).flatten(2) + x)), mask)

    return Net(forward, *(nn.Linear(WIDTH, count * WIDTH, bias=False) for count in (1, 3, 1))).eval()


def last_token(h, mask):
    return h[torch.arange(len(h), device=h.device), mask.ne(0).sum(1) - 1]


ALL, LAST, NONE = [True] * 3, [False, False, True], [False] * 3
CASES = {
    "mean": (fused, mean, ALL),
    "first token": (finite, lambda h, mask: h[:, 0].tanh(), ALL),
    "last token": (fused, last_token, ALL),
    "two finite masks": (two_finite, lambda h, mask: h[:, 1:4].clone(), ALL),
    "maximum": (fused, lambda h, mask: h.masked_fill(mask[..., None] == 0, -math.inf).amax(1), ALL),
    "pooled by a matmul": (fused, lambda h, mask: mask[:, None].float() @ h, ALL),
    "keys that keep some weight": (moderate, mean, LAST),
    "all states": (fused, lambda h, mask: (h, mean(h, mask)), NONE),
    "a view of all states": (fused, lambda h, mask: h[:, 0], NONE),
    "the sign of zero": (fused, lambda h, mask: (1 / (h * mask[..., None])).sign(), NONE),
    "that sign, further on": (fused, lambda h, mask: (1 / (h * mask[..., None]).tanh().amin(2)).sign(), NONE),
    "a pooled unit vector": (fused, lambda h, mask: F.normalize(F.layer_norm(mean(h, mask), [WIDTH])), ALL),
    "sums over tokens": (fused, lambda h, mask: mean(h - h.mean(1, keepdim=True), mask), NONE),
    "a scan over tokens": (fused, lambda h, mask: mean(h.cumsum(1), mask), NONE),
}


def prepared(model, language, shape=(3, 24), **settings):
    device = device_for(language)
    model, args = model.to(device), moved((torch.randn(*shape, WIDTH), torch.ones(shape).long()), device)
    return model, planned(model, args, language, **settings), device


@pytest.mark.parametrize("name", CASES)
def test_any_mask_gives_eagers_result(name):
    attend, head, expected = CASES[name]
    model, plan, device = prepared(encoder(attend, head), "cpp")
    assert marks(plan) == expected
    if any(expected):
        assert NOTE in plan.rewrites()
        assert_right_for_any_mask(plan, model, (3, 24), device)


@pytest.mark.parametrize(("language", "family"), [("cpp", "packed"), ("triton", "fp16x3")])
def test_other_sizes(language, family):
    dims = {0: "batch", 1: "length"}
    model = encoder(fused, mean, unit if language == "cpp" else torch.cos)  # the interpreter repairs a NaN slowly
    model, plan, device = prepared(model, language, family=family, dims=dims)
    assert marks(plan) == ALL and NOTE in plan.rewrites()
    for shape in [(2, 70), (5, 3)][: 1 + (language == "cpp")]:
        assert_right_for_any_mask(plan, model, shape, device)


def unit_of_all(x):
    return x / x.norm(dim=-1, keepdim=True)


def by_masked_fill(q, k, v, mask):
    return (q @ k.mT).masked_fill(mask[:, None, None] == 0, -math.inf).softmax(-1) @ v


def assert_eagers(loaded, model, *args, has_nan=True):
    with torch.no_grad(), numpy.errstate(all="ignore"):
        expected = model(*args)
        assert_same(loaded.fast(*args), expected, slack=8)
    assert expected.isnan().any() == has_nan


@pytest.mark.parametrize("name", ["mean", "first token", "maximum", "pooled by a matmul"])
def test_a_nan_or_an_infinity_in_padding_is_passed_on(name):
    model, plan, _ = prepared(encoder(*CASES[name][:2]), "cpp")
    loaded, mask = load(plan, model), (torch.arange(24) < torch.tensor([[5], [24], [0]])).long()
    for sample, value in [(0, math.nan), (0, -math.inf), (2, math.inf)]:
        x = torch.randn(3, 24, WIDTH)
        x[sample, 20, 3] = value
        assert_eagers(loaded, model, x, mask, has_nan=(name, sample) != ("maximum", 2))
    assert len(loaded.runs) == 3


@pytest.mark.parametrize("language", ["cpp", "triton"])
def test_so_is_one_in_an_embedding_or_a_weight(language):
    def forward(ids, mask, table, first, last):
        return mean(last(first(table(ids)).relu()), mask)

    device = device_for(language)
    model = Net(forward, nn.Embedding(99, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)).to(device)
    model = model.half() if language == "triton" else model
    mask = (torch.arange(24, device=device) < torch.tensor([[5], [0]], device=device)).long()
    plan = planned(model, (mask + 1, mask), language, "plain" * (language == "triton"))
    loaded, (table, first, _) = load(plan, model), model.layers
    assert marks(plan) == [True, True]
    table.weight.data[1:3, 0] = torch.tensor([1, -1])  # so that only padding gets the infinity past the ReLU
    for weight, at, value in [(table.weight, (1, 7), math.nan), (first.weight, (3, 0), math.inf)]:
        assert_eagers(loaded, model, mask + 1, mask, has_nan=False)
        old, weight.data[at] = weight.data[at].clone(), value
        assert_eagers(loaded, model, mask + 1, mask)
        weight.data[at] = old
    assert len(loaded.runs) == 4


def test_so_is_one_that_finite_padding_gives():
    model, plan, _ = prepared(encoder(fused, mean, unit_of_all), "cpp")
    mask = (torch.arange(24) < torch.tensor([[5], [24], [0]])).long()
    assert_eagers(load(plan, model), model, torch.randn(3, 24, WIDTH) * mask[..., None], mask)
    model, plan, _ = prepared(encoder(by_masked_fill, mean), "cpp")
    assert marks(plan) == ALL
    assert_eagers(load(plan, model), model, torch.randn(3, 24, WIDTH), mask)
    model = Net(lambda x, mask, layer: mean(layer(x.abs().log()), mask), nn.Linear(WIDTH, WIDTH))
    model, plan, _ = prepared(model, "cpp")
    assert marks(plan) == [True]
    assert_eagers(load(plan, model), model, torch.randn(3, 24, WIDTH) * mask[..., None], mask)


@pytest.mark.parametrize(
    ("language", "attend", "keys"),
    [("cpp", fused, 40), ("cpp", fused, 260), ("cpp", finite, 40), ("cpp", by_masked_fill, 40), ("triton", fused, 136)],
)
def test_attention_passes_on_what_a_hidden_key_or_value_holds(language, attend, keys):
    def forward(q, k, v, mask):
        return attend(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), mask)

    model, device, dtype = Net(forward), device_for(language), torch.float32 if language == "cpp" else torch.float16
    q, k, v = (torch.randn(2, *each, 16, dtype=dtype, device=device) for each in [(4, 8), (2, keys), (2, keys)])
    mask = (torch.arange(keys) < torch.tensor([[5], [9]])).long().to(device)
    plan = plan_for(model, (q, k, v, mask), language)
    loaded = load(plan, model)
    assert any(isinstance(each, Attention) for each in plan.simplified[0].nodes())
    k[0, 0, -1, 2], v[0, 1, -2, 3], v[1, 0, -3, 4] = math.nan, math.nan, math.inf
    with torch.no_grad(), numpy.errstate(all="ignore"):
        expected = model(*(each.cpu().float() for each in (q, k, v)), mask.cpu())  # a GPU's library may skip blocks
        assert_same(loaded.fast(q, k, v, mask), expected.to(device, dtype), slack=8)
    assert loaded.runs == [1] and expected[1, :2, :, 4].isnan().all() and expected[1, 2:].isfinite().all()


@pytest.mark.parametrize("language", ["cpp", "triton"])
def test_a_single_query_gets_a_hidden_keys_nan_too(language):
    device, model = device_for(language), Net(fused)
    q, k, v = (torch.rand(3, 2, rows, 16) for rows in (1, 40, 40))
    mask = (torch.arange(40) < torch.tensor([[5], [9], [0]])).long()
    k[0, 0, -1, 2], k[1, 0, -1, 2], k[1, 1, -1, 2] = math.nan, math.inf, -math.inf
    plan = plan_for(model, args := moved((q, k, v, mask), device), language)
    assert not plan.left_to_pytorch()
    assert_same(run(plan, model, args).cpu(), expected := model(q, k, v, mask), slack=8)
    assert expected.isnan().any(-1).flatten().tolist() == [True, False, True, False, False, False]


def test_a_finite_mask_hides_no_key_beside_scores_that_may_be_infinite():
    model, plan, _ = prepared(encoder(by_logarithm, lambda h, mask: h[:, :1].tanh()), "cpp")
    x, mask = torch.randn(3, 24, WIDTH), (torch.arange(24) < 1).long().repeat(3, 1)
    assert_same(run(plan, model, (x, mask)), model(x, mask).detach(), slack=64)


def test_long_rows_of_keys_on_a_cpu():
    model, plan, device = prepared(encoder(fused, mean), "cpp", (2, 260))
    assert [each for each in plan.kernels.values() if each.dot and each.dot["skipped"]]
    assert_right_for_any_mask(plan, model, (2, 260), device)


@pytest.mark.parametrize("family", ["prepacked", "reduction"])
def test_a_loss_that_ignores_labels(family):
    def loss(x, mask, hidden, head):
        labels = torch.where(mask != 0, mask + 100, -100)
        logits = head(unit(hidden(x)))
        if family == "prepacked":
            logits, labels = logits[:, :-1], labels[:, 1:]
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")

    model = Net(loss, nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, 300))
    model, plan, device = prepared(model, "cpp", family=family)
    assert family in plan.families.values() and [bool(x.dead_tables) for x in plan.kernels.values() if x.dot] == ALL[1:]
    assert_right_for_any_mask(plan, model, (3, 24), device)


def test_a_bad_index_in_a_dead_row_still_raises():
    def forward(x, mask, choose, table, last):
        return mean(last(table(choose(x).amax(-1).long())), mask)

    model = Net(forward, nn.Linear(WIDTH, WIDTH), nn.Embedding(9, WIDTH), nn.Linear(WIDTH, WIDTH))
    model, plan, _ = prepared(model, "cpp")
    assert marks(plan) == [False, True]
    x, mask = torch.randn(3, 24, WIDTH), (torch.arange(24) < 5).long().repeat(3, 1)
    assert_same(run(plan, model, (x, mask)), model(x, mask).detach(), slack=8)
    x[1, 20] *= 100
    with pytest.raises(IndexError):
        run(plan, model, (x, mask))


def test_a_gpu_skips_rows_only_if_the_tuner_asks():
    plan = prepared(encoder(fused, mean), "triton")[1]
    default = plan.with_choices(extra=())
    assert marks(default) == NONE and ALL in [marks(change(default)) for change in default.alternatives()]
    assert_builds([(plan, plan.defaults())], "sm_80", "sm_90")


def linear_layer(dtype, rows, depth, language, family, backend=None):
    model = Net(lambda x, mask, layer: layer(x).relu().where(mask[:, None], 0), nn.Linear(depth, 64))
    args = moved((torch.randn(rows, depth).to(dtype), torch.ones(rows, dtype=torch.bool)), device_for(language))
    model = model.to(args[0].device, dtype)
    return model, args[0], planned(model, args, language, family, backend=backend)


def computed_rows(plan, schedule, dead):
    """Those whose results, in a kernel that is told of these dead rows, follow from their last terms."""
    kernel, device = product_of(plan)[1], dead.device
    tensors = {x: torch.ones(x.shape, dtype=x.dtype, device=device) for x in (*kernel.reads, *kernel.writes)}
    tensors[kernel.dead_tables[0]] = F.pad(dead.cumsum(0), (1, 0)).int()
    tensors[kernel.dot["a"][0].buffer].view(len(dead), -1)[:, -1] = 4096
    build_step(kernel, schedule, plan.backend, str(device))().run(*tensors.values())
    return tensors[kernel.writes[0]].view(len(dead), -1).amin(1) > 4000


@pytest.mark.parametrize("family", ["packed", "prepacked"])
def test_a_cpu_multiplies_just_the_live_rows(family):
    model, x, plan = linear_layer(torch.float32, 301, 100, "cpp", family)
    key, kernel = product_of(plan)
    cut = plan.backend.generator(kernel).shaped(kernel.tiling, 2, 32, 48, 1)
    for schedule in (plan.defaults()[key], cut):
        live = torch.rand(301) < 0.3
        assert torch.equal(computed_rows(plan, schedule, ~live), live)
        assert_same(run(plan, model, (x, live), plan.defaults() | {key: schedule}), model(x, live).detach(), slack=8)


def test_triton_skips_dead_tiles():
    model, x, plan = linear_layer(torch.float16, 600, 64, "triton", "plain")
    live, tile = torch.zeros(600, dtype=torch.bool, device=x.device), plan.defaults()[product_of(plan)[0]]
    live[[0, 511]] = True
    tiles = torch.arange(600, device=x.device) // tile.block_m
    assert torch.equal(computed_rows(plan, tile, ~live), (tiles == 0) | (tiles == tiles[511]))
    assert_same(run(plan, model, (x, live)), model(x, live).detach())


@pytest.mark.skipif(GPU and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper, or no GPU")
@pytest.mark.parametrize(("pingpong", "cluster"), [(False, 1), (True, 2)])
def test_wgmma_skips_dead_tiles(pingpong, cluster):
    model, x, plan = linear_layer(torch.bfloat16, 1100, 192, "triton", "wgmma", hopper_backend())
    key, kernel = product_of(plan)
    ranked = cuda_config.ranked(kernel, plan.backend.target)
    config = min((x for x in ranked if (x.pingpong, x.cluster) == (pingpong, cluster)), key=lambda x: x.block_m)
    live = torch.zeros(1100, dtype=torch.bool, device=x.device)
    live[[255, 256, 1099]] = True
    tiles = torch.arange(1100, device=x.device) // (config.block_m * cluster)
    assert torch.equal(computed_rows(plan, config, ~live), torch.isin(tiles, tiles[live]))
    assert_same(run(plan, model, (x, live), plan.defaults() | {key: config}), model(x, live).detach())
    backend = CudaBackend(plan.backend.target)
    assert run_source(backend.section(backend.render(kernel, config, "gemm").functions))["_cuda"].compile()
