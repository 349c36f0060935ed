"""Prints a loop over time. Each value is a tile with only its own axes, so a product of two matrices is a `tl.dot`."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from kernelwright.compiler.codegen.base import Function, Generator, Rendered, generates, next_power_of_two
from kernelwright.compiler.codegen.printer import atomic
from kernelwright.compiler.codegen.triton.printer import COMBINERS, TritonPrinter, type_name
from kernelwright.compiler.codegen.triton.schedule import Layout, Schedule
from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.index import Atom, Axis, Within
from kernelwright.compiler.ir.kernel import Kernel, Store
from kernelwright.compiler.ir.loops import LoopKernel, OnChip
from kernelwright.compiler.ir.values import Load, ReduceOp, Value, walk
from kernelwright.compiler.templates.gemm.triton_config import LEAST_SIDE
from kernelwright.compiler.templates.loop.routine import half_type

MAX_TILE, WARP_ELEMENTS = 16384, 1024


@dataclass(frozen=True)
class LoopConfig:
    block: int
    """Independent positions in each program."""
    warps: int
    stages: int
    """Steps whose loads are in flight at once."""


class Tiles:
    """The extent of each axis in a program's tile. Beside a product's axes, no other is tiled."""

    def __init__(self, kernel: Kernel, block: int) -> None:
        assert isinstance(kernel, LoopKernel)
        self.kernel, self.sizes = kernel, {axis: next_power_of_two(axis.extent) for axis in kernel.inner[1:]}
        folds = [each for each in kernel.values if isinstance(each, ReduceOp)]
        choices = ([axis] for axis in kernel.outer[::-1] if axis.extent >= LEAST_SIDE // 2)
        tiled = max([[], *choices], key=lambda axes: len(self.products(folds, [*self.sizes, *axes])))
        self.dots = self.products(folds, [*self.sizes, *tiled])
        self.terms = {fold.inputs[0] for fold in self.dots}
        self.least = LEAST_SIDE if self.dots and tiled else 1
        for axis in tiled if self.dots else kernel.outer[::-1][:2]:
            if (size := min(next_power_of_two(axis.extent), max(block, self.least))) > 1:
                self.sizes[axis], block = size, block // size
        for fold, sides in self.dots.items():
            self.sizes |= {x: max(self.sizes[x], LEAST_SIDE) for x in (*fold.over, *(axis for _, axis in sides))}
        self.order = [axis for axis in (*kernel.inner, *kernel.outer) if axis in self.sizes]
        self.block = math.prod(self.sizes.get(axis, 1) for axis in kernel.outer)
        self.programs = math.prod(-(-axis.extent // self.sizes.get(axis, 1)) for axis in kernel.outer)

    def products(self, folds: list[ReduceOp], held: list[Axis]) -> dict[ReduceOp, list[tuple[Value, Axis]]]:
        """Those that are large enough for the tensor cores."""
        found = {fold: sides for fold in folds if (sides := self.kernel.factors(fold, frozenset(held)))}
        sizes = {fold: [fold.over[0].extent, *(axis.extent for _, axis in sides)] for fold, sides in found.items()}
        return {x: found[x] for x in found if min(sizes[x]) >= LEAST_SIDE // 2 or math.prod(sizes[x]) > MAX_TILE}

    def elements(self, value: Value) -> int:
        return math.prod(self.sizes.get(axis, 1) for axis in value.axes)

    @property
    def largest(self) -> int:
        return max(self.elements(each) for each in self.kernel.values if each not in self.terms)

    @property
    def step_bytes(self) -> int:
        moving = (each for each in self.kernel.loads if self.kernel.time in each.axes)
        return sum(self.elements(each) * each.buffer.dtype.itemsize for each in moving)


@generates(OnChip, "triton")
class LoopGenerator(Generator):
    def seeds(self, kernel: Kernel) -> list[LoopConfig]:
        """Steps wait for each other, so the tile stays small while any of the GPU is idle."""
        tiles = Tiles(kernel, 1)
        while (larger := Tiles(kernel, 2 * tiles.block)).block > tiles.block and larger.largest <= MAX_TILE // 2:
            warps = larger.programs * self.warps(larger)
            if tiles.largest >= 32 and warps < (8 if larger.dots else 3) * self.target.sm_count:
                break
            if tiles.largest >= WARP_ELEMENTS and not tiles.dots:
                break
            tiles = larger
        wanted = 3 if tiles.dots else 4 if tiles.largest >= WARP_ELEMENTS else 8  # enough to cover a load's latency
        stages = max(each for each in range(1, wanted + 1) if each == 1 or self.has_room(tiles, each))
        return [LoopConfig(tiles.block, self.warps(tiles), stages)]

    @staticmethod
    def warps(tiles: Tiles) -> int:
        per_warp = WARP_ELEMENTS if tiles.kernel.inner[1:] else 128
        in_halves = bool(tiles.dots) and all(half_type(x) for sides in tiles.dots.values() for x, _ in sides)
        return min(max(tiles.largest // (per_warp << in_halves), 4 if tiles.dots else 1), 16)

    def has_room(self, tiles: Tiles, stages: int) -> bool:
        """In shared memory, beside the operands of the products."""
        operands = [x for sides in tiles.dots.values() for x, _ in sides]
        others = sum(tiles.elements(each) * (2 if half_type(each) else 4) for each in operands)
        return stages * tiles.step_bytes + others <= self.target.shared_bytes // (1 if tiles.dots else 4)

    def neighbours(self, kernel: Kernel, now: LoopConfig) -> Iterator[LoopConfig]:
        moves = [replace(now, **{knob: getattr(now, knob) * by // 2}) for knob in ("block", "warps") for by in (4, 1)]
        moves += [replace(now, stages=now.stages + by) for by in (1, -1, 4)]
        yield from (each for each in moves if self.is_valid(kernel, each))

    def is_valid(self, kernel: Kernel, config: LoopConfig) -> bool:
        tiles = Tiles(kernel, max(config.block, 1))
        fits = tiles.block == config.block and tiles.largest <= min(MAX_TILE, 8 * WARP_ELEMENTS * config.warps)
        fits &= config.stages == 1 or self.has_room(tiles, config.stages)
        return fits and 1 <= config.warps <= 16 and 1 <= config.stages <= 16

    def render(self, kernel: Kernel, config: LoopConfig, name: str, checks: bool) -> Rendered:
        return Rendered((LoopPrinter(Tiles(kernel, config.block), config, checks).steps(name),))


class LoopPrinter(TritonPrinter):
    def __init__(self, tiles: Tiles, config: LoopConfig, checks: bool) -> None:
        super().__init__([tiles.kernel], Layout([tiles.kernel], tiles.sizes, False, False), Schedule(), checks)
        self.tiles, self.config, self.schedule = tiles, config, Schedule(warps=config.warps)
        self.frame: list[Axis] = []
        """The axes of the tile that is being computed."""
        self.names.taken.add("step")

    def arange(self, size: int, along: Axis | None) -> str:
        return f"tl.arange(0, {self.block_size(along, size)})"

    def tiled(self, axes: Iterable[Axis]) -> list[Axis]:
        return sorted(self.blocks.keys() & axes, key=self.tiles.order.index)

    @contextlib.contextmanager
    def within(self, axes: Iterable[Axis]) -> Iterator[None]:
        before, self.frame = self.frame, self.tiled(axes)
        yield
        self.frame = before

    def spread(self, text: str, axes: Iterable[Axis]) -> str:
        """With a dimension for each axis of the frame."""
        if not (own := self.tiled(axes)) or own == self.frame:
            return text
        return f"{atomic(text)}[{', '.join(':' if axis in own else 'None' for axis in self.frame)}]"

    def whole(self, value: Value) -> str:
        """Along all of the frame."""
        text = self.spread(self.text(value), value.axes)
        shape = [self.blocks[axis] for axis in self.frame]
        return text if self.tiled(value.axes) == self.frame else f"tl.broadcast_to({text}, {shape})"

    def atom(self, atom: Atom) -> str:
        return self.spread(atom.name, [atom]) if isinstance(atom, Axis) else super().atom(atom)

    def mask(self, axes: Iterable[Axis], conditions: Iterable[Within] = ()) -> str:
        tests = [self.spread(self.masks[x], [x]) for x in self.tiled(axes) if x in self.masks] + self.tests(conditions)
        return " & ".join(map(atomic, tests)) if len(tests) > 1 else "".join(tests)

    def address(self, access: Load | Store, axes: frozenset[Axis]) -> str:
        lacking = self.tiled(axes - access.offset.axes)
        return super().address(access, frozenset()) + "".join(f" + 0 * {self.atom(axis)}" for axis in lacking)

    def text(self, root: Value, named: bool = False) -> str:
        """The terms of a product of matrices are never computed."""
        for value in walk([root], lambda each: each in self.known or each in self.tiles.dots):
            if isinstance(value, ReduceOp) and value not in self.known:
                self.known[value] = self.product(value) if value in self.tiles.dots else self.folded(value)
                self.bind(value)
        return super().text(root, named)

    def spell(self, value: Value) -> str:
        with self.within(value.axes), self.scope():
            self.known.update({each: self.spread(self.known[each], each.axes) for each in value.operands})
            return super().spell(value)

    def filled(self, value: Value, axes: Iterable[Axis], fill: values.Literal) -> str:
        mask = self.mask(axes)
        return f"tl.where({mask}, {self.whole(value)}, {self.bare(fill)})" if mask else self.whole(value)

    def folded(self, fold: ReduceOp) -> str:
        with self.within({*fold.axes, *fold.over}):
            text = self.filled(fold.inputs[0], fold.over, values.identity(fold.kind, fold.dtype))
            for dim in sorted(map(self.frame.index, fold.over), reverse=True):
                text = (
                    f"tl.sum({text}, {dim})"
                    if fold.kind == "sum"
                    else f"tl.reduce({text}, {dim}, {COMBINERS[fold.kind]})"
                )
        return text

    def product(self, fold: ReduceOp) -> str:
        sides, texts = sorted(self.tiles.dots[fold], key=lambda side: self.tiles.order.index(side[1])), []
        types, (k,) = {half_type(each) for each, _ in sides}, fold.over
        half = types.pop() if len(types) == 1 else None
        for (each, _), wanted in zip(sides, ([sides[0][1], k], [k, sides[1][1]]), strict=True):
            with self.within(each.axes):
                text = self.filled(each, [k], values.literal(0, each.dtype))
                text = f"{atomic(text)}.to({type_name(half)})" if half else text
                texts.append(text if self.frame == wanted else f"tl.trans({text})")
        precision = "" if half else ', input_precision="ieee"'  # Triton 3.6's tf32x3 has read out of bounds on Hopper
        return f"tl.dot({', '.join(texts)}{precision})"

    def store(self, store: Store) -> None:
        self.text(store.value, named=True)
        with self.within(store.offset.axes), self.scope():
            self.known[store.value] = self.whole(store.value)
            super().store(store)

    def steps(self, name: str) -> Function:
        kernel = self.tiles.kernel
        self.line("program = tl.program_id(0)")
        self.open_outer()
        for axis in kernel.inner[1:]:
            self.define(axis, self.arange(self.blocks[axis], axis), self.blocks[axis])
        states = [self.names.fresh("state") for _ in kernel.states]
        for state, (held, first, _) in zip(states, kernel.states, strict=True):
            with self.within(held.axes):
                self.line(f"{state} = {self.whole(first)}")
        fixed = (each for each in kernel.fixed if self.tiles.elements(each) <= WARP_ELEMENTS * self.config.warps)
        for value in (each for each in fixed if each not in self.tiles.terms):
            self.text(value)
        self.known.update({each.held: state for each, state in zip(kernel.states, states, strict=True)})
        with self.block(f"for step in tl.range(0, {kernel.time.extent}, num_stages={self.config.stages}):"):
            self.line(f"{kernel.time.name} = tl.full([], 0, tl.int32) + step")
            for load in (each for each in walk(kernel.step_roots) if isinstance(each, Load)):
                self.text(load)
            texts = []
            for held, _, new in kernel.states:
                self.text(new, named=True)
                with self.within(held.axes):
                    texts.append(self.whole(new))
            for store in filter(kernel.in_step, kernel.stores):
                self.store(store)
            self.line(f"{', '.join(states)} = {', '.join(texts)}")
        for store in (each for each in kernel.stores if not kernel.in_step(each)):
            self.store(store)
        return self.function(name, self.programs())
