import torch
import torch.nn as nn
from transformers import SwinConfig, SwinForImageClassification

batch = 32
side = 224


class Model(nn.Module):
    """Swin-T."""

    def __init__(self):
        super().__init__()
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            self.net = SwinForImageClassification(SwinConfig(image_size=side, num_labels=1000))

    def forward(self, images):
        return self.net(images).logits


def get_inputs():
    return [torch.randn(batch, 3, side, side)]
