"""Prints a loop over time: each task takes a part of the states through every step, in arrays that stay in cache."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from kernelwright.compiler.codegen.base import Function, Generator, Rendered, generates
from kernelwright.compiler.codegen.cpp.generator import rendered, reserved_names
from kernelwright.compiler.codegen.cpp.printer import CppPrinter
from kernelwright.compiler.codegen.cpp.schedule import Schedule
from kernelwright.compiler.ir.index import Axis
from kernelwright.compiler.ir.kernel import Kernel, Store
from kernelwright.compiler.ir.loops import LoopKernel, OnChip
from kernelwright.compiler.ir.ops import HEAVY, OPS
from kernelwright.compiler.ir.values import Computed, Load, Op, ReduceOp, Score, Value, walk
from kernelwright.compiler.target import Target

CACHED_BYTES, MOST_VECTORS = 16 << 10, 64


@dataclass(frozen=True)
class Task:
    vectors: int
    """Along the lanes' axis, if its positions are independent."""


def _lanes_axis(kernel: LoopKernel, lanes: int) -> Axis | None:
    """One of the largest state's: independent if that fills the lanes, and as late in memory as can be."""
    state = max((each.held for each in kernel.states), key=lambda x: math.prod(axis.extent for axis in x.axes))
    assert isinstance(state, Score)
    backwards = [atom for at in state.at for atom, _ in at.terms if isinstance(atom, Axis)][::-1]
    matrix = [axis for axis in backwards[:2] if any(axis not in each.axes for each in _large_loads(kernel))]
    wanted = [axis for axis in (*matrix, *backwards[:1]) if axis in kernel.outer and 2 * axis.extent >= lanes]
    is_first = bool(backwards) and backwards[0] in wanted
    return next(
        iter(backwards[:1] if is_first else [x for x in wanted if not _is_strided(kernel, x)] or backwards), None
    )


def _large_loads(kernel: LoopKernel) -> list[Load]:
    return [each for each in kernel.loads if kernel.time in each.axes and not each.axes.isdisjoint(kernel.inner[1:])]


def _is_strided(kernel: LoopKernel, axis: Axis) -> bool:
    return any(each.offset.stride(axis) not in (0, 1) for each in kernel.loads if kernel.time in each.axes)


