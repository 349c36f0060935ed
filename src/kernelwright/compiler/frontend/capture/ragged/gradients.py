"""Autograd through a loop that data ends. It traces one step's gradient, between two ops as the step itself is."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelwright.compiler.frontend import data_loops
from kernelwright.compiler.frontend.capture.followers import stands_for
from kernelwright.compiler.frontend.capture.ragged.conditions import clock, masked, nodes_since
from kernelwright.compiler.frontend.capture.ragged.context import Restart, refuse, tracer
from kernelwright.compiler.frontend.capture.ragged.loop_reach import LoopReach, bit
from kernelwright.compiler.frontend.capture.ragged.numbers import Number
from kernelwright.compiler.frontend.capture.ragged.reach import (
    ALWAYS,
    FLAGS,
    SOURCES,
    edge_to,
    flag_of,
    inputs_reached,
    mask_unreached,
)
from kernelwright.compiler.frontend.capture.walks import Edge

Readers = dict[int, Tensor | None]
"""The next states that follow from something. One that does so only in some steps has a flag."""


class _Enter(torch.autograd.Function):
    """`anchor` leads to a trained input, or autograd would skip this if no first state did."""

    @staticmethod
    def forward(ctx: Any, loop: "Differentiated", anchor: Tensor, *state: Tensor) -> Any:
        given, ctx.loop = data_loops.enter(list(state), loop.serial), loop
        ctx.mark_non_differentiable(*(each for at, each in enumerate(given) if at not in loop.trained))
        ctx.set_materialize_grads(False)
        return tuple(given)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return None, None, *ctx.loop.leave_backward(gradients)


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: "Differentiated", settings: Any, *tensors: Tensor) -> Any:
        given, new, ctx.loop = list(tensors[: len(tensors) // 2]), list(tensors[len(tensors) // 2 :]), loop
        results = data_loops.leave(given, new, *settings, loop.serial)
        ctx.mark_non_differentiable(*(each for at, each in enumerate(results) if at not in loop.reads))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return None, None, *[None] * len(gradients), *ctx.loop.enter_backward(gradients, ctx.metadata.get(FLAGS, {}))


class Differentiated:
    """One loop. States go by their places."""

    def __init__(self, site: str, serial: int, state: list[Tensor]) -> None:
        trace = tracer()
        self.key, self.serial = (site, serial), serial
        later = trace.strategy.trained.get(self.key, ())
        self.trained = {
            at for at, x in enumerate(state) if (x.requires_grad or at in later) and torch.is_grad_enabled()
        }
        self.forms: list[Any] = [(each.shape, {"dtype": each.dtype, "device": each.device}) for each in state]
        self.reads: dict[int, set[int]] = {}
        """For each next state that has a gradient, the states to which that goes."""
        self.readers: dict[int, Readers] = {}
        """For each state."""
        self.carried: dict[int, Tensor] = {}
        """In the backward pass: the gradients of the next states."""
        self.flags: dict[int, Tensor] = {}
        """For those that have none in some steps: whether they have one in this."""

    def enter(self, state: list[Tensor]) -> list[Tensor]:
        if not self.trained:
            given = data_loops.enter(state, self.serial)
        else:
            anchor = next((each for each in tracer().inputs if getattr(each, "requires_grad", False)), state[0])
            bits = [Number.of(bit(at)).data for at in range(len(self.trained))]
            given = _Enter.apply(self, anchor, *state, *bits)
            self.entry, self.bits = given[min(self.trained)].grad_fn, list(given[len(state) :])
            self.entry.metadata[SOURCES] = {
                at: {} if node is None else {edge_to(node, place): ALWAYS}
                for at, (node, place) in enumerate(self.entry.next_functions[1:])
            }
            for pair in zip(given, state, strict=False):
                stands_for(*pair)
        self.start = clock()
        return list(given[: len(state)])

    def learn(self, new: list[Tensor]) -> None:
        """Starts the trace again if a state needs a gradient only after a step."""
        later = {at for at, x in enumerate(new) if x.requires_grad and at not in self.trained}
        if later and torch.is_grad_enabled():
            if not self.trained and not any(inputs_reached(new[at], tracer().inputs) for at in later):
                refuse("a loop trains a tensor that is neither an argument nor a parameter")
            tracer().strategy.trained.setdefault(self.key, set()).update(later)
            raise Restart

    def leave(self, given: list[Tensor], new: list[Tensor], entered: Tensor, *settings: Any) -> list[Tensor]:
        trace = tracer()
        self.learn(new)
        if not self.trained:
            for number in range(self.start, clock()):
                trace.conditional.pop(number, None)
            return list(data_loops.leave(given, new, entered, *settings, self.serial))
        trained = {at: x for at, x in enumerate(new) if x.requires_grad}
        reach = LoopReach(self.entry, self.start, sorted(self.trained), trained)
        mask_unreached(trained.values(), self.start)
        self.watch(trained, reach)
        trace.assumed += [entered.all()] * (self.reads.keys() != self.trained)  # or a result would have a gradient
        bits = reach.next_bits(self.bits)
        results = _Leave.apply(self, (entered, *settings), *given, *self.bits, *new, *bits)
        if trained:
            results[min(trained)].grad_fn.metadata[SOURCES] = reach.sources(entered, results[len(new) :])
        for result, old, value in zip(results, given, new, strict=False):
            stands_for(result, stands_for(old, value))
        return list(results[: len(new)])

    def watch(self, new: dict[int, Tensor], reach: LoopReach) -> None:
        """Marks each gradient that leaves the body, which is to be summed over the steps."""
        entry, readers, keys = self.entry, defaultdict[Any, set[int]](set), dict[Edge, int]()
        flag = functools.cache(lambda terms: None if terms == ALWAYS else flag_of(terms).reshape(()))
        for at, each in new.items():
            nodes = nodes_since(self.start, [each.grad_fn])
            self.reads[at] = set(reach.states[at])
            for node in nodes:
                readers[node].add(at)
        for at in self.trained:
            self.readers[at] = {x: flag(ways[at]) for x, ways in reach.states.items() if at in ways}
        for node, places in readers.items():
            ways = {at: reach.nodes[node].get(at, ALWAYS) for at in places}
            is_alike = len(set(ways.values())) == 1  # then `mask_unreached` has seen to it
            flags = {at: None if is_alike else flag(terms) for at, terms in ways.items()}
            outer = [
                None if edge[0] is None or edge[0] is entry or edge[0] in readers else keys.setdefault(edge, len(keys))
                for edge in node.next_functions
            ]
            node.register_hook(functools.partial(self.marked, flags, outer))

    def marked(self, readers: Readers, keys: list[int | None], gradients: Sequence[Any], _: Any) -> tuple[Any, ...]:
        if (flag := self.flag(readers)) is not None:
            gradients = masked(flag, gradients)
        pairs = zip(gradients, keys, strict=True)
        return tuple(x if x is None or key is None else data_loops.summed(x, self.serial, key) for x, key in pairs)

    def flag(self, readers: Readers) -> Tensor | None:
        """Whether any of them sends a gradient. None if that is the same in all steps."""
        live = sorted(readers.keys() & self.carried.keys())
        ways = [[x for x in (self.flags.get(at), readers[at]) if x is not None] for at in live]
        if not ways or not all(ways):
            return None
        return functools.reduce(torch.logical_or, (functools.reduce(torch.logical_and, each) for each in ways))

    def zeros(self, at: int) -> Tensor:
        return torch.zeros(self.forms[at][0], **self.forms[at][1])

    def enter_backward(self, gradients: Sequence[Any], are_given: dict[int, Tensor]) -> list[Any]:
        live = {at for at, each in enumerate(gradients) if each is not None}
        steady = live - are_given.keys()
        for _ in gradients:
            live |= {x for at in live for x in self.reads.get(at, ())}
            steady = {at for at in steady if any(self.readers[at].get(x, False) is None for x in steady)}
        if places := sorted(live):
            first = [self.zeros(at) if gradients[at] is None else gradients[at] for at in places]
            flagged = sorted(live - steady)
            flags = [torch.full((), gradients[at] is not None, device=first[0].device) for at in flagged]
            flags = [
                x & are_given[at].reshape(()) if at in are_given else x for at, x in zip(flagged, flags, strict=True)
            ]
            given = data_loops.enter_backward([*first, *flags], self.serial)
            self.carried = dict(zip(places, given, strict=False))
            self.flags = dict(zip(flagged, given[len(places) :], strict=True))
        return [self.carried.get(at) if at in self.reads else None for at in range(len(gradients))]

    def leave_backward(self, gradients: Sequence[Any]) -> list[Any]:
        if not self.carried:
            return [None] * len(gradients)
        new = [self.zeros(at) if gradients[at] is None else gradients[at].clone() for at in self.carried]
        for at, old in self.flags.items():
            flag, is_read = self.flag(self.readers[at]), not self.carried.keys().isdisjoint(self.readers[at])
            new.append(torch.full_like(old, is_read) if flag is None else flag.clone())
        results = data_loops.leave_backward([*self.carried.values(), *self.flags.values()], new, self.serial)
        found, self.carried, self.flags = dict(zip(self.carried, results, strict=False)), {}, {}
        return list(map(found.get, range(len(gradients))))
