import torch
import torch.nn as nn

rows = 128
inputs = 1024
outputs = 1024


def operand(count):
    codes = torch.randint(-127, 128, (count, inputs), dtype=torch.int8)
    return codes, torch.randint(123, 128, (count, inputs // 32), dtype=torch.uint8)


class Model(nn.Module):
    """Both operands in int8, with six bits after the point and a power of two for each 32 elements."""

    def widened(self, codes, exponents):
        return (codes.unflatten(1, (-1, 32)) * torch.exp2(exponents[..., None] - 133.0)).flatten(1).bfloat16()

    def forward(self, a, a_exponents, b, b_exponents):
        return self.widened(a, a_exponents) @ self.widened(b, b_exponents).T


def get_inputs():
    return [*operand(rows), *operand(outputs)]


def get_init_inputs():
    return []
