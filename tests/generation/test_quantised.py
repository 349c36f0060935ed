"""Quantised weights are read as they are stored, and give that checkpoint's own arithmetic."""

import copy

import pytest
import torch
from decoders import decoder, optimised, prompt
from torch import nn


def layers_of(model):
    found = [(parent, name, x) for parent in model.model.modules() for name, x in parent.named_children()]
    return [each for each in found if type(each[2]) is nn.Linear]


def by_torchao(name, **settings):
    def quantise(model):
        from torchao import quantization

        if name == "IntxWeightOnly":
            settings.update(weight_dtype=torch.int4, granularity=quantization.PerGroup(32))
        quantization.quantize_(model.model, getattr(quantization, f"{name}Config")(**settings))

    return quantise


def by_compressed_tensors(model):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    apply_quantization_config(model, QuantizationConfig(config_groups={"W4A16": ["Linear"]}, ignore=["lm_head"]))
    for layer in (each for each in model.modules() if hasattr(each, "weight_scale")):
        layer.weight_scale.data = layer.weight.data.unflatten(1, (-1, 128)).abs().amax(2) / 7.5
    ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized").compress_model(model)


def by_bitsandbytes(model):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    for parent, name, old in layers_of(model):
        new = bitsandbytes.nn.Linear4bit(old.in_features, old.out_features, False, model.dtype, quant_type="nf4")
        new.load_state_dict(old.state_dict())
        setattr(parent, name, new.to(model.device).eval())


class Packed(nn.Module):
    """The tensors of a GPTQ or an AWQ checkpoint. Their libraries need a GPU to run."""

    def __init__(self, linear, is_awq, shuffles):
        super().__init__()
        inputs, outputs, device = linear.in_features, linear.out_features, linear.weight.device
        self.order, self.is_awq, self.bias = (0, 2, 4, 6, 1, 3, 5, 7) if is_awq else range(8), is_awq, None
        self.codes, self.zeros = (torch.randint(1, 16, (x, outputs), device=device) for x in (inputs, inputs // 32))
        self.qweight = nn.Buffer(self.packed(self.codes) if is_awq else self.packed(self.codes.T).T.contiguous())
        self.qzeros = nn.Buffer(self.packed(self.zeros - int(not is_awq)))
        self.scales = nn.Buffer((0.003 + 0.003 * torch.rand(self.zeros.shape)).to(linear.weight))
        self.g_idx = nn.Buffer((torch.randperm if shuffles else torch.arange)(inputs, device=device).int() // 32)

    def packed(self, codes):
        return sum(codes[:, source::8] << 4 * at for at, source in enumerate(self.order)).int()

    def forward(self, x):
        return x @ ((self.codes - self.zeros[self.g_idx]) * self.scales[self.g_idx]).to(x.dtype)


def in_layout(is_awq=False, shuffles=False):
    def quantise(model):
        for parent, name, old in layers_of(model):
            setattr(parent, name, Packed(old, is_awq, shuffles).eval())

    return quantise


SCHEMES = {
    "torchao int8": by_torchao("Int8WeightOnly", version=2),
    "torchao int4": by_torchao("IntxWeightOnly"),
    "torchao fp8": by_torchao("Float8WeightOnly"),
    "torchao tinygemm": by_torchao("Int4WeightOnly", group_size=32, int4_packing_format="tile_packed_to_4d"),
    "compressed-tensors": by_compressed_tensors,
    "bitsandbytes": by_bitsandbytes,
    "gptq": in_layout(),
    "gptq in activation order": in_layout(shuffles=True),
    "awq": in_layout(is_awq=True),
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_step_never_holds_unpacked_weights(scheme, device):
    if "tinygemm" in scheme and device == "cpu":
        pytest.skip("this layout is made on a GPU")
    model = decoder("llama", torch.bfloat16, device, hidden_size=128, intermediate_size=256, num_hidden_layers=1)
    SCHEMES[scheme](model)
    original, ids = copy.deepcopy(model), prompt(model)
    fast = optimised(model)
    output = fast(ids, max_new_tokens=6, eos_token_id=None, return_dict_in_generate=True, output_logits=True)
    with torch.no_grad():
        wanted = original(output.sequences[:, :-1]).logits[:, -6:].float()
    assert (torch.stack(output.logits, 1) - wanted).norm() < 0.03 * wanted.norm()
    fast.engine.replays = False
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as profile:
        fast(ids[:, :1], max_new_tokens=2)
    largest = max(max(each.cpu_memory_usage, each.device_memory_usage) for each in profile.events())
    assert largest < 2 * 128 * 256, "as large as a matrix of the feed-forward layer"
