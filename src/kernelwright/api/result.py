"""The module that `optimize` and `load` give."""

import functools
import json
import os
import sys
import types
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kernelwright.api import shipping
from kernelwright.api.conversion import unshare
from kernelwright.api.examples import EXAMPLES_FILE
from kernelwright.api.generate import finished, generates
from kernelwright.api.wrappers import Rewrapped, is_wrapped
from kernelwright.compiler.api import Usage, run_source
from kernelwright.core.errors import UsageError
from kernelwright.core.files import claimed, write_atomically
from kernelwright.core.report import Report
from kernelwright.search.job import write_result

STEP_FILE = "step.json"
"""What makes a folder that of a training step."""
SAVE_PATIENCE_S = 2.0
"""Enough for other saves to the same folder, as from every rank of a job."""


class ReportFields(dict[str, Any]):
    """What report.json holds, by key or as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


@dataclass(frozen=True)
class Saved:
    """What `save` writes."""

    source: str
    report: Report
    examples: bytes = b""
    folder: Path | None = None
    """Where it was loaded from, which may hold its built kernels."""


def _refuse(reason: str) -> None:
    raise UsageError(
        f"This call would run the original code: {reason}", "Record such a call too, or leave out `strict`."
    )


def _counting_all(fast: Any, reason: str) -> tuple[Any, dict[str, Any]]:
    """The usage of a result that has no kernels, and the `forward` that keeps it."""
    usage, kind = Usage(), type(fast)

    @functools.wraps(kind.forward)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            usage.fallback_calls += 1
            usage.reasons[reason] = usage.fallback_calls
        return kind.forward(self, *args, **kwargs)

    return usage, {"forward": forward}


def drop_in(module: Any, saved: Saved, strict: bool = False, running: str = "", why_plain: str = "") -> Any:
    """`running` is the source to use, where the saved one cannot run. `why_plain` says why it has no kernels."""
    if why_plain:
        if strict:
            raise UsageError(f"There are no kernels to run: {why_plain}", "Leave out `strict` to run the original.")
        warnings.warn(f"Running plain PyTorch: {why_plain}.", stacklevel=3)
    return _made(module, saved, strict, running, why_plain)


def _made(module: Any, saved: Saved, strict: bool, running: str, why_plain: str) -> Any:
    namespace = run_source(running or saved.source)
    if saved.folder:
        shipping.use_built(namespace, saved.folder)
    fast, report = namespace["ModelNew"](module), saved.report
    kind, is_generate = type(fast), generates(running or saved.source)
    usage, members = (
        _counting_all(fast, why_plain) if why_plain else (fast.usage if is_generate else namespace.get("_USAGE"), {})
    )
    if is_wrapped(module):
        members["forward"] = Rewrapped(members.get("forward", kind.forward))
    if strict and usage is None:
        raise UsageError("This result cannot tell when it runs the original", "Optimise again, or leave out `strict`.")
    if strict and usage:
        usage._refuse = _refuse

    def save(directory: str | os.PathLike[str], *, targets: str | Sequence[str] = ()) -> None:
        """Write model_new.py, report.json and report.html, the examples' forms, and the kernels built for `targets`."""
        built = shipping.built_files(saved.source, report, targets)
        with claimed(Path(directory), SAVE_PATIENCE_S) as folder:
            shipping.write_built(built, folder)
            write_result(saved.source, report, folder)
            (folder / STEP_FILE).unlink(missing_ok=True)
            if saved.examples:
                write_atomically(folder / EXAMPLES_FILE, saved.examples)
            else:
                (folder / EXAMPLES_FILE).unlink(missing_ok=True)

    ours = {"report": ReportFields(json.loads(report.model_dump_json())), "save": staticmethod(save), "usage": usage}
    settings = saved.source, report.model_dump_json(), saved.examples, strict, running, why_plain, saved.folder
    if is_generate:
        return finished(fast, ours, (unpickled, (module, *settings)))
    shared = {id(each) for each in (*fast.parameters(), *fast.buffers())}

    def _apply(self: Any, function: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        unshare(self, shared, function)
        return kind._apply(self, function, recurse)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        if sys._getframe(1).f_globals.get("__name__") == "copy":
            return super(type(self), self).__reduce_ex__(protocol)
        return unpickled, (_without_kernels(self), *settings)

    def _without_kernels(self: Any) -> Any:
        original = module
        if isinstance(module, torch.nn.Module):  # this may be a copy, with attributes of its own
            (original := object.__new__(type(module))).__dict__ = vars(self)
        return original

    # On the class, because the instance shares its attributes with the user's module.
    extras = {
        **{name: each for name, each in ours.items() if not hasattr(fast, name)},
        "kernelwright": types.SimpleNamespace(**ours, namespace=namespace, settings=settings),
        **members,
        "_runs_kernels": True,
        "_apply": _apply,
        "_without_kernels": _without_kernels,
        "__reduce_ex__": __reduce_ex__,
    }
    fast.__class__ = type(kind.__name__, (kind,), {**extras, "__module__": kind.__module__})
    return fast


def original_of(module: Any) -> Any:
    """What a result was made from. Anything else is its own original."""
    return module._without_kernels() if hasattr(type(module), "_without_kernels") else module


def unpickled(module: Any, source: str, report: str, examples: bytes, *settings: Any) -> Any:
    """Pickles hold this name."""
    return _made(module, Saved(source, Report.model_validate_json(report), examples, *settings[3:]), *settings[:3])
