"""The task's own indices, for timing a step whose speed depends on them, such as a product with a sparse matrix."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch

from kernelwright import tasks
from kernelwright.compiler.api import Buffer, BuiltStep, Kernel, Plan, Program, Step, build_step, leaves_of
from kernelwright.search.autotune.timer import example
from kernelwright.search.capturing import SEED
from kernelwright.search.job import Job
from kernelwright.toolchain.device import exclusive


def _steering(program: Program) -> list[Kernel]:
    """In order, the kernels that make a tiled kernel's tables from integer arguments alone."""
    known = {each for each in program.inputs.values() if each.strides is not None and not each.dtype.is_floating_point}
    writers, found = Counter(each for step in program.steps for each in step.writes), []
    for step in program.kernels:
        is_plain = not step.scatter and all(writers[each] == 1 for each in step.writes)
        if is_plain and known.issuperset(step.reads) and not any(x.dtype.is_floating_point for x in step.writes):
            known.update(step.writes)
            found.append(step)
    needed = {each for step in program.kernels if step.dot for each in step.reads}
    for step in reversed(found):
        needed.update(() if needed.isdisjoint(step.writes) else step.reads)
    return [step for step in found if not needed.isdisjoint(step.writes)]


class OwnIndices:
    """Only the model's arguments at fixed sizes are known, and tables that follow from them. Others are random."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.tensors: dict[Buffer, torch.Tensor] = {}
        self.makers: dict[Buffer, tuple[Kernel, Callable[[], BuiltStep]]] = {}

    @cached_property
    def arguments(self) -> dict[str, torch.Tensor]:
        with exclusive(self.job.policy.device):
            leaves = leaves_of(tasks.load(self.job.task, self.job.policy).inputs(SEED))[0]
        tensors = {path: each for path, each in leaves.items() if isinstance(each, torch.Tensor)}
        return {path: each for path, each in tensors.items() if not each.is_floating_point()}

    def find_in(self, plan: Plan) -> None:
        for region, program in zip(plan.regions, plan.programs, strict=True):
            if region.path or region.sizes:
                continue
            steering = _steering(program)
            read = {each for step in program.kernels if step.dot or step in steering for each in step.reads}
            for node in region.arguments:
                buffer = program.inputs[node]
                is_wanted = buffer.indices or (buffer in read and buffer.dtype in (torch.int32, torch.int64))
                tensor = self.arguments.get(str(region.sources[node])) if is_wanted else None
                if tensor is not None and (tensor.shape, tensor.stride()) == (buffer.shape, buffer.strides):
                    self.tensors[buffer] = tensor
            for step in steering:
                if step.writes[0] not in self.makers and all(map(self.knows, step.reads)):
                    build = build_step(step, plan.backend.seeds(step)[0], plan.backend, self.job.policy.device)
                    self.makers |= dict.fromkeys(step.writes, (step, build))

    def knows(self, buffer: Buffer) -> bool:
        return buffer in self.tensors or buffer in self.makers

    def can_tune(self, step: Step) -> bool:
        is_steered = isinstance(step, Kernel) and step.payload and step.payload.is_steered
        return not is_steered or all(self.knows(each) for each in step.reads if not each.dtype.is_floating_point)

    def tensor(self, buffer: Buffer) -> torch.Tensor:
        """A table is made when it is first needed, by when the tuner has built its kernel too."""
        if buffer not in self.tensors:
            step, build = self.makers[buffer]
            tables: list[Any] = [example(each, self.job.policy.device, True) for each in step.writes]
            with suppress(Exception):  # the tuner reports a kernel that does not build
                build().run(*map(self.tensor, step.reads), *tables)
            self.tensors.update(zip(step.writes, tables, strict=True))
        return self.tensors[buffer]

    def source_for(self, step: Step) -> str:
        """A time on one task's indices says little of another's."""
        return self.job.task.digest if any(map(self.knows, step.reads)) else ""
