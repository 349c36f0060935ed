"""The loop of greedy search and of sampling, which runs ahead of the device.

The next step is launched before the host has seen the token that it starts from. Processors, random draws, stopping
criteria and streamers are called just as in transformers' loop, and meanwhile the device works.
"""

import contextlib
from typing import Any

import torch
from transformers import EosTokenCriteria, MaxLengthCriteria
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from kernelwright.compiler.emit.runtime.replay import _Capture
from kernelwright.generation.runtime.session import _Refusal
from kernelwright.generation.runtime.step import _cache_name


class _Loop:
    def __init__(self, model: Any, ids: Any, processors: Any, criteria: Any, config: Any, streamer: Any) -> None:
        self.model, self.session, self.ids, self.config = model, model._session, ids, config
        self.processors, self.streamer = processors, streamer
        ends = [each.eos_token_id for each in criteria if type(each) is EosTokenCriteria]
        self.ends = {token for each in ends for token in each.flatten().tolist()}
        self.longest = min((each.max_length for each in criteria if type(each) is MaxLengthCriteria), default=None)
        self.criteria = type(criteria)(x for x in criteria if type(x) not in (EosTokenCriteria, MaxLengthCriteria))
        self.pads = any(hasattr(each, "eos_token_id") for each in criteria)
        self.pad = None if config._pad_token_tensor is None else int(config._pad_token_tensor)
        self.finished = [False] * len(ids)
        self.finished_mask: Any = None
        self.scores = () if config.return_dict_in_generate and config.output_scores else None
        self.logits = () if config.return_dict_in_generate and config.output_logits else None
        callees = (type(each) for each in (*processors, *criteria, streamer) if each is not None)
        self.may_change_model = any(
            not each.__module__.startswith("transformers.") or "Prefix" in each.__name__ for each in callees
        )
        self.side = torch.cuda.Stream(ids.device) if ids.is_cuda else None
        self.picked = torch.cuda.Event() if ids.is_cuda else None

    def run(self, kwargs: dict[str, Any], keeps_cache: bool) -> Any:
        model, session, first = self.model, self.session, self.ids.shape[1]
        limit = session.engine.limit()
        logits = model._prefill(self.ids, self.config, kwargs).logits[:, -1]
        while True:
            self.pick(logits)
            is_last = self.longest is not None and self.ids.shape[1] >= self.longest
            is_inside = session.length < limit  # a step past it might trip an assertion
            ahead = self.step() if self.side and is_inside and not is_last else None
            session.length -= ahead is not None  # until it is known to be wanted
            if self.has_ended() or is_last:
                break
            if self.may_change_model and session.decoding and not session.is_current():
                ahead = session.decoding = None
                session.flush()
                session.seen = None
            session.length += ahead is not None
            logits = self.step() if ahead is None else ahead
            if logits is None:
                logits = self.call_model(kwargs, self.ids.shape[1] - first)
            else:
                session.engine.usage.kernel_calls += 1
        if self.streamer is not None:
            self.streamer.end()
        if keeps_cache:
            session.flush()
        kind = GenerateEncoderDecoderOutput if model.config.is_encoder_decoder else GenerateDecoderOnlyOutput
        fields = {"scores": self.scores, "logits": self.logits, _cache_name(model): session.whole_cache}
        return kind(sequences=self.ids, **fields) if self.config.return_dict_in_generate else self.ids

    def pick(self, logits: Any) -> None:
        config, space = self.config, self.session.space
        is_plain = not (self.processors or config.do_sample) and self.scores is None and self.logits is None
        logits = logits.to(self.ids.device) if is_plain else logits.to(self.ids.device, torch.float32, copy=True)
        scores = self.processors(self.ids, logits) if self.processors else logits
        self.scores = self.scores if self.scores is None else (*self.scores, scores)
        self.logits = self.logits if self.logits is None else (*self.logits, logits)
        target = space.tokens if space and space.tokens.shape[0] == len(scores) and space.device == scores.device else None
        if config.do_sample:
            with _Capture.lock:
                tokens = torch.multinomial(scores.softmax(-1), 1, out=target)
        else:
            tokens = torch.argmax(scores, -1, keepdim=True, out=target)
        if self.finished_mask is not None:
            tokens.masked_fill_(self.finished_mask, self.pad)
        if space and target is None:
            space.tokens.copy_(tokens)
        self.ids = torch.cat([self.ids, tokens], 1)
        if self.picked:
            self.picked.record()

    def step(self) -> Any:
        """None unless the workspace is ahead of the cache object, or level with it."""
        if self.session.seen is None:
            return None
        try:
            return self.session.step()
        except _Refusal:
            return None

    def call_model(self, kwargs: dict[str, Any], count: int) -> Any:
        """A step as transformers makes it."""
        model, outputs = self.model, {}  # type: ignore[var-annotated]
        self.session.flush()
        kwargs = model._update_model_kwargs_for_generation(outputs, dict(kwargs), model.config.is_encoder_decoder, count)
        inputs = model.prepare_inputs_for_generation(self.ids, next_sequence_length=1, **kwargs)
        return model(**inputs, return_dict=True).logits[:, -1]

    def has_ended(self) -> bool:
        """It looks at the newest tokens on another stream, so that it does not wait for the next step."""
        if self.picked:
            self.picked.synchronize()
        with torch.cuda.stream(self.side) if self.side else contextlib.nullcontext():
            tokens = self.ids[:, -1].cpu()
            stops = self.criteria(self.ids, self.scores).tolist() if self.criteria else self.finished
            finished = [x or y or z in self.ends for x, y, z in zip(self.finished, stops, tokens.tolist(), strict=True)]
            if self.pads and finished != self.finished and not all(finished):
                self.finished_mask = torch.tensor(finished, device=self.ids.device)[:, None]
        self.finished = finished
        if self.streamer is not None:
            self.streamer.put(tokens)
        return all(finished)
