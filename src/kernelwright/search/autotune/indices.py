"""The task's own indices, for timing a step whose speed depends on them, such as a product with a sparse matrix."""

from functools import cached_property

import torch

from kernelwright import tasks
from kernelwright.compiler.api import Buffer, Plan, Step, leaves_of
from kernelwright.search.capturing import SEED
from kernelwright.search.job import Job
from kernelwright.toolchain.device import exclusive


class OwnIndices:
    """Only the model's arguments at fixed sizes are known. Other indices are drawn at random."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.tensors: dict[Buffer, torch.Tensor] = {}

    @cached_property
    def arguments(self) -> dict[str, torch.Tensor]:
        with exclusive(self.job.policy.device):
            leaves = leaves_of(tasks.load(self.job.task, self.job.policy).inputs(SEED))[0]
        tensors = {path: each for path, each in leaves.items() if isinstance(each, torch.Tensor)}
        return {path: each for path, each in tensors.items() if not each.is_floating_point()}

    def find_in(self, plan: Plan) -> None:
        for region, program in zip(plan.regions, plan.programs, strict=True):
            for node in region.arguments if not region.path and not region.sizes else ():
                buffer = program.inputs[node]
                tensor = self.arguments.get(str(region.sources[node])) if buffer.indices else None
                if tensor is not None and (tensor.shape, tensor.stride()) == (buffer.shape, buffer.strides):
                    self.tensors[buffer] = tensor

    def source_for(self, step: Step) -> str:
        """A time on one task's indices says little of another's."""
        return "" if self.tensors.keys().isdisjoint(step.reads) else self.job.task.digest
