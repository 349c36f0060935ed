import torch
import torch.nn as nn

batch = 2
heads = 4
length = 1024
head_dim = 64
kept = 24


def pruned():
    bits = torch.rand(batch, heads, length, head_dim).argsort(-1) < kept
    bitmap = (bits.unflatten(-1, (-1, 8)) * 2 ** torch.arange(8)).sum(-1).to(torch.uint8)
    return bitmap, torch.randn(batch, heads, length, kept)


class Model(nn.Module):
    """One query for each head, on a cache whose rows hold only their largest elements, and a bitmap of their places."""

    def expanded(self, bitmap, packed):
        bits = ((bitmap[..., None] >> torch.arange(8, dtype=torch.uint8, device=bitmap.device)) & 1).flatten(-2)
        places = (bits.cumsum(-1) - 1).clamp(0, packed.shape[-1] - 1)
        return torch.where(bits == 1, packed.gather(-1, places), 0)

    def forward(self, query, key_bitmap, keys, value_bitmap, values):
        scores = query @ self.expanded(key_bitmap, keys).mT / query.shape[-1] ** 0.5
        return scores.softmax(-1) @ self.expanded(value_bitmap, values)


def get_inputs():
    return [torch.randn(batch, heads, 1, head_dim), *pruned(), *pruned()]


def get_init_inputs():
    return []
