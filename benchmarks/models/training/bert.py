import torch
import torch.nn as nn
from transformers import BertConfig, BertForSequenceClassification

batch = 32
length = 128
layers = 12


class Model(nn.Module):
    """BERT-base as a classifier, with its dropout and a padding mask."""

    def __init__(self):
        super().__init__()
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            self.net = BertForSequenceClassification(BertConfig(num_hidden_layers=layers))
        self.net.config.problem_type = "single_label_classification"  # or its first call sets that

    def forward(self, ids, mask, labels):
        return self.net(input_ids=ids, attention_mask=mask, labels=labels).loss


def get_inputs():
    mask = (torch.arange(length) < torch.randint(length // 2, length + 1, (batch, 1))).long()
    return [torch.randint(30522, (batch, length)), mask, torch.randint(2, (batch,))]
