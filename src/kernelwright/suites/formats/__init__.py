"""Recognising which project's layout a folder or a data set has."""

from collections.abc import Sequence
from pathlib import Path

from kernelwright.core.errors import UsageError
from kernelwright.suites.formats import tables
from kernelwright.suites.formats.atrex import AtrexSuite, operators
from kernelwright.suites.formats.base import Suite, files_under
from kernelwright.suites.formats.kernelbench import PythonSuite
from kernelwright.suites.formats.robust import RobustSuite
from kernelwright.suites.formats.traces import TraceSuite, is_definition

SHIPPED = ("examples", "workloads")

_TASK_FOLDERS = {
    "KernelBench/level1": "KernelBench",
    "reference/activation": "reference",
    "robust_kbench": "tasks",
    "src/atrex_bench": "data",
}
"""Where a checkout of a benchmark keeps its tasks, by a path that gives it away."""


def open_suite(name: str, backward: bool = False, skip: Sequence[Path] = ()) -> Suite:
    root = Path(name)
    if name in SHIPPED:
        root = Path(__file__).parents[1] / name
    elif root.is_file() and root.suffix.lower() in tables.SUFFIXES and (table := tables.open_tables(root, [root])):
        return table
    elif not root.is_dir():
        cause = f"The suite {name} is a file, not a folder" if root.exists() else f"There is no suite {name}"
        raise UsageError(
            cause, f"Name a folder of tasks, a .parquet or .jsonl file, or one that ships: {', '.join(SHIPPED)}."
        )
    root /= next((inner for sign, inner in _TASK_FOLDERS.items() if (root / sign).is_dir()), "")
    files = files_under(root, skip)
    suite: Suite
    if any(path.name == "func_forward.py" for path in files):
        suite = RobustSuite(root, files, backward)
    elif operators(files):
        suite = AtrexSuite(root, files)
    elif any(map(is_definition, files)) and any(path.suffix == ".jsonl" or path.stem == "definition" for path in files):
        suite = TraceSuite(root, files)
    else:
        suite = PythonSuite(root, files)
    if not suite.cases and isinstance(suite, PythonSuite):
        suite = tables.open_tables(root, [path for path in files if path.suffix.lower() in tables.SUFFIXES]) or suite
    if not suite.cases:
        wanted = "with a backward pass " if backward and isinstance(suite, RobustSuite) else ""
        raise UsageError(f"There are no tasks {wanted}in {root}", "A task is a .py file with Model and get_inputs().")
    return suite
