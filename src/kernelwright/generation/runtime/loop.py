"""The loop of greedy search and of sampling, which runs ahead of the device.

The next step is launched before the host has seen the token that it starts from. Processors, random draws, stopping
criteria and streamers are called just as in transformers' loop, and meanwhile the device works.
"""

import contextlib
from typing import Any

import torch
from transformers import (
    EosTokenCriteria,
    MaxLengthCriteria,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from kernelwright.compiler.emit.runtime.replay import _Capture
from kernelwright.generation.runtime.session import _Refusal


class _Loop:
    def __init__(self, model: Any, ids: Any, processors: Any, criteria: Any, config: Any, streamer: Any) -> None:
        self.model, self.session, self.ids, self.config = model, model._session, ids, config
        self.processors, self.streamer = processors, streamer
        plain = (TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper)
        split = max((at + 1 for at, each in enumerate(processors) if type(each) not in plain), default=0)
        self.earlier, self.filters = type(processors)(processors[:split]), type(processors)(processors[split:])
        """The filters need only the scores, so a graph can hold them."""
        ends = [each.eos_token_id for each in criteria if type(each) is EosTokenCriteria]
        self.ends = {token for each in ends for token in each.flatten().tolist()}
        self.longest = min((each.max_length for each in criteria if type(each) is MaxLengthCriteria), default=None)
        self.criteria = type(criteria)(x for x in criteria if type(x) not in (EosTokenCriteria, MaxLengthCriteria))
        self.pads = any(hasattr(each, "eos_token_id") for each in criteria)
        self.pad = None if config._pad_token_tensor is None else int(config._pad_token_tensor)
        self.finished = [False] * len(ids)
        self.finished_mask: Any = None
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        self.side = torch.cuda.Stream(ids.device) if ids.is_cuda else None
        self.picked = torch.cuda.Event() if ids.is_cuda else None

    def run(self, kwargs: dict[str, Any]) -> Any:
        model, session, first = self.model, self.session, self.ids.shape[1]
        limit = session.engine.limit()
        logits = model._prefill(self.ids, self.config, kwargs).logits[:, -1]
        has_greedy = False
        while True:
            self.pick(logits, has_greedy)
            is_last = self.longest is not None and self.ids.shape[1] >= self.longest
            is_inside = session.length < limit  # a step past it might trip an assertion
            ahead = self.step() if self.side and is_inside and not is_last else None
            session.length -= ahead is not None  # until it is known to be wanted
            if self.has_ended() or is_last:
                break
            if session.runs_user_code and session.decoding and not session.is_current():
                ahead = session.decoding = None
                session.flush()
                session.seen = None
            session.length += ahead is not None
            logits = self.step() if ahead is None else ahead
            if has_greedy := logits is not None:
                session.engine.usage.kernel_calls += 1
            else:
                logits = self.call_model(kwargs, self.ids.shape[1] - first)
        if self.streamer is not None:
            self.streamer.end()
        kind = GenerateEncoderDecoderOutput if model.config.is_encoder_decoder else GenerateDecoderOnlyOutput
        fields = {"scores": self.scores, "logits": self.logits, session.engine.cache_name: session.whole_cache}
        return kind(sequences=self.ids, **fields) if self.config.return_dict_in_generate else self.ids

    def pick(self, logits: Any, has_greedy: bool) -> None:
        """`has_greedy` says whether the workspace holds the greedy choices already."""
        space = self.session.space
        is_near = space and (len(space.tokens), space.device) == (len(logits), self.ids.device)
        tokens = space.tokens if is_near else self.ids.new_empty(len(logits), 1)
        keeps_scores = self.scores is not None or self.logits is not None
        if self.config.do_sample and is_near and self.side and not keeps_scores:
            scores = self.earlier(self.ids, logits.to(torch.float32, copy=True)) if self.earlier else logits
            settings = [(type(each), vars(each)) for each in self.filters]
            space.sample(scores, settings, lambda held: self.draw(self.filters(None, held), tokens))
        elif self.processors or self.config.do_sample or keeps_scores:
            logits = logits.to(self.ids.device, torch.float32, copy=True)
            scores = self.processors(self.ids, logits)
            self.scores = self.scores if self.scores is None else (*self.scores, scores)
            self.logits = self.logits if self.logits is None else (*self.logits, logits)
            with _Capture.lock:
                self.draw(scores, tokens) if self.config.do_sample else torch.argmax(scores, -1, True, out=tokens)
        elif not (has_greedy and is_near):
            torch.argmax(logits.to(self.ids.device), -1, True, out=tokens)
        if self.finished_mask is not None:
            tokens.masked_fill_(self.finished_mask, self.pad)
        if space and not is_near:
            space.tokens.copy_(tokens)
        self.ids = torch.cat([self.ids, tokens], 1)
        if self.picked:
            self.picked.record()

    @staticmethod
    def draw(scores: Any, tokens: Any) -> None:
        torch.multinomial(scores.softmax(-1), 1, out=tokens)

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
        kwargs = model._update_model_kwargs_for_generation(
            outputs, dict(kwargs), model.config.is_encoder_decoder, count
        )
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
