"""The module that `optimize` and `load` give."""

import json
import os
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kernelwright.compiler.api import run_source
from kernelwright.core.errors import UsageError
from kernelwright.core.files import claimed
from kernelwright.core.report import Report
from kernelwright.search.job import write_result
from kernelwright.tasks.copying import deep_copy

SAVE_PATIENCE_S = 2.0
"""Enough for other saves to the same folder, as from every rank of a job."""


class ReportFields(dict[str, Any]):
    """What report.json holds, by key or as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def drop_in(module: Any, source: str, report: Report, running: str | None = None) -> Any:
    """`running` is the source to use in place of `source`, where that cannot run."""
    fast = run_source(running or source)["ModelNew"](module)
    kind, shared = type(fast), {id(each) for each in (*fast.parameters(), *fast.buffers())}

    def save(directory: str | os.PathLike[str]) -> None:
        """Write model_new.py, report.json and report.html."""
        with claimed(Path(directory), SAVE_PATIENCE_S) as folder:
            write_result(source, report, folder)

    def _apply(self: Any, function: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """`.to()` and its like would convert the user's module too, so the two part ways first."""
        kinds = {(x.dtype, x.device, x.dim()) for x in (*self.parameters(), *self.buffers()) if id(x) in shared}
        probes = (torch.empty((2,) * rank, dtype=dtype, device=device) for dtype, device, rank in kinds)
        if any(function(each) is not each for each in probes):
            self.__dict__ = deep_copy(vars(self), {id(self): self})
        return kind._apply(self, function, recurse)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        if sys._getframe(1).f_globals.get("__name__") != "copy":
            raise UsageError("An optimised module cannot be pickled", "Use its .save(directory) and its .state_dict().")
        return super(type(self), self).__reduce_ex__(protocol)

    # On the class, because the instance shares its attributes with the user's module.
    ours = {"report": ReportFields(json.loads(report.model_dump_json())), "save": staticmethod(save)}
    extras = {
        **{name: each for name, each in ours.items() if not hasattr(fast, name)},
        "kernelwright": types.SimpleNamespace(**ours),
        "_runs_kernels": True,
        "_apply": _apply,
        "__reduce_ex__": __reduce_ex__,
    }
    fast.__class__ = type(kind.__name__, (kind,), {**extras, "__module__": kind.__module__})
    return fast
