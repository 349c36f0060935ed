"""`ModelNew`, and the twin of the model that transformers' `generate` drives."""

import contextlib
import sys
from typing import Any

import torch
from transformers import Cache, DynamicCache, EncoderDecoderCache, GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithPast

from kernelwright.compiler.emit.runtime.dispatch import _Usage
from kernelwright.generation.runtime.loop import _Loop
from kernelwright.generation.runtime.session import _Refusal, _Session
from kernelwright.generation.runtime.step import _cache_name, _position_name, _Step
from kernelwright.generation.runtime.substitutes import _Substituted
from kernelwright.generation.runtime.workspace import _Layout, _Pool


class _Engine:
    """What the calls on one model share."""

    NO_PROMPTS = "this model's prompts have no kernels"
    error: Any = ValueError
    room = 256
    """The free places that a cache starts with."""
    BOUND_BY_HOST = 10**10
    """Tokens times the model's width squared, below which a layer takes longer to launch than to run."""

    def __init__(self, model: Any, steps: Any, layout: _Layout, replays: tuple[bool, bool]) -> None:
        """`replays` says whether a graph can replay a prompt, and a step."""
        self.model, self.steps, self.layout, self.replays = model, steps, layout, replays[1]
        width = getattr(model.config.get_text_config(decoder=True), "hidden_size", self.BOUND_BY_HOST)
        self.short = min(self.BOUND_BY_HOST // width**2, 1024) * all(replays)
        """The most tokens of a prompt for which a graph is worth padding and one more step."""
        self.cache_name, self.position_name = _cache_name(model), _position_name(model)
        self.pool, self.usage = _Pool(layout), _Usage()
        self.modules = [_Substituted(model, _Step, decodes) for decodes in (False, True)]

    def device(self) -> torch.device:
        return self.model.device

    def limit(self) -> int:
        config = self.model.config.get_text_config(decoder=True)
        names = ("max_position_embeddings", "max_target_positions")
        limit = next(filter(None, (getattr(config, each, None) for each in names)), sys.maxsize)
        rope = getattr(config, "rope_parameters", None) or {}
        return max(limit, int((rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or limit)))

    def weights(self, decodes: bool, state: Any) -> list[int] | None:
        """Their addresses; None if the model is not as the kernels need it."""
        found = state.read(self.modules[decodes].current())
        return None if found is None else [each.data_ptr() for each in found if torch.is_tensor(each)]

    def find(self, decodes: bool, arguments: tuple[Any, ...], looks_again: bool = True) -> tuple[Any, ...]:
        step, mismatch = self.modules[decodes].current(), ""
        for state, guard, run in self.steps[decodes]:
            if (operands := guard(step, arguments, {})) is not None:
                return state, run, operands, self.weights(decodes, state)
            mismatch = mismatch or state.mismatch
        if not self.steps[decodes]:
            raise _Refusal(self.NO_PROMPTS)
        if looks_again and mismatch:  # a module that was not copied may need it now
            self.modules[decodes].made = None
            return self.find(decodes, arguments, False)
        if mismatch:
            raise _Refusal(f"{mismatch.removeprefix('model.')} has changed since the kernels were made")
        raise _Refusal("a weight's dtype, shape or device, autocast, or a size is not as the kernels need it")


def _is_users(callee: Any) -> bool:
    """Whether a processor, a criterion or a streamer may run any code, and so touch the model or the cache."""
    return not type(callee).__module__.startswith("transformers.") or "Prefix" in type(callee).__name__


class _Generating:
    """Put in front of the model's class. Each call of `generate` has a twin of its own, which shares the attributes."""

    __slots__ = ()
    _runs_kernels = True
    _engine: _Engine
    _session: Any
    _defers: bool
    _was_given_cache: bool
    config: Any

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        session, name = self._session, self._engine.cache_name
        try:
            if session is None or args or inputs.get(name) is not session.whole_cache or session.cache is None:
                raise _Refusal("it is not a step of greedy search, sampling or beam search on the call's own cache")
            if self.config.is_encoder_decoder and not session.cache.get_seq_length():
                return self._engine.model(**inputs)  # it makes the keys and values for cross-attention
            logits = session.run(*self._operands(inputs))
        except _Refusal as refusal:
            self._engine.usage._fell_back(str(refusal))
            if session is not None:
                session.flush()
                session.seen = None
            return self._engine.model(*args, **inputs)
        self._engine.usage.kernel_calls += 1
        if not self._defers:
            session.flush()
        return CausalLMOutputWithPast(logits=logits[:, None].clone(), **{name: session.whole_cache})

    def _operands(self, inputs: dict[str, Any]) -> tuple[Any, ...]:
        left = {name: each for name, each in inputs.items() if each is not None and each is not False}
        for name in (self._engine.cache_name, "use_cache", "return_dict", "logits_to_keep", "tokenizer"):
            left.pop(name, None)
        prefix = "decoder_" * self.config.is_encoder_decoder
        names = (f"{prefix}input_ids", f"{prefix}attention_mask", self._engine.position_name or "")
        found = [left.pop(name, None) for name in names]
        if prefix:
            found += [left.pop("encoder_outputs")[0], left.pop("attention_mask", None)]
        if left or found[0] is None or any(each is not None and each.dim() != 2 for each in found[:3]):
            raise _Refusal(f"the model is given `{next(iter(left), 'attention_mask')}` in a form that has no kernels")
        return tuple(found)

    @contextlib.contextmanager
    def _in_session(self, ids: Any, config: Any, kwargs: dict[str, Any], callees: list[Any]) -> Any:
        engine, name = self._engine, self._engine.cache_name
        if ids.shape[1] > engine.limit():
            raise engine.error(
                f"The prompt has {ids.shape[1]} tokens, and the model takes {engine.limit()}. Shorten it."
            )
        is_seen = bool(config.return_dict_in_generate or self._was_given_cache)
        if config.cache_implementation == "static" and not is_seen:
            caches = [DynamicCache(config=self.config.get_text_config(decoder=True)) for _ in range(2)]
            kwargs[name] = EncoderDecoderCache(*caches) if self.config.is_encoder_decoder else caches[0]
        self._session = session = _Session(engine, kwargs.get(name), config.max_length or sys.maxsize)
        session.runs_user_code = any(_is_users(each) for each in callees if each is not None)
        session.is_shared = session.runs_user_code and self._was_given_cache
        try:
            with torch.cuda.device(device) if (device := engine.device()).type == "cuda" else contextlib.nullcontext():
                yield
        finally:
            if is_seen:
                session.flush()
            session.close()
            self._session, self._defers = None, False  # type: ignore[misc]

    def _sample(
        self,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **kwargs: Any,
    ) -> Any:
        settings, config = (input_ids, logits_processor, stopping_criteria, generation_config), generation_config
        hooks = ("_sample", "_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
        is_usual = all(getattr(type(self._engine.model), each) is getattr(GenerationMixin, each) for each in hooks)
        is_usual &= vars(self).keys().isdisjoint(hooks) and not (synced_gpus or config.is_assistant)
        is_usual &= not (config.output_attentions or config.output_hidden_states or config.prefill_chunk_size)
        with self._in_session(input_ids, config, kwargs, [*logits_processor, *stopping_criteria, streamer]):
            if not is_usual or self._session.is_shared or self._session.cache is None or not config.use_cache:
                return super()._sample(*settings, synced_gpus, streamer, **kwargs)  # type: ignore[misc]
            self._defers = True  # type: ignore[misc]
            return _Loop(self, *settings, streamer).run(kwargs)

    def _beam_search(self, input_ids: Any, **kwargs: Any) -> Any:
        callees = [*kwargs["logits_processor"], *kwargs["stopping_criteria"]]
        with self._in_session(input_ids, kwargs["generation_config"], kwargs, callees):
            return super()._beam_search(input_ids, **kwargs)  # type: ignore[misc]


class _Generate:
    """Called as the model's `generate` is. `model` is a twin of the model whose `generate` this is."""

    def __init__(self, original: Any, steps: Any, layout: _Layout, replays: tuple[bool, bool]) -> None:
        model, self.function = original.__self__, original.__func__
        self.engine = _Engine(model, steps, layout, replays)
        self.usage, self.__wrapped__, kind = self.engine.usage, original, type(model)
        members = {"__module__": kind.__module__, "_runs_kernels": True}
        slots = {"__slots__": ("_session", "_defers", "_was_given_cache"), "_engine": self.engine}
        self.kind = type(kind.__name__, (_Generating, kind), members | slots)
        self.model = self.twin(type(kind.__name__, (kind,), {**members, "generate": staticmethod(self)}))

    def twin(self, kind: type) -> Any:
        twin: Any = object.__new__(kind)
        twin.__dict__ = vars(self.engine.model)
        return twin

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if type(self.engine.model) is not self.kind.__bases__[1]:
            self.usage._fell_back("the model's class has changed since the kernels were made")
            return self.__wrapped__(*args, **kwargs)
        twin = self.twin(self.kind)
        twin._session, twin._defers = None, False
        is_usual = self.function is GenerationMixin.generate
        twin._was_given_cache = not is_usual or any(isinstance(each, Cache) for each in kwargs.values())
        return self.function(twin, *args, **kwargs)
