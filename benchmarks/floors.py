"""The least time that a model's products could take: their arithmetic, at the rate of a large matmul on the device."""

import math
from functools import partial

import torch
from torch.utils.flop_counter import FlopCounterMode

from kernelwright.referee.timing.roofline import roofline
from kernelwright.toolchain.device import describe

CAUSAL_AT = {"flash_attention": 4, "flash_attention_for_cpu": 4, "efficient_attention": 6, "cudnn_attention": 6}


def attention(causal_at, *args, **kwargs):
    """A causal one counts half. A mask saves nothing."""
    (queries, keys, values), is_causal = args[:3], any(args[causal_at : causal_at + 1]) or kwargs.get("is_causal")
    return math.prod(queries[:-1]) * keys[-2] * (keys[-1] + values[-1]) * (1 if is_causal else 2)


def floor_ms(call, dtype: str, device: str) -> float:
    aten = torch.ops.aten
    formulas = {getattr(aten, f"_scaled_dot_product_{name}"): partial(attention, at) for name, at in CAUSAL_AT.items()}
    formulas[aten._grouped_mm] = lambda rows, weights, *_, **__: 2 * math.prod(rows) * weights[-1]
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        call()
    return roofline(0, {dtype: counter.get_total_flops()}, describe(device), 1.0).floor_ms
