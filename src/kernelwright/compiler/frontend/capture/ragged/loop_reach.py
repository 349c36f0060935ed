"""Where the gradient of each result of a loop goes in eager. That can depend on the number of steps, and on branches.

Each state that has a gradient carries an integer, with a bit for each source that its value follows from so far.
A source is a first state, or the tensors from outside that the body reads alike.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelwright.compiler.frontend.capture.ragged.context import refuse
from kernelwright.compiler.frontend.capture.ragged.reach import (
    ALWAYS,
    NEVER,
    SOURCES,
    Terms,
    flag_of,
    is_since,
    reached,
    when,
)
from kernelwright.compiler.frontend.capture.walks import Edge

MAX_BITS = 62
Sets = dict[int, set[int]]


def bit(source: int) -> int:
    return int(2**source) if source < MAX_BITS else refuse("a loop has too many states and branches with gradients")


class LoopReach:
    """States go by their places, and sources by their bits. The first sources are the `trained` states."""

    def __init__(self, entry: Any, start: int, trained: Sequence[int], new: dict[int, Tensor]) -> None:
        self.trained = trained
        self.states: dict[int, dict[int, Terms]] = {at: {} for at in trained}
        """For each next state, the states that it follows from in one step, and when."""
        self.outer: dict[int, dict[int, Terms]] = {at: {} for at in trained}
        """And the sources from outside."""
        self.nodes = defaultdict[Any, dict[int, Terms]](dict)
        """For the body's nodes: the next states that follow from each, and when."""
        readers, alike = defaultdict[Edge, dict[int, Terms]](dict), defaultdict[Any, list[Edge]](list)
        for at, each in new.items():
            for edge, terms in reached([each], start).items():
                if edge[0] is entry:
                    self.states[at][edge[1]] = terms
                elif not is_since(start, edge[0]):
                    readers[edge][at] = terms
                elif SOURCES not in edge[0].metadata:
                    self.nodes[edge[0]][at] = terms
        for edge, ways in readers.items():
            alike[tuple(ways.items())].append(edge)
        for source, pairs in enumerate(alike, len(trained)):
            for at, terms in pairs:
                self.outer[at][source] = terms
        self.edges = [*(list(entry.metadata[SOURCES][at]) for at in trained), *alike.values()]

    def next_bits(self, bits: Sequence[Tensor]) -> list[Tensor]:
        old, new = dict(zip(self.trained, bits, strict=True)), []
        for at in self.trained:
            ways: list[tuple[Any, Terms]] = [(old[x], terms) for x, terms in self.states[at].items()]
            ways += [(bit(x), terms) for x, terms in self.outer[at].items()]
            parts = (x if terms == ALWAYS else flag_of(terms).long() * x for x, terms in ways)
            new.append(functools.reduce(torch.bitwise_or, parts, torch.zeros_like(old[at])))
        return new

    def after_steps(self, counts: Callable[[Terms], bool], join: Callable[[set[int], set[int]], set[int]]) -> Sets:
        """The sources of each state after one step, joined with those after any more."""

        def step(old: Sets) -> Sets:
            outer = {at: {x for x, terms in ways.items() if counts(terms)} for at, ways in self.outer.items()}
            return {at: outer[at].union(*(old[x] for x, y in self.states[at].items() if counts(y))) for at in old}

        found = step({at: {source} for source, at in enumerate(self.trained)})
        while (joined := {at: join(found[at], each) for at, each in step(found).items()}) != found:
            found = joined
        return found

    def sources(self, entered: Tensor, bits: Sequence[Tensor]) -> dict[int, dict[Edge, Terms]]:
        """For each result, given the last bits. Most loops need none of those, and then do not carry them."""
        certain = self.after_steps(ALWAYS.__eq__, set.intersection)
        possible = self.after_steps(lambda _: True, set.union)
        some_steps, no_steps = when(entered, self), when(~entered, self)
        found = {at: defaultdict[Edge, Terms](lambda: NEVER) for at in self.trained}
        for first, (at, last) in enumerate(zip(self.trained, bits, strict=True)):
            for source in sorted(possible[at] | {first}):
                terms = no_steps if source == first else NEVER
                if source in possible[at] and self.edges[source]:
                    terms |= some_steps if source in certain[at] else when((last & bit(source)) != 0)
                for edge in self.edges[source]:
                    found[at][edge] |= terms
        return dict(found)
