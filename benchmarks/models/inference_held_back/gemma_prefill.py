import torch
import torch.nn as nn
from transformers import Gemma3ForCausalLM, Gemma3TextConfig

length = 2048
layers = 26
vocab = 262144


class Model(nn.Module):
    """A Gemma 3 of a billion weights, with sliding windows, scores the token after a prompt."""

    def __init__(self):
        super().__init__()
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            config = Gemma3TextConfig(
                vocab_size=vocab,
                hidden_size=1152,
                intermediate_size=6912,
                num_hidden_layers=layers,
                num_attention_heads=4,
                num_key_value_heads=1,
                sliding_window=512,
            )
            self.net = Gemma3ForCausalLM(config)

    def forward(self, ids):
        return self.net(input_ids=ids, logits_to_keep=1, use_cache=False).logits


def get_inputs():
    return [torch.randint(vocab, (1, length))]
