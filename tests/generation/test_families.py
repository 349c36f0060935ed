"""Each family's steps become kernels, which the referee accepts."""

import math

import pytest
import torch
import transformers
from decoders import FAMILIES, KINDS, decoder, optimised, prompt

import kernelwright
from kernelwright.compiler.api import NotCapturable, backend_for
from kernelwright.generation.capturing import capture_steps, first_call

IN_FLOAT32 = ("gpt2", "gpt_neox", "opt", "t5", "whisper")
WITH_TWO_LAYERS = ("gemma2", "gemma3_text", "gpt_oss", *KINDS)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_step_runs_kernels_and_picks_what_the_original_ranks_first(family, device):
    dtype = torch.float32 if family in IN_FLOAT32 and device == "cpu" else torch.bfloat16
    model = decoder(family, dtype, device, **{} if family in WITH_TWO_LAYERS else {"num_hidden_layers": 1})
    fast, given = optimised(model), prompt(model, 2, 11)
    assert fast.report.verdict == "accepted" and fast.report.kernels
    tokens = fast(given, max_new_tokens=12, eos_token_id=None)
    assert fast.usage.kernel_calls >= 11
    if dtype == torch.float32:
        assert torch.equal(tokens, model.generate(given, max_new_tokens=12, eos_token_id=None))
    elif family not in KINDS:
        logits = model(tokens[:, :-1]).logits[:, -12:].float()
        shortfall = logits.amax(-1) - logits.gather(2, tokens[:, -12:, None])[..., 0]
        assert shortfall.quantile(0.9) <= 0.05 * logits.std()


def test_a_cache_of_another_kind_is_named(monkeypatch):
    monkeypatch.setitem(FAMILIES, "mamba", {"vocab_size": 211, "hidden_size": 16, "num_hidden_layers": 1})
    model = decoder("mamba")
    with pytest.warns(UserWarning, match="cache"):
        fast = kernelwright.optimize(model.generate, (prompt(model),), {"max_new_tokens": 2}, budget=0, timing=False)
    assert torch.equal(fast(ids := prompt(model), max_new_tokens=3), model.generate(ids, max_new_tokens=3))


@pytest.mark.parametrize("number", [lambda n: torch.full((), n) / 2048, lambda n: torch.full((), 1 / math.sqrt(n))])
def test_attention_that_counts_its_keys_gets_no_static_cache(number):
    def attend(module, query, keys, values, mask, **_):
        scores = query @ keys.mT * number(keys.shape[2]).clamp(min=1)
        return ((scores + mask).softmax(-1) @ values).transpose(1, 2), None

    transformers.AttentionInterface.register("counting", attend)
    transformers.AttentionMaskInterface.register("counting", transformers.masking_utils.eager_mask)
    model = decoder("llama", num_hidden_layers=1, num_key_value_heads=4, attn_implementation="counting")
    with torch.no_grad(), pytest.raises(NotCapturable, match="the number of its keys"):
        inputs = first_call(model.generate, (prompt(model),), {"max_new_tokens": 2})
        capture_steps(model, inputs, backend_for("cpu", None), print)
