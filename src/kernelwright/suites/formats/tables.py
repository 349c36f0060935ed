"""Suites as data sets: a Parquet or JSONL file with a problem in each row."""

import glob
import json
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from kernelwright import tasks
from kernelwright.core.errors import KernelwrightError, TaskError, UsageError
from kernelwright.core.task import Task
from kernelwright.suites.formats import base
from kernelwright.suites.formats.base import Case, Suite
from kernelwright.suites.formats.kernelbench import PythonSuite, category_of
from kernelwright.suites.formats.trace_schema import Definition, validated
from kernelwright.suites.formats.traces import TraceSuite

SUFFIXES = (".parquet", ".jsonl")
SOURCE_COLUMNS = ("code", "python_code", "reference_code", "task", "reward_model.ground_truth")
"""KernelBench's, KernelBook's, KernelGYM's, a plain one and verl's."""
Row = Mapping[str, Any]
_DEFINITION_COLUMNS = {"name", "axes", "inputs", "outputs", "reference", "workloads"}
_LABELS = ("name", "level", "problem_id", "entry_point")
_PYTHON = re.compile(r"(?m)^(import|class|def) ")
_REMEDY = f"Give it a task's source in one of {', '.join(SOURCE_COLUMNS)}, or SOL-ExecBench's columns."
_KEYWORDS_BY_POSITION = """

def get_init_inputs(given=get_init_inputs):
    import inspect

    args, kwargs = given()
    bound = inspect.signature(Model).bind(*args, **kwargs)
    bound.apply_defaults()
    return list(bound.args)
"""
"""KernelBook's function returns a list and a dict."""


def open_tables(root: Path, files: Sequence[Path]) -> Suite | None:
    """None if no file in a folder holds problems."""
    tables = {path: found for path in files if (found := _read(path, is_named=path == root))}
    if not tables:
        return None
    is_traces = {path: rows[0].keys() >= _DEFINITION_COLUMNS for path, rows in tables.items()}
    if len(set(is_traces.values())) > 1:
        raise UsageError(f"{root} holds data sets of two formats", "Name one file, or a folder of one format.")
    # Shards are named like train-00000-of-00002.
    groups = {path: re.sub(r"-\d{5}(-of-\d{5}.*)?$", "", path.stem) for path in tables}
    if len({path.parent for path in tables}) > 1:
        groups = {path: path.parent.name for path in tables}
    has_groups = len(set(groups.values())) > 1
    rows = [(path, base.safe_name(groups[path]) * has_groups, row) for path, table in tables.items() for row in table]
    suite = _trace_suite(root, rows) if any(is_traces.values()) else PythonSuite(root, [])
    if isinstance(suite, PythonSuite):
        suite.cases = cases_in((group, row) for _, group, row in rows)
    suite.name = base.safe_name(root.stem) if root.is_file() else suite.name
    return suite


def _read(path: Path, is_named: bool) -> list[Row]:
    """Only the columns that are used. A file that merely lies in the folder may be something else."""
    try:
        import datasets
    except ImportError:
        raise UsageError(f"Reading {path} needs the datasets package", "Install the `formats` extra.") from None
    read = datasets.Dataset.from_parquet if path.suffix.lower() == ".parquet" else datasets.Dataset.from_json
    had_bars, verbosity = datasets.is_progress_bar_enabled(), datasets.logging.get_verbosity()
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # it logs what it also raises
    try:
        with tempfile.TemporaryDirectory(prefix="kernelwright-") as folder:
            table = read(glob.escape(str(path.absolute())), cache_dir=folder, keep_in_memory=True)
    except Exception as error:  # from datasets, Arrow or pandas
        with path.open("rb") as file:
            is_pointer = file.read(23) == b"version https://git-lfs"
        cause = " ".join(str(error.__cause__ or error).split())[:300] or "it has no rows"
        remedy = "Run `git lfs pull`." if is_pointer else "Download it again, or move it out of the suite."
        raise UsageError(f"Cannot read the data set {path}: {cause}", remedy) from None
    finally:
        datasets.logging.set_verbosity(verbosity)
        if had_bars:
            datasets.enable_progress_bars()
    if not (rows := rows_of(table)) and is_named:
        raise UsageError(f"{path} holds no tasks. Its columns are: {', '.join(table.column_names)}", _REMEDY)
    return rows


