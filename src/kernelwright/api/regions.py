"""Where a large model's time goes, by submodule."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from kernelwright import tasks
from kernelwright.api.options import policy_from
from kernelwright.api.verify import task_from
from kernelwright.core.files import claimed, write_atomically
from kernelwright.core.policy import Policy
from kernelwright.core.record import Progress, silent
from kernelwright.core.region import Region, Regions
from kernelwright.core.task import Task
from kernelwright.toolchain import workers


def regions(
    module: Any,
    example_inputs: Any = (),
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    progress: Progress = silent,
    **options: Any,
) -> list[Region]:
    """The repeated blocks of a module or of a task file, by the time that they could still give up.

    With `out`, each is written to that folder as a task file with its real shapes.
    """
    if isinstance(module, str | os.PathLike):
        task = task_from(module, options.pop("sizes", None))
        policy = policy_from(None, options.pop("device", None), options)
    else:
        from kernelwright.api import live

        call = live.call_of(example_inputs, example_kwargs)
        task, policy = tasks.pickle_task(module, *call), policy_from(None, *live.terms(module, call, options))
    return list(regions_of(task, policy, None if out is None else Path(out), progress).regions)


def regions_of(task: Task, policy: Policy, out: Path | None, progress: Progress) -> Regions:
    with claimed(out) if out else nullcontext():
        return _surveyed(task, policy, out, progress)


def _surveyed(task: Task, policy: Policy, folder: Path | None, progress: Progress) -> Regions:
    function = "kernelwright.search.regions.finding:find_regions"
    found, sources = workers.call(function, task, policy, bool(folder), progress=progress)
    files = {name: folder / f"{name}.py" for name in sources if folder}
    for name, path in files.items():
        write_atomically(path, sources[name])
    return found.with_(regions=tuple(x.with_(file=str(files[x.name])) if x.name in files else x for x in found.regions))
