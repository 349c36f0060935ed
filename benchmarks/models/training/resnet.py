import torch
import torch.nn as nn
from transformers import ResNetConfig, ResNetForImageClassification

batch = 32
side = 224


class Model(nn.Module):
    """ResNet-18 and its loss. As in real training, the images get no gradient."""

    def __init__(self):
        super().__init__()
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000)
            self.net = ResNetForImageClassification(config)

    def forward(self, images, labels):
        return nn.functional.cross_entropy(self.net(images.detach()).logits, labels)


def get_inputs():
    return [torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))]
