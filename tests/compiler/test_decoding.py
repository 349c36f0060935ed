"""The kernels of a decoding step: GEMVs with their prologues and epilogues, and attention on a static cache."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from compiling import GPU, check, device_for, load, moved, plan_for
from emulated_hopper import hopper_backend
from torch import nn

from kernelwright.compiler.api import Choices, backend_for, with_dependent_launch
from kernelwright.compiler.ir.tiling import Gemv
from kernelwright.compiler.templates.attention.payloads import Decoding


@pytest.fixture(params=["cpp", "triton"])
def language(request):
    return request.param


def planned(model, args, language):
    backend = backend_for("cpu") if language == "cpp" else with_dependent_launch(hopper_backend())
    choices = Choices(24, generates=True, shared_launches=language != "cpp")
    return plan_for(model.to(device_for(language)), moved(args, device_for(language)), language, None, choices, backend)


def check_schedules(model, args, language, kind, seed=0):
    """The default, and one that is a few random steps from another seed; on a GPU, several."""
    plan, draw = planned(model, args, language), random.Random(seed)
    for trial in range(5 if GPU and language != "cpp" else 2):
        schedules = plan.defaults()
        for key, kernel in plan.kernels.items() if trial else ():
            schedules[key] = plan.backend.seeds(kernel)[-trial % len(plan.backend.seeds(kernel))]
            for _ in range(3 * isinstance(kernel.payload, kind)):
                schedules[key] = draw.choice(plan.backend.neighbours(kernel, schedules[key]) or [schedules[key]])
        check(model, *args, language=language, plan=plan, schedules=schedules, slack=2)
    return plan


class Projections(nn.Module):
    """A norm, one GEMV for queries, keys and values, a rotary embedding, and the writes to the cache."""

    def __init__(self, width, interleaved):
        super().__init__()
        self.norm, self.qkv, self.interleaved = nn.RMSNorm(width), nn.Linear(width, 6 * 16), interleaved
        nn.init.normal_(self.norm.weight, 1, 0.2)

    def forward(self, x, cos, sin, slot, keys, values):
        q, k, v = self.qkv(self.norm(x)).view(len(x), 6, 1, 16).split([4, 1, 1], 1)

        def turned(x):
            if self.interleaved:
                return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin
            return x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin

        keys.index_copy_(2, slot, turned(k))
        values.index_copy_(2, slot, v)
        return turned(q)


@pytest.mark.parametrize(("batch", "width", "interleaved"), [(1, 328, False), (1, 2048, True), (11, 72, False)])
def test_queries_keys_and_values_take_one_launch(language, batch, width, interleaved):
    torch.manual_seed(0)
    x, cos, sin, *cache = (torch.randn(x).bfloat16() for x in ((batch, width), 16, 16, *[(batch, 1, 9, 16)] * 2))
    model = Projections(width, interleaved).bfloat16()
    plan = check_schedules(model, (x, cos, sin, torch.tensor([5]), *cache), language, Gemv, width)
    assert len(plan.programs[0].steps) == (4 if language == "cpp" else 1 + (batch > 1))


class Gated(nn.Module):
    def __init__(self, width, hidden, by_columns):
        super().__init__()
        self.norm, self.down = nn.LayerNorm(width), nn.Linear(hidden, width, bias=False)
        weight = torch.randn(2 * hidden, width) / math.sqrt(width)
        self.both = nn.Parameter(weight.T.contiguous().T if by_columns else weight)

    def forward(self, x):
        gate, up = F.linear(self.norm(x), self.both).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


@pytest.mark.parametrize(
    ("batch", "by_columns", "dtype"), [(1, False, "float16"), (1, True, "bfloat16"), (3, True, "float16")]
)
def test_a_gated_mlp_takes_two_launches(language, batch, by_columns, dtype):
    torch.manual_seed(0)
    model, x = Gated(136, 200, by_columns).to(getattr(torch, dtype)), torch.randn(batch, 136).to(getattr(torch, dtype))
    plan = check_schedules(model, (x,), language, Gemv, batch)
    assert len(plan.programs[0].steps) == 2 + (language == "cpp" or batch > 1)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Parameter(torch.randn(5, 48, 64) / 8), nn.Parameter(torch.randn(5, 64, 24) / 5)

    def forward(self, x, chosen, shares):
        hidden = self.up[chosen.flatten()] @ x.repeat_interleave(3, 0)[..., None]
        gate, up = hidden.squeeze(-1).chunk(2, -1)
        outputs = self.down[chosen.flatten()] @ (F.silu(gate) * up)[..., None]
        return x + (outputs.view(len(x), 3, -1) * shares[..., None]).sum(1)


@pytest.mark.parametrize("batch", [1, 2])
def test_only_the_chosen_experts_are_read(language, batch):
    torch.manual_seed(0)
    model, chosen = Experts().bfloat16(), torch.tensor([[4, 0, 2], [2, 4, 4]])[:batch]
    model.up.data[1] = model.down.data[3] = math.nan
    plan = check_schedules(
        model, (torch.randn(batch, 64).bfloat16(), chosen, torch.rand(batch, 3).bfloat16()), language, Gemv
    )
    assert [len(each.dot_products) for each in plan.programs[0].kernels][:2] == [2, 3]


class Attending(nn.Module):
    def __init__(self, heads, form):
        super().__init__()
        self.sinks, self.form = nn.Parameter(torch.randn(heads) + 3), form

    def forward(self, query, keys, values, ends):
        places = torch.arange(keys.shape[2], device=keys.device)
        mask = ((places >= ends[:, :1]) & (places < ends[:, 1:]))[:, None, None]
        if self.form == "fused":
            return F.scaled_dot_product_attention(query, keys, values, mask, enable_gqa=True)
        keys, values = (each.repeat_interleave(query.shape[1] // keys.shape[1], 1) for each in (keys, values))
        logits = (query @ keys.mT / 40).tanh() * 5 + torch.where(mask, 0, torch.finfo(query.dtype).min).to(query.dtype)
        if self.form == "capped":
            return logits.softmax(-1, torch.float32).to(query.dtype) @ values
        logits = torch.cat([logits, self.sinks.view(1, -1, 1, 1).expand(len(query), -1, 1, 1)], -1)
        return (logits - logits.amax(-1, keepdim=True)).softmax(-1)[..., :-1] @ values


@pytest.mark.parametrize(
    ("form", "heads", "group", "features"), [("fused", 4, 4, 64), ("capped", 3, 1, 80), ("sinks", 10, 10, 128)]
)
def test_attention_reads_only_the_filled_part_of_the_cache(language, form, heads, group, features):
    torch.manual_seed(0)
    query, (keys, values) = torch.randn(2, heads, 1, features), torch.randn(2, 2, heads // group, 300, features)
    args, model = (
        [*(each.half() for each in (query, keys, values)), torch.tensor([[0, 1], [13, 290]])],
        Attending(heads, form).half(),
    )
    plan = check_schedules(model, args, language, Decoding, features)
    assert [type(each.payload) for each in plan.kernels.values() if each.dot] == [Decoding]
    fast, args = load(plan, model).fast, moved(args, device_for(language))
    with torch.no_grad():
        before = fast(*args)
        args[1][0, :, 1:] = args[2][0, :, 1:] = args[2][1, :, :13] = math.nan
        assert torch.equal(fast(*args), before)
