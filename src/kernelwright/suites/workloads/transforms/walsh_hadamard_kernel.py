import torch
import torch.nn as nn

batch = 16
order = 13


class Model(nn.Module):
    """A product with a kernel matrix whose element (i, j) depends on i xor j, which the transform makes diagonal."""

    def transformed(self, x):
        size, half = x.shape[-1], 1
        while half < size:
            first, second = x.reshape(-1, size // (2 * half), 2, half).unbind(2)
            x, half = torch.stack([first + second, first - second], 2).view(-1, size), 2 * half
        return x

    def forward(self, column, x):
        return self.transformed(self.transformed(column) * self.transformed(x)) / x.shape[-1]


def get_inputs():
    return [torch.randn(1, 2**order) / 2 ** (order / 2), torch.randn(batch, 2**order)]


def get_init_inputs():
    return []
