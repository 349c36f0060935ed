"""Prints a loop over time: a tile of rows keeps its states in registers, and the matrix is loaded once."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from kernelwright.compiler.codegen.base import Function, Generator, Rendered, generates, next_power_of_two
from kernelwright.compiler.codegen.epilogue import epilogue
from kernelwright.compiler.codegen.triton.printer import TritonPrinter, type_name
from kernelwright.compiler.codegen.triton.schedule import Layout, Schedule
from kernelwright.compiler.ir.index import Axis, expr
from kernelwright.compiler.ir.kernel import Kernel, Store
from kernelwright.compiler.ir.values import Load, Rewriter, Score, walk
from kernelwright.compiler.templates.gemm.triton_config import LEAST_SIDE
from kernelwright.compiler.templates.recurrent.rolling import Recurrence

WARP_BYTES = 32 * 64 * 4
"""Of the matrix, in a warp's registers."""


@dataclass(frozen=True)
class RecurrenceConfig:
    rows: int
    """With fewer than the tensor cores take, the matrix lies in registers and the product is a sum."""
    warps: int
    stages: int
    """Steps whose loads are in flight at once."""


@generates(Recurrence, "triton")
class RecurrenceGenerator(Generator):
    def seeds(self, kernel: Kernel) -> list[RecurrenceConfig]:
        """With as many stages as fit in shared memory beside the matrices and the state."""
        assert kernel.dot
        tiling = kernel.dot.tiling
        width = max(next_power_of_two(tiling.columns.extent), LEAST_SIDE)
        matrices = sum(each.buffer.dtype.itemsize for each in kernel.dot["b"] if isinstance(each, Load))
        if any(each.buffer.dtype == torch.float32 for each in kernel.dot["b"] if isinstance(each, Load)):
            # A float32 `tl.dot` wants all of a column's terms in one thread, which then spills them.
            warps = min(next_power_of_two(width * width * matrices // WARP_BYTES), 16)
            return [RecurrenceConfig(1, warps, 3), RecurrenceConfig(1, max(warps // 2, 1), 1)]
        loads = (each for each in walk(kernel.dot["next"]) if isinstance(each, Load) and tiling.planes in each.axes)
        stage_bytes = LEAST_SIDE * width * sum(each.buffer.dtype.itemsize for each in loads)
        spare = max(self.target.shared_bytes - width * (width * matrices + 8 * LEAST_SIDE), 0)
        return [RecurrenceConfig(LEAST_SIDE, warps, min(3, 1 + spare // max(stage_bytes, 1))) for warps in (8, 4)]

    def neighbours(self, kernel: Kernel, now: RecurrenceConfig) -> Iterator[RecurrenceConfig]:
        moves = [replace(now, **{knob: getattr(now, knob) * by // 2}) for knob in ("rows", "warps") for by in (4, 1)]
        moves += [replace(now, stages=now.stages + by) for by in (1, -1)]
        yield from (each for each in moves if 1 <= each.rows <= 64 and 1 <= each.warps <= 16 and 1 <= each.stages <= 4)

    def render(self, kernel: Kernel, steps: RecurrenceConfig, name: str, checks: bool) -> Rendered:
        return Rendered((RecurrencePrinter(kernel, steps).product(name),))


class RecurrencePrinter(TritonPrinter):
    def __init__(self, kernel: Kernel, steps: RecurrenceConfig) -> None:
        assert kernel.dot
        self.dot, self.tiling, self.steps = kernel.dot, kernel.dot.tiling, steps
        self.width = max(next_power_of_two(self.tiling.columns.extent), LEAST_SIDE)
        layout = Layout([kernel], {self.tiling.rows: steps.rows, self.tiling.columns: self.width}, False, False)
        super().__init__([kernel], layout, Schedule(warps=steps.warps), checks=False)
        self.names.taken.update(["g", "m", "h", "n", "k", "a"])

    def product(self, name: str) -> Function:
        tiling, (kernel, total) = self.tiling, epilogue(self.kernel)
        self.kernel = replace(kernel, outer=(tiling.batch, tiling.rows, tiling.columns))
        self.line("program = tl.program_id(0)")
        self.open_outer()
        shape, matrices = [self.steps.rows, self.width], self.load_matrices()
        dtype = next(each.buffer.dtype for each in self.dot["b"] if isinstance(each, Load))
        states = [self.names.fresh("state") for _ in self.dot["first"]]
        for state, first in zip(states, self.dot["first"], strict=True):
            self.line(f"{state} = tl.zeros({shape}, {type_name(first.dtype)}) + {self.text(first)}")
        with self.block(f"for h in tl.range(0, {tiling.planes.extent}, num_stages={self.steps.stages}):"):
            mask, precision = self.mask([tiling.columns]), ', input_precision="ieee"' * (dtype == torch.float32)
            self.line(f"a = {f'tl.where({mask}, {states[0]}, 0)' if mask else states[0]}.to({type_name(dtype)})")
            product = f"tl.dot(a, {{}}{precision})"
            if self.steps.rows < LEAST_SIDE:
                product = "tl.sum(a.to(tl.float32)[:, :, None] * {}.to(tl.float32)[None, :, :], 1)"
            held = [*states, *map(product.format, matrices)]
            for score in (each for each in walk(self.dot["next"]) if isinstance(each, Score)):
                self.known[score] = held[score.at[0].constant]
                self.bind(score)
            texts = [f"tl.broadcast_to({self.text(each)}, {shape})" for each in self.dot["next"]]
            self.line(f"{', '.join(states)} = {', '.join(texts)}")
            for place, slot in enumerate(tiling.payload_as(Recurrence).kept):
                with self.scope():
                    rewriter = Rewriter({tiling.phases: expr(place)})
                    self.known[rewriter(total)] = states[slot]
                    self.stores([store.rewritten(rewriter) for store in kernel.stores])
        return self.function(name, self.programs())

    def store_axes(self, store: Store) -> frozenset[Axis]:
        """A single row is in no index, though its tile is wider."""
        return super().store_axes(store) | {self.tiling.rows}

    def load_matrices(self) -> list[str]:
        """One for each run of columns that a step reads."""
        self.define(self.tiling.k, f"tl.arange(0, {self.width})[:, None]", self.width)
        names = []
        for load in (each for each in self.dot["b"] if isinstance(each, Load)):
            names.append(self.names.fresh("matrix"))
            axes = load.axes | {self.tiling.k, self.tiling.columns}
            masking = f", mask={mask}, other=0" if (mask := self.mask(axes, load.conditions)) else ""
            text = f"tl.load({self.address(load, axes)}{masking})"
            self.line(f"{names[-1]} = tl.broadcast_to({text}, {[self.width] * 2})")
        return names
