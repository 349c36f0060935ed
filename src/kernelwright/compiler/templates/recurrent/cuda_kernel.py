"""Prints a loop over time: the matrix stays in registers, and a block or a cluster takes a few rows through it."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from kernelwright.compiler.codegen.base import Function, Generator, Rendered, generates
from kernelwright.compiler.codegen.cpp.expressions import STORED
from kernelwright.compiler.codegen.cuda.generator import HEADERS, CudaGenerator
from kernelwright.compiler.codegen.cuda.vector_loads import VectorLoads, placement
from kernelwright.compiler.codegen.epilogue import epilogue
from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.index import Axis, Within, expr
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.values import Checked, Load, Rewriter, Score, walk
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.recurrent.cuda_config import Spread, spreads
from kernelwright.compiler.templates.recurrent.rolling import Recurrence, fits_in_one_block
from kernelwright.compiler.templates.recurrent.triton_kernel import RecurrenceGenerator

HEADERS.add(__package__, "recurrent.h")
TENSOR_CORE_CYCLES = 2000
"""A step that would take longer than this goes to the tensor cores by default, if it has 16 bits."""


def _sizes(kernel: Kernel) -> tuple[int, int]:
    """The gates, and the state's width."""
    assert kernel.dot
    return len(kernel.dot["b"]), kernel.tiling.columns.extent


def _matrix_type(kernel: Kernel) -> torch.dtype:
    assert kernel.dot
    return next(each.buffer.dtype for each in kernel.dot["b"] if isinstance(each, Load))


