import torch
import torch.nn as nn
import torch.nn.functional as F

batch = 2
heads = 4
length = 512
head_dim = 64


class Model(nn.Module):
    """Halves a cache: each odd entry joins the even one whose key is most like its own, as a mean by their counts."""

    def forward(self, keys, values, counts):
        directions = F.normalize(keys, dim=-1)
        partner = (directions[:, :, 1::2] @ directions[:, :, ::2].mT).argmax(-1, keepdim=True)

        def summed(x):
            return x[:, :, ::2].scatter_add(2, partner.expand(-1, -1, -1, x.shape[-1]), x[:, :, 1::2])

        total = summed(counts)
        return summed(keys * counts) / total, summed(values * counts) / total, total


def get_inputs():
    keys, values = (torch.randn(batch, heads, length, head_dim) for _ in range(2))
    return [keys, values, 1 + torch.rand(batch, heads, length, 1)]


def get_init_inputs():
    return []
