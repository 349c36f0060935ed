import torch
import torch.nn as nn
from transformers import ViTConfig, ViTForImageClassification

batch = 32
side = 224
layers = 12


class Model(nn.Module):
    """ViT-B/16."""

    def __init__(self):
        super().__init__()
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            self.net = ViTForImageClassification(ViTConfig(image_size=side, num_hidden_layers=layers, num_labels=1000))

    def forward(self, images):
        return self.net(images).logits


def get_inputs():
    return [torch.randn(batch, 3, side, side)]
