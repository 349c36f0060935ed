"""The referee, for a kernel author's own tests."""

import os
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from kernelwright import referee
from kernelwright.api.functions import Functions, calls_in, forms_of, name_of
from kernelwright.core.errors import JudgeError, TaskError, UsageError
from kernelwright.core.files import cache_folder
from kernelwright.core.verdict import Verdict

__all__ = ["assert_kernel"]

FAILURES_KEPT = 32


def assert_kernel(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    inputs: Any,
    backward: bool = False,
    *,
    dtypes: Iterable[torch.dtype | str] | None = None,
    skip: Iterable[str] = (),
    **options: Any,
) -> list[Verdict]:
    """Raise AssertionError unless the referee accepts `kernel` as computing what `reference` does.

    `inputs` is a tuple of arguments, or a list of such tuples. Each is judged in each of `dtypes`, or else as it is.
    `skip` names probes that the kernel does not promise to pass. `options` are those of `verify`, such as `seed`.
    """
    __tracebackhide__ = True
    calls, types, skipped = calls_in(inputs), _listed(dtypes) or [None], _listed(skip)
    if "dtype" in options:
        raise UsageError("There is no option `dtype`", "Pass `dtypes=[...]`.")
    name = name_of(kernel, "kernel")
    packed, verdicts = Functions(reference, {name: kernel}, sys._getframe(1).f_globals), []
    for (number, call), dtype in product(enumerate(calls), types):
        task, policy = packed.case(call, dtype, {"timing": False, **options, "backward": backward})
        verdict = referee.judge_except(task, packed.candidates[0], policy, skipped)
        case = f"{f'inputs[{number}]' if len(calls) > 1 else 'its inputs'} ({forms_of(call, policy.dtype)})"
        if verdict.verdict == "rejected":
            given = {"backward": backward, "dtypes": dtype and [policy.dtype], "skip": skipped}
            keywords = {name: value for name, value in given.items() if value} | options | {"seed": verdict.seed}
            lines = [f"{name} is wrong on {case}.", f"{verdict.reason.rstrip('.')}."]
            again = _repeat(kernel, reference, call, keywords)
            raise AssertionError("\n".join([*lines, "To repeat it:", f"    {again}"]))
        if not verdict.accepted:
            error = TaskError if verdict.verdict == "unusable_task" else JudgeError
            raise error(f"Cannot judge {name} on {case}: {verdict.reason}")
        verdicts.append(verdict)
    known = {probe.name for verdict in verdicts for probe in verdict.probes}
    if unknown := [name for name in skipped if name not in known]:
        raise UsageError(f"No probe is named {unknown[0]!r}", f"These ran: {'; '.join(sorted(known))}.")
    return verdicts


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | torch.dtype) else list(given or ())


def _repeat(kernel: Any, reference: Any, call: Any, keywords: Mapping[str, Any]) -> str:
    """The inputs are saved, since a test may draw others each time. So is a function that has no name."""
    arguments = [
        name_of(kernel, "") or _saved(kernel, "kernel"),
        name_of(reference, "") or _saved(reference, "reference"),
        _saved([call if isinstance(call, tuple | Mapping) else (call,)], "inputs"),
        *(f"{name}={_plain(value)!r}" for name, value in keywords.items()),
    ]
    return f"assert_kernel({', '.join(arguments)})"


def _saved(value: Any, name: str) -> str:
    """An expression that loads it, or `name` if it cannot be saved."""
    folder = cache_folder("failures")
    with suppress(OSError, RuntimeError, TypeError, pickle.PicklingError):
        for old in sorted(folder.glob("*.pt"), key=os.path.getmtime)[: 1 - FAILURES_KEPT]:
            old.unlink(missing_ok=True)
        path = folder / f"{name}-{os.urandom(4).hex()}.pt"
        torch.save(value, path, pickle_module=cloudpickle)
        return f"torch.load({str(path)!r}, weights_only=False)"
    return name


def _plain(value: Any) -> Any:
    """An option's value, in a form whose `repr` needs no import."""
    if isinstance(value, list | tuple | set):
        return [_plain(each) for each in value]
    return str(value) if isinstance(value, Path | torch.device) else value
