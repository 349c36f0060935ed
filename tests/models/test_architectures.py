"""Unedited transformers and timm models, at tiny sizes: each is captured whole, and its kernels give eager's answer."""

import contextlib
import importlib.util
import sys
from unittest import mock

import pytest
import torch
import transformers
from compiling import assert_same, load, plan_for

from kernelwright.referee.calls.execution import flatten

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
TEXT = {**SMALL, "vocab_size": 50, "pad_token_id": 0}
DECODER = {**TEXT, "num_key_value_heads": 1, "head_dim": 16}
IMAGE = {**SMALL, "image_size": 32, "patch_size": 8}
TRANSFORMERS = {
    **dict.fromkeys(["bert", "roberta", "deberta-v2", "mpnet", "gpt2", "gpt_neox", "bloom", "falcon", "phi"], TEXT),
    **dict.fromkeys(["llama", "mistral", "qwen3", "gemma2"], DECODER),
    **dict.fromkeys(["vit", "dinov2", "clip_vision_model"], IMAGE),
    "albert": {**TEXT, "embedding_size": 16},
    "distilbert": {"dim": 32, "n_layers": 1, "n_heads": 2, "hidden_dim": 48, "vocab_size": 50},
    "opt": {**TEXT, "ffn_dim": 48, "word_embed_proj_dim": 32},
    "t5": {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2, "vocab_size": 50},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
    "convnext": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "swin": {"image_size": 32, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4},
}
TIMM = {
    **{name: {} for name in ("test_resnet", "test_efficientnet", "test_nfnet", "test_byobnet", "test_mambaout")},
    "test_convnext": {"depths": (1, 1, 1, 1)},
    "test_vit": {"img_size": 32, "depth": 1},
    "mixer_s16_224": {"img_size": 32},
}


@contextlib.contextmanager
def torchvision_or_a_stand_in():
    """timm imports it, but none of these models calls it."""
    names = ["", ".transforms", ".transforms.functional", ".datasets", ".ops", ".ops.misc"]
    names += [".models", ".models.feature_extraction"]
    absent = [] if importlib.util.find_spec("torchvision") else [f"torchvision{name}" for name in names]
    classes = {name: type(name, (torch.nn.Module,), {}) for name in ("FrozenBatchNorm2d", "Compose", "ColorJitter")}
    sys.modules.update({name: mock.MagicMock(**classes) for name in absent})
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]


def assert_optimised(model, args, kwargs):
    for name, weight in model.eval().named_parameters():  # many start as zeros or ones, which would hide mistakes
        weight.data.add_(torch.randn_like(weight), alpha=0.05 if weight.dim() == 1 or "gamma" in name else 0.01)
    plan = plan_for(model, args, "cpp", kwargs)
    loaded = load(plan, model)
    with torch.no_grad():
        ours, theirs = loaded.fast(*args, **kwargs), model(*args, **kwargs)
    assert loaded.runs == [1] and plan.kernels and type(ours) is type(theirs)
    assert_same(flatten(ours), flatten(theirs), slack=32)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers(name):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **TRANSFORMERS[name])
    inputs = {"pixel_values": torch.randn(2, 3, 32, 32)}
    if "vocab_size" in TRANSFORMERS[name]:
        inputs = {"input_ids": torch.randint(1, 50, (2, 16)), "attention_mask": torch.ones(2, 16, dtype=torch.long)}
        inputs["attention_mask"][0, 11:] = 0
        inputs |= {"decoder_input_ids": inputs["input_ids"][:, :5].clone()} if config.is_encoder_decoder else {}
    assert_optimised(transformers.AutoModel.from_config(config), (), inputs)


@pytest.mark.parametrize("name", TIMM)
def test_timm(name):
    with torchvision_or_a_stand_in():
        import timm
    torch.manual_seed(0)
    assert_optimised(timm.create_model(name, num_classes=10, **TIMM[name]), (torch.randn(2, 3, 32, 32),), {})


def test_prompt_tuning_whose_embedding_has_two_names():
    peft = pytest.importorskip("peft")
    base = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("llama", **DECODER))
    model = peft.get_peft_model(base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert_optimised(model, (), {"input_ids": torch.randint(1, 50, (2, 5))})
