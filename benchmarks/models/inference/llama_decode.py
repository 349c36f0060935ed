import torch
import torch.nn as nn
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

past = 512
layers = 16
vocab = 128256


class Model(nn.Module):
    """A Llama of 1.2 billion weights takes one step at batch 1, and adds to its cache."""

    def __init__(self):
        super().__init__()
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            config = LlamaConfig(
                vocab_size=vocab,
                hidden_size=2048,
                intermediate_size=8192,
                num_hidden_layers=layers,
                num_attention_heads=32,
                num_key_value_heads=8,
                tie_word_embeddings=True,
                max_position_embeddings=8192,
            )
            self.net = LlamaForCausalLM(config)

    def forward(self, ids, cache):
        return self.net(input_ids=ids, past_key_values=cache).logits


def get_inputs():
    cache = DynamicCache()
    for layer in range(layers):
        cache.update(torch.randn(1, 8, past, 64), torch.randn(1, 8, past, 64), layer)
    return [torch.randint(vocab, (1, 1)), cache]
