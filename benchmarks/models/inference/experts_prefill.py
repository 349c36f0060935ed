import torch
import torch.nn as nn
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

length = 2048
layers = 8
experts = 32
vocab = 32000


class Model(nn.Module):
    """A decoder in which each token takes 4 of 32 experts scores the token after a prompt."""

    def __init__(self):
        super().__init__()
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            config = Qwen3MoeConfig(
                vocab_size=vocab,
                hidden_size=2048,
                moe_intermediate_size=768,
                num_hidden_layers=layers,
                num_attention_heads=16,
                num_key_value_heads=4,
                head_dim=128,
                num_experts=experts,
                num_experts_per_tok=4,
                norm_topk_prob=True,
            )
            self.net = Qwen3MoeForCausalLM(config)

    def forward(self, ids):
        return self.net(input_ids=ids, logits_to_keep=1, use_cache=False).logits


def get_inputs():
    return [torch.randint(vocab, (1, length))]
