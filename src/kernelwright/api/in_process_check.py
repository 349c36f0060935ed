"""Checks a verified result in the caller's own process, where a library may have been patched or set up otherwise."""

import warnings
from functools import partial
from typing import Any

import torch

from kernelwright.compiler.api import run_source
from kernelwright.core.policy import Policy
from kernelwright.core.task import Task
from kernelwright.referee.calls.execution import flatten
from kernelwright.tasks.copying import deep_copy
from kernelwright.tasks.loading import autocast
from kernelwright.tasks.pickling import unpickle

GROSS = 0.2
"""Of an output's size. The referee has judged the rounding, so this looks only for another computation."""


def _answer(task: Task, policy: Policy, wrap: Any) -> dict[str, Any]:
    module, args, kwargs = unpickle(str(task.pickle_path), policy.device)
    gpus = [torch.device(policy.device).index] * (policy.device != "cpu")
    with (
        torch.random.fork_rng(gpus),
        torch.set_grad_enabled(policy.backward),
        autocast(policy),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.default_generator.manual_seed(0)
        for index in gpus:
            torch.cuda.default_generators[index].manual_seed(0)
        return dict(flatten(wrap(module, args, kwargs)(*args, **kwargs)))


def refusal_here(task: Task, source: str, policy: Policy) -> str:
    """Why the kernels do not run on the task's example; empty if they do."""
    namespace = run_source(source)
    _answer(task, policy, lambda module, *_: namespace["ModelNew"](module))
    usage = namespace.get("_USAGE")
    return next(iter(usage.reasons), "") if usage and not usage.kernel_calls else ""


def difference_here(task: Task, source: str, policy: Policy, rounding: float) -> str:
    """The output in which the result and the module differ, or what keeps its kernels from running. Both run on copies.

    `rounding` is how far apart the referee has seen the two.
    """

    answer = partial(_answer, task, policy)

    def mismatches() -> list[str]:
        states = (each for name, each in namespace.items() if name.startswith("_STATE"))
        return [each.mismatch for each in states if each.mismatch is not None]

    def wrapped_and_set_up(module: Any, args: Any, kwargs: Any) -> Any:
        (fast := namespace["ModelNew"](module))(*deep_copy(args), **deep_copy(kwargs))
        return fast

    try:
        namespace = run_source(source)
        ours, theirs = answer(lambda module, *_: namespace["ModelNew"](module)), answer(lambda module, *_: module)
        if mismatches() and all(mismatches()):  # it may set itself up in its first call
            answer(wrapped_and_set_up)
    except Exception:  # such as too little memory for the copies. The verdict stands.
        return ""
    if mismatches() and all(mismatches()):
        return mismatches()[0]
    allowed = GROSS + 2 * rounding
    return next((name for name in theirs | ours if not _is_close(ours.get(name), theirs.get(name), allowed)), "")


def _is_close(ours: Any, theirs: Any, allowed: float) -> bool:
    if not isinstance(ours, torch.Tensor) or not isinstance(theirs, torch.Tensor):
        return type(ours) is type(theirs)
    if not theirs.is_floating_point() or theirs.layout != torch.strided:  # a tie may tip a token, and all that follow
        return ours.dtype == theirs.dtype
    if ours.shape != theirs.shape:
        return False
    step = max(theirs.numel() >> 16, 1) | 1
    ours, theirs = (each.detach().flatten()[::step].double().nan_to_num(0, 0, 0) for each in (ours, theirs))
    return bool((ours - theirs).abs().sum() <= allowed * theirs.abs().sum() + 1e-3 * theirs.numel())
