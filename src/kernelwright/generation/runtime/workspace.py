"""The static cache, and the CUDA graph that steps on it."""

import contextlib
import threading
from typing import Any, NamedTuple

import torch

from kernelwright.compiler.emit.runtime.replay import _Capture


class _Layout(NamedTuple):
    """Of a model's cache. A layer is the heads and the features of its keys, and the features of its values."""

    dtype: torch.dtype
    layers: list[tuple[int, int, int]]
    crossed: list[tuple[int, int, int]]
    """For cross-attention."""
    encoder_width: int


class _Sizes(NamedTuple):
    batch: int
    capacity: int
    encoded: int = 0
    """Positions of an encoder's states, and then of its mask."""
    encoder_mask: int = 0


def _bucket(length: int) -> int:
    """A capacity with room to grow, which wastes at most a quarter of a long cache."""
    unit = max(256, 1 << max(length.bit_length() - 3, 0))
    return -(-length // unit) * unit


class _Workspace:
    """All that a step reads and writes, at addresses that a graph can keep."""

    def __init__(self, layout: _Layout, sizes: _Sizes, device: torch.device) -> None:
        self.sizes, self.device, batch = sizes, device, sizes.batch
        self.stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self.graph: Any = None
        self.logits: Any = None
        self.weights: Any = None
        """The addresses that the graph has for them."""
        self.sampler: tuple[Any, Any, Any] = (None, None, None)
        """Its settings, its scores and its graph."""
        self.prompts: dict[int, tuple[Any, ...]] = {}
        """By length, a padded prompt's tokens and positions."""
        self.prompt_graphs: tuple[Any, dict[int, Any]] = (None, {})
        """The weights' addresses, and by length a graph; None after one run."""

        def tensors(layers: Any, length: int) -> list[tuple[Any, ...]]:
            return [tuple(empty(batch, heads, length, each) for each in widths) for heads, *widths in layers]

        def empty(*shape: int, dtype: torch.dtype = layout.dtype) -> torch.Tensor:
            return torch.empty(shape, dtype=dtype, device=device)

        with torch.inference_mode(False):
            self.tokens, self.counters = empty(batch, 1, dtype=torch.long), empty(2 + batch, dtype=torch.long)
            self.start, self.positions = self.counters[0], self.counters[2:].view(batch, 1)
            self.mask = empty(batch, sizes.capacity, dtype=torch.bool)
            self.cache = tensors(layout.layers, sizes.capacity)
            self.encoded: tuple[Any, ...] = ()
            if sizes.encoded:
                states, mask = (
                    empty(batch, sizes.encoded, layout.encoder_width),
                    empty(batch, sizes.encoder_mask, dtype=torch.long),
                )
                self.encoded = states, mask, tensors(layout.crossed, sizes.encoded)
        self.tensors = [each for layer in self.cache for each in layer]
        self.nbytes = sum(each.nbytes for each in self.tensors)

    def clear(self) -> None:
        """A masked value is still multiplied by zero, so none may be NaN."""
        torch._foreach_zero_(self.tensors)
        self.mask.fill_(True)

    def arguments(self) -> tuple[Any, ...]:
        """Of a step of one token."""
        return self.tokens, self.positions, self.start, self.mask, self.cache, self.encoded

    def step(self, run: Any, operands: tuple[Any, ...], weights: Any) -> Any:
        """The logits, which the next step may overwrite. It leaves the greedy choices in `tokens`.

        `weights` is None if no graph can replay this step.
        """

        def work() -> Any:
            logits = run(*operands)[0]
            self.counters.add_(1)
            return logits

        if weights is None:
            return work()
        if self.graph is not None and (weights is self.weights or weights == self.weights):
            self.weights = weights
            self.graph.replay()
            return self.logits
        self.graph, logits = None, work()
        with _Capture.lock, torch.inference_mode(False), torch.no_grad():
            (self.graph, self.logits), self.weights = _Capture.of(work), weights
        return logits

    def padded(self, tokens: Any, positions: Any, length: int) -> tuple[Any, ...]:
        """With their last ones repeated, at addresses that a graph can keep."""
        with torch.inference_mode(False):
            if length not in self.prompts:
                self.prompts[length] = tuple(self.tokens.new_empty(len(tokens), length) for _ in range(2))
        for own, given in zip(self.prompts[length], (tokens, positions), strict=True):
            own[:, : given.shape[1]], own[:, given.shape[1] :] = given, given[:, -1:]
        return self.prompts[length]

    def prefill(self, length: int, run: Any, operands: tuple[Any, ...], weights: Any) -> None:
        """Of a padded prompt, by a graph from its third time on. Only the cache outlasts it, so they share memory."""
        if weights != self.prompt_graphs[0]:
            self.prompt_graphs = weights, {}
        if graph := (graphs := self.prompt_graphs[1]).get(length):
            return graph.replay()
        run(*operands)
        if length in graphs and self.stream:
            with _Capture.lock, torch.inference_mode(False), torch.no_grad():
                graph = _Capture.of(lambda: run(*operands), next(filter(None, graphs.values()), None))[0]
        graphs[length] = graph
        return None

    def sample(self, scores: Any, settings: Any, draw: Any) -> None:
        """Leaves in `tokens` what `draw` makes of the scores, by a graph if it had these settings before."""
        known, held, graph = self.sampler
        with _Capture.lock, torch.inference_mode(False), torch.no_grad():
            if known != settings or held.shape != scores.shape:
                self.sampler = settings, scores.to(torch.float32, copy=True), None
                return draw(self.sampler[1])
            held.copy_(scores)
            self.sampler = known, held, graph or _Capture.of(lambda: draw(held))[0]
            return self.sampler[2].replay()


class _Pool:
    """Keeps the last few workspaces, with their graphs. One serves one call at a time, on one stream."""

    MOST, MOST_BYTES = 4, 2 << 30

    def __init__(self, layout: _Layout) -> None:
        self.layout, self.lock, self.spare = layout, threading.Lock(), list[_Workspace]()

    def take(self, sizes: _Sizes, device: torch.device) -> _Workspace:
        wanted = sizes, device, torch.cuda.current_stream(device) if device.type == "cuda" else None
        with self.lock:
            if found := next((each for each in self.spare if (each.sizes, each.device, each.stream) == wanted), None):
                self.spare.remove(found)
                return found
        with contextlib.suppress(torch.OutOfMemoryError):
            return _Workspace(self.layout, sizes, device)
        with self.lock:
            self.spare.clear()
        return _Workspace(self.layout, sizes, device)

    def give_back(self, space: _Workspace) -> None:
        with self.lock:
            self.spare += [space] * (space.nbytes <= self.MOST_BYTES)
            while len(self.spare) > self.MOST or sum(each.nbytes for each in self.spare) > self.MOST_BYTES:
                del self.spare[0]