@generates(OnChip, "cpp")
class CppLoop(Generator):
    def most(self, kernel: Kernel) -> int:
        assert isinstance(kernel, LoopKernel)
        axis, lanes = _lanes_axis(kernel, self.target.vector_lanes), self.target.vector_lanes
        return min(-(-axis.extent // lanes), MOST_VECTORS) if axis and axis in kernel.outer else 1

    def seeds(self, kernel: Kernel) -> list[Task]:
        """As wide as leaves work for each thread. Products want several vectors; else the state stays in cache."""
        assert isinstance(kernel, LoopKernel)
        lanes, axis = self.target.vector_lanes, _lanes_axis(kernel, self.target.vector_lanes)
        held = frozenset([*kernel.inner[1:], *filter(None, [axis])])
        depth = max(math.prod(x.extent for x in each.held.axes & held - {axis}) for each in kernel.states)
        wanted = 8 if any(kernel.factors(x, held) for x in kernel.values) else CACHED_BYTES // (4 * lanes * depth)
        vectors = max(min(wanted, self.most(kernel), kernel.rows // lanes // self.target.threads), 1)
        return [Task(1 << vectors.bit_length() - 1)]

    def is_valid(self, kernel: Kernel, task: Task) -> bool:
        return 1 <= task.vectors <= self.most(kernel)

    def render(self, kernel: Kernel, task: Task, name: str, checks: bool) -> Rendered:
        assert isinstance(kernel, LoopKernel)
        return rendered([LoopPrinter(kernel, task, self.target)], name, checks)


@dataclass(frozen=True)
class Array:
    name: str
    axes: tuple[Axis, ...]
    """If it is filled in vectors, along the last."""


class LoopPrinter(CppPrinter):
    LOCALS = "first end held Held row rows block at"

    def __init__(self, kernel: LoopKernel, task: Task, target: Target) -> None:
        lanes, reserved = target.vector_lanes, {*reserved_names(), *self.LOCALS.split()}
        super().__init__(kernel, _lanes_axis(kernel, lanes), Schedule(), lanes, target.threads, reserved)
        self.loop_kernel, self.main, self.width = kernel, self.vector, task.vectors * lanes
        self.split = self.main if self.main in kernel.outer else None
        self.own = tuple(self.lanes_last([*kernel.inner[1:], *filter(None, [self.split])]))
        """The axes that a task walks."""
        self.arrays: dict[Value, Array] = {}
        self.members: list[str] = []
        self.sums = 24 if lanes == 16 else 12
        """That fit in registers."""

    def is_centre(self, fold: ReduceOp) -> bool:
        """Four sums also hide the latency of an addition."""
        return True

    def may_be_long(self, loops: Sequence[Axis]) -> bool:
        return math.prod(map(self.steps, loops)) > 512

    @contextlib.contextmanager
    def loop(self, axis: Axis) -> Iterator[None]:
        if axis != self.split:
            with super().loop(axis):
                yield
            return
        with self.block(f"for (long {axis.name} = first; {axis.name} < end; {axis.name} += {self.lanes}) {{", "}"):
            if axis.extent % self.lanes:
                self.line(f"const Live {(name := self.names.fresh('live'))} = first_lanes(end - {axis.name});")
                self.tail = name
            yield
            self.tail = ""

    @contextlib.contextmanager
    def nest(self, axes: Sequence[Axis]) -> Iterator[None]:
        """Loops in which each array stands for its value."""
        with contextlib.ExitStack() as loops:
            loops.enter_context(self.scope() if axes else self.block("{", "}"))
            for axis in axes:
                loops.enter_context(self.loop(axis))
            self.known.update({value: self.element(array) for value, array in self.arrays.items()})
            yield

    def axes_of(self, axes: frozenset[Axis]) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.own if axis in axes)

    def size(self, array: Array, dim: int) -> int:
        axis = array.axes[dim]
        return self.width if axis == self.split else axis.extent + -axis.extent % self.lanes * (axis == array.axes[-1])

    def allocate(self, noun: str, axes: tuple[Axis, ...], copies: str = "") -> Array:
        array = Array(name := self.names.fresh(noun), axes)
        sizes = "".join(f"[{self.size(array, dim)}]" for dim in range(len(axes)))
        self.members.append(f"alignas(64) float {name}{copies}{sizes};")
        return Array(f"held->{name}", axes)

    def element(self, array: Array) -> str:
        text = array.name + "".join(f"[{x.name}{' - first' * (x == self.split)}]" for x in array.axes)
        return f"(*(floats*)&{text})" if self.vector in array.axes else text

    def fill(self, array: Array, value: Value) -> None:
        """What needs only loads is converted in vectors, even if it has no lanes where it is read."""
        is_loaded = self.main not in array.axes and self.arrays.keys().isdisjoint(walk([value]))
        is_loaded &= not any(isinstance(each, ReduceOp) for each in walk([value]))
        self.vector = array.axes[-1] if is_loaded and array.axes else self.main
        with self.nest(array.axes):
            if isinstance(value, ReduceOp) and value not in self.arrays:
                self.fold(value)
            text = self.spread(value) if self.vector in array.axes else self.text(value)
            self.line(f"{self.element(array)} = {text};")
        self.vector = self.main

    def fold(self, fold: ReduceOp) -> None:
        loops = self.lanes_last(fold.over)
        add, result = self.accumulator(fold, loops)
        with contextlib.ExitStack() as nest:
            for axis in loops:
                nest.enter_context(self.loop(axis))
            self.line(add())
        self.known[fold] = result

    def hold(self, value: Value, axes: tuple[Axis, ...] | None = None) -> Array:
        if value not in self.arrays:
            axes = axes or self.axes_of(value.axes)
            if self.main not in axes:
                loads = [each for each in walk([value]) if isinstance(each, Load)]
                axes = tuple(sorted(axes, key=lambda axis: any(x.offset.stride(axis) == 1 for x in loads)))
            array = self.allocate(self.noun(value), axes)
            if sides := self.matrices(value):
                self.multiply(array, value, *sides)
            else:
                self.fill(array, value)
            self.arrays[value] = array
        return self.arrays[value]

    def matrices(self, value: Value) -> tuple[Value, Value] | None:
        """For a product: the factor that is read by elements, and the one that is read in vectors."""
        sides = self.loop_kernel.factors(value, frozenset(self.own)) or []
        if all(axis != self.main for _, axis in sides):
            return None
        (left, _), (right, _) = sorted(sides, key=lambda side: side[1] == self.main)
        return left, right

    def multiply(self, result: Array, fold: Value, a: Value, b: Value) -> None:
        assert isinstance(fold, ReduceOp)
        left, right, (k,), row = self.hold(a), self.hold(b), fold.over, result.axes[0]
        vectors = self.size(result, 1) // self.lanes
        group = max(each for each in (1, 2, 3, 4) if vectors % each == 0)
        count = max(each for each in range(1, min(self.sums // group, 8) + 1) if row.extent % each == 0)
        start, step = ("[row][0]", 1) if left.axes[0] == row else ("[0][row]", self.size(left, 1))
        with self.block(f"for (long block = 0; block < {row.extent}; block += {count}) {{", "}"):
            self.line(f"const float* rows[{count}];")
            self.line(f"for (long row = block; row < block + {count}; ++row) rows[row - block] = &{left.name}{start};")
            with self.block(f"for (long at = 0; at < {vectors}; at += {group}) {{", "}"):
                sums = f"(floats(*)[{vectors}]){result.name}[block]"
                panel = f"(const floats(*)[{vectors}])&{right.name}[0][at * {self.lanes}]"
                along = f"[](long at) {{ return at * {step}; }}"
                self.line(f"multiply<{group}>({sums}, at, rows, {along}, {panel}, {k.extent}, false);")

    def worth_holding(self) -> set[Value]:
        """Sums; fixed operands with gaps; and arithmetic that an inner loop repeats, or that is costly and shared."""
        found: set[Value] = {each for each in self.kernel.values if isinstance(each, ReduceOp)}
        loads = (x for x in self.loop_kernel.fixed if isinstance(x, Load) and x.dtype == torch.float32)
        found |= {each for each in loads if self.main and each.offset.stride(self.main) not in (0, 1)}
        for user in self.kernel.values:
            for each in (x for x in user.arguments if isinstance(x, Computed) and x.dtype == torch.float32):
                is_costly = isinstance(each, Op) and OPS[each.op].cost >= HEAVY and self.uses[each] > 1
                is_repeated = not isinstance(user, ReduceOp) and self.axes_of(user.axes - each.axes)
                found |= {each} if is_costly or is_repeated else set()
        return found

    def stores_in_loops(self, stores: Sequence[Store]) -> None:
        for store in stores:
            with self.nest(self.axes_of(store.offset.axes)):
                self.stores([store])

    def function(self, name: str) -> Function:
        kernel, split = self.loop_kernel, self.split
        tasks = [axis for axis in kernel.outer if axis != split]
        if tasks or (split and split.extent > self.width):
            self.line(f"#pragma omp parallel for schedule(static) collapse({len(kernel.outer)})")
        with contextlib.ExitStack() as nest:
            for axis in tasks:
                nest.enter_context(self.loop(axis))
            if split:
                head = f"for (long first = 0; first < {self.extent(split)}; first += {self.width}) {{"
                nest.enter_context(self.block(head, "}"))
                self.line(f"const long end = minimum(first + {self.width}, long({self.extent(split)}));")
            self.line("Held* const held = new Held();")
            self.take_steps()
            self.line("delete held;")
        self.lines[:0] = ["    struct Held {", *(f"        {each}" for each in self.members), "    };"]
        self.line("return 0;")
        return self.wrapped(name)

    def take_steps(self) -> None:
        """Each state has two copies, which swap at each step."""
        kernel, time, wanted = self.loop_kernel, self.loop_kernel.time, self.worth_holding()
        pairs = {each: self.allocate("state", self.axes_of(each.held.axes), "[2]") for each in kernel.states}

        def copy(array: Array, which: str) -> Array:
            return Array(f"{array.name}[{which}]", array.axes)

        for state, array in pairs.items():
            self.fill(copy(array, "0"), state.first)
        for value in filter(wanted.__contains__, kernel.fixed):
            self.hold(value)
        with self.loop(time):
            self.arrays |= {state.held: copy(array, f"{time.name} % 2") for state, array in pairs.items()}
            for value in walk(kernel.step_roots):
                if value in wanted and (isinstance(value, ReduceOp) or all(value is not x.next for x in pairs)):
                    self.hold(value)
                for state in (each for each in kernel.states if each.next is value):
                    self.fill(new := copy(pairs[state], f"1 - {time.name} % 2"), value)
                    if new.axes == self.axes_of(value.axes):
                        self.arrays.setdefault(value, new)
            self.stores_in_loops(list(filter(kernel.in_step, kernel.stores)))
        self.arrays = {state.held: copy(array, str(time.extent % 2)) for state, array in pairs.items()}
        self.stores_in_loops([each for each in kernel.stores if not kernel.in_step(each)])
