import torch
import torch.nn as nn
import torch.nn.functional as F

batch = 1
inputs = 2048
outputs = 2048
entries = 256
run = 8


class Model(nn.Module):
    """Weights of -1, 0 and 1, in runs that are entries of one dictionary, with a scale for each output."""

    def __init__(self, inputs, outputs, entries, run):
        super().__init__()
        self.register_buffer("dictionary", torch.randint(-1, 2, (entries, run), dtype=torch.int8))
        self.register_buffer("codes", torch.randint(0, entries, (outputs, inputs // run), dtype=torch.int16))
        self.register_buffer("scale", (0.5 + torch.rand(outputs)) / 32)

    def forward(self, x):
        return F.linear(x, self.dictionary[self.codes.int()].flatten(1).to(x.dtype)) * self.scale


def get_inputs():
    return [torch.randn(batch, inputs)]


def get_init_inputs():
    return [inputs, outputs, entries, run]
