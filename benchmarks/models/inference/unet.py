import torch
import torch.nn as nn
from diffusers import UNet2DModel

batch = 16
side = 64
layers = 2


class Model(nn.Module):
    """A diffusion U-Net of four levels takes one step. Its two lowest levels have attention."""

    def __init__(self):
        super().__init__()
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            self.net = UNet2DModel(
                sample_size=side,
                block_out_channels=(128, 256, 384, 512),
                layers_per_block=layers,
                down_block_types=("DownBlock2D",) * 2 + ("AttnDownBlock2D",) * 2,
                up_block_types=("AttnUpBlock2D",) * 2 + ("UpBlock2D",) * 2,
                attention_head_dim=64,
            )

    def forward(self, images, steps):
        return self.net(images, steps).sample


def get_inputs():
    return [torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))]
