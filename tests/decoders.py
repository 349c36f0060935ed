"""Tiny models of many families, with weights large enough for a mistake to show."""

import warnings

import torch
import transformers

import kernelwright

USUAL = {
    "vocab_size": 211,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 600,
}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_experts_per_tok": 2}
FAMILIES = {
    "llama": USUAL,
    "qwen2": USUAL,
    "qwen3": USUAL | {"head_dim": 32},
    "mistral": USUAL | {"sliding_window": 9},
    "gemma2": USUAL
    | {"head_dim": 16, "sliding_window": 9, "attn_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "gemma3_text": USUAL
    | {"head_dim": 16, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": USUAL,
    "phi": USUAL,
    "cohere": USUAL,
    "olmo2": USUAL,
    "gpt2": {"vocab_size": 211, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 300},
    "gpt_neox": USUAL,
    "opt": USUAL | {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "mixtral": USUAL | EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": USUAL | EXPERTS | {"num_experts": 8, "moe_intermediate_size": 32, "head_dim": 16},
    "gpt_oss": USUAL
    | EXPERTS
    | {"num_local_experts": 4, "head_dim": 16, "sliding_window": 9, "max_position_embeddings": 131072},
    "t5": {
        "vocab_size": 211,
        "d_model": 64,
        "d_kv": 16,
        "d_ff": 96,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": 0,
    },
    "whisper": {
        "vocab_size": 211,
        "d_model": 64,
        "num_mel_bins": 8,
        "max_source_positions": 20,
        "max_target_positions": 300,
        "decoder_start_token_id": 1,
        "begin_suppress_tokens": None,
        **{
            f"{side}_{name}": size
            for side in ("encoder", "decoder")
            for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 96))
        },
    },
}
KINDS = {"t5": transformers.AutoModelForSeq2SeqLM, "whisper": transformers.AutoModelForSpeechSeq2Seq}


def decoder(family, dtype=torch.float32, device="cpu", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TOKENS | FAMILIES[family] | changes)
    model = KINDS.get(family, transformers.AutoModelForCausalLM).from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.dim() == 1:
                weight.add_(torch.randn_like(weight), alpha=1 if "sinks" in name else 0.1)
            elif family != "t5":
                weight.normal_(0, 0.1)
    return model.to(device, dtype).eval()


def prompt(model, batch=1, length=7):
    if model.main_input_name == "input_features":
        return torch.randn(batch, 8, 40).to(model.device, model.dtype)
    return torch.randint(3, 200, (batch, length)).to(model.device)


def optimised(model):
    """Its `generate`, which raises where a step would run the original code."""
    example = (prompt(model),), {"max_new_tokens": 3}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "This model keeps")
        return kernelwright.optimize(model.generate, *example, budget=0, timing=False, seed=0, strict=True)
