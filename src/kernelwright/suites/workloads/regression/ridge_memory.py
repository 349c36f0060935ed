import torch
import torch.nn as nn
import torch.nn.functional as F

batch = 1
heads = 4
length = 256
head_dim = 32
steps = 6


class Model(nn.Module):
    """Each query reads a ridge regression of earlier values on their keys, which fade by a gate.

    Chebyshev iteration solves it. The ridge is a share of the keys' trace, which bounds the eigenvalues.
    """

    def __init__(self, steps, share=0.1):
        super().__init__()
        self.steps, self.share = steps, share

    def forward(self, q, k, v, gates):
        faded = F.logsigmoid(gates).cumsum(-1)
        future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1)
        decay = (faded[..., :, None] - faded[..., None, :]).masked_fill(future, -torch.inf).exp()
        trace = decay @ k.square().sum(-1, keepdim=True) + 1e-6
        ridge, centre = self.share * trace, (0.5 + self.share) * trace
        previous, solution, weight = torch.zeros_like(q), q / centre, 2.0
        for _ in range(self.steps):
            weight = 1 / (1 - weight * (0.5 / (0.5 + self.share)) ** 2 / 4)
            residual = q - (solution @ k.mT * decay) @ k - ridge * solution
            previous, solution = solution, previous + weight * (solution + residual / centre - previous)
        return (solution @ k.mT * decay) @ v


def get_inputs():
    return [*(torch.randn(batch, heads, length, head_dim) for _ in range(3)), torch.randn(batch, heads, length) + 4]


def get_init_inputs():
    return [steps]
