import torch
import torch.nn as nn

rows = 128
inputs = 1024
outputs = 1024


def operand(count):
    codes = (torch.randn(count, inputs) * 64).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    return codes, torch.randint(117, 122, (count, inputs // 32), dtype=torch.uint8)


class Model(nn.Module):
    """Both operands in fp8, as bytes, with a power of two for each 32 elements."""

    def widened(self, codes, exponents):
        blocks = codes.view(torch.float8_e4m3fn).float().unflatten(1, (-1, 32))
        return (blocks * torch.exp2(exponents[..., None] - 127.0)).flatten(1).bfloat16()

    def forward(self, a, a_exponents, b, b_exponents):
        return self.widened(a, a_exponents) @ self.widened(b, b_exponents).T


def get_inputs():
    return [*operand(rows), *operand(outputs)]


def get_init_inputs():
    return []