@generates(Recurrence, "cuda")
class CudaRecurrence(CudaGenerator):
    """Triton's kernel, which has tensor cores, is measured too."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.triton: Generator = RecurrenceGenerator(target)

    def suits(self, kernel: Kernel) -> bool:
        return bool(spreads(*_sizes(kernel), self.target))

    def is_valid(self, kernel: Kernel, spread: Any) -> bool:
        return isinstance(spread, Spread) and spread.fits(*_sizes(kernel), self.target)

    def seeds(self, kernel: Kernel) -> list[Any]:
        (gates, width), tiling, dtype = _sizes(kernel), kernel.tiling, _matrix_type(kernel)

        def cycles(spread: Spread) -> float:
            return spread.cycles(gates, width, tiling.rows.extent, tiling.batch.extent, self.target)

        best = sorted(spreads(gates, width, self.target), key=cycles)[:3]
        if dtype == torch.float32 or not fits_in_one_block(gates * width, width, dtype, self.target):
            return best
        theirs = self.triton.seeds(kernel)
        return [*theirs, best[0]] if cycles(best[0]) > TENSOR_CORE_CYCLES else [*best[:2], theirs[0]]

    def neighbours(self, kernel: Kernel, now: Any) -> Iterable[Any]:
        return super().neighbours(kernel, now) if isinstance(now, Spread) else self.triton.neighbours(kernel, now)

    def render(self, kernel: Kernel, schedule: Any, name: str, checks: bool) -> Rendered:
        if not isinstance(schedule, Spread):
            return self.triton.render(kernel, schedule, name, checks)
        return self.rendered(RecurrencePrinter(kernel, schedule, checks, self.reserved_names()).function(name))


class RecurrencePrinter(VectorLoads):
    LOCALS = "g m h n k hidden row is_own matrix at four sums first slot later failed"

    def __init__(self, kernel: Kernel, spread: Spread, checks: bool, reserved: set[str]) -> None:
        assert kernel.dot
        super().__init__(kernel, [*reserved, *self.LOCALS.split()])
        self.dot, self.tiling, self.spread_by = kernel.dot, kernel.tiling, spread
        self.checks = checks and any(isinstance(each, Checked) for each in kernel.values)
        self.gates, self.width = _sizes(kernel)
        self.padded = spread.padded(self.width)

    def function(self, name: str) -> Function:
        """A thread past the last row or column repeats that one, and stores nothing."""
        spread, rows = self.spread_by, self.tiling.rows.extent
        tiles, cluster = -(-rows // spread.rows), f"blockIdx.x / {spread.blocks}"
        self.line(f"const Hidden<{spread.blocks}, {spread.sharers}, {spread.rows}, {self.padded}> hidden;")
        self.line(f"const int g = {cluster} / {tiles}, row = {cluster} % {tiles} * {spread.rows} + hidden.row;")
        self.line(f"const int m = minimum(row, {rows - 1}), n = minimum(hidden.column, {self.width - 1});")
        self.line(f"const bool is_own = hidden.copy == 0 && row < {rows} && hidden.column < {self.width};")
        self.line("bool failed = false;")
        self.load_matrix()
        self.take_steps()
        self.line(f"hidden.finish({self.tiling.planes.extent});")
        if self.checks:
            self.line('assert(!failed && "index out of range");')
        blocks = self.tiling.batch.extent * tiles * spread.blocks
        launch = (blocks, spread.threads(self.width), 16 + 8 * spread.rows * self.padded)
        made = self.finished(name, self.buffers, launch, ", ".join(map(self.parameter, self.buffers)))
        head = "void " + f"__cluster_dims__({spread.blocks}, 1, 1) " * (spread.blocks > 1)
        return replace(made, source=made.source.replace("void ", head, 1))

    def load_matrix(self) -> None:
        sharers = self.spread_by.sharers
        self.line(f"float matrix[{self.gates}][{self.padded // sharers}];")
        self.line("#pragma unroll")
        with self.block(f"for (int at = 0; at < {self.padded // sharers // 4}; ++at) {{", "}"):
            self.line(f"const int four = at * {sharers} + hidden.sharer;")
            terms = [expr(Axis("four", self.padded // 4)) * 4 + at for at in range(4)]
            places = [placement({self.tiling.k: k}, Within(k, self.width)) for k in terms]
            self.fetch(place(load) for load in self.dot["b"] for place in places)
            for gate, load in enumerate(self.dot["b"]):
                for at, place in enumerate(places):
                    self.line(f"matrix[{gate}][4 * at + {at}] = {self.text(place(load))};")
        self.words.clear()

    def send(self, step: str, state: str) -> None:
        """As the product reads it: in the matrix's type, and with zeros past the end."""
        dtype = _matrix_type(self.kernel)
        text = self.widened(self.narrowed(state, dtype, False), dtype, False)
        text = f"hidden.column < {self.width} ? {text} : 0" if self.padded > self.width else text
        self.line(f"hidden.send({step}, {text});")

    def load_inputs(self, queues: dict[Load, str], step: str) -> None:
        """As they lie in memory, since to convert one would be to wait for it."""
        steps = self.tiling.planes
        self.line(f"const int later = minimum({step}, {steps.extent - 1});")
        later = Rewriter({steps: expr(Axis("later", steps.extent))})
        for load, queue in queues.items():
            self.line(f"{queue}[slot] = {self.parameters[load.buffer]}[{self.index(later.expr(load.offset))}];")

    def take_steps(self) -> None:
        tiling, ahead, (kernel, total) = self.tiling, self.spread_by.ahead, epilogue(self.kernel)
        states = [self.names.fresh("state") for _ in self.dot["first"]]
        for state, first in zip(states, self.dot["first"], strict=True):
            self.line(f"float {state} = {self.text(first)};")
        self.send("0", states[0])
        loads = [each for each in walk(self.dot["next"]) if isinstance(each, Load)]
        for load in (each for each in loads if tiling.planes not in each.axes and not each.operands):
            self.text(load)
        moving = (each for each in loads if tiling.planes in each.axes and not each.operands and not each.conditions)
        queues = {load: self.names.fresh("queued") for load in moving}
        for load, queue in queues.items():
            self.line(f"{STORED[load.buffer.dtype]} {queue}[{ahead}];")
        slots = f"for (int slot = 0; slot < {ahead}; ++slot) {{"
        self.line("#pragma unroll")
        with self.block(slots, "}"):
            self.load_inputs(queues, "slot")
        self.line("#pragma unroll 1")
        with self.block(f"for (int first = 0; first < {tiling.planes.extent}; first += {ahead}) {{", "}"):
            self.line("#pragma unroll")
            with self.block(slots, "}"):
                self.line("const int h = first + slot;")
                if tiling.planes.extent % ahead:
                    self.line(f"if (h == {tiling.planes.extent}) break;")
                self.step(states, queues)
                with self.block("if (is_own) {", "}"):
                    for place, slot in enumerate(tiling.payload_as(Recurrence).kept):
                        rewriter = Rewriter({tiling.phases: expr(place)})
                        rewriter.done[total] = self.standing_for(states[slot])
                        self.stores([store.rewritten(rewriter) for store in kernel.stores])
                self.load_inputs(queues, f"h + {ahead}")

    def step(self, states: list[str], queues: dict[Load, str]) -> None:
        self.line(f"float sums[{self.gates}];")
        self.line("hidden.receive(h), hidden.multiply(h, matrix, sums);")
        held = [*states, *(f"sums[{gate}]" for gate in range(self.gates))]
        with self.scope():
            for load, queue in queues.items():
                self.known[load] = self.widened(f"{queue}[slot]", load.buffer.dtype, False)
            for score in (each for each in walk(self.dot["next"]) if isinstance(each, Score)):
                self.known[score] = held[score.at[0].constant]
            news = [self.names.fresh("next") for _ in states]
            for new, value in zip(news, self.dot["next"], strict=True):
                self.line(f"const float {new} = {self.text(values.convert(value, torch.float32))};")
        self.line(", ".join(f"{state} = {new}" for state, new in zip(states, news, strict=True)) + ";")
        self.send("h + 1", states[0])
