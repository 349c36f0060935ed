"""The compiler's candidates for a task, each with the story that its report tells."""

from dataclasses import dataclass, field
from typing import Any

from kernelwright import tasks
from kernelwright.compiler.api import Built, Plan, describe, plain_source
from kernelwright.core.plurals import counted
from kernelwright.core.report import UNCHANGED, KernelSummary
from kernelwright.core.task import Task
from kernelwright.search.plan_summary import summary


@dataclass(frozen=True)
class Proposal:
    name: str
    source: str
    method: str
    ours: bool = False
    """It differs from PyTorch by our work, so it may count as a win."""
    story: dict[str, Any] = field(default_factory=dict)
    """Fields of the Report."""


def unchanged(task: Task, compiled: bool = False) -> Proposal:
    source = plain_source(tasks.standalone_source(task), compiled)
    if compiled:
        return Proposal("torch.compile", source, "the original under torch.compile")
    return Proposal("original", source, UNCHANGED)


def kernel_summaries(
    plan: Plan, built: dict[str, Built], schedules: dict[str, Any], times: dict[str, float]
) -> list[KernelSummary]:
    return [
        KernelSummary(
            name=plan.names[key],
            language=each.rendered.language or plan.backend.language,
            ops=each.kernel.ops,
            schedule=describe(schedules[key]),
            source=each.rendered.source,
            time_ms=times.get(key),
            kind=plan.backend.kind_of(each.kernel),
        )
        for key, each in built.items()
    ]


def propose(task: Task, plan: Plan, schedules: dict[str, Any], times: dict[str, float], name: str) -> Proposal:
    built = plan.render(schedules)
    replay = plan.is_launch_bound(times)
    source = plan.source(tasks.standalone_source(task), built, replay)
    plan.warm_cache(source, built)
    kernels = kernel_summaries(plan, built, schedules, times)
    language = " and ".join(sorted({each.language for each in kernels}, reverse=True)) or plan.backend.language
    method = f"fusion compiler: {counted(len(kernels), f'{language} kernel')}, {name}"
    method += ", replayed as a CUDA graph" * replay
    story = {"kernels": kernels, "rewrites": plan.rewrites(), "algebraic": plan.is_algebraic}
    return Proposal(name, source, method, True, story | {"plan": summary(plan, schedules, times)})
