"""What people ask of `generate` gives what transformers gives."""

import contextlib
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import torch
import transformers
from decoders import decoder, optimised, prompt

import kernelwright
from kernelwright.compiler.api import run_source
from kernelwright.core.policy import Policy
from kernelwright.generation.judging import judge


@pytest.fixture(scope="module")
def model(device):
    return decoder("llama", device=device, num_hidden_layers=1)


@pytest.fixture(scope="module")
def fast(model):
    return optimised(model)


@pytest.fixture(scope="module")
def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.BPE({chr(0x4E00 + at): at for at in range(211)}, []))
    words.add_tokens(list("abcdef"))
    words.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token=chr(0x4E00))


def both(model, fast, ids, **settings):
    outputs = []
    for generate in (fast, model.generate):
        torch.manual_seed(1)
        outputs.append(generate(ids, **copy.deepcopy({"max_new_tokens": 12} | settings)))
    return outputs


def no_odd_tokens(ids, scores):
    return scores.index_fill(1, torch.arange(1, scores.shape[1], 2, device=scores.device), -torch.inf)


def after_a_small_token(ids, scores, **_):
    return ids[:, -1] < 40


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_new_tokens": 1},
        {"max_new_tokens": 300, "eos_token_id": None},
        {"eos_token_id": list(range(2, 211, 5))},
        {"min_new_tokens": 6, "eos_token_id": list(range(2, 211, 2))},
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.05},
        {"do_sample": True, "repetition_penalty": 1.3, "num_return_sequences": 2},
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
        {"logits_processor": [no_odd_tokens]},
        {"stopping_criteria": [after_a_small_token]},
        {"num_beams": 3},
        {"cache_implementation": "static", "disable_compile": True},
    ],
    ids=lambda settings: "-".join(settings) or "plain",
)
@pytest.mark.parametrize("batch", [1, 3])
def test_the_tokens_are_the_same(model, fast, settings, batch):
    torch.manual_seed(0)
    ids, before = prompt(model, batch, 9), fast.usage.kernel_calls
    mask = (torch.arange(9) >= 3 * torch.arange(batch)[:, None]).long().to(ids.device)
    assert torch.equal(*both(model, fast, ids * mask, attention_mask=mask, **settings))
    assert fast.usage.kernel_calls > before


def test_scores_logits_and_the_cache_come_back(model, fast):
    asked = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True, "repetition_penalty": 1.2}
    ours, theirs = both(model, fast, prompt(model, 2), **asked)
    assert type(ours) is type(theirs) and ours.keys() == theirs.keys()
    for side in (ours, theirs):
        side["past_key_values"] = [(each.keys, each.values) for each in side.past_key_values.layers]
    torch.testing.assert_close(dict(ours), dict(theirs), atol=1e-4, rtol=1e-4)


def test_a_cache_carries_over_between_turns_and_between_sides(model, fast):
    turns, ends = [prompt(model, 1, length) for length in (7, 4, 1)], []
    for sides in ([fast, model.generate, fast], 3 * [model.generate]):
        cache, ids = transformers.DynamicCache(config=model.config), turns[0][:, :0]
        for generate, turn in zip(sides, turns, strict=True):
            ids = generate(torch.cat([ids, turn], 1), past_key_values=cache, max_new_tokens=5, eos_token_id=None)
        assert cache.get_seq_length() == ids.shape[1] - 1
        ends.append(ids)
    assert torch.equal(*ends)


def test_a_streamer_gets_each_piece_and_a_stop_string_ends_it(model, fast, tokenizer):
    ids, pieces = prompt(model), []
    whole = model.generate(ids, max_new_tokens=20, eos_token_id=None)
    settings = {"stop_strings": tokenizer.decode(whole[0, 14:16]), "tokenizer": tokenizer, "eos_token_id": None}
    for generate in (fast, model.generate):
        streamer = transformers.TextIteratorStreamer(tokenizer)
        assert generate(ids, max_new_tokens=20, streamer=streamer, **settings).shape[1] <= 16
        pieces.append(list(streamer))
    assert pieces[0] == pieces[1]


def test_a_pipeline_runs_kernels(model, fast, tokenizer):
    before, text = fast.usage.kernel_calls, tokenizer.decode([5, 6, 7])
    ours, theirs = (
        transformers.pipeline("text-generation", each, tokenizer=tokenizer, device=model.device)(
            text, max_new_tokens=6, do_sample=False
        )
        for each in (fast.model, model)
    )
    assert ours == theirs and fast.usage.kernel_calls > before


def test_threads_generate_at_once(model, fast):
    prompts = [prompt(model, 1 + at % 2, 3 + at) for at in range(8)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda ids: fast(ids, max_new_tokens=20), prompts))
    assert all(torch.equal(x, model.generate(ids, max_new_tokens=20)) for x, ids in zip(found, prompts, strict=True))


