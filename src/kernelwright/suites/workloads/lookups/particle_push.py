import torch
import torch.nn as nn

particles = 100000
cells = 64


class Model(nn.Module):
    """A step of particles in a periodic plane: gather the field, turn in a magnetic one, move, and deposit charge."""

    def __init__(self, step=0.1, turn=0.05):
        super().__init__()
        self.step, self.turn = step, turn

    def corners(self, position, cells):
        cell, within = position.floor().long(), position - position.floor()
        for right in (0, 1):
            for up in (0, 1):
                weight = (within[:, 0] if right else 1 - within[:, 0]) * (within[:, 1] if up else 1 - within[:, 1])
                yield (cell[:, 0] + right) % cells * cells + (cell[:, 1] + up) % cells, weight

    def forward(self, position, velocity, field):
        cells, flat = len(field), field.flatten(0, 1)
        kick = sum(weight[:, None] * flat[at] for at, weight in self.corners(position, cells)) * (self.step / 2)
        across, along = (velocity + kick).unbind(1)
        cosine, sine = (1 - self.turn**2) / (1 + self.turn**2), 2 * self.turn / (1 + self.turn**2)
        velocity = torch.stack([cosine * across + sine * along, cosine * along - sine * across], 1) + kick
        position, charge = position + self.step * velocity, field.new_zeros(cells * cells)
        for at, weight in self.corners(position, cells):
            charge.index_add_(0, at, weight)
        return position, velocity, charge.view(cells, cells)


def get_inputs():
    return [torch.rand(particles, 2) * cells, torch.randn(particles, 2), torch.randn(cells, cells, 2)]


def get_init_inputs():
    return []
