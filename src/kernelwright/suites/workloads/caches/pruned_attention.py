import torch
import torch.nn as nn

batch = 2
heads = 4
length = 512
head_dim = 64
recent = 32
kept = 128


class Model(nn.Module):
    """The latest queries attend to all keys. The cache then keeps the tokens whose scores have added up to most."""

    def __init__(self, kept):
        super().__init__()
        self.kept = kept

    def forward(self, queries, keys, values, totals):
        weights = (queries @ keys.mT / queries.shape[-1] ** 0.5).softmax(-1)
        totals = totals + weights.sum(-2)
        places = totals.topk(self.kept).indices.sort().values
        rows = places[..., None].expand(-1, -1, -1, keys.shape[-1])
        return weights @ values, keys.gather(2, rows), values.gather(2, rows), totals.gather(2, places)


def get_inputs():
    keys, values = (torch.randn(batch, heads, length, head_dim) for _ in range(2))
    return [torch.randn(batch, heads, recent, head_dim), keys, values, torch.rand(batch, heads, length)]


def get_init_inputs():
    return [kept]
