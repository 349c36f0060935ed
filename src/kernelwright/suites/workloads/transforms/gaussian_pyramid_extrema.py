import torch
import torch.nn as nn
import torch.nn.functional as F

batch = 2
height = 128
width = 160
octaves = 3


class Model(nn.Module):
    """Differences of Gaussians in each octave, and by how much each exceeds its 26 neighbours in space and scale."""

    def __init__(self, octaves):
        super().__init__()
        self.octaves = octaves
        widths = 1.2 * 2 ** (torch.arange(5.0) / 4)
        taps = (-(torch.arange(-7.0, 8.0) ** 2) / (2 * widths[:, None] ** 2)).exp()
        self.register_buffer("taps", taps / taps.sum(1, keepdim=True))

    def forward(self, image):
        found = []
        for _ in range(self.octaves):
            rows = F.conv2d(F.pad(image, (7, 7, 7, 7), "replicate"), self.taps[:, None, None, :])
            blurred = F.conv2d(rows, self.taps[:, None, :, None], groups=len(self.taps))
            bands = blurred.diff(dim=1)
            levels, high, wide = (size - 2 for size in bands.shape[1:])
            shifts = [(a, b, c) for a in range(3) for b in range(3) for c in range(3) if (a, b, c) != (1, 1, 1)]
            around = torch.stack([bands[:, a : a + levels, b : b + high, c : c + wide] for a, b, c in shifts])
            centre = bands[:, 1:-1, 1:-1, 1:-1]
            found += [bands, (centre - around.amax(0)).relu() - (around.amin(0) - centre).relu()]
            image = blurred[:, -1:, ::2, ::2]
        return found


def get_inputs():
    return [torch.rand(batch, 1, height, width)]


def get_init_inputs():
    return [octaves]
