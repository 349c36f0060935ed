"""Ranks a task's regions, and makes tasks of them. This runs in a worker."""

import shutil
from pathlib import Path

import torch

from kernelwright import tasks
from kernelwright.compiler.api import NotCapturable
from kernelwright.core.policy import Policy
from kernelwright.core.record import Progress
from kernelwright.core.region import Region, Regions
from kernelwright.core.task import Task
from kernelwright.search.llm.live_source import source_of
from kernelwright.search.regions.ranking import first_call, rank
from kernelwright.search.regions.task_file import task_source
from kernelwright.tasks.loading import Inputs
from kernelwright.toolchain import device

LARGE_OPS = 100
"""A model with more is searched region by region."""
MOST_SEARCHED, LEAST_SHARE = 3, 0.05


class _Model:
    def __init__(self, task: Task, policy: Policy) -> None:
        if policy.device != "cpu":
            torch.cuda.set_device(policy.device)
        self.task, self.device, self.loaded = task, policy.device, tasks.load(task, policy)
        self.module, target = self.loaded.reference(0), device.describe(policy.device)
        with device.exclusive(policy.device), tasks.task_code(task, "the reference"):
            self.ranked = rank(self.module, lambda: self.loaded.inputs(0), target)

    def example(self, region: Region) -> tuple[torch.nn.Module, Inputs]:
        with device.exclusive(self.device):
            return self.module.get_submodule(region.paths[0]), first_call(
                self.module, region.paths[0], self.loaded.inputs(0)
            )


def find_regions(task: Task, policy: Policy, writes: bool, progress: Progress) -> tuple[Regions, dict[str, str]]:
    """With the source of each region's task, by its name."""
    progress("Timing the submodules")
    model, regions, sources = _Model(task, policy), [], {}
    for region in model.ranked.regions:
        try:
            if writes:
                progress(f"Writing {region.name}")
                sources[region.name] = task_source(*model.example(region), f"{region.paths[0]} of {task.name}.")
        except NotCapturable as reason:
            region = region.with_(problem=str(reason))
        regions.append(region)
    return model.ranked.with_(regions=tuple(regions)), sources


def top_tasks(task: Task, policy: Policy, folder: Path, progress: Progress) -> list[tuple[Region, Task, str]]:
    """Of a large model: the regions with most room, each with its real weights and inputs, and its source."""
    model, found = _Model(task, policy), []
    worthwhile = [each for each in model.ranked.regions if each.room_ms >= LEAST_SHARE * model.ranked.time_ms]
    for region in worthwhile[:MOST_SEARCHED] if model.ranked.ops > LARGE_OPS else ():
        module, call = model.example(region)
        pickled = Path(str(tasks.pickle_task(module, *call).pickle_path))
        folder.mkdir(parents=True, exist_ok=True)
        found.append((region, Task(name=region.name, pickle_path=str(shutil.copy(pickled, folder))), source_of(module)))
    return found
