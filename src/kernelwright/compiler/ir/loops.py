"""A loop over time: in the graph as it was written, in the graph as one kernel's results, and as that kernel."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kernelwright.compiler.ir.contractions import Read
from kernelwright.compiler.ir.graph import Node
from kernelwright.compiler.ir.index import Axis
from kernelwright.compiler.ir.kernel import Kernel, Store
from kernelwright.compiler.ir.tiling import Payload
from kernelwright.compiler.ir.values import Buffer, Op, ReduceOp, Value, walk

FEW_STEPS = 64
"""Up to this many, a loop is unrolled if it fits no kernel, or if that measures faster."""


@dataclass(frozen=True, eq=False, repr=False)
class Carried(Node):
    """A state, as a step finds it."""

    first: Node

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.first,)


@dataclass(frozen=True, eq=False, repr=False)
class Sliced(Node):
    """`steps[t]` in step t."""

    steps: Node

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.steps,)


@dataclass(frozen=True, eq=False, repr=False)
class Loop(Node):
    """Its body is what follows from its `Carried` and `Sliced` nodes. The first passes replace it."""

    count: int
    states: tuple[Carried, ...]
    nexts: tuple[Node, ...]
    outputs: tuple[Node, ...]

    @property
    def operands(self) -> tuple[Node, ...]:
        return (*self.states, *self.nexts, *self.outputs)


@dataclass(frozen=True, eq=False, repr=False)
class LoopResult(Node):
    """One of: each state after the last step, and then each output of all steps, stacked."""

    loop: Loop
    result: int

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.loop,)


@dataclass(frozen=True)
class OnChip(Payload):
    """The kernel is a `LoopKernel`."""

    may_overwrite = False


class State(NamedTuple):
    held: Value
    """Stands for it, in a step and after the last."""
    first: Value
    next: Value


@dataclass(frozen=True, eq=False)
class LoopKernel(Kernel):
    """The first inner axis is time. A program holds all of each other one, and a store without time comes last."""

    states: tuple[State, ...] = ()

    @property
    def time(self) -> Axis:
        return self.inner[0]

    @property
    def payload(self) -> Payload:
        return OnChip()

    @cached_property
    def values(self) -> list[Value]:
        return list(walk([*(x for state in self.states for x in state), *(each.value for each in self.stores)]))

    @cached_property
    def fingerprint(self) -> str:
        wiring = (Store(self.writes[0], self.stores[0].offset, each) for state in self.states for each in state)
        return Kernel(self.outer, self.inner, (*self.stores, *wiring)).fingerprint

    def in_step(self, store: Store) -> bool:
        return self.time in store.offset.axes

    @cached_property
    def step_roots(self) -> list[Value]:
        return [*(each.next for each in self.states), *(each.value for each in self.stores if self.in_step(each))]

    @cached_property
    def fixed(self) -> list[Value]:
        """What the steps need that is the same in all."""
        moving = {each.held for each in self.states}
        for value in self.values:
            moving |= {value} if self.time in value.axes or not moving.isdisjoint(value.operands) else set()
        return [each for each in walk(self.step_roots) if each not in moving]

    def factors(self, fold: Value, held: frozenset[Axis]) -> list[tuple[Value, Axis]] | None:
        """If it is a product of two matrices within the axes `held`: each, with its axis that is not summed."""
        match fold:
            case ReduceOp(kind="sum", over=(k,), inputs=(Op(op="mul", inputs=(a, b)),)):
                sides = [each.axes & held - {k} for each in (a, b)]
                if k in a.axes & b.axes and [*map(len, sides)] == [1, 1] and sides[0] != sides[1]:
                    return [(each, min(side)) for each, side in zip((a, b), sides, strict=True)]
        return None


@dataclass(frozen=True, eq=False, repr=False)
class Stepped(Node):
    """One result of a loop that runs as a kernel. All that are needed share it."""

    reads: tuple[Read, ...]
    routine: Callable[[Sequence[Value], Mapping[int, Buffer]], LoopKernel]
    """From the values that it reads, and the buffers of the results."""
    result: int

    @property
    def operands(self) -> tuple[Node, ...]:
        return tuple(each.node for each in self.reads)
