import torch
import torch.nn as nn

points = 4096
levels = 8
entries = 4096
hidden = 32


class Model(nn.Module):
    """Features of points in a cube, interpolated from hashed grids of rising resolution, through a small MLP."""

    def __init__(self, levels, entries, hidden):
        super().__init__()
        self.table = nn.Parameter(torch.randn(levels, entries, 2) / 4)
        self.mlp = nn.Sequential(nn.Linear(2 * levels, hidden), nn.ReLU(), nn.Linear(hidden, 4))

    def forward(self, points):
        levels, entries, _ = self.table.shape
        level = torch.arange(levels, device=points.device)
        scaled = points[:, None, :] * (4 << level // 2)[:, None] * (2 + level % 2)[:, None]
        cell, within = scaled.floor().long(), scaled - scaled.floor()
        features = 0
        for corner in range(8):
            place, weight = 0, 1
            for axis, prime in enumerate((1, 2654435761, 805459861)):
                is_far = corner >> axis & 1
                place = place ^ (cell[..., axis] + is_far) * prime
                weight = weight * (within[..., axis] if is_far else 1 - within[..., axis])
            features = features + weight[..., None] * self.table[level, place % entries]
        return self.mlp(features.flatten(1))


def get_inputs():
    return [torch.rand(points, 3)]


def get_init_inputs():
    return [levels, entries, hidden]
