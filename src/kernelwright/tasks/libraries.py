"""A mark of the libraries that some source imports, which changes when they are edited or installed again."""

import ast
import functools
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import machinery, util
from pathlib import Path

from kernelwright.core.errors import TaskError
from kernelwright.core.record import digest_of
from kernelwright.tasks.text import parse, read_text

MAX_FILES = 2000
"""Of one library. Those beyond are not looked at."""
INSTALLED = {"site-packages", "dist-packages"}
CODE = (".py", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".cl", *machinery.EXTENSION_SUFFIXES)


def libraries_digest(sources: Iterable[str]) -> str:
    return digest_of(_stamps(sources))


def library_files(sources: Iterable[str]) -> set[str]:
    """The code of the libraries that are not installed, and one file of each that is."""
    return {file for file, _, _ in _stamps(sources)}


def _stamps(sources: Iterable[str]) -> list[tuple[str, int, int]]:
    """Imports nothing. What an installed package imports in turn is left out."""
    waiting = {name for source in sources for name in _imported(source)}
    seen, stamps = {*sys.stdlib_module_names, "kernelwright"}, []
    while waiting := waiting - seen:
        seen.add(name := min(waiting))
        for file in _files(name):
            with suppress(OSError, TaskError):
                stamps.append(stamp := (str(file), (status := file.stat()).st_mtime_ns, status.st_size))
                if file.suffix == ".py" and INSTALLED.isdisjoint(file.parts):
                    waiting |= _imported_by_file(stamp)
    return stamps


@functools.lru_cache(maxsize=8 * MAX_FILES)
def _imported_by_file(stamp: tuple[str, int, int]) -> set[str]:
    return _imported(read_text(Path(stamp[0]), "library", TaskError))


def _imported(source: str) -> set[str]:
    names: list[str] = []
    with suppress(TaskError):
        for node in ast.walk(parse(source, "")):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.append(node.module)
    return {name.partition(".")[0] for name in names}


def _files(name: str) -> Iterator[Path]:
    """Installing writes every file again, so one stands for an installed package."""
    try:
        spec = util.find_spec(name)
    except (ImportError, ValueError):
        return
    if spec and spec.has_location and spec.origin:
        yield Path(spec.origin)
    left = MAX_FILES
    for folder in (spec.submodule_search_locations or ()) if spec else ():
        for here, folders, files in os.walk(folder) if INSTALLED.isdisjoint(Path(folder).parts) else ():
            folders[:] = sorted(each for each in folders if each.isidentifier() and each != "__pycache__")
            found = sorted(file for file in files if file.endswith(CODE))[:left]
            yield from (Path(here, file) for file in found)
            if not (left := left - len(found)):
                return
