"""Expert layers as libraries write them: a sort, `_grouped_mm`, and a scatter back."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from compiling import LANGUAGES, assert_builds, assert_same, check, device_for, hopper, load, moved, plan_for
from products import Net

import kernelwright
from kernelwright.compiler.codegen.triton.backend import TritonBackend

EXPERTS, WIDTH = 6, 32
each_language = pytest.mark.parametrize("language", LANGUAGES)


def left(plan):
    return {each.op for each in plan.left_to_pytorch()}


def halves(*shapes):
    return [(torch.randn(shape) / 4).bfloat16() for shape in shapes]


def offsets(*counts):
    return torch.tensor(counts).cumsum(0).int()


def gated(x, up, down, bias, ends, ids):
    gate, value = (torch._grouped_mm(x, up.mT, ends) + bias[ids]).chunk(2, -1)
    return torch._grouped_mm(F.rms_norm(F.silu(gate) * value, [WIDTH]) * x[:, :1], down, ends)


def layer(x, scores, up, down):
    gates, chosen = scores.topk(2)
    ids, order = chosen.flatten().sort()
    ends = torch.histc(ids.float(), EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
    y = torch._grouped_mm(torch._grouped_mm(x[order // 2], up.mT, ends).relu(), down.mT, ends)
    return (torch.empty_like(y).index_copy(0, order, y).view(len(x), 2, -1) * gates[..., None]).sum(1).to(x.dtype)


def layer_inputs(tokens):
    x, up, down = halves((tokens, WIDTH), (EXPERTS, 48, WIDTH), (EXPERTS, WIDTH, 48))
    return x, torch.rand(tokens, EXPERTS), up, down


@each_language
def test_one_result_serves_any_offsets(language):
    x, up, down, bias = halves((100, WIDTH), (4, 2 * WIDTH, WIDTH), (4, WIDTH, 24), (4, 2 * WIDTH))
    plan = None
    for counts in [(25, 25, 25, 25), (0, 100, 0, 0), (1, 17, 33, 49), (0, 0, 0, 100), (16, 0, 64, 20), (97, 1, 1, 1)]:
        ids = torch.arange(4).repeat_interleave(torch.tensor(counts))
        plan = check(gated, x, up, down, bias, offsets(*counts), ids, language=language, plan=plan, slack=2)
    assert "grouped_mm" not in left(plan)


@each_language
def test_a_nan_stays_in_its_row_and_rows_past_the_last_offset_do_no_harm(language):
    x, weights = (each.to(device_for(language)) for each in halves((70, WIDTH), (3, WIDTH, 16)))
    x[[0, 19, 20, 69]] = torch.nan
    ends = offsets(20, 0, 31).to(x.device)
    loaded = load(plan_for(torch._grouped_mm, (x, weights, ends), language), Net(torch._grouped_mm))
    with torch.no_grad():
        assert_same(loaded.fast(x, weights, ends)[:51], torch._grouped_mm(x, weights, ends)[:51])


@pytest.mark.parametrize(("dtype", "depth"), [(torch.float32, 12), (torch.float16, 24)])
def test_other_types_of_float(dtype, depth):
    x, weights = (each.to(dtype) for each in halves((70, depth), (3, depth, 16)))
    assert not left(check(torch._grouped_mm, x, weights, offsets(20, 0, 50), language="cpp"))


@each_language
def test_a_single_expert(language):
    def routed(x, weights, ends, scores):
        return torch._grouped_mm(x, weights, ends), scores.topk(1).indices.flatten().sort(stable=True)

    check(routed, *halves((20, WIDTH), (1, WIDTH, 16)), offsets(20), torch.randn(1100, 1), language=language)


def test_offsets_that_fall_raise():
    x, weights = halves((70, WIDTH), (3, WIDTH, 16))
    plan = check(torch._grouped_mm, x, weights, offsets(20, 20, 30), language="cpp")
    with pytest.raises(RuntimeError, match="offsets"):
        check(torch._grouped_mm, x, weights, offsets(40, -20, 50), language="cpp", plan=plan)


@each_language
@pytest.mark.parametrize("tokens", [40, 530])
def test_a_whole_layer_is_kernels_for_any_routing(language, tokens):
    x, scores, up, down = layer_inputs(tokens)
    plan = check(layer, x, scores, up, down, language=language)
    check(layer, x, scores + torch.arange(EXPERTS), up, down, language=language, plan=plan)
    assert not left(plan) - {"topk"}
    rows = [buffer for kernel in plan.kernels.values() for buffer in kernel.writes if buffer.dtype == torch.bfloat16]
    assert language == "cpp" or len(rows) == 3, "each product, and the sum"


def test_a_layer_builds_for_gpus():
    plan = plan_for(
        layer, moved(layer_inputs(2048), device_for("triton")), "triton", backend=TritonBackend(hopper(132))
    )
    assert_builds([(plan, plan.defaults())], "sm_90")


def put_back(x, keys):
    order, out = keys.argsort(stable=True), torch.zeros_like(x)
    out[:, order] = x
    return out, order.argsort(), x[0].index_copy(0, order.argsort(), x[1])


def counted(scores):
    keys, order = scores.topk(3).indices[:, 1:].flatten().sort(stable=True)
    return keys, order, order.argsort(), keys.float().histc(9, 0, 8), keys.float().histc(4, 0, 8)


@each_language
def test_what_a_sorts_indices_put_back_is_gathered(language):
    plan = check(put_back, torch.randn(3, 50), torch.randint(9, (50,)), language=language)
    assert sum(bool(each.scatter) for kernel in plan.kernels.values() for each in kernel.members) == 1


@each_language
def test_a_counting_sort_is_stable(language):
    assert "sort" not in left(check(counted, torch.randn(600, 9) + torch.arange(9) / 2, language=language))


@each_language
def test_indices_that_cover_only_a_part_still_scatter(language):
    def some(x, keys):
        return x.index_copy(0, keys.topk(4).indices, x[:4] + 1), x.index_copy(0, keys[:4].argsort(), x[4:])

    check(some, torch.randn(8, 5), torch.randn(8), language=language)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mixture_of_experts_from_transformers_at_any_length(dtype):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
    config = transformers.Qwen3MoeConfig(**sizes, experts_implementation="grouped_mm")
    block = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeSparseMoeBlock(config)
    for weight in block.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    block, x = block.to(dtype).eval(), torch.randn(1, 90, 32, dtype=dtype)
    fast = kernelwright.optimize(block, (x[:, :40].clone(),), dynamic={"hidden_states": [1]}, budget=0, timing=False)
    assert "grouped_mm" in " ".join(fast.report.rewrites)
    with torch.no_grad():
        assert_same(fast(x), block(x), slack=2)
    assert fast.usage.kernel_calls == 1
