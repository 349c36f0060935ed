"""Quantised linear layers, as unpacking arithmetic in front of a GEMM. Each reads the library's own tensors."""

import types
from typing import Any

import torch
from torch.nn import functional


def _fields(words: Any, bits: int) -> Any:
    """Along a new last dimension, from the lowest bits up."""
    shifts = torch.arange(0, 8 * words.element_size(), bits, dtype=torch.int32, device=words.device)
    return (words[..., None].int() >> shifts) & ((1 << bits) - 1)


def _by_blocks(codes: Any, scale: Any, zero: Any = None) -> Any:
    """`(codes - zero) * scale`, with one scale for each block of the matrix."""
    (rows, columns), (down, along) = codes.shape, scale.shape
    blocks = codes.reshape(down, rows // down, along, columns // along)
    blocks = blocks if zero is None else blocks - zero.to(codes.dtype)[:, None, :, None]
    return (blocks * scale[:, None, :, None]).reshape(rows, columns)


def _linear(self: Any, x: Any) -> Any:
    return functional.linear(x, self._unpacked(self).to(x.dtype), self._bias)


def _bytes(self: Any) -> Any:
    codes = self.codes.view(torch.float8_e4m3fn) if self.codes.dtype == torch.uint8 else self.codes
    return _by_blocks(codes.to(self.scale.dtype), self.scale, self.zero)


def _packed_rows(self: Any) -> Any:
    """compressed-tensors: codes with an offset, packed along the inputs, and zeros packed along the outputs."""
    half = 1 << self.bits - 1
    codes = (_fields(self.codes, self.bits).flatten(1) - half).to(self.scale.dtype)
    zero = None if self.zero is None else _fields(self.zero, self.bits).transpose(1, 2).flatten(0, 1) - half
    return _by_blocks(codes, self.scale, zero)


def _tile_packed(self: Any) -> Any:
    """PyTorch's tinygemm: in the order of tensor core fragments, with a scale and an offset for each group."""
    down, along, _, words = self.codes.shape
    codes = (_fields(self.codes, 4) - 8).to(self.scale.dtype).view(down, along, 8, 4, words, 2, 4)
    codes = codes.permute(0, 2, 1, 4, 6, 3, 5).reshape(8 * down, len(self.scale), -1)
    scale, offset = (self.scale[..., at].T[..., None] for at in range(2))
    return (codes * scale + offset).flatten(1)[: self.out_features, : self.in_features]


def _from_table(self: Any) -> Any:
    """bitsandbytes: two indices in each byte, the high one first, and scales that may be quantised in turn."""
    scale = self.scale
    if self.outer_scale is not None:
        scale = self.outer_table[scale.int()]
        scale = scale * self.outer_scale.repeat_interleave(self.outer_block)[: len(scale)] + self.offset
    values = self.table[_fields(self.codes.flatten(), 4).flip(-1)]
    return (values.view(len(scale), -1) * scale[:, None]).view(self.out_features, self.in_features)


def _gptq(self: Any) -> Any:
    """Packed along the inputs. Its first format stores each zero less one."""
    codes = _fields(self.codes, self.bits).permute(1, 0, 2).flatten(1).to(self.scale.dtype)
    zero = (_fields(self.zero, self.bits).flatten(1) + self.zero_offset) & ((1 << self.bits) - 1)
    if self.groups is None:
        return _by_blocks(codes, self.scale.T, zero.T)
    return (codes - zero.to(codes.dtype)[self.groups].T) * self.scale[self.groups].T


def _awq(self: Any) -> Any:
    """Packed along the outputs, the even ones first."""
    codes, zero = (_fields(x, 4).unflatten(-1, (2, 4)).transpose(-1, -2).flatten(1).T for x in (self.codes, self.zero))
    return _by_blocks(codes.to(self.scale.dtype), self.scale.T, zero)


def _matrix(scale: Any) -> Any:
    return scale if scale is None or scale.dim() == 2 else scale.view(-1, 1)


def _torchao(weight: Any) -> dict[str, Any]:
    activations = ("act_quant_kwargs", "act_pre_scale", "activation_quantization")
    if weight.dim() != 2 or any(getattr(weight, each, None) is not None for each in activations):
        return {}
    if (kind := type(weight).__name__) == "Int4TilePackedTo4dTensor":
        return {"_unpacked": _tile_packed, "codes": weight.qdata, "scale": weight.scale_and_zero}
    if kind in ("Int8Tensor", "IntxUnpackedToInt8Tensor", "Float8Tensor"):
        zero = getattr(weight, "zero_point", None)
        return _in_bytes(weight.qdata, weight.scale, zero if zero is not None and zero.any() else None)
    return {}


def _in_bytes(codes: Any, scale: Any, zero: Any) -> dict[str, Any]:
    if codes.dtype not in (torch.int8, torch.float8_e4m3fn) or any(
        x % y for x, y in zip(codes.shape, _matrix(scale).shape, strict=True)
    ):
        return {}
    codes = codes if codes.dtype == torch.int8 else codes.view(torch.uint8)
    return {"_unpacked": _bytes, "codes": codes, "scale": _matrix(scale), "zero": _matrix(zero)}


def _compressed_tensors(module: Any) -> dict[str, Any]:
    scheme, zero = module.quantization_scheme, getattr(module, "weight_zero_point", None)
    is_plain = scheme.weights and not (scheme.input_activations or scheme.output_activations)
    if not is_plain or module.quantization_status != "compressed" or hasattr(module, "weight_g_idx"):
        return {}
    bits, zero = scheme.weights.num_bits, None if scheme.weights.symmetric else zero
    if not hasattr(module, "weight_packed"):
        return _in_bytes(module.weight, module.weight_scale, zero)
    if module.weight_packed.dtype != torch.int32 or 32 % bits or module.in_features * bits % 32:
        return {}
    tensors = {"codes": module.weight_packed, "scale": _matrix(module.weight_scale), "zero": zero}
    return {"_unpacked": _packed_rows, "bits": bits, **tensors}


def _bitsandbytes(weight: Any) -> dict[str, Any]:
    state = weight.quant_state
    if state is None or weight.dtype != torch.uint8 or getattr(state, "packing_format_for_cpu", False):
        return {}
    found = {"_unpacked": _from_table, "codes": weight, "scale": state.absmax, "table": state.code, "outer_scale": None}
    if outer := state.state2:
        found.update(outer_scale=outer.absmax, outer_table=outer.code, outer_block=outer.blocksize, offset=state.offset)
    return found


def _packed_layouts(module: Any) -> Any:
    """Several kernels keep other orders under the same names, so these are only candidates."""
    tensors = {"codes": module.qweight, "scale": module.scales, "zero": module.qzeros}
    if module.qweight.dtype != torch.int32 or any(each.dim() != 2 for each in tensors.values()):
        return
    if module.qweight.shape[1] != module.scales.shape[1]:
        yield len(module.qweight), {"_unpacked": _awq, **tensors}
    elif (bits := 32 * module.qzeros.shape[1] // module.scales.shape[1]) in (2, 4, 8):
        inputs, groups = len(module.qweight) * 32 // bits, getattr(module, "g_idx", None)
        in_order = torch.arange(inputs, device=module.scales.device) // (inputs // len(module.scales))
        groups = None if groups is None or torch.equal(groups.long(), in_order) else groups
        for offset in (0, 1):
            yield inputs, {"_unpacked": _gptq, "bits": bits, "zero_offset": offset, "groups": groups, **tensors}


def _gptq_or_awq(module: Any) -> dict[str, Any]:
    """The layout that gives what the layer itself does."""
    for inputs, found in _packed_layouts(module):
        x = torch.arange(inputs, device=module.scales.device).cos().to(module.scales.dtype)[None]
        ours = _linear(types.SimpleNamespace(**found, _bias=module.bias), x).float()
        if (ours - module.forward(x).float()).norm() < 0.02 * ours.norm():
            return found
    return {}


def _unpacking(module: Any) -> dict[str, Any]:
    """The `forward` and the attributes that stand in for a quantised layer's; nothing for any other module."""
    weight = module._parameters.get("weight")
    library = type(weight).__module__.partition(".")[0]
    if hasattr(module, "qweight") and hasattr(module, "qzeros") and hasattr(module, "scales"):
        found = _gptq_or_awq(module)
    elif library == "bitsandbytes" and type(module).__name__ == "Linear4bit":
        found = _bitsandbytes(weight)
    elif type(module).forward is not torch.nn.Linear.forward:
        return {}
    else:
        found = (
            _torchao(weight)
            if library == "torchao"
            else _compressed_tensors(module)
            if hasattr(module, "quantization_scheme")
            else {}
        )
    tensors = {name: each.data.as_subclass(torch.Tensor) for name, each in found.items() if torch.is_tensor(each)}
    bias = getattr(module, "bias", None)
    return found and found | tensors | {"forward": _linear, "_bias": bias, "_parameters": {}, "_buffers": {}}
