"""Using a saved result in another process."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kernelwright import reports
from kernelwright.api import live, steps
from kernelwright.api.code_digest import code_digest
from kernelwright.api.examples import EXAMPLES_FILE
from kernelwright.api.result import Saved, drop_in, original_of
from kernelwright.compiler.api import plain_source
from kernelwright.core.errors import UsageError
from kernelwright.core.report import UNCHANGED, Report
from kernelwright.search.job import RESULT_FILE


def load(directory: str | os.PathLike[str], module: Callable[..., Any], *, strict: bool = False) -> Any:
    """What `optimize` gave for this module or function, from the folder that `.save()` wrote, with no new search.

    If the kernels do not suit its code or its device, this warns and the result runs the original. With `strict` it
    raises, as does each call that would run the original.
    """
    if steps.is_saved_step(directory):
        return steps.load_step(directory, module, partial(load, strict=strict))
    saved, module = read_saved(directory), original_of(module)
    if not (problem := _mismatch(saved.report, module)):
        try:
            why_plain = "the search kept none of its kernels" if saved.report.method == UNCHANGED else ""
            return drop_in(
                module, saved, strict, _migrated(saved.source, directory), live.shadowing(module) or why_plain
            )
        except ImportError as error:
            problem = f"they need {error.name}, which is not installed"
    why_plain = f"the kernels in {directory} cannot be used, as {problem}. Optimise it again"
    return drop_in(module, saved, strict, plain_source(""), why_plain)


def read_saved(directory: str | os.PathLike[str]) -> Saved:
    if not isinstance(directory, str | os.PathLike):
        raise UsageError(
            f"Expected a folder, not a {type(directory).__name__}", "Give the folder first, then the module."
        )
    folder = Path(directory).expanduser()
    if steps.is_saved_step(folder):
        raise UsageError(f"{folder} is for a training step", "Give one of its module_N folders, and that module.")
    if not (folder / RESULT_FILE).is_file():
        raise UsageError(f"{folder} holds no {RESULT_FILE}", "Give the folder that .save() wrote.")
    report, source = reports.read_run(folder / "report.json"), (folder / RESULT_FILE).read_text(encoding="utf-8-sig")
    if not isinstance(report, Report) or not report.code_digest:
        raise UsageError(f"{folder} was made from a task file", f"Import ModelNew from its {RESULT_FILE} instead.")
    examples = (folder / EXAMPLES_FILE).read_bytes() if (folder / EXAMPLES_FILE).exists() else b""
    return Saved(source, report, examples, folder.absolute())


def _migrated(source: str, folder: object) -> str:
    """A file holds its own guards. Earlier ones only sample a packed weight, so such a file packs on every call."""
    if "def _unchanged(" in source or "def _is_set_up(" in source:
        warnings.warn(
            f"The guards in {folder} are an earlier release's, and miss some changes. Optimise it again.", stacklevel=3
        )
    return source + "\n_Packed.find = lambda *_: None\n" * ("digest_diagonals" in source)


def _mismatch(report: Report, module: Any) -> str:
    if report.code_digest != code_digest(module):
        return "they were made for other code, or under another version of Python or of a library"
    made_for = report.policy.device.partition(":")[0] if report.policy else "cpu"
    has_weights = bool(live.weights_of(module))
    device = live.terms(module, (), {})[0] if has_weights else made_for if torch.cuda.is_available() else "cpu"
    if device.partition(":")[0] != made_for:
        return f"they were made for the device {made_for}, and the module is on {device}"
    if made_for != "cpu" and report.capability not in ("", name := live.capability(device)):
        return f"they were made for a GPU of kind {report.capability}, and this is {name}"
    return ""
