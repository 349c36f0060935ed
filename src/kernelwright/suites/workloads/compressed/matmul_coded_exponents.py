import torch
import torch.nn as nn
import torch.nn.functional as F

batch = 1
inputs = 1024
outputs = 1024


class Model(nn.Module):
    """bfloat16 weights without loss: a byte for the sign and the mantissa, and a unary code for the exponent.

    A code is up to four ones, ended by a zero if there are fewer. Each run of eight has the place of its first bit.
    """

    def __init__(self, inputs, outputs):
        super().__init__()
        drop = (-torch.rand(outputs * inputs).clamp(min=1e-9).log2()).long().clamp(max=4)
        lengths = (drop + 1).clamp(max=4)
        starts = lengths.cumsum(0) - lengths
        codes, stream = (2**drop - 1) << starts % 32, torch.zeros(outputs * inputs // 14 + 2, dtype=torch.int64)
        stream.index_add_(0, starts // 32, codes % 2**32).index_add_(0, starts // 32 + 1, codes >> 32)
        self.register_buffer("stream", stream.int())
        self.register_buffer("starts", starts[::8].reshape(outputs, -1).int())
        self.register_buffer("rest", torch.randint(0, 256, (outputs, inputs), dtype=torch.uint8))

    def forward(self, x):
        low, high = (self.stream[self.starts // 32 + step].long() for step in (0, 1))
        window, drops = ((low & 0xFFFFFFFF) | (high << 32)) >> (self.starts % 32), []
        for _ in range(8):
            drops.append(sum(((window & ones) == ones).int() for ones in (1, 3, 7, 15)))
            window = window >> (drops[-1] + 1).clamp(max=4)
        rest = self.rest.int()
        size = (128 + (rest & 127)) * torch.exp2(-12.0 - torch.stack(drops, -1).flatten(1))
        return F.linear(x, torch.where(rest > 127, -size, size).to(x.dtype))


def get_inputs():
    return [torch.randn(batch, inputs)]


def get_init_inputs():
    return [inputs, outputs]
