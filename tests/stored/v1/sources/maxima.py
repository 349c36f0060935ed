import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x.sort(1).values[:, -1].clone()

def get_inputs():
    return [torch.randn(24, 2000)]
