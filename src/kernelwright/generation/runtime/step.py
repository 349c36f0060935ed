"""One call of the model, on a static cache. This is what the compiler captures."""

import inspect
from typing import Any

import torch
from transformers import Cache, EncoderDecoderCache, StaticLayer
from transformers.modeling_outputs import BaseModelOutput


def _cache_name(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def _position_name(model: Any) -> str | None:
    name = "decoder_position_ids" if model.config.is_encoder_decoder else "position_ids"
    return name if name in inspect.signature(model.forward).parameters else None


class _StaticLayer(StaticLayer):
    """It holds every position, even under a sliding window, where the mask hides the old ones."""

    is_initialized = True

    def __init__(self, keys: Any, values: Any, length: Any) -> None:
        self.keys, self.values, self.cumulative_length = keys, values, length
        self.max_cache_len = keys.shape[2]

    def update(self, keys: Any, values: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:  # type: ignore[override]
        slots = torch.arange(keys.shape[2], device=keys.device) + self.cumulative_length
        self.cumulative_length = self.cumulative_length + keys.shape[2]
        return self.keys.index_copy_(2, slots, keys), self.values.index_copy_(2, slots, values)  # type: ignore[union-attr]


class _Step(torch.nn.Module):
    """Writes the tokens' keys and values from `start` on, and gives the logits of the last."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        accepted = inspect.signature(model.forward).parameters
        self.model, self.cache_name = model, _cache_name(model)
        self.keeps_logits, self.position_name = "logits_to_keep" in accepted, _position_name(model)

    def forward(self, tokens: Any, positions: Any, start: Any, mask: Any, cache: Any, encoded: Any) -> Any:
        """`encoded` is empty, or an encoder's states, its mask, and the keys and values for cross-attention."""
        layers: Any = Cache(layers=[_StaticLayer(keys, values, start) for keys, values in cache])
        inputs = {"logits_to_keep": 1} if self.keeps_logits else {}
        if encoded:
            states, inputs["attention_mask"], crossed = encoded
            across = Cache(layers=[_StaticLayer(*each, each[0].shape[2]) for each in crossed])  # type: ignore[call-arg]
            layers = EncoderDecoderCache(layers, across)
            outputs: Any = BaseModelOutput(states)
            inputs.update(decoder_input_ids=tokens, decoder_attention_mask=mask, encoder_outputs=outputs)
        else:
            inputs.update(input_ids=tokens, attention_mask=mask)
        inputs.update({self.position_name: positions} if self.position_name else {})
        return self.model(**inputs, **{self.cache_name: layers}, use_cache=True, return_dict=True).logits[:, -1]
