import torch
import torch.nn as nn

tokens = 256
inputs = 512
outputs = 512
block = 32


def product(a, b, turn):
    def quantised(x):
        x = (x.reshape(len(x), -1, len(turn)) @ turn).flatten(1).float()
        scale = x.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
        return (x / scale).round(), scale

    (left, rows), (right, columns) = quantised(a), quantised(b)
    return (left @ right.T * rows * columns.T).to(a.dtype)


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, turn):
        context.save_for_backward(x, weight, turn)
        return product(x, weight, turn)

    @staticmethod
    def backward(context, gradient):
        x, weight, turn = context.saved_tensors
        return product(gradient, weight.T, turn), product(gradient.T, x.T, turn), None


class Model(nn.Module):
    """A linear layer whose three products take int8 operands, each turned by Hadamard blocks along its sum."""

    def __init__(self, inputs, outputs, block):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / inputs**0.5)
        signs = torch.ones(1, 1)
        while len(signs) < block:
            signs = torch.cat([torch.cat([signs, signs], 1), torch.cat([signs, -signs], 1)])
        self.register_buffer("turn", signs / block**0.5)

    def forward(self, x):
        return Linear.apply(x, self.weight, self.turn)


def get_inputs():
    return [torch.randn(tokens, inputs)]


def get_init_inputs():
    return [inputs, outputs, block]
