import torch
import torch.nn as nn
from transformers import GPT2Config, GPT2LMHeadModel

batch = 16
length = 512
layers = 4
vocab = 8192


class Model(nn.Module):
    """A small GPT-2 and its loss, without dropout, so that all sides have one answer."""

    def __init__(self):
        super().__init__()
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            dropouts = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
            config = GPT2Config(
                vocab_size=vocab,
                n_positions=length,
                n_embd=512,
                n_layer=layers,
                n_head=8,
                bos_token_id=0,
                eos_token_id=0,
                **dropouts,
            )
            self.net = GPT2LMHeadModel(config)
        self.net.loss_type = "ForCausalLM"  # or it logs a warning, which breaks torch.compile's graph

    def forward(self, ids):
        return self.net(input_ids=ids, labels=ids, use_cache=False).loss


def get_inputs():
    return [torch.randint(vocab, (batch, length))]
