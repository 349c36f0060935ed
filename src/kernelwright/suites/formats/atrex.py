"""Atrex-Bench: a folder for each operator, with its reference, a maker of inputs and a table of shapes."""

import ast
import re
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from kernelwright import tasks
from kernelwright.core.errors import KernelwrightError, TaskError
from kernelwright.core.task import Candidate, Task
from kernelwright.suites.formats import base
from kernelwright.suites.formats.base import Case, Sample, Suite
from kernelwright.suites.formats.pasting import keyword_sizes
from kernelwright.tasks.documents import explain, read_json
from kernelwright.tasks.text import parse, read_text, replace_nodes

FILES = ("reference.py", "input.py", "shapes.json")
Keywords = dict[str, Any]

_TASK = """
{source}


# One shape of the operator above.
{sizes}


def get_inputs():
    return _make_inputs(**{inputs})


def get_init_inputs():
    import inspect

    given = {init}
    if not given:
        return []
    arguments = inspect.signature(Model).bind(**given)
    arguments.apply_defaults()
    return list(arguments.args)
"""


class _Shape(BaseModel):
    init_kwargs: Keywords | None = None
    input_kwargs: Keywords | None = None


def operators(files: list[Path]) -> list[Path]:
    found = set(files)
    return [path.parent for path in files if path.name == FILES[0] and {path.with_name(x) for x in FILES} <= found]


class AtrexSuite(Suite):
    naming = "Name each like its operator: NAME.py or NAME/generated_kernel.py."

    def __init__(self, root: Path, files: list[Path]) -> None:
        super().__init__(root)
        for folder in operators(files):
            name = base.relative_name(folder, root)
            try:
                shapes = _shapes(folder / "shapes.json")
            except KernelwrightError as error:
                self.cases.append(base.broken(f"{name}/0", error))
                continue
            for label, shape in shapes.items():
                case = f"{name}/{base.safe_name(label)}"
                number = int(label) if re.fullmatch("[0-9]{1,9}", label) else None
                self.cases.append(Case(case, partial(_read_task, folder, case, shape), "", name.split("/")[-1], number))

    def samples(self, folder: Path) -> dict[str, list[Sample]]:
        names = sorted({case.name.split("/")[-2] for case in self.cases}, key=len, reverse=True)
        found: dict[str, list[Sample]] = {}
        for path in base.files_under(folder):
            if path.suffix != ".py" or path.name in (*FILES, "task.py"):
                continue
            parts = [folder.resolve().name, *path.relative_to(folder).with_suffix("").parts]
            owner = next((name for part in parts[::-1] for name in names if f"{part}_".startswith(f"{name}_")), None)
            shapes = [case for case in self.cases if case.name.split("/")[-2] == owner]
            own = [case for case in shapes if case.name.split("/")[-2:] == parts[-3:-1]]  # as `bench` writes them
            for case in own or shapes:
                samples = found.setdefault(case.name, [])
                samples.append(Sample(base.relative_name(path, folder), len(samples), partial(_read_candidate, path)))
        return found


def _shapes(path: Path) -> dict[str, _Shape]:
    remedy = "It must map each id to an object with init_kwargs and input_kwargs."
    try:
        shapes = TypeAdapter(dict[str, _Shape]).validate_python(read_json(path, "table of shapes"))
    except ValidationError as error:
        raise TaskError(f"{path}: {explain(error)}", remedy) from None
    if not shapes:
        raise TaskError(f"{path} has no shapes", remedy)
    return shapes


def _portable(path: Path) -> str:
    """Inputs are made on the device that the run uses, and AMD's fp8 types become those of every other device."""
    source = read_text(path, "task file", TaskError)
    edits: list[tuple[ast.AST, str]] = []
    for node in ast.walk(parse(source, str(path))):
        if isinstance(node, ast.Constant) and node.value == "cuda" and path.name == "input.py":
            edits.append((node, "torch.get_default_device()"))
        elif isinstance(node, ast.Attribute) and node.attr in ("float8_e4m3fnuz", "float8_e5m2fnuz"):
            edits.append((node, ast.unparse(node).replace("e4m3fnuz", "e4m3fn").replace("e5m2fnuz", "e5m2")))
        elif isinstance(node, ast.ImportFrom) and node.module == "__future__" and path.name == "input.py":
            edits.append((node, ""))
    return replace_nodes(source, edits).rstrip()


def _read_task(folder: Path, name: str, shape: _Shape) -> Task:
    source = "\n\n\n".join(_portable(folder / each) for each in FILES[:2])
    init, inputs = shape.init_kwargs or {}, shape.input_kwargs or {}
    text = _TASK[1:].format(source=source, **keyword_sizes(init, inputs, source))
    return tasks.task_from_source(text, name, folder / FILES[0])


def _read_candidate(path: Path) -> Candidate:
    """Atrex-Bench's own call their class `Model`."""
    candidate = tasks.read_candidate(path)
    is_renamed = re.search(r"^class Model\b", candidate.source, re.MULTILINE) and "ModelNew" not in candidate.source
    return candidate.with_(source=f"{candidate.source}\n\n\nModelNew = Model\n") if is_renamed else candidate
