import torch
import torch.nn as nn
from transformers import Qwen3Config, Qwen3ForCausalLM

length = 2048
layers = 28
vocab = 151936


class Model(nn.Module):
    """A Qwen3 of 0.6 billion weights, which normalises each head, scores the token after a prompt."""

    def __init__(self):
        super().__init__()
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            config = Qwen3Config(
                vocab_size=vocab,
                hidden_size=1024,
                intermediate_size=3072,
                num_hidden_layers=layers,
                num_attention_heads=16,
                num_key_value_heads=8,
                head_dim=128,
                tie_word_embeddings=True,
            )
            self.net = Qwen3ForCausalLM(config)

    def forward(self, ids):
        return self.net(input_ids=ids, logits_to_keep=1, use_cache=False).logits


def get_inputs():
    return [torch.randint(vocab, (1, length))]
