"""One call of `generate`: it runs the model's steps on a workspace, and keeps transformers' cache object in step."""

from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from kernelwright.generation.runtime.workspace import _bucket, _Sizes


class _Refusal(Exception):
    """Holds why a step runs the original code."""


def _is_dynamic(cache: Any) -> bool:
    kinds = (DynamicLayer, DynamicSlidingWindowLayer)
    return type(cache) is DynamicCache and not cache.offloading and all(type(each) in kinds for each in cache.layers)


class _Session:
    CHUNK = 4096
    """The tokens of a prompt that run at once."""

    def __init__(self, engine: Any, cache: Any, longest: int) -> None:
        """The workspace never needs more than `longest` places."""
        self.engine, self.whole_cache, self.longest = engine, cache, longest
        self.cache: Any = cache.self_attention_cache if type(cache) is EncoderDecoderCache else cache
        self.space: Any = None
        self.decoding: Any = None
        """The state, the function and the operands of a step of one token, and the addresses of its weights."""
        self.length = self.flushed = 0
        """The positions that the workspace holds, and those that the cache object does."""
        self.seen: Any = None
        """The cache object's tensors, with their versions, when it last agreed with the workspace."""
        self.runs_user_code = self.is_shared = False
        """Between steps; and whether that code may hold the cache object."""

    def close(self) -> None:
        if self.space:
            self.engine.pool.give_back(self.space)
        self.space = self.decoding = self.seen = None

    # The cache object

    def tensors(self) -> list[Any]:
        return [each for layer in self.cache.layers for each in (layer.keys, layer.values) if each is not None]

    def is_as_seen(self) -> bool:
        now, versions = self.tensors(), not torch.is_inference_mode_enabled()
        if self.is_shared or self.seen is None or len(now) != len(self.seen):
            return False
        return all(x is y and (not versions or x._version == at) for x, (y, at) in zip(now, self.seen, strict=True))

    def note(self) -> None:
        self.seen = [(each, None if each.is_inference() else each._version) for each in self.tensors()]

    def flush(self) -> None:
        """Gives the cache object the positions that it lacks."""
        if self.flushed < self.length:
            for at, layer in enumerate(self.space.cache):
                self.cache.update(*(each[:, :, self.flushed : self.length] for each in layer), at)
            self.flushed = self.length
            self.note()

    def read_in(self) -> None:
        """A layer under a sliding window has only its last positions."""
        self.space.clear()
        ours = self.space.tensors
        for target, source in zip(ours, self.tensors(), strict=True) if self.length else ():
            target[:, :, self.length - source.shape[2] : self.length] = source
        self.flushed = self.length
        self.note()

    def check_layers(self, cache: Any, layers: Any, batch: int) -> None:
        held = [(x.keys, x.values) for x in cache.layers if x.keys is not None and x.keys.numel()]
        forms = [(k.shape[0], k.shape[1], k.shape[-1], v.shape[-1], k.dtype, k.device) for k, v in held]
        if forms != [(batch, *each, self.engine.layout.dtype, self.engine.device()) for each in layers]:
            raise _Refusal("its cache does not have the layers that the kernels were made for")

    # The workspace

    def allocate(self, sizes: _Sizes, needed: int) -> Any:
        sizes = sizes._replace(capacity=_bucket(max(needed, min(needed + self.engine.room, self.longest))))
        self.decoding = None
        try:
            return self.engine.pool.take(sizes, self.engine.device())
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "allocate" not in str(error):
                raise
        layout = self.engine.layout
        count = sizes.batch * sizes.capacity * sum(heads * (keys + values) for heads, keys, values in layout.layers)
        gigabytes = count * layout.dtype.itemsize / 1e9
        raise self.engine.error(
            f"The cache for {sizes.batch} sequences of {needed} tokens takes {gigabytes:.1f} GB, "
            "which does not fit. Use a smaller batch, or shorter sequences."
        )

    def make_room(self, needed: int) -> None:
        if needed > (old := self.space).sizes.capacity:
            self.space = new = self.allocate(old.sizes, needed)
            new.clear()
            for target, source in zip(new.tensors, old.tensors, strict=True):
                target[:, :, : self.length] = source[:, :, : self.length]
            new.mask[:, : old.sizes.capacity] = old.mask
            targets, sources = (torch.utils._pytree.tree_leaves((x.tokens, x.counters, x.encoded)) for x in (new, old))
            torch._foreach_copy_(targets, sources)
            self.engine.pool.give_back(old)

    def attach(self, batch: int, count: int, states: Any, encoder_mask: Any) -> None:
        """Makes the workspace agree with the cache object, with room for `count` more positions."""
        if self.space and self.space.sizes.batch == batch and self.is_as_seen():
            return self.make_room(self.length + count)
        if not _is_dynamic(self.cache):
            raise _Refusal(f"its cache is a {type(self.cache).__name__}, and not a plain DynamicCache")
        layout, sizes, length = self.engine.layout, _Sizes(batch, 0), self.cache.get_seq_length()
        if length:
            self.check_layers(self.cache, layout.layers, batch)
        if layout.crossed:
            self.check_layers(across := self.whole_cache.cross_attention_cache, layout.crossed, batch)
            encoder_mask = states.new_ones(states.shape[:2]) if encoder_mask is None else encoder_mask
            sizes = sizes._replace(encoded=states.shape[1], encoder_mask=encoder_mask.shape[1])
        if not (
            self.space
            and self.space.sizes._replace(capacity=0) == sizes
            and length + count <= self.space.sizes.capacity
        ):
            self.close()
            self.space = self.allocate(sizes, length + count)
        if layout.crossed:
            sources = [states, encoder_mask, *(x for each in across.layers for x in (each.keys, each.values))]
            torch._foreach_copy_(torch.utils._pytree.tree_leaves(self.space.encoded), sources)
        self.length = length
        return self.read_in()

    # Steps

    def run(self, tokens: Any, mask: Any, positions: Any, states: Any = None, encoder_mask: Any = None) -> Any:
        """The logits after the last of the tokens. Raises _Refusal, with the cache object as it was."""
        batch, count = tokens.shape
        self.attach(batch, count, states, encoder_mask)
        space, past = self.space, self.length
        if mask is not None and mask.shape != (batch, past + count):
            raise _Refusal("its attention mask is not as long as its cache and its tokens")
        if mask is not None and not past and not mask.any(1).all():
            raise _Refusal("a row of its batch is all padding")
        space.mask[:, : past + count] = True if mask is None else mask
        positions = torch.arange(past, past + count, device=space.device)[None] if positions is None else positions
        positions, chunk = positions.expand(batch, count), max(self.CHUNK // batch, 64)
        try:
            for first in range(0, count, chunk):
                logits = self.feed(tokens[:, first : first + chunk], positions[:, first : first + chunk])
        except _Refusal:
            self.length, self.seen = past, None
            raise
        return logits

    def feed(self, tokens: Any, positions: Any) -> Any:
        space = self.space
        space.start.fill_(self.length)
        if tokens.shape[1] == 1:
            space.tokens.copy_(tokens)
            space.positions.copy_(positions)
            self.decoding = self.decoding if self.decoding and self.is_current() else None
            return self.step()
        batch, count = tokens.shape
        length = -(-(count - 1) // (unit := max(64 // batch, 2))) * unit
        if batch * length <= self.engine.short and self.length + length <= min(
            space.sizes.capacity, self.engine.limit()
        ):
            return self.feed_padded(tokens, positions, length)
        given = (
            each.to(space.device, torch.long).clone(memory_format=torch.contiguous_format)
            for each in (tokens, positions)
        )
        _, run, operands, _ = self.engine.find(False, (*given, *space.arguments()[2:]))
        logits = run(*operands)[0]
        self.length += tokens.shape[1]
        space.start.fill_(self.length)
        space.positions.copy_(positions[:, -1:] + 1)
        return logits

    def feed_padded(self, tokens: Any, positions: Any, length: int) -> Any:
        """All but the last token run at one of a few lengths. Later steps overwrite what the padding wrote."""
        given = self.space.padded(tokens[:, :-1], positions[:, :-1], length)
        self.space.prefill(length, *self.engine.find(False, (*given, *self.space.arguments()[2:]))[1:])
        self.length += tokens.shape[1] - 1
        return self.feed(tokens[:, -1:], positions[:, -1:])

    def step(self) -> Any:
        """On the token that the workspace holds, with no look at the model."""
        self.make_room(self.length + 1)
        if not self.decoding:
            self.decoding = self.engine.find(True, self.space.arguments())
            self.held = [each.detach() for each in self.decoding[2] if torch.is_tensor(each)]  # in case weights move
        _, run, operands, weights = self.decoding
        logits = self.space.step(run, operands, weights if self.engine.replays else None)
        self.length += 1
        return logits

    def is_current(self) -> bool:
        """Whether the model is as it was when the step was last looked up."""
        state, _, _, weights = self.decoding
        return self.engine.weights(True, state) == weights
