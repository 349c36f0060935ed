"""Racing candidates over a sweep of sizes, and against an earlier race."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from kernelwright import languages, referee, tasks
from kernelwright.api.options import policy_from
from kernelwright.api.verify import Source, candidate_from, task_from
from kernelwright.core.errors import JudgeError, TaskError, UsageError
from kernelwright.core.files import claimed
from kernelwright.core.policy import Policy
from kernelwright.core.race import EAGER, Entry, Heat, Race
from kernelwright.core.record import Progress, silent
from kernelwright.core.task import Candidate, Task
from kernelwright.reports import races

MOST_CANDIDATES, MOST_HEATS = 8, 64
Case = tuple[str, dict[str, Any], Callable[[], tuple[Task, Policy]]]
"""A heat's label, its sizes, and what makes its task."""


def race(
    task: Source | Callable[..., Any],
    candidates: Sequence[Any] | Mapping[str, Any],
    inputs: Any = None,
    *,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    sizes: dict[str, Any] | None = None,
    out: Source | None = None,
    against: Source | None = None,
    max_slowdown: float = 0.05,
    policy: Policy | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Race:
    """Check each candidate, then time those that are right against each other and eager PyTorch, in turns.

    Give a task file, candidate files and a `sweep` of the task's sizes; or a reference function, functions and `inputs`
    as `assert_kernel` takes them. `against` is an earlier race's `out`. `options` are fields of Policy.
    """
    if not 0 <= max_slowdown < 1:
        raise UsageError(f"The greatest slowdown is {max_slowdown:g}", "Give a share under 1, such as 0.05.")
    if unused := options.keys() & {"timing", "baselines"}:
        raise UsageError(f"A race takes no option `{min(unused)}`", "Leave it out.")
    earlier = None if against is None else races.read_race(Path(against))
    named = _named(candidates)
    if callable(task):
        if sweep or sizes or policy:
            raise UsageError("`sweep` and `sizes` apply to task files only", "Give `inputs` a list of tuples.")
        entrants, cases = _of_functions(task, named, inputs, options, sys._getframe(1).f_globals)
    else:
        if inputs is not None or any(map(callable, named.values())):
            raise UsageError("A task file goes with candidate files and no `inputs`", "Or pass a reference function.")
        policy = policy_from(policy, options.pop("device", None), options)
        entrants = [candidate_from(file).with_(name=name) for name, file in named.items()]
        cases = list(_of_file(task_from(task, sizes), sweep or {}, policy))
    if len(cases) > MOST_HEATS:
        raise UsageError(f"The sweep has {len(cases)} sizes", f"Give {MOST_HEATS} at most.")
    first, policy = cases[0][2]()
    if earlier:
        races.require_comparable(earlier, policy, list(named), [label for label, _, _ in cases])
    with nullcontext() if out is None else claimed(Path(out)):
        heats = []
        for case in cases:
            heat = _heat(case, entrants, progress)
            if earlier and (suspects := races.regressions(earlier, heat, max_slowdown)):
                progress(f"{suspects[0].name} seems slower than before, so it is raced again")
                heat = _heat(case, entrants, progress)
            heats.append(heat)
        result = Race(task=first.name, policy=policy, heats=tuple(_noting_idle_kernels(heats, entrants)))
        result = races.compared(result, earlier, max_slowdown) if earlier else result
        if out is not None:
            races.write_race(result, Path(out))
    return result


def _named(candidates: Sequence[Any] | Mapping[str, Any]) -> dict[str, Any]:
    """A file goes by its stem, or by its path where stems are equal."""
    if isinstance(candidates, Mapping):
        pairs = [(str(name), each) for name, each in candidates.items()]
    else:
        listed: list[Any] = list(candidates) if isinstance(candidates, list | tuple) else [candidates]
        stems = [_stem(each) for each in listed]
        pairs = [
            (stem if stems.count(stem) == 1 or callable(each) else os.path.normpath(each), each)
            for stem, each in zip(stems, listed, strict=True)
        ]
    names = [name for name, _ in pairs]
    if not 0 < len(names) <= MOST_CANDIDATES:
        raise UsageError(f"There are {len(names)} candidates", f"Race from 1 to {MOST_CANDIDATES}.")
    if taken := [name for name in names if name == EAGER or names.count(name) > 1]:
        raise UsageError(f"Two sides are named {taken[0]}", "Rename one. In Python, pass a dict by name.")
    return dict(pairs)


def _stem(candidate: Any) -> str:
    if callable(candidate):
        from kernelwright.api.functions import name_of

        return name_of(candidate, "kernel")
    if not isinstance(candidate, str | os.PathLike):
        raise UsageError(f"Expected a file or a function, not a {type(candidate).__name__}", "Pass one of those.")
    return Path(os.path.abspath(candidate)).stem


def _noting_idle_kernels(heats: list[Heat], candidates: list[Candidate]) -> Iterator[Heat]:
    """A file with guards is right at any size, since it falls back to PyTorch. Its time is then not its kernels'."""
    has_kernels = {each.name for each in candidates if languages.used_in(each.source)}
    has_kernels |= {each.name for heat in heats for each in heat.ranking if each.verdict.kernel_share}
    for heat in heats:
        idle = [each.name for each in heat.ranking if each.name in has_kernels and each.verdict.kernel_share == 0]
        notes = [f"{name} runs none of its kernels, so its time is that of PyTorch's ops." for name in idle]
        yield heat.with_(warnings=(*heat.warnings, *notes))


def _of_file(task: Task, sweep: Mapping[str, Iterable[Any]], policy: Policy) -> Iterator[Case]:
    values = {name: list(each) if isinstance(each, Iterable) else [] for name, each in sweep.items()}
    if empty := [name for name, each in values.items() if not each]:
        raise UsageError(f"The sweep has no values for {empty[0]}", "Give a list of them.")
    if twice := [name for name, each in values.items() if len(set(map(repr, each))) < len(each)]:
        raise UsageError(f"The sweep has a value twice for {twice[0]}", "Give each once.")
    for chosen in product(*values.values()):
        sizes = dict(zip(values, chosen, strict=True))
        label, resized = ", ".join(f"{name}={value}" for name, value in sizes.items()), tasks.resized(task, sizes)
        yield label, sizes, partial(tuple, (resized, policy))  # type: ignore[misc]


def _of_functions(
    reference: Any, kernels: dict[str, Any], inputs: Any, options: dict[str, Any], caller: dict[str, Any]
) -> tuple[list[Candidate], list[Case]]:
    from kernelwright.api.functions import Functions, calls_in, forms_of

    calls, packed = calls_in(inputs), Functions(reference, kernels, caller)
    forms = [forms_of(call, None) for call in calls]
    labels = [form if forms.count(form) == 1 else f"inputs[{at}]: {form}" for at, form in enumerate(forms)]
    makers = [partial(packed.case, call, options.get("dtype"), options | {"dtype": None}) for call in calls]
    return packed.candidates, [(label, {}, make) for label, make in zip(labels, makers, strict=True)]


def _heat(case: Case, candidates: list[Candidate], progress: Progress) -> Heat:
    label, sizes, make = case
    (task, policy), verdicts = make(), {}

    def tell(*about: str) -> Progress:
        return lambda line: progress(": ".join(filter(None, (label, *about, line))))

    for each in candidates:
        verdicts[each.name] = verdict = referee.judge(task, each, policy.with_(timing=False), tell(each.name))
        if verdict.verdict in ("unusable_task", "error"):
            error = TaskError if verdict.verdict == "unusable_task" else JudgeError
            raise error(f"At {label}: {verdict.reason}" if label else verdict.reason)
    right = [each for each in candidates if verdicts[each.name].accepted]
    heat = referee.race(task, right, policy, tell()) if right else Heat(entries=())
    raced = {each.name: each for each in heat.entries}
    entries = [raced.get(name) or Entry(name=name, verdict=verdict) for name, verdict in verdicts.items()]
    entries = [each.with_(verdict=verdicts[each.name]) if each.time_ms else each for each in entries]
    return heat.with_(label=label, sizes=sizes, entries=entries)
