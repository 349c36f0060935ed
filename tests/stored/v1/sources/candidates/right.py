import torch

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return (x + x - 1).clamp(min=0)