def rows_of(table: Any) -> list[Row]:
    """Of a `datasets.Dataset`. There are none if it is in no known format."""
    if set(table.column_names) >= _DEFINITION_COLUMNS:
        return table.to_list()
    table = table.flatten()
    sources = (name for name in SOURCE_COLUMNS if name in table.column_names)
    column = next((name for name in sources if any(_PYTHON.search(str(each)) for each in table[:100][name])), None)
    labels = [name for name in table.column_names if name.rpartition(".")[2] in _LABELS]
    return table.select_columns([column, *labels]).to_list() if column else []


def cases_in(rows: Iterable[tuple[str, Row]]) -> list[Case]:
    """Each row comes with the name of its split, or none. KernelBench's get the names that its folders give them."""
    cases: dict[str, Case] = {}
    for index, (group, row) in enumerate(rows, 1):
        labels = {name.rpartition(".")[2]: str(value) for name, value in row.items() if value not in (None, "")}
        column = next((name for name in SOURCE_COLUMNS if name in row), "")
        source, entry = str(row.get(column) or ""), labels.get("entry_point", "Model")
        level = re.sub(r"^(\d+)$", r"level\1", labels.get("level", ""))
        digits = re.match(r"[0-9]{1,9}(?=_|$)", labels.get("problem_id") or labels.get("name", ""))
        number = int(digits[0]) if digits else index
        stem = labels.get("name", "").removesuffix(".py") or f"{number}_{entry}"
        name = "/".join(map(base.safe_name, filter(None, (level or group, stem))))
        while name in cases:
            name += f"-{index}"
        read = partial(_task, source, name, entry, is_kernelbook=column == "python_code")
        cases[name] = Case(name, read, base.safe_name(level) if level else "", category_of(source), number)
    if all(case.level for case in cases.values()):
        return sorted(cases.values(), key=lambda case: base.natural(case.name))
    return list(cases.values())


def _task(source: str, name: str, entry: str, is_kernelbook: bool) -> Task:
    if not entry.isidentifier():
        raise TaskError(f"The entry point of {name} is {entry!r}", "Give the name of the task's class.")
    source = source.lstrip("\ufeff").replace("\r\n", "\n")
    source += f"\n\nModel = {entry}\n" * (entry != "Model") + _KEYWORDS_BY_POSITION * is_kernelbook
    return tasks.task_from_source(source, name.rpartition("/")[2])


def _trace_suite(root: Path, rows: list[tuple[Path, str, Row]]) -> Suite:
    suite = TraceSuite(root, [])
    for path, group, row in rows:
        name = "/".join(filter(None, (group, base.safe_name(str(row["name"])))))
        try:
            fields = _decoded(row, name)
            level = group if re.fullmatch(r"L\d", group) else ""
            suite.add(name, path, validated(Definition, fields, name), fields.get("workloads") or [], level)
        except KernelwrightError as error:
            suite.cases.append(base.broken(name, error))
    return suite


def _decoded(row: Row, name: str) -> dict[str, Any]:
    """Nested fields may be JSON text. Arrow gives a row the keys of all the others, with no values."""

    def pruned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: pruned(each) for key, each in value.items() if each is not None}
        return list(map(pruned, value)) if isinstance(value, list) else value

    fields = {key: value for key, value in row.items() if value not in (None, "")}
    for key in fields.keys() & {"axes", "inputs", "outputs", "workloads", "constraints"}:
        try:
            fields[key] = json.loads(fields[key]) if isinstance(fields[key], str) else pruned(fields[key])
        except (ValueError, RecursionError) as error:
            raise TaskError(f"The {key} of {name} are not JSON: {error}", "Correct that row.") from None
    if not isinstance(fields.get("workloads", []), list):
        raise TaskError(f"The workloads of {name} are not a list", "Correct that row.")
    return fields
