"""robust-kbench: a folder for each task, with a function, its configurations and CUDA candidates."""

import itertools
import re
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from kernelwright import tasks
from kernelwright.core.errors import KernelwrightError, TaskError, UsageError
from kernelwright.core.task import Candidate, Task
from kernelwright.suites.formats import base
from kernelwright.suites.formats.base import Case, Sample, Suite
from kernelwright.suites.formats.pasting import kernel_loader, keyword_sizes, with_helpers
from kernelwright.tasks.documents import explain, read_json
from kernelwright.tasks.text import parse, read_text

MAX_CONFIGURATIONS = 1000
Keywords = dict[str, Any]

_TASK = """
{source}


# One configuration of the task above.
{sizes}
_inputs_for = get_inputs


def get_inputs():
    return _inputs_for(**{inputs})


def get_init_inputs():
    import inspect

    signature = inspect.signature(Model)
    given = {init}
    arguments = signature.bind(**{{name: given[name] for name in given if name in signature.parameters}})
    arguments.apply_defaults()
    return list(arguments.args)
"""
_CANDIDATE = """
{function}


class ModelNew(Model):
    def forward(self, *inputs):
        return super().forward(*_dense(inputs), fn=_function)
"""
_FUNCTIONS = {
    "forward": "_function = _kernel.forward",
    "backward": "AutogradFunction.backward_fn = lambda *values: _kernel.backward(*_dense(values))\n"
    "_function = AutogradFunction.apply",
}


class _Configurations(BaseModel):
    single_init_configs: list[Keywords] = [{}]
    single_input_configs: list[Keywords] = [{}]
    single_shared_configs: list[Keywords] = [{}]
    multi_init_configs: list[Keywords] = []
    multi_input_configs: list[Keywords] = []
    multi_shared_configs: list[Keywords] = [{}]


class RobustSuite(Suite):
    naming = "Put each in a folder named like its task: NAME/forward.cu, NAME/forward/kernel.cu or NAME.cu."

    def __init__(self, root: Path, files: list[Path], backward: bool) -> None:
        super().__init__(root)
        self.direction = "backward" if backward else "forward"
        for path in files:
            if path.name != f"func_{self.direction}.py":
                continue
            name, level = base.relative_name(path.parent, root), base.level_of(path.parent)
            number = re.fullmatch(r"task_([0-9]{1,9})", path.parent.name)
            try:
                configurations = _configurations(path.with_name(f"config_{self.direction}.json"))
            except KernelwrightError as error:
                self.cases.append(base.broken(f"{name}/single", error))
                continue
            for label, (init, inputs) in configurations.items():
                read = partial(_read_task, path, f"{name}/{label}", init, inputs)
                category = "" if number else name.rpartition("/")[2]
                self.cases.append(Case(f"{name}/{label}", read, level, category, int(number[1]) if number else None))

    def samples(self, folder: Path) -> dict[str, list[Sample]]:
        other = "forward" if self.direction == "backward" else "backward"
        by_task: dict[str, list[Case]] = {}
        for case in self.cases:
            by_task.setdefault(case.name.split("/")[-2], []).append(case)
        found: dict[str, list[Sample]] = {}
        for path in base.files_under(folder):
            parts = [folder.resolve().name, *path.relative_to(folder).with_suffix("").parts]
            if path.suffix not in (".cu", ".cpp") or other in parts:
                continue
            cases = next((by_task[part] for part in reversed(parts) if part in by_task), [])
            if len({case.level for case in cases}) > 1:
                cases = [case for case in cases if case.level in parts]
            for case in cases:
                samples = found.setdefault(case.name, [])
                read = partial(_read_candidate, path, self.direction)
                samples.append(Sample(base.relative_name(path, folder), len(samples), read))
        return found


def _configurations(path: Path) -> dict[str, tuple[Keywords, Keywords]]:
    """Constructor and input keywords by label: `single`, then each further one as `multi1`, `multi2`..."""
    try:
        lists = _Configurations.model_validate(read_json(path, "configuration"))
    except ValidationError as error:
        raise TaskError(f"{path}: {explain(error)}", "It must hold six lists of objects.") from None
    found: dict[str, tuple[Keywords, Keywords]] = {}
    for kind in ("single", "multi"):
        parts = (getattr(lists, f"{kind}_{part}_configs") for part in ("init", "input", "shared"))
        for index, (init, inputs, shared) in enumerate(itertools.product(*parts), start=kind == "multi"):
            if index > MAX_CONFIGURATIONS:
                raise TaskError(f"{path} makes more than the limit of {MAX_CONFIGURATIONS} cases", "Shorten its lists.")
            pair = (init | shared, inputs | shared)
            if pair not in found.values() and (kind == "single" or any(pair)):
                found[f"{kind}{index or ''}"] = pair
    return found


def _read_task(path: Path, name: str, init: Keywords, inputs: Keywords) -> Task:
    source = read_text(path, "task file", TaskError)
    parse(source, str(path))
    text = _TASK[1:].format(source=source.rstrip(), **keyword_sizes(init, inputs, source))
    return tasks.task_from_source(text, name, path)


def _read_candidate(path: Path, direction: str) -> Candidate:
    files = {f"kernel{path.suffix}": read_text(path, "candidate file", UsageError)}
    loader = kernel_loader(files, "torch", flags={"cuda_cflags": ["-O3", "--use_fast_math"]})
    source = with_helpers(loader + _CANDIDATE.format(function=_FUNCTIONS[direction]))
    return Candidate(name=base.safe_name(path.stem), source=source)
