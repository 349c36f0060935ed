"""Autograd through a loop that data ends. It traces one step's gradient, between two ops as the step itself is."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelwright.compiler.frontend import data_loops
from kernelwright.compiler.frontend.capture.ragged.conditions import clock, inputs_reached, masked, nodes_since
from kernelwright.compiler.frontend.capture.ragged.context import Condition, Restart, refuse, tracer

MAX_CONDITIONS = 62
Edge = tuple[Any, int]


class _Enter(torch.autograd.Function):
    """`anchor` leads to a trained input, or autograd would skip this if no first state did."""

    @staticmethod
    def forward(ctx: Any, loop: "Differentiated", anchor: Tensor, *state: Tensor) -> Any:
        given, ctx.loop, ctx.anchors = data_loops.enter(list(state), loop.serial), loop, 1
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
        return None, None, *[None] * len(gradients), *ctx.loop.enter_backward(gradients)


class Differentiated:
    """One loop. States go by their places."""

    def __init__(self, site: str, serial: int, state: list[Tensor]) -> None:
        trace = tracer()
        self.key, self.serial, self.conditions = (site, serial), serial, len(trace.conditions)
        later = trace.strategy.trained.get(self.key, {})
        self.trained = {
            at for at, x in enumerate(state) if (x.requires_grad or at in later) and torch.is_grad_enabled()
        }
        self.forms: list[Any] = [(each.shape, {"dtype": each.dtype, "device": each.device}) for each in state]
        self.reads: dict[int, set[int]] = {}
        """For each next state that has a gradient, the states to which that goes."""
        self.carried: dict[int, Tensor] = {}
        """In the backward pass: the gradients of the next states."""
        self.flags: dict[int, Tensor] = {}
        """For those that have none in some steps: whether they have one in this."""
        self.anchor = min(later.values(), default=None)

    def enter(self, state: list[Tensor]) -> list[Tensor]:
        anchor = state[0] if self.anchor is None else tracer().inputs[self.anchor]
        given = _Enter.apply(self, anchor, *state) if self.trained else data_loops.enter(state, self.serial)
        self.start = clock()
        return list(given)

    def with_conditions(self, bits: Tensor) -> Tensor:
        """A state, which has a bit for each of the body's conditions: whether it has held in any step."""
        if len(flags := [each.flag for each in tracer().conditions[self.conditions :]]) > MAX_CONDITIONS:
            refuse("a loop has too many branches with gradients")
        return functools.reduce(torch.bitwise_or, (x.long() * 2**at for at, x in enumerate(flags)), bits)

    def learn(self, new: list[Tensor]) -> None:
        """Starts the trace again if a state needs a gradient only after a step."""
        trace = tracer()
        later = [at for at, x in enumerate(new) if x.requires_grad and at not in self.trained]
        if not later or not torch.is_grad_enabled():
            return
        for at in later:
            if (place := min(inputs_reached(trace, [new[at]]), default=None)) is None:
                refuse("a loop trains a tensor that is neither an argument nor a parameter")
            trace.strategy.trained.setdefault(self.key, {})[at] = place
        raise Restart

    def leave(self, given: list[Tensor], new: list[Tensor], entered: Tensor, *settings: Any) -> list[Tensor]:
        """The first state is that of `with_conditions`."""
        trace = tracer()
        self.learn(new)
        if not self.trained:
            del trace.conditions[self.conditions :]
            for number in range(self.start, clock()):
                trace.conditional.pop(number, None)
            return list(data_loops.leave(given, new, entered, *settings, self.serial))
        self.watch(given[min(self.trained)].grad_fn, {at: x for at, x in enumerate(new) if x.requires_grad})
        trace.assumed += [entered.all()] * (self.reads.keys() != self.trained)  # or a result would have a gradient
        for number in range(self.start, clock()):
            trace.conditional[number].add(len(trace.conditions))
        results = _Leave.apply(self, (entered, *settings), *given, *new)
        for at, each in enumerate(trace.conditions[self.conditions :]):
            each.flag = (results[0] & 2**at) != 0
        trace.conditions.append(Condition(entered))
        return list(results)

    def watch(self, entry: Any, new: dict[int, Tensor]) -> None:
        """Marks each gradient that leaves the body, which is to be summed over the steps."""
        readers, keys = defaultdict[Any, set[int]](set), dict[Edge, int]()
        for at, each in new.items():
            nodes = nodes_since(self.start, [each.grad_fn])
            self.reads[at] = {place for node in nodes for x, place in node.next_functions if x is entry}
            for node in nodes:
                readers[node].add(at)
        for node, places in readers.items():
            outer = [
                None if edge[0] is None or edge[0] is entry or edge[0] in readers else keys.setdefault(edge, len(keys))
                for edge in node.next_functions
            ]
            node.register_hook(functools.partial(self.marked, places, outer))

    def marked(self, readers: set[int], keys: list[int | None], gradients: Sequence[Any], _: Any) -> tuple[Any, ...]:
        if (flag := self.flag(readers)) is not None:
            gradients = masked(flag, gradients)
        pairs = zip(gradients, keys, strict=True)
        return tuple(x if x is None or key is None else data_loops.summed(x, self.serial, key) for x, key in pairs)

    def flag(self, places: set[int]) -> Tensor | None:
        """Whether any of these next states has a gradient. None if that is the same in all steps."""
        live = sorted(places & self.carried.keys())
        if not live or not self.flags.keys() >= set(live):
            return None
        return functools.reduce(torch.logical_or, map(self.flags.__getitem__, live))

    def readers(self, place: int) -> set[int]:
        return {at for at, reads in self.reads.items() if place in reads}

    def zeros(self, at: int) -> Tensor:
        return torch.zeros(self.forms[at][0], **self.forms[at][1])

    def enter_backward(self, gradients: Sequence[Any]) -> list[Any]:
        live = {at for at, each in enumerate(gradients) if each is not None}
        steady = set(live)
        for _ in gradients:
            live |= {x for at in live for x in self.reads.get(at, ())}
            steady = {at for at in steady if self.readers(at) & steady}
        if places := sorted(live):
            first = [self.zeros(at) if gradients[at] is None else gradients[at] for at in places]
            flagged = sorted(live - steady)
            flags = [torch.full((), gradients[at] is not None, device=first[0].device) for at in flagged]
            given = data_loops.enter_backward([*first, *flags], self.serial)
            self.carried = dict(zip(places, given, strict=False))
            self.flags = dict(zip(flagged, given[len(places) :], strict=True))
        return [self.carried.get(at) if at in self.reads else None for at in range(len(gradients))]

    def leave_backward(self, gradients: Sequence[Any]) -> list[Any]:
        if not self.carried:
            return [None] * len(gradients)
        new = [self.zeros(at) if gradients[at] is None else gradients[at].clone() for at in self.carried]
        for at, old in self.flags.items():
            flag = self.flag(readers := self.readers(at) & self.carried.keys())
            new.append(torch.full_like(old, bool(readers)) if flag is None else flag.clone())
        results = data_loops.leave_backward([*self.carried.values(), *self.flags.values()], new, self.serial)
        found, self.carried, self.flags = dict(zip(self.carried, results, strict=False)), {}, {}
        return list(map(found.get, range(len(gradients))))
