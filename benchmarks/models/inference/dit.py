import torch
import torch.nn as nn
from diffusers import DiTTransformer2DModel

batch = 16
layers = 24


class Model(nn.Module):
    """DiT-L/2 takes one step on latents of 32 x 32."""

    def __init__(self):
        super().__init__()
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            self.net = DiTTransformer2DModel(attention_head_dim=64, out_channels=8, num_layers=layers)

    def forward(self, latents, steps, labels):
        return self.net(latents, steps, labels).sample


def get_inputs():
    return [torch.randn(batch, 4, 32, 32), torch.randint(1000, (batch,)), torch.randint(1000, (batch,))]
