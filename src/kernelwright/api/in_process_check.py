"""Checks a verified result in the caller's own process, where a library may have been patched or set up otherwise."""

import gc
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from kernelwright.compiler.api import run_source
from kernelwright.core.policy import Policy
from kernelwright.core.task import Task
from kernelwright.referee.calls.execution import flatten
from kernelwright.referee.isolation.weight_arena import LEAST_BYTES
from kernelwright.tasks.copying import deep_copy
from kernelwright.tasks.large_parameters import large_parameters
from kernelwright.tasks.loading import autocast, load
from kernelwright.tasks.pickling import FunctionModule, unpickle

GROSS = 0.2
"""Of an output's size. The referee has judged the rounding, so this looks only for another computation."""


Parameters = Mapping[str, torch.Tensor]


class Refusal(NamedTuple):
    reason: str
    """Empty if nothing fell back."""
    is_whole: bool
    """No kernel ran."""


def _answer(task: Task, policy: Policy, wrap: Any, lent: Parameters | None = None) -> dict[str, Any]:
    return _called(task, policy, wrap, lent)[0]


def _called(task: Task, policy: Policy, wrap: Any, lent: Parameters | None = None) -> tuple[dict[str, Any], Any]:
    """The answer, and the copy of the module that gave it."""
    if lent:
        loaded = load(task, policy)
        module, (args, kwargs) = loaded.reference(0, lent=lent), loaded.inputs(0)
    else:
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
        return dict(flatten(wrap(module, args, kwargs)(*args, **kwargs))), module


def _large(module: Any) -> Parameters:
    """Empty if a copy of them would hardly matter."""
    found = large_parameters(module if isinstance(module, torch.nn.Module) else FunctionModule(module))
    return found if sum(each.nbytes for each in found.values()) >= LEAST_BYTES else {}


def _originals_answer(task: Task, policy: Policy, own: Parameters) -> tuple[dict[str, Any], Parameters]:
    """And those of `own` that the copy equals after its call. Kernels that the referee accepted only read them."""
    answer, copy = _called(task, policy, lambda module, *_: module)
    after = large_parameters(copy) if own else {}
    unchanged = {name: each for name, each in own.items() if name in after and _equal(each, after.pop(name))}
    return answer, unchanged


def _equal(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    is_alike = (ours.dtype, ours.device, ours.stride()) == (theirs.dtype, theirs.device, theirs.stride())
    return is_alike and torch.equal(ours, theirs)


def _release(own: Parameters, policy: Policy) -> None:
    if own:
        gc.collect()
        torch.cuda.empty_cache() if policy.device != "cpu" else None


@contextmanager
def _borrowing(module: Any, policy: Policy) -> Iterator[Parameters]:
    own = _large(module)
    try:
        yield own
    finally:
        _release(own, policy)


def refusal_here(task: Task, source: str, policy: Policy, module: Any = None) -> Refusal:
    """Why the task's example runs the original. See `difference_here` for `module`."""
    with _borrowing(module, policy) as own:
        return _refusal(task, source, policy, own)


def _refusal(task: Task, source: str, policy: Policy, own: Parameters) -> Refusal:
    namespace, lent = run_source(source), _originals_answer(task, policy, own)[1] if own else {}
    _release(own, policy)
    _answer(task, policy, lambda module, *_: namespace["ModelNew"](module), lent)
    usage = namespace.get("_USAGE")
    return Refusal(next(iter(usage.reasons)), not usage.kernel_calls) if usage and usage.reasons else Refusal("", False)


def difference_here(task: Task, source: str, policy: Policy, rounding: float, module: Any = None) -> str:
    """The output in which the result and the module differ, or what keeps its kernels from running. Both run on copies.

    `rounding` is how far apart the referee has seen the two. For the compiler's own kernels, give the user's `module`:
    their copy then reads its large parameters.
    """
    with _borrowing(module, policy) as own:
        return _difference(task, source, policy, rounding, own)


def _difference(task: Task, source: str, policy: Policy, rounding: float, own: Parameters) -> str:
    answer = partial(_answer, task, policy)

    def mismatches() -> list[str]:
        states = (each for name, each in namespace.items() if name.startswith("_STATE"))
        return [each.mismatch for each in states if each.mismatch is not None]

    def wrapped_and_set_up(module: Any, args: Any, kwargs: Any) -> Any:
        (fast := namespace["ModelNew"](module))(*deep_copy(args), **deep_copy(kwargs))
        return fast

    try:
        namespace = run_source(source)
        theirs, lent = _originals_answer(task, policy, own)
        _release(own, policy)
        ours = answer(lambda module, *_: namespace["ModelNew"](module), lent)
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
