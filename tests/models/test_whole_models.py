"""`optimize`, `load` and the torch.compile backend on whole models, as a user calls them."""

import copy
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from compiling import load
from torch import nn

import kernelwright
from kernelwright.compiler.codegen.cpp.backend import CppBackend
from kernelwright.compiler.frontend.capture.parts import capture_parts, record_calls
from kernelwright.compiler.fusion import Choices
from kernelwright.compiler.pipeline import Plan
from kernelwright.compiler.templates.gemm import dead_rows
from kernelwright.tasks.pickling import FunctionModule

QUICK = {"budget": 0, "timing": False}
LLAMA = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
LLAMA |= {"intermediate_size": 48, "vocab_size": 50, "tie_word_embeddings": True, "initializer_range": 0.3}


def llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA, eos_token_id=None)).eval()


def ops_of(call):
    with torch.no_grad(), torch.profiler.profile() as profile:
        call()
    return {event.name for event in profile.events()}


@pytest.fixture(scope="module")
def optimised():
    model, ids = llama(), torch.randint(50, (2, 12))
    return model, kernelwright.optimize(model, {"input_ids": ids}, dynamic={"input_ids": {1: "length"}}, **QUICK)


def test_one_result_serves_every_length(optimised):
    model, fast = optimised
    probes = {probe["name"]: probe for probe in fast.report.probes}
    assert [
        (probes[f"{way} dynamic sizes"]["outcome"], probes[f"{way} dynamic sizes"]["detail"])
        for way in ("smaller", "larger")
    ] == [("passed", "")] * 2
    for length in (1, 5, 40):
        ids = torch.randint(50, (2, length))
        with torch.no_grad():
            ours, theirs = fast(input_ids=ids), model(input_ids=ids)
        torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(
            ours.past_key_values.layers[1].keys, theirs.past_key_values.layers[1].keys, atol=1e-4, rtol=1e-4
        )
        assert "aten::silu" not in ops_of(lambda ids=ids: fast(input_ids=ids))


def test_it_is_still_the_module(optimised):
    model, fast = optimised
    ids = torch.randint(50, (2, 12))
    assert isinstance(fast, transformers.LlamaForCausalLM) and list(fast.state_dict()) == list(model.state_dict())
    assert torch.equal(fast.generate(ids, max_new_tokens=8), model.generate(ids, max_new_tokens=8))
    twin = copy.deepcopy(fast)
    with torch.no_grad():
        twin.model.norm.weight.mul_(2)
        torch.testing.assert_close(twin(input_ids=ids).logits, 2 * model(input_ids=ids).logits, atol=1e-4, rtol=1e-4)
    assert "aten::silu" not in ops_of(lambda: twin(input_ids=ids))

    @torch.no_grad()
    def error(length):
        ids = torch.arange(2 * length).view(2, length) % 50
        return (fast(input_ids=ids).logits - model(input_ids=ids).logits).abs().max()

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(error, range(2, 26))) < 1e-4


def test_it_is_one_graph_inside_a_users_torch_compile(optimised):
    model, fast = optimised
    graphs, ids = [], torch.randint(50, (2, 12))
    outer = torch.compile(
        lambda ids: fast(input_ids=ids).logits * 2, backend=lambda g, _: graphs.append(g) or g, fullgraph=True
    )
    with torch.no_grad():
        torch.testing.assert_close(outer(ids), 2 * model(input_ids=ids).logits, atol=1e-4, rtol=1e-4)
    assert "kernelwright_" in graphs[0].code and "silu" not in graphs[0].code


