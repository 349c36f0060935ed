import torch
import torch.nn as nn
from transformers import LlamaConfig, LlamaForCausalLM

batch = 4
length = 1024
layers = 16
vocab = 128256
width = 2048
rank = 0


class Model(nn.Module):
    """A Llama of 1.2 billion weights, which returns its loss and its logits. With a `rank`, only LoRA is trained."""

    def __init__(self):
        super().__init__()
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            config = LlamaConfig(
                vocab_size=vocab,
                hidden_size=width,
                intermediate_size=4 * width,
                num_hidden_layers=layers,
                num_attention_heads=32,
                num_key_value_heads=8,
                tie_word_embeddings=True,
                max_position_embeddings=8192,
                use_cache=False,
            )
            self.net = LlamaForCausalLM(config)
            if rank:
                import peft

                self.net = peft.get_peft_model(self.net, peft.LoraConfig(r=rank, target_modules="all-linear"))

    def forward(self, ids):
        return self.net(input_ids=ids, labels=ids)


def get_inputs():
    return [torch.randint(vocab, (batch, length))]
