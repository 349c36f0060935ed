import torch
import torch.nn as nn
from transformers import ConvNextConfig, ConvNextForImageClassification

batch = 32
side = 224


class Model(nn.Module):
    """ConvNeXt-T. Its layer scales start at 0.1, not at 1e-6, so that its blocks show in the result."""

    def __init__(self):
        super().__init__()
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            self.net = ConvNextForImageClassification(ConvNextConfig(num_labels=1000, layer_scale_init_value=0.1))

    def forward(self, images):
        return self.net(images).logits


def get_inputs():
    return [torch.randn(batch, 3, side, side)]