def test_changed_weights_are_seen(model, fast):
    weight, ids = model.model.layers[0].mlp.down_proj.weight, prompt(model)
    before, kept = fast(ids, max_new_tokens=12), weight.data
    try:
        weight.data = kept * 2
        fast(ids, max_new_tokens=12)
        weight.data.neg_()
        ours, theirs = both(model, fast, ids)
    finally:
        weight.data = kept
    assert torch.equal(ours, theirs) and not torch.equal(ours, before)


def test_a_hook_added_later_is_never_skipped(model, fast):
    hook = model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: -output)
    with hook, pytest.raises(kernelwright.KernelwrightError, match="mlp"):
        fast(prompt(model), max_new_tokens=3)


def test_a_prompt_past_the_limit_is_refused(model, fast):
    with pytest.raises(ValueError, match="601 tokens, and the model takes 600"):
        fast(prompt(model, 1, 601), max_new_tokens=2)


def test_a_cache_that_does_not_fit_is_refused(model, fast, monkeypatch):
    monkeypatch.setattr(fast.engine, "room", 1 << 42)
    with pytest.raises(ValueError, match="GB, which does not fit"):
        fast(prompt(model), max_new_tokens=1 << 42)


def test_it_is_saved_loaded_and_pickled(model, fast, tmp_path):
    fast.save(tmp_path / "saved")
    for again in (kernelwright.load(tmp_path / "saved", model.generate), pickle.loads(pickle.dumps(fast))):
        assert torch.equal(*both(model, again, prompt(model), eos_token_id=None))
        assert again.usage.kernel_calls == 12


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("self.counters.add_(1)", "self.start.add_(1)"),
        ("True if mask is None else mask", "True"),
        ("new.mask[:, : old.sizes.capacity] = old.mask", "new.clear()"),
        ("torch.multinomial(scores.softmax(-1), 1", "torch.multinomial((2 * scores).softmax(-1), 1"),
    ],
    ids=["positions stand still", "padding is seen", "growth loses the cache", "sampling is too cold"],
)
def test_the_referee_rejects_a_result_in_which(model, fast, tmp_path, right, wrong):
    fast.save(tmp_path)
    source = (tmp_path / "model_new.py").read_text()
    assert source.count(right) == 1
    names, policy = run_source(source.replace(right, wrong)), Policy(device=str(model.device), timing=False, seed=0)
    with torch.no_grad():
        verdict = judge(names, model.generate, model.generate, (prompt(model),), {}, policy, lambda _: None)
    assert (verdict.verdict, verdict.fault) == ("rejected", "numerical")


def with_cache(model, generate, processor):
    cache, ids = transformers.DynamicCache(config=model.config), torch.arange(3, 9, device=model.device)[None]
    settings = {"max_new_tokens": 9, "eos_token_id": None, "past_key_values": cache}
    with contextlib.suppress(KeyboardInterrupt):
        generate(ids, logits_processor=[lambda ids, scores: processor(cache, ids) or scores], **settings)
    return cache.layers[0].values


def interrupt(cache, ids):
    if ids.shape[1] == 10:
        raise KeyboardInterrupt


def edit(cache, ids):
    cache.layers[0].values.data[:, :, -1] *= cache.get_seq_length()


@pytest.mark.parametrize("processor", [interrupt, edit])
def test_the_callers_cache_is_whole_between_steps(model, fast, processor):
    ours, theirs = (with_cache(model, each, processor) for each in (fast, model.generate))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_an_error_in_a_streamer_leaves_the_cache_whole(model, fast):
    cache, streamer = transformers.DynamicCache(config=model.config), transformers.TextStreamer(None, skip_prompt=True)
    with pytest.raises(AttributeError, match="decode"):
        fast(prompt(model), past_key_values=cache, streamer=streamer, max_new_tokens=3)
    assert cache.get_seq_length() == 7


def test_the_kernels_outlast_a_call_for_hidden_states(model, fast):
    assert model(ids := prompt(model), output_hidden_states=True).hidden_states
    assert torch.equal(*both(model, fast, ids))


def test_scaled_rope_raises_the_limit(model, fast, monkeypatch):
    monkeypatch.setattr(model.config, "rope_parameters", {"factor": 4.0, "original_max_position_embeddings": 600})
    assert fast.engine.limit() == 2400


@pytest.mark.parametrize(("batch", "length"), [(1, 2), (1, 65), (1, 66), (3, 30), (1, 255)])
def test_a_short_prompt_is_padded_and_replayed(model, fast, monkeypatch, batch, length):
    monkeypatch.setattr(fast.engine, "short", 1024)
    settings = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None, "max_new_tokens": 3}
    for _ in range(4):
        mask = torch.ones_like(ids := prompt(model, batch, length))
        mask[1:, :-1] = 0
        ours, theirs = both(model, fast, ids, attention_mask=mask, **settings)
        torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-3, atol=1e-3)
        assert ours.past_key_values.get_seq_length() == length + 2
    graphs = fast.engine.pool.spare[-1].prompt_graphs[1]
    assert graphs and bool(list(graphs.values())[-1]) == ids.is_cuda
