"""Text generation through the public call, beside transformers' own and the memory floor.

    python benchmarks/generation.py llama-1b qwen3-1.7b:int4 --cases 1x512 16x512
    python benchmarks/generation.py HuggingFaceTB/SmolLM2-135M-Instruct --device cpu

A name from MODELS is built from its configuration, with random weights. A case is the batch and the prompt's length.
The floor is the bytes that a step must read, at the measured copy bandwidth. Each row is a line of JSON.
"""

import argparse
import functools
import json
import statistics

import torch
import transformers

import kernelwright
from kernelwright.generation.capturing import harmless
from kernelwright.referee.generation.timing import compiled, seconds
from kernelwright.toolchain import device as devices


def shape(family, vocab, width, hidden, layers, heads, kv_heads, **more):
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    sizes = dict(zip(names, (vocab, width, hidden, layers, heads), strict=True))
    return {"model_type": family, **sizes, "num_key_value_heads": kv_heads, "max_position_embeddings": 32768, **more}


MODELS = {
    "llama-1b": shape("llama", 128256, 2048, 8192, 16, 32, 8, tie_word_embeddings=True),
    "qwen3-1.7b": shape("qwen3", 151936, 2048, 6144, 28, 16, 8, head_dim=128, tie_word_embeddings=True),
    "olmo2-1b": shape("olmo2", 100352, 2048, 8192, 16, 16, 16),
    "gemma2-2b": shape("gemma2", 256000, 2304, 9216, 26, 8, 4, attn_implementation="eager"),
    "llama-8b": shape("llama", 128256, 4096, 14336, 32, 32, 8),
    "olmoe-7b": shape("olmoe", 50304, 2048, 1024, 16, 16, 16, num_experts=64, num_experts_per_tok=8),
}
SCHEMES = ("fp8", "int8", "int4")


def quantised(model, scheme):
    """Weights only, by torchao; int4 in groups of 128 or 32, by compressed-tensors. The output layer stays as it is."""
    if scheme == "int4":
        from compressed_tensors.compressors import ModelCompressor
        from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

        config = QuantizationConfig(config_groups={"W4A16": ["Linear"]}, ignore=["lm_head"])
        group = 32 if model.config.hidden_size % 128 else 128
        next(iter(config.config_groups.values())).weights.group_size = group
        apply_quantization_config(model, config)
        for layer in (each for each in model.modules() if hasattr(each, "weight_scale")):
            layer.weight_scale.data = layer.weight.data.unflatten(1, (-1, group)).abs().amax(2) / 7.5
        ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized").compress_model(model)
        return model
    from torchao import quantization

    config = quantization.Float8WeightOnlyConfig() if scheme == "fp8" else quantization.Int8WeightOnlyConfig()
    quantization.quantize_(model.base_model, config)
    return model


def built(name, device, **changes):
    name, _, scheme = name.partition(":")
    if name in MODELS:
        with torch.device(device):
            config = transformers.AutoConfig.for_model(**MODELS[name] | changes, pad_token_id=0)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    model.generation_config.eos_token_id = None  # so that every call makes all of its tokens
    return quantised(model.eval(), scheme) if scheme else model.eval()


def step_bytes(model, batch, length):
    """The weights, of experts only one token's, and the cache at this length."""

    def size(tensor):
        inner = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
        return sum(getattr(tensor, each).nbytes for each in inner) or tensor.nbytes

    config, table = model.config, model.get_input_embeddings().weight
    share = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_experts", 1)
    read = (each for each in model.parameters() if each is not table or table is model.lm_head.weight)
    features = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    cache = 4 * batch * length * config.num_hidden_layers * config.num_key_value_heads * features
    return cache + sum(size(each) * (share if each.dim() == 3 else 1) for each in read)


def measured(generate, ids, count, rounds):
    """Milliseconds for all the tokens, and for the first."""
    calls = [functools.partial(generate, ids, max_new_tokens=each, do_sample=False) for each in (count, 1)]
    return [1e3 * statistics.median(seconds(call, ids.device) for _ in range(rounds)) for call in calls]


def warmed(model, fast, ids, options):
    """Each side's `generate`, after a first call."""
    sides, original = {"ours": fast}, options.baselines and harmless(model.generate)
    sides |= {each: original if each == "eager" else compiled(original) for each in options.baselines}
    torch.compiler.reset()  # so that each case is compiled for its own sizes
    for generate in sides.values():
        generate(ids, max_new_tokens=options.tokens, do_sample=False)
    return sides


def row_of(name, model, sides, ids, options):
    target = devices.describe(options.device)
    floor_ms = step_bytes(model, len(ids), ids.shape[1] + options.tokens // 2) / target.bandwidth_gb_s / 1e6
    row = {"model": name, "hardware": target.name, "batch": len(ids), "prompt": ids.shape[1], "tokens": options.tokens}
    row["floor_ms"] = round(floor_ms, 4)
    for side, generate in sides.items():
        times = measured(generate, ids, options.tokens, 3 if side == "ours" else 1)
        row |= {f"{side}_{what}_ms": round(ms, 2) for what, ms in zip(("all", "first"), times, strict=True)}
    return row


def rows(name, options):
    torch.manual_seed(0)
    model = built(name, options.device)
    cases = [torch.randint(3, 30000, tuple(map(int, x.split("x"))), device=options.device) for x in options.cases]
    example = (cases[0],), {"max_new_tokens": 8}
    fast = kernelwright.optimize(model.generate, *example, budget=options.budget, timing=False, strict=True)
    for ids in cases:
        sides = warmed(model, fast, ids, options)
        with devices.exclusive(options.device):
            yield row_of(name, model, sides, ids, options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "models", nargs="+", help=f"{', '.join(MODELS)} or a hub's name; then perhaps :{', :'.join(SCHEMES)}"
    )
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--cases", nargs="+", default=["1x512"])
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--budget", type=float, default=30)
    parser.add_argument("--baselines", nargs="*", default=["eager", "compile"])
    arguments = parser.parse_args()
    for model_name in arguments.models:
        for row in rows(model_name, arguments):
            print(json.dumps(row), flush=True)
