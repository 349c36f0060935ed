import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(64, 64)

    def forward(self, x):
        x = self.linear(x)
        x = torch.relu(x * 2 - 1) + x.abs() * 0.5
        return (x * x + 1) / (x.clamp(-1, 1) + 3) - x


def get_inputs():
    return [torch.randn(128, 64)]
