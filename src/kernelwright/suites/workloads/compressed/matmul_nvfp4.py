import torch
import torch.nn as nn

rows = 128
inputs = 1024
outputs = 1024


def operand(count):
    scales = (0.5 + torch.rand(count, inputs // 16)).to(torch.float8_e4m3fn).view(torch.uint8)
    return torch.randint(0, 256, (count, inputs // 2), dtype=torch.uint8), scales


class Model(nn.Module):
    """Both operands in 4-bit floats, two in a byte, with an fp8 scale for each 16 and one number for the product."""

    def widened(self, pairs, scales):
        codes = torch.stack([pairs & 15, pairs >> 4], -1).view(len(pairs), -1, 16).int()
        exponent, mantissa = (codes >> 1) & 3, codes & 1
        size = torch.where(exponent == 0, mantissa / 2, ((2 + mantissa) << exponent) / 4)
        scale = scales.view(torch.float8_e4m3fn).float()[..., None]
        return (torch.where(codes > 7, -size, size) * scale).flatten(1).bfloat16()

    def forward(self, a, a_scales, b, b_scales, scale):
        return (self.widened(a, a_scales) @ self.widened(b, b_scales).T) * scale


def get_inputs():
    return [*operand(rows), *operand(outputs), torch.rand(()) / 64 + 0.01]


def get_init_inputs():
    return []
