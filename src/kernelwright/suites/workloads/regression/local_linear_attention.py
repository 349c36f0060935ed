import torch
import torch.nn as nn

batch = 1
heads = 4
length = 256
head_dim = 32
steps = 4


class Model(nn.Module):
    """Each query fits a line to the earlier values, weighted as in softmax attention, and returns its intercept.

    The slope's normal equations get a few steps of conjugate gradients, with a ridge.
    """

    def __init__(self, steps, ridge=1.0):
        super().__init__()
        self.steps, self.ridge = steps, ridge

    def forward(self, q, k, v):
        future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1)
        weights = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(future, -torch.inf).softmax(-1)

        def dot(a, b):
            return (a * b).sum(-1, keepdim=True)

        def along(p):
            return weights * (p @ k.mT - dot(p, q))

        def times_moments(p):
            terms = along(p)
            return terms @ k - terms.sum(-1, keepdim=True) * q + self.ridge * p

        centre = weights @ k - q
        solution, residual, direction = torch.zeros_like(q), centre, centre
        for _ in range(self.steps):
            image, size = times_moments(direction), dot(residual, residual)
            step = size / (dot(direction, image) + 1e-12)
            solution, residual = solution + step * direction, residual - step * image
            direction = residual + dot(residual, residual) / (size + 1e-12) * direction
        return (weights - along(solution)) @ v / (1 - dot(centre, solution))


def get_inputs():
    return [torch.randn(batch, heads, length, head_dim) * 0.3 for _ in range(3)]


def get_init_inputs():
    return [steps]
