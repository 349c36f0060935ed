import torch
rows = 8

class Model(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x * 2 - 1)

def get_inputs():
    return [torch.randn(rows, 33)]
