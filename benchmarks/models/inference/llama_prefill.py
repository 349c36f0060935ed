import torch
import torch.nn as nn
from transformers import LlamaConfig, LlamaForCausalLM

length = 1024
layers = 16
vocab = 128256


class Model(nn.Module):
    """A Llama of 1.2 billion weights reads a prompt, fills its cache, and scores the next token."""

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

    def forward(self, ids):
        return self.net(input_ids=ids, logits_to_keep=1)


def get_inputs():
    return [torch.randint(vocab, (1, length))]
