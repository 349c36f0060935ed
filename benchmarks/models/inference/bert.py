import torch
import torch.nn as nn
from transformers import BertConfig, BertModel

batch = 16
length = 256
layers = 12


class Model(nn.Module):
    """BERT-base, with a padding mask."""

    def __init__(self):
        super().__init__()
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            self.net = BertModel(BertConfig(num_hidden_layers=layers))

    def forward(self, ids, mask):
        return self.net(input_ids=ids, attention_mask=mask).last_hidden_state


def get_inputs():
    lengths = torch.randint(length // 2, length + 1, (batch, 1))
    return [torch.randint(30522, (batch, length)), (torch.arange(length) < lengths).long()]
