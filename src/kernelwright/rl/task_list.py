"""The tasks that an environment is given, by name."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path

from kernelwright import tasks
from kernelwright.core.errors import UsageError
from kernelwright.core.task import Task
from kernelwright.suites.formats import open_suite, tables
from kernelwright.tasks.reading import name_of

Place = str | os.PathLike[str]
Tasks = Place | Iterable[Place] | Mapping[str, str]


def readers_of(given: Tasks) -> dict[str, Callable[[], Task]]:
    """From task files, suites or a `datasets.Dataset`, or from source text by name. Each is read when it is used."""
    readers: dict[str, Callable[[], Task]] = {}
    if isinstance(given, Mapping) and hasattr(given, "column_names"):
        raise UsageError("The data set has several splits", f"Pass one of them: {', '.join(given)}.")
    if hasattr(given, "column_names"):
        if not (rows := tables.rows_of(given)) or rows[0].keys().isdisjoint(tables.SOURCE_COLUMNS):
            raise UsageError(
                "The data set has no tasks' sources", f"Put them in one of {', '.join(tables.SOURCE_COLUMNS)}."
            )
        readers = {case.name: case.read for case in tables.cases_in(("", row) for row in rows)}
    elif isinstance(given, Mapping):
        readers = {name: partial(_from_text, source, name) for name, source in given.items()}
    else:
        for place in [given] if isinstance(given, str | os.PathLike) else given:
            for name, read in _found_at(os.path.expanduser(place)):
                if name in readers:
                    raise UsageError(f"Two tasks are named {name}", "Name the folder that holds both, or rename one.")
                readers[name] = read
    if not readers:
        raise UsageError("There are no tasks", "Give task files, folders of them, or a dict of their sources.")
    return readers


def _found_at(place: str) -> list[tuple[str, Callable[[], Task]]]:
    if not place:
        raise UsageError("A path is empty", "Check that the variable which holds it is set.")
    if (os.path.isfile(place) and not place.lower().endswith(tables.SUFFIXES)) or place.endswith(".py"):
        task = tasks.read_task(place)
        return [(name_of(Path(place)), lambda: task)]
    return [(case.name, case.read) for case in open_suite(place).cases]


def _from_text(source: str, name: str) -> Task:
    return tasks.task_from_source(source.lstrip("\ufeff").replace("\r\n", "\n"), name)