def test_a_saved_result_loads_in_another_process_or_says_why_not(optimised, tmp_path):
    model, fast = optimised
    fast.save(tmp_path)
    script = f"""
import torch, transformers, kernelwright
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**{LLAMA})).eval()
fast, ids = kernelwright.load({str(tmp_path)!r}, model), torch.randint(50, (2, 9))
with torch.no_grad():
    print(bool(torch.equal(fast(input_ids=ids).logits, model(input_ids=ids).logits)))
"""
    no_compiler = {**os.environ, "CXX": "/no/such/compiler", "KERNELWRIGHT_CACHE": str(tmp_path / "empty")}
    done = subprocess.run([sys.executable, "-c", script], env=no_compiler, capture_output=True, text=True)
    assert done.stdout.strip() == "True" and "kernels could not be built" in done.stderr, done.stderr

    ids, loaded = torch.randint(50, (2, 9)), kernelwright.load(tmp_path, model)
    assert "aten::silu" not in ops_of(lambda: loaded(input_ids=ids))
    assert loaded.to(torch.float64)(input_ids=ids).logits.dtype == torch.float64 and model.dtype == torch.float32
    with pytest.warns(UserWarning, match="made for other code"):
        other = kernelwright.load(tmp_path, layer := nn.Linear(3, 3))
    assert torch.equal(other(torch.ones(3)), layer(torch.ones(3)))
    report = json.loads((tmp_path / "report.json").read_text())
    (tmp_path / "report.json").write_text(json.dumps(report | {"policy": report["policy"] | {"device": "cuda:0"}}))
    with pytest.warns(UserWarning, match="made for the device cuda"):
        kernelwright.load(tmp_path, model)
    with pytest.raises(kernelwright.KernelwrightError, match="holds no model_new"):
        kernelwright.load(tmp_path / "empty", model)


def test_generate_runs_every_step_in_kernels_and_gives_the_same_tokens():
    model, ids = llama(), torch.randint(1, 50, (1, 10))
    wrapped, settings = FunctionModule(model.generate), {"max_new_tokens": 5, "do_sample": False}
    calls = record_calls(wrapped, [((ids,), settings)])
    (regions,) = capture_parts(wrapped, {path: seen for path, seen in calls.items() if path}, ids.device)
    loaded = load(Plan(regions, Choices(), CppBackend()), model.generate)
    longer = settings | {"max_new_tokens": 30}
    assert torch.equal(loaded.fast(ids, **longer), model.generate(ids, **longer))
    assert len(loaded.runs) == 30


def test_a_cache_that_is_passed_in_is_judged_and_updated():
    model, ids = llama(), torch.randint(50, (1, 9))
    with torch.no_grad():
        cache = model(ids).past_key_values
    inputs = {"input_ids": ids[:, :1].clone(), "past_key_values": cache}
    fast = kernelwright.optimize(model, inputs, dynamic={"past_key_values": {2: "past"}}, **QUICK)
    assert fast.report.kernels and cache.get_seq_length() == 9
    ours, theirs = copy.deepcopy(cache), copy.deepcopy(cache)
    with torch.no_grad():
        for _ in range(3):
            expected = model(input_ids=ids[:, :1].clone(), past_key_values=theirs)
            actual = fast(input_ids=ids[:, :1].clone(), past_key_values=ours)
            torch.testing.assert_close(actual.logits, expected.logits, atol=1e-4, rtol=1e-4)
    assert actual.past_key_values is ours and ours.get_seq_length() == 12
    assert "aten::silu" not in ops_of(lambda: fast(input_ids=ids[:, :1].clone(), past_key_values=ours))


def test_a_change_to_the_configuration_is_seen_even_where_it_had_no_such_setting(optimised, monkeypatch):
    fast = copy.deepcopy(optimised[1])
    ids = torch.randint(50, (2, 12))
    for name, value in (("is_causal", False), ("output_hidden_states", True)):
        with monkeypatch.context() as patch:
            assert "aten::silu" not in ops_of(lambda: fast(input_ids=ids))
            patch.setattr(fast.config, name, value, raising=False)
            assert "aten::silu" in ops_of(lambda: fast(input_ids=ids))


def test_a_model_that_sets_its_configuration_and_its_hooks_in_its_first_call():
    config = transformers.LlamaConfig(**LLAMA | {"num_hidden_layers": 1}, pad_token_id=0)
    model = transformers.LlamaForSequenceClassification(config).eval()
    inputs = {"input_ids": torch.randint(1, 50, (2, 6)), "labels": torch.tensor([0, 1]), "output_hidden_states": True}
    fast = kernelwright.optimize(model, inputs, **QUICK)
    with torch.no_grad():
        results = [fast(**inputs), fast(**inputs), model(**inputs)]
    torch.testing.assert_close(*((each.loss, each.hidden_states) for each in results[1:]), atol=1e-4, rtol=1e-4)
    assert "aten::silu" not in ops_of(lambda: fast(**inputs))


