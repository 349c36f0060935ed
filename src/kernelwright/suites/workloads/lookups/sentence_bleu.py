import torch
import torch.nn as nn

batch = 64
length = 96
vocab = 12


class Model(nn.Module):
    """BLEU-4 of each sentence against one reference, with clipped counts and add-one smoothing. Id 0 is padding."""

    def forward(self, candidates, references):
        is_word = candidates != 0
        in_reference = (candidates[:, :, None] == references[:, None, :]) & is_word[:, :, None]
        in_itself = (candidates[:, :, None] == candidates[:, None, :]) & is_word[:, :, None]
        matches, repeats, logs = in_reference, in_itself, 0
        for order in range(4):
            if order:
                matches = matches[:, :-1, :-1] & in_reference[:, order:, order:]
                repeats = repeats[:, :-1, :-1] & in_itself[:, order:, order:]
            occurrence = repeats.tril().sum(-1)
            hits = ((occurrence > 0) & (occurrence <= matches.sum(-1))).sum(-1)
            logs = logs + ((hits + 1) / ((occurrence > 0).sum(-1) + 1)).log() / 4
        ratio = (references != 0).sum(-1) / is_word.sum(-1).clamp(min=1)
        return (logs + (1 - ratio).clamp(max=0)).exp()


def get_inputs():
    is_word = torch.arange(length) < torch.randint(length // 2, length + 1, (2, batch, 1))
    return [torch.randint(1, vocab, (batch, length)) * each for each in is_word]


def get_init_inputs():
    return []
