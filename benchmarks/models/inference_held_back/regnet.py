import torch
import torch.nn as nn
from transformers import RegNetConfig, RegNetForImageClassification

batch = 32
side = 224


class Model(nn.Module):
    """RegNetY-4GF."""

    def __init__(self):
        super().__init__()
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            self.net = RegNetForImageClassification(RegNetConfig(num_labels=1000))

    def forward(self, images):
        return self.net(images).logits


def get_inputs():
    return [torch.randn(batch, 3, side, side)]
