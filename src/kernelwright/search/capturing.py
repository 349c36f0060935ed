"""From a task to its first plan."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kernelwright import tasks
from kernelwright.compiler.api import (
    Backend,
    ChangesItself,
    Choices,
    NotCapturable,
    Plan,
    Region,
    Undecided,
    capture_forms,
    capture_parts,
    describe_arguments,
    record_calls,
    with_example,
    with_lazy_logits,
    with_ones,
    with_usual_keyword,
)
from kernelwright.core.policy import Policy
from kernelwright.core.report import LeftOp
from kernelwright.core.task import Task
from kernelwright.tasks.dynamic import at_other_sizes, varying_dims
from kernelwright.tasks.loading import LoadedTask, autocast
from kernelwright.toolchain.device import exclusive

SEED = 0
HOLDS_REGION = "it holds a region with written kernels"


def first_plan(
    task: Task, policy: Policy, backend: Backend, holes: Sequence[str] = (), may_call: bool = True
) -> tuple[Task, Plan, list[LeftOp]]:
    """The task to be judged on, the plan for whatever can be captured, and what cannot.

    The submodules at `holes` are left as they are. A live module that sets itself up in its first call is taken as
    that call leaves it, by the referee too, whose probes would otherwise reach only the original.
    """
    may_call = may_call and bool(task.pickle_path)
    try:
        return task, *_plan(tasks.load(task, policy), backend, holes, may_call)
    except ChangesItself:
        undecided = ""
    except Undecided as reason:
        undecided = f"the kernels need fixed ones, since {reason}"
    finally:
        _release(policy.device)
    # Only now has the exception let go of the first copy of the module.
    if not undecided:
        task = _after_one_call(tasks.load(task, policy))
        _release(policy.device)
        return first_plan(task, policy, backend, holes, may_call=False)
    task, plan, left = first_plan(task, policy.with_(dynamic=()), backend, holes, may_call)
    return task, plan, [*left, LeftOp(op="other sizes", reason=undecided)]


def _after_one_call(loaded: LoadedTask) -> Task:
    with _device_in_use(loaded.policy), tasks.task_code(loaded.task, "the reference"):
        model, (args, kwargs) = loaded.reference(SEED), loaded.inputs(SEED)
        with torch.set_grad_enabled(loaded.policy.backward), autocast(loaded.policy):
            model(*args, **kwargs)
        return tasks.pickle_task(model, *loaded.inputs(SEED)).with_(name=loaded.task.name)


def _plan(loaded: LoadedTask, backend: Backend, holes: Sequence[str], may_call: bool) -> tuple[Plan, list[LeftOp]]:
    policy, device = loaded.policy, torch.device(loaded.policy.device)
    parts: list[list[Region] | LeftOp]
    callers: dict[str, set[str]] = {}

    @contextlib.contextmanager
    def example() -> Iterator[Any]:
        with _device_in_use(policy), tasks.task_code(loaded.task, "the reference"):
            yield loaded.reference(SEED, mapped=True), *loaded.inputs(SEED)

    with autocast(policy), with_example(example), with_lazy_logits(policy.lazy_logits):
        try:
            model = loaded.reference_to_trace(SEED)  # mostly the host's work, which need not hold the device up
            with _device_in_use(policy):
                inputs = loaded.inputs(SEED)
                arguments = describe_arguments(*inputs, varying_dims(loaded, inputs), loaded.untrained(model, inputs))
                del inputs
            if holes:
                raise NotCapturable(HOLDS_REGION)
            parts = [
                with_usual_keyword(model, capture_forms(model, with_ones(arguments), device, policy.backward), device)
            ]
        except NotCapturable as reason:
            if may_call and isinstance(reason, ChangesItself):
                raise
            with _device_in_use(policy), tasks.task_code(loaded.task, "the reference"):
                calls = record_calls(loaded.reference(SEED, mapped=True), _runs(loaded), callers, policy.backward)
            calls = {path: seen for path, seen in calls.items() if not any(_is_within(path, each) for each in holes)}
            holders = {path: reason for path in calls if any(_is_within(each, path) for each in holes)}
            parts = list(
                capture_parts(
                    model, {**calls, **holders, "": reason}, device, policy.backward, callers, bool(policy.dynamic)
                )
            )

    def pays(regions: list[Region]) -> bool:
        """A part with nothing to fuse and no product would only gain the cost of its guards."""
        plan = Plan(regions, Choices(), backend)
        try:
            if any(region.sizes for region in regions):
                plan.source("", plan.render(plan.defaults()))
        except Undecided as reason:
            if not regions[0].path:
                raise
            left.append(LeftOp(op=regions[0].path, reason=f"its sizes change from call to call, and {reason}"))
            return False
        return not regions[0].path or bool(plan.contractions or plan.kernels)

    left = [part for part in parts if isinstance(part, LeftOp)]
    regions = [region for part in parts if isinstance(part, list) and pays(part) for region in part]
    if policy.dynamic and regions and not any(region.sizes for region in regions):
        left.append(LeftOp(op="other sizes", reason="the module's own code fixes the sizes that were to be dynamic"))
    return Plan.initial(regions, backend), left


def _is_within(path: str, other: str) -> bool:
    return f"{path}.".startswith(f"{other}.")


def _runs(loaded: LoadedTask) -> Iterator[Any]:
    """A second run shows which sizes vary in the calls of submodules."""
    yield loaded.inputs(SEED)
    if loaded.policy.dynamic:
        yield at_other_sizes(loaded, SEED, lambda at, size: size - 1 - at if size > 2 + at else size + 1 + at)


@contextlib.contextmanager
def _device_in_use(policy: Policy) -> Iterator[None]:
    with exclusive(policy.device):
        yield
        _release(policy.device, generation=1)


def _release(device: str, generation: int = 2) -> None:
    """A traced module is in cycles of the oldest generation."""
    if device != "cpu":
        gc.collect(generation)
        torch.cuda.empty_cache()
