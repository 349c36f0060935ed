"""Times a whole plan's steps in their order, as one CUDA graph.

A step that is timed alone meets cold caches, a cool GPU and an idle queue. In the model it reads what the step before
it left in the cache, may start before that ends, and runs at the clock that the whole allows.
"""

import itertools
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from kernelwright.compiler.api import (
    LIBRARY_CALL,
    Buffer,
    Capture,
    Kernel,
    Plan,
    Program,
    Step,
    size_hint,
    step_key,
    symbols_in,
)
from kernelwright.search.autotune.timer import FLUSH_BYTES, example

ROUNDS, LEAST_ROUNDS, RACE_MS, SAMPLE_MS = 9, 3, 400.0, 4.0
Runs = Mapping[str, Callable[..., Any]]
"""The function of each step, by its key. A step that has none is left out."""


def _form(buffer: Buffer) -> object:
    return buffer.shape, buffer.strides, buffer.dtype, buffer.indices, buffer.is_weight


def _takes_any_values(step: Step) -> bool:
    """Other calls may assert something of their operands, so they get the usual examples, as all integers do."""
    return isinstance(step, Kernel) or step.call.reason == LIBRARY_CALL


class InPlace:
    def __init__(self, device: str, own: Mapping[Buffer, torch.Tensor]) -> None:
        """`own` are the task's own indices."""
        self.device, self.own = device, own
        self.examples: dict[object, Any] = {}

    def example(self, buffer: Buffer, copy: int) -> Any:
        """A matrix of weights keeps the size of what it multiplies, since the power drawn depends on the values."""
        if (key := (_form(buffer), copy)) not in self.examples:
            symbols = symbols_in([*buffer.shape, *(buffer.strides or ())])
            made = self.examples[key] = example(buffer, self.device, True, {each: each.hint for each in symbols})
            is_matrix = buffer.is_weight and len(buffer.shape) > 1 and buffer.dtype.is_floating_point
            if isinstance(made, torch.Tensor) and is_matrix and all(made.stride()) and made.numel():
                made.sub_(1).mul_(math.sqrt(12 / made[0].numel()))
        return self.examples[key]

    def sequence(self, program: Program, runs: Runs) -> Callable[[], None]:
        """Weights of one shape take turns among as many examples as it takes to overflow the cache."""
        weights = [each for each in program.inputs.values() if each.is_weight]
        copies = 1 + FLUSH_BYTES // max(sum({_form(each): each.nbytes for each in weights}.values()), 1)
        seen, turns, last = Counter[object](), dict[Buffer, int](), program.last_uses()
        for each in weights:
            turns[each] = seen[_form(each)] % copies
            seen[_form(each)] += 1
        steps = [(at, step, runs[key]) for at, step in enumerate(program.steps) if (key := step_key(step)) in runs]

        def run() -> None:
            live: dict[Buffer, Any] = {}
            for at, step, function in steps:
                known = {**self.own, **live} if _takes_any_values(step) else self.own
                reads = [
                    known[x] if x in known else self.example(x, turns.get(x, 0)) for x in dict.fromkeys(step.reads)
                ]
                sizes = {each: each.hint for each in step.symbols}
                if isinstance(step, Kernel):
                    results = [live[x] if x in live else example(x, self.device, False, sizes) for x in step.writes]
                    function(*reads, *results, *sizes.values())
                else:
                    results = [function(*reads, *sizes.values())]
                live |= {x: new for x, new in zip(step.writes, results, strict=True) if _can_stand_for(x, new)}
                live = {each: tensor for each, tensor in live.items() if last[each] > at}

        return run

    def times(self, rivals: Sequence[tuple[Plan, Runs]]) -> list[float]:
        """Milliseconds of each, taking turns with no pause."""

        def whole(parts: list[Callable[[], None]]) -> None:
            for part in parts:
                part()

        calls, graphs = [], list[Any]()
        for plan, runs in rivals:
            parts = [self.sequence(each, runs) for each in plan.programs]
            (call := partial(whole, parts))()
            if self.device != "cpu":
                graphs.append(Capture.of(call, *graphs[:1])[0])
            calls.append(graphs[-1].replay if graphs else call)
        first = max(self.elapsed_ms([(each, 1) for each in calls]))
        repeats = math.ceil(SAMPLE_MS / first)
        rounds = min(max(int(RACE_MS / (first * repeats * len(calls))), LEAST_ROUNDS), ROUNDS)
        order = [(turn + at) % len(calls) for turn in range(rounds) for at in range(len(calls))]
        found = list(zip(order, self.elapsed_ms([(calls[at], repeats) for at in order]), strict=True))
        return [statistics.median(ms / repeats for at, ms in found if at == which) for which in range(len(calls))]

    def elapsed_ms(self, samples: Sequence[tuple[Callable[[], None], int]]) -> list[float]:
        def now() -> Any:
            if self.device == "cpu":
                return time.perf_counter() * 1e3
            (event := torch.cuda.Event(enable_timing=True)).record()
            return event

        marks = [now()]
        for call, repeats in samples:
            for _ in range(repeats):
                call()
            marks.append(now())
        if self.device == "cpu":
            return [end - start for start, end in itertools.pairwise(marks)]
        marks[-1].synchronize()
        return [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]


def _can_stand_for(buffer: Buffer, tensor: object) -> bool:
    if not isinstance(tensor, torch.Tensor) or tensor.dtype != buffer.dtype or not buffer.dtype.is_floating_point:
        return False
    wanted = (tuple(map(size_hint, each)) for each in (buffer.shape, buffer.strides or ()))
    return (tensor.shape, tensor.stride(), tensor.storage_offset()) == (*wanted, 0)
