"""One set of tokens through a `generate`, or through the model in float64, with every logit and the cache kept."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelwright.referee.reference.float64 import RecordDtypes, in_float64

PLAIN = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "stop_strings": None,
    "max_time": None,
    "max_length": None,
    "cache_implementation": None,
    "use_cache": True,
    "return_dict_in_generate": True,
}
"""In place of the model's own settings."""
Answer = dict[str, Tensor]
"""By name, a vector in each row."""


@dataclass(frozen=True)
class Case:
    tokens: Tensor
    """The prompt, and then what each step is fed."""
    mask: Tensor
    prompt: int
    encoder_inputs: Mapping[str, Any]

    @property
    def steps(self) -> int:
        return self.tokens.shape[1] - self.prompt

    @property
    def name(self) -> str:
        padding = ", padded" * (not self.mask.all() or "attention_mask" in self.encoder_inputs)
        return f"batch {len(self.tokens)}, prompt {self.prompt}{padding}"

    def inputs(self, length: int) -> dict[str, Any]:
        prefix = "decoder_" * bool(self.encoder_inputs)
        given = {"input_ids": self.tokens[:, :length], "attention_mask": self.mask[:, :length]}
        return {**self.encoder_inputs, **{prefix + name: each.clone() for name, each in given.items()}}

    def answer(self, logits: Tensor, output: Any) -> Answer:
        """What padding holds is never read, so it is left out. So is what a sliding window has dropped."""
        cache = next(output[name] for name in ("cache", "past_key_values") if name in output)
        found, end = {"logits": logits.flatten(0, 1)}, self.tokens.shape[1] - 1
        for at, layer in enumerate(getattr(cache, "self_attention_cache", cache).layers):
            for name, held in (("keys", layer.keys), ("values", layer.values)):
                places = torch.arange(end - held.shape[2], end, device=held.device)
                rows, is_real = held.transpose(1, 2).flatten(2), self.mask[:, places].bool()
                found[f"layer {at}'s {name} from the prompt"] = rows[is_real & (places < self.prompt)]
                found[f"layer {at}'s {name} from the steps"] = rows[is_real & (places >= self.prompt)]
        return {name: each for name, each in found.items() if len(each)}


def forced(generate: Any, case: Case) -> Answer:
    def force(ids: Tensor, scores: Tensor) -> Tensor:
        return torch.full_like(scores, -torch.inf).scatter(1, case.tokens[:, ids.shape[1], None], 0)

    settings = {"max_new_tokens": case.steps, "do_sample": False, "output_logits": True, "logits_processor": [force]}
    output = generate(**case.inputs(case.prompt), **PLAIN, **settings)
    if not torch.equal(output.sequences, case.tokens):
        raise ValueError("it did not follow a logits processor")
    return case.answer(torch.stack(output.logits, 1), output)


def truth(model: Any, case: Case) -> Answer:
    """From one call on all the tokens. Each weight is widened only while an op uses it."""
    inputs, accepted = case.inputs(case.tokens.shape[1] - 1), inspect.signature(model.forward).parameters
    if "position_ids" in accepted and not case.encoder_inputs:
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    inputs |= {"use_cache": True} | ({"logits_to_keep": case.steps} if "logits_to_keep" in accepted else {})
    with torch.no_grad(), _experts_one_by_one(model):
        with RecordDtypes() as record:
            model(**inputs)
        with in_float64(record.dtypes, strict=False):
            output = model(**inputs)
    return case.answer(output.logits[:, -case.steps :], output)


def has_experts(model: Any) -> bool:
    return any("Expert" in type(each).__name__ or "Moe" in type(each).__name__ for each in model.modules())


@contextlib.contextmanager
def _experts_one_by_one(model: Any) -> Iterator[None]:
    """Grouped GEMMs have no float64."""
    layers = [each for each in model.modules() if "is_transposed" in vars(each) and hasattr(each, "config")]
    with contextlib.ExitStack() as undo:
        for config in {id(each.config): each.config for each in layers}.values():
            undo.callback(setattr, config, "_experts_implementation", config._experts_implementation)
            config._experts_implementation = "eager"
        yield
