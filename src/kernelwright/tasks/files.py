"""The files of a task or a candidate: those that its process must be able to read."""

import ast
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import util
from pathlib import Path
from typing import Any

from kernelwright.core.errors import TaskError
from kernelwright.core.task import Candidate, Task
from kernelwright.tasks.libraries import library_files
from kernelwright.tasks.text import parse, read_text

NATIVE_CODE = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".cl", ".ptx", ".cubin", ".so")
OPENED_NATIVELY = (".safetensors", ".h5", ".hdf5", ".gguf", ".onnx", ".parquet", ".arrow", ".bin", ".so")
"""Python is not told when a library opens one of these."""
_TOKEN_FILES = ("token", "stored_tokens")  # Hugging Face keeps them in its cache
_EVENTS = {"open", "os.listdir", "os.scandir", "ctypes.dlopen"}
_INCLUDE = re.compile(r'#\s*include\s*"([^"\n]+)"')


@contextmanager
def recording(task: Task) -> Iterator[set[str]]:
    """On leaving, the set holds what the task's code has read, listed and imported within. For a worker only."""
    found: set[str] = set()
    opened: list[str] = []
    modules, is_on = set(sys.modules), True

    def note(event: str, args: tuple[Any, ...]) -> None:
        if not (is_on and event in _EVENTS and isinstance(args[0], str | bytes | os.PathLike)):
            return
        caller = sys._getframe(1).f_globals.get("__name__", "")
        is_asked_for = caller != "tokenize" and (event == "open" or "importlib" not in caller)  # not for a traceback
        if is_asked_for and not (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR | os.O_DIRECTORY)):
            opened.append(_source_of(os.path.abspath(os.fsdecode(args[0]))))

    sys.addaudithook(note)
    try:
        yield found
    finally:
        is_on = False
    imported = [getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in sys.modules.keys() - modules]
    code = {file for file in imported if isinstance(file, str)}
    beside = Path(task.path or "/").parent
    data = {file for file in opened if not file.startswith(("/proc/", "/dev/", "/sys/"))} - code
    for folder in {os.path.dirname(file) for file in data if file.endswith(".json")}:  # a checkpoint's settings
        data.update(map(str, Path(folder).glob("*.safetensors")))
    data.update(map(str, _named_in(task, beside, OPENED_NATIVELY + NATIVE_CODE)))
    found.update(filter(os.path.exists, code | {file for file in data if not _is_hidden(Path(file), beside)}))


def of_candidate(candidate: Candidate) -> set[str]:
    """For a candidate in a file: the code that it imports, and the native code beside it that it names."""
    path = Path(candidate.path or "")
    with suppress(TaskError):
        if read_text(path, "candidate", TaskError) == candidate.source:  # a model's is in no file yet
            native = (file for file in _named_in(candidate, path.parent, NATIVE_CODE) if path.parent in file.parents)
            return {*map(str, native), *library_files([candidate.source, *candidate.siblings.values()])}
    return set()


def _source_of(file: str) -> str:
    with suppress(ValueError):
        return util.source_from_cache(file)
    return file


def _is_hidden(file: Path, beside: Path) -> bool:
    """Whether it is where credentials are kept: a dotfile, or in a hidden folder of the home's, but for downloads."""
    home = Path.home()
    if home.is_relative_to(file) or file.name.startswith(".") or file.name in _TOKEN_FILES:
        return True
    top = file.relative_to(home).parts[0] if file.is_relative_to(home) else ""
    return top.startswith(".") and top != ".cache" and not beside.is_relative_to(home / top)


def _named_in(file: Task | Candidate, folder: Path, suffixes: tuple[str, ...]) -> set[Path]:
    """Files that its strings name, alone or after another string, as in `here / "csrc" / "kernel.cu"`."""
    texts: set[str] = set()
    for source in (file.source, *file.siblings.values()):
        with suppress(TaskError):
            constants = (node.value for node in ast.walk(parse(source, "")) if isinstance(node, ast.Constant))
            texts.update(text for text in constants if isinstance(text, str))
    short = {text for text in texts if len(text) < 1024 and text.isprintable()}
    names = {text for text in short if text.endswith(suffixes)}
    names.update(name for text in texts for name in _INCLUDE.findall(text))
    folders = [folder, *filter(os.path.isdir, (folder / text for text in short if names))]
    waiting = [each / form for each in folders for name in names for form in (name, name.lstrip("/"))]
    found: set[Path] = set()
    while waiting:
        path = Path(os.path.normpath(waiting.pop()))
        if path not in found and path.name.endswith(suffixes) and os.path.isfile(path):
            found.add(path)
            with suppress(OSError, ValueError):
                included = _INCLUDE.findall(path.read_text()) if path.suffix in NATIVE_CODE else []
                waiting += [each / name for each in (path.parent, *folders) for name in included]
    return found
