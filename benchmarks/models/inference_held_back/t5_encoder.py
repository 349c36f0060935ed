import torch
import torch.nn as nn
from transformers import T5Config, T5EncoderModel

batch = 16
length = 256
layers = 12


class Model(nn.Module):
    """The encoder of T5 v1.1 base, with a padding mask."""

    def __init__(self):
        super().__init__()
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            config = T5Config(d_model=768, d_ff=2048, num_layers=layers, num_heads=12, feed_forward_proj="gated-gelu")
            self.net = T5EncoderModel(config)

    def forward(self, ids, mask):
        return self.net(input_ids=ids, attention_mask=mask).last_hidden_state


def get_inputs():
    return [
        torch.randint(32128, (batch, length)),
        (torch.arange(length) < torch.randint(length // 2, length + 1, (batch, 1))).long(),
    ]
