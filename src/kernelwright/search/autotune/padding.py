"""The padding of the task's own example, for timing a GEMM that skips dead rows."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from kernelwright.compiler.api import (
    Buffer,
    Kernel,
    Plan,
    Program,
    Region,
    Step,
    Symbol,
    build_step,
    evaluate,
    size_hint,
    symbols_in,
)
from kernelwright.search.autotune.indices import OwnIndices
from kernelwright.search.autotune.timer import example


def _makers(program: Program, table: Buffer) -> list[Kernel]:
    """In order, the kernels that lead to it. They may do other work too."""
    needed, found = {table}, []
    for step in reversed(program.kernels):
        if not needed.isdisjoint(step.writes):
            needed.update(step.reads)
            found.append(step)
    return found[::-1]


class OwnPadding:
    """It follows from the model's integer and boolean arguments. Where it is unknown, no row is dead."""

    def __init__(self, indices: OwnIndices, device: str) -> None:
        self.indices, self.device = indices, device
        self.arguments: dict[Buffer, torch.Tensor] = {}
        self.homes: dict[Buffer, tuple[Plan, Region, Program]] = {}
        """Of each table of dead rows."""
        self.tables: dict[Buffer, torch.Tensor] = {}
        """Those that have been made, at the example's sizes."""

    def find_in(self, plan: Plan) -> None:
        for region, program in zip(plan.regions, plan.programs, strict=True):
            tables = {each for step in program.kernels for each in step.dead_tables}
            if region.path or region.is_body or not tables:
                continue
            for node in (each for each in region.arguments if each.strides and not each.dtype.is_floating_point):
                tensor = self.indices.arguments.get(str(region.sources[node]))
                form = [tuple(map(size_hint, each)) for each in (node.shape, node.strides or ())]
                if tensor is not None and [tensor.shape, tensor.stride()] == form:
                    self.arguments[program.inputs[node]] = tensor
            self.homes |= dict.fromkeys(tables, (plan, region, program))

    def knows(self, buffer: Buffer) -> bool:
        return buffer in self.homes

    def source_for(self, step: Step) -> str:
        """A time on one task's padding says little of another's."""
        return self.indices.job.task.digest if any(map(self.knows, step.reads)) else ""

    def table(self, buffer: Buffer, sizes: Mapping[Symbol, int]) -> torch.Tensor:
        """At other sizes than the example's, its rows are repeated or cut short."""
        self.make(buffer)
        flags, rows = self.tables[buffer].diff(), evaluate(buffer.numel, sizes) - 1
        counts = flags.repeat(-(-rows // len(flags)))[:rows].cumsum(0, dtype=buffer.dtype)
        return torch.nn.functional.pad(counts, (1, 0))

    def make_all(self, plan: Plan) -> None:
        for table in (each for program in plan.programs for step in program.kernels for each in step.dead_tables):
            if self.knows(table):
                self.make(table)

    def make(self, table: Buffer) -> None:
        if table in self.tables:
            return
        plan, region, program = self.homes[table]
        steps, tensors = _makers(program, table), dict[Buffer, Any](self.arguments)

        def tensor(buffer: Buffer) -> Any:
            if buffer not in tensors:
                sizes = {each: each.hint for each in symbols_in([*buffer.shape, *(buffer.strides or ())])}
                tensors[buffer] = example(buffer, self.device, True, sizes)
            return tensors[buffer]

        read = {each for step in steps for each in step.reads if not each.dtype.is_floating_point}
        is_known = read.intersection(program.inputs[each] for each in region.arguments) <= tensors.keys()
        with suppress(Exception):  # the tuner reports a kernel that does not build
            for step in steps if is_known else ():
                built = build_step(step, plan.backend.seeds(step)[0], plan.backend, self.device)()
                built.run(*map(tensor, (*step.reads, *step.writes)), *(each.hint for each in step.symbols))
        self.tables[table] = tensor(table)