def layers():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32))


def test_the_backend_takes_other_sizes_and_other_instances():
    first, second, lines = layers().eval(), layers().eval(), []
    options = {"progress": lines.append, "timing": False}
    for model, rows in ((first, 8), (first, 13), (second, 5)):
        fast, x = torch.compile(model, backend="kernelwright", options=options, dynamic=True), torch.randn(rows, 16)
        with torch.no_grad():
            torch.testing.assert_close(fast(x), model(x), atol=1e-5, rtol=1e-5)
        assert "aten::gelu" not in ops_of(lambda fast=fast, x=x: fast(x))
    assert lines.count("Capturing the module") == 1


def test_the_backend_runs_a_graph_that_makes_constants():
    def shifted(x):
        return (x + torch.arange(8)).softmax(1)

    fast, x = torch.compile(shifted, backend="kernelwright", options={"timing": False}), torch.randn(4, 8)
    with torch.no_grad():
        torch.testing.assert_close(fast(x), shifted(x))
    assert "aten::softmax" not in ops_of(lambda: fast(x))


def test_training_under_autocast_is_verified():
    model, x = layers(), torch.randn(8, 16)
    with torch.autocast("cpu", torch.bfloat16):
        fast = kernelwright.optimize(model, x, backward=True, **QUICK)
        result = fast(x)
    assert fast.report.policy["autocast"] == "bfloat16" and "Differentiable" in result.grad_fn.name()
    result.float().square().sum().backward()
    assert model[0].weight.grad.abs().sum() > 0
    with torch.autocast("cpu", torch.bfloat16):
        assert "Differentiable" not in fast(x.requires_grad_()).grad_fn.name(), "the example asked for no such gradient"


def test_a_search_with_no_budget_takes_what_an_earlier_one_found():
    model, x = nn.Sequential(nn.Linear(48, 40), nn.SiLU()).eval(), torch.randn(33, 48)
    tuned = kernelwright.optimize(model, x, budget=2, timing=False).report
    again = kernelwright.optimize(copy.deepcopy(model), x + 1, **QUICK).report
    assert again.method.endswith("remembered") and again.kernels == tuned.kernels


@pytest.mark.parametrize("dynamic", [{"y": [0]}, {"input": [5]}, ["rows"]])
def test_a_dynamic_size_that_is_not_there_is_refused(dynamic):
    with pytest.raises(kernelwright.KernelwrightError, match="ARGUMENT:DIMENSION"):
        kernelwright.optimize(layers(), torch.randn(8, 16), dynamic=dynamic, **QUICK)


class Embedder(nn.Module):
    def __init__(self, bert):
        super().__init__()
        self.bert = bert

    def forward(self, ids, mask):
        weights = mask[..., None].float()
        return (self.bert(input_ids=ids, attention_mask=mask)[0] * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


def test_sentence_embeddings_skip_padding_that_the_example_lacks():
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "num_attention_heads": 2, "intermediate_size": 64, "vocab_size": 50}
    model = Embedder(transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **sizes))).eval()
    ids, dims = torch.randint(50, (4, 20)), {1: "length"}
    inputs = {"ids": ids, "mask": torch.ones_like(ids)}
    fast = kernelwright.optimize(model, inputs, dynamic=dict.fromkeys(inputs, dims), strict=True, **QUICK)
    assert dead_rows.NOTE in fast.report.rewrites
    ids, at, lengths = torch.randint(50, (4, 70)), torch.arange(70), torch.tensor([[70], [0], [9], [33]])
    for mask in (at < lengths, at.flip(0) < lengths, torch.rand(4, 70) < 0.5):
        with torch.no_grad():
            torch.testing.assert_close(fast(ids=ids, mask=mask.long()), model(ids, mask.long()))
        assert "aten::linear" not in ops_of(lambda mask=mask: fast(ids=ids, mask=mask.long()))
