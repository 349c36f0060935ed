import torch
import torch.nn as nn
import torch.nn.functional as F

tokens = 32
inputs = 1024
outputs = 1024
group = 128
wide_groups = 1


class Model(nn.Module):
    """4-bit weights. A group of activations takes 4 bits too, or 8 in the last few, which hold the outliers."""

    def __init__(self, inputs, outputs, group, wide_groups):
        super().__init__()
        self.register_buffer("pairs", torch.randint(0, 256, (outputs, inputs // 2), dtype=torch.uint8))
        self.register_buffer("scale", (0.5 + torch.rand(outputs, inputs // group, 1)) / 128)
        self.wide_groups = wide_groups

    def forward(self, x):
        groups = self.scale.shape[1]
        most = torch.where(torch.arange(groups, device=x.device) < groups - self.wide_groups, 7, 127)[:, None]
        blocks = x.view(len(x), groups, -1).float()
        step = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-12) / most
        codes = torch.stack([self.pairs & 15, self.pairs >> 4], -1).view(len(self.pairs), groups, -1).int() - 8
        return F.linear(((blocks / step).round() * step).flatten(1).to(x.dtype), (codes * self.scale).flatten(1))


def get_inputs():
    return [torch.randn(tokens, inputs)]


def get_init_inputs():
    return [inputs, outputs, group, wide_groups]
