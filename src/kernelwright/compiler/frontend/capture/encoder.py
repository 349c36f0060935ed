"""nn.TransformerEncoder in inference leaves padding out and gives zeros there, by a path that tracing never takes."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

from kernelwright.compiler.frontend.capture.eager import AsInEager
from kernelwright.compiler.frontend.capture.watch import Trace


@contextlib.contextmanager
def encoders_as_in_eager(eager: AsInEager, trace: Trace) -> Iterator[None]:
    plain, grad_mode = nn.TransformerEncoder.forward, torch.is_grad_enabled()

    def drops_padding(encoder: Any, src: torch.Tensor) -> bool:
        first = encoder.layers[0]
        if not getattr(encoder, "use_nested_tensor", False) or first.training or src.dim() != 3:
            return False
        is_enabled = torch.backends.mha.get_fastpath_enabled()
        eager.facts.append(f"{'not ' * (not is_enabled)}torch.backends.mha.get_fastpath_enabled()")
        if torch.is_grad_enabled() and any(each.requires_grad for each in (src, *first.parameters())):
            trace.grad_mode = grad_mode
            return False
        return is_enabled and not torch.is_autocast_enabled()

    def forward(self: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None) -> Any:
        if mask is not None or src_key_padding_mask is None or not drops_padding(self, src):
            return plain(self, src, mask, src_key_padding_mask, is_causal)
        padding = src_key_padding_mask
        is_padding = padding if padding.dtype == torch.bool else padding != 0
        hidden = dropped = torch.arange(src.shape[1], device=src.device) >= (~is_padding).sum(1, keepdim=True)
        if getattr(self, "mask_check", True):  # then nothing is dropped unless all padding is at the end
            dropped = dropped & (dropped == is_padding).all()
            hidden = padding if padding.dtype == torch.bool else padding.masked_fill(dropped, -torch.inf)
        output = src.masked_fill(dropped[..., None], 0)
        for layer in self.layers:
            output = layer(output, src_mask=None, is_causal=bool(is_causal), src_key_padding_mask=hidden)
        output = output.masked_fill(dropped[..., None], 0)
        return output if self.norm is None else self.norm(output)

    with mock.patch.object(nn.TransformerEncoder, "forward", forward):
        yield
