import torch
import torch.nn as nn
from transformers import WhisperConfig
from transformers.models.whisper.modeling_whisper import WhisperEncoder

batch = 8
layers = 12


class Model(nn.Module):
    """Whisper-small's encoder, on 30 seconds of speech each."""

    def __init__(self):
        super().__init__()
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            config = WhisperConfig(d_model=768, encoder_layers=layers, encoder_attention_heads=12, encoder_ffn_dim=3072)
            self.net = WhisperEncoder(config)

    def forward(self, spectrograms):
        return self.net(spectrograms).last_hidden_state


def get_inputs():
    return [torch.randn(batch, 80, 3000)]
