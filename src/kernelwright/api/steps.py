"""`optimize(step)`, for a function that can reach an optimizer, and that calls it or `backward()`."""

import contextlib
import functools
import gc
import json
import os
import types
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from kernelwright.api import live, result
from kernelwright.api.record import Calls, record
from kernelwright.api.result import STEP_FILE
from kernelwright.core.errors import KernelwrightError, TaskError, UsageError
from kernelwright.core.files import claimed, write_atomically
from kernelwright.core.record import Progress
from kernelwright.tasks.copying import deep_copy
from kernelwright.train_step import check
from kernelwright.train_step.copies import Survey
from kernelwright.train_step.step import Routed, Step

FORMAT = 1
MOST_MODULES, RECORDED_STEPS = 4, 2


class FastStep(Step):
    """Called as the original is. `parts` are the results for its modules, by their places in a survey of it."""

    def __init__(self, function: Any, modules: Any, parts: dict[int, Any], **settings: bool) -> None:
        routed = [Routed(modules[at], x.kernelwright.namespace, settings["cuda_graphs"]) for at, x in parts.items()]
        functools.update_wrapper(self, function, updated=())
        super().__init__(function, routed, settings["fuses_updates"])
        self._parts, self._settings = parts, settings
        self._made_from = function, {at: (modules[at], x.kernelwright.settings) for at, x in parts.items()}, settings
        self.reports = [each.kernelwright.report for each in parts.values()]
        self.report = self.reports[0] if parts else None

    def __getstate__(self) -> dict[str, Any]:
        return {"_made_from": self._made_from}

    def __getattr__(self, name: str) -> Any:
        """A copy is set up on first use: if its model holds it, that is not whole until the copying has ended."""
        if name.startswith("__") or vars(self).keys() != {"_made_from"}:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        function, made, settings = self._made_from
        parts = {at: result.unpickled(module, *rest) for at, (module, rest) in made.items()}
        FastStep.__init__(self, function, {at: module for at, (module, _) in made.items()}, parts, **settings)
        return getattr(self, name)

    def save(self, directory: str | os.PathLike[str], *, targets: str | Sequence[str] = ()) -> None:
        """Write step.json, and a folder with each module's result."""
        with claimed(Path(directory), result.SAVE_PATIENCE_S) as folder:
            for at, each in self._parts.items():
                each.kernelwright.save(folder / f"module_{at}", targets=targets)
            content = {"format_version": FORMAT, "modules": list(self._parts), **self._settings}
            write_atomically(folder / STEP_FILE, json.dumps(content, indent=1))


def is_saved_step(directory: Any) -> bool:
    return isinstance(directory, str | os.PathLike) and (Path(directory).expanduser() / STEP_FILE).is_file()


def load_step(directory: Any, function: Any, load: Callable[[Path, nn.Module], Any]) -> FastStep:
    function = function.function if isinstance(function, FastStep) else function
    folder, modules = Path(directory).expanduser(), Survey(function).modules
    try:
        version = (settings := json.loads((folder / STEP_FILE).read_text())).pop("format_version")
    except (ValueError, TypeError, KeyError, AttributeError):
        raise UsageError(f"{folder / STEP_FILE} is damaged", "Save the step again.") from None
    if version != FORMAT:
        raise UsageError(f"{folder} has format {version}; this release reads {FORMAT}", "Upgrade kernelwright.")
    if isinstance(function, nn.Module) or max(places := settings.pop("modules"), default=-1) >= len(modules):
        remedy = "Pass the step function. If it takes its model as an argument, bind that with functools.partial."
        raise UsageError(f"{folder} is for a training step, whose modules this does not reach", remedy)
    return FastStep(function, modules, {at: load(folder / f"module_{at}", modules[at]) for at in places}, **settings)


def optimize_step(
    function: Any, args: Any, kwargs: Any, optimize: Callable[..., Any], cuda_graphs: bool, progress: Progress
) -> FastStep | None:
    """None if it is no training step. `optimize` takes a module, its calls and its share of the budget."""
    function = function.function if isinstance(function, FastStep) else function
    if isinstance(function, nn.Module | type) or not callable(function):
        return None
    if not (survey := Survey((function, tuple(args), dict(kwargs or {})))).optimizers:
        return None
    if any(isinstance(each, Calls) for each in args):
        raise UsageError("A training step takes no recorded calls", "Give one example of its arguments.")
    progress("Recording the step, on a copy")
    if (recorded := _released(_recorded(survey))) is None:
        return None
    if not recorded:
        warnings.warn("The step makes no call of a module that could get kernels. Only its update does.", stacklevel=3)
    for at in recorded:
        _check(survey.modules[at])
    sizes = {at: sum(each.numel() for each in survey.modules[at].parameters()) for at in recorded}
    places = sorted(sizes, key=lambda at: -sizes[at])[:MOST_MODULES]
    if len(places) < len(sizes):
        warnings.warn(f"Only the {MOST_MODULES} largest of the modules that the step calls get kernels.", stacklevel=3)
    parts = {at: optimize(survey.modules[at], recorded[at], sizes[at] / sum(map(sizes.get, places))) for at in places}  # type: ignore[arg-type]
    progress("Comparing a few steps with eager's, on copies")
    settings = {"cuda_graphs": cuda_graphs, "fuses_updates": True}
    if problem := _problem(survey, parts, settings):
        warnings.warn(f"The step keeps PyTorch's update, and is not replayed: {problem}.", stacklevel=3)
        settings = dict.fromkeys(settings, False)
    return FastStep(function, survey.modules, parts, **settings)


def _check(module: nn.Module) -> None:
    name = type(module).__name__
    if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        raise UsageError(f"The step's {name} has lazy layers with no weights yet", "Call it once before you optimise.")
    if live.shadowing(module):
        remedy = "Have the step call the module itself, and not what torch.compile or a library made of it."
        raise UsageError(f"The step's {name} has a `forward` attribute, which would hide the kernels", remedy)


def _released(value: Any) -> Any:
    """`value`, once the copy that it came from has been freed."""
    gc.collect()
    torch.cuda.empty_cache()
    return value


def _recorded(survey: Survey) -> dict[int, Calls] | None:
    """The calls of the outermost modules that have weights. None if it trains nothing."""
    originals: dict[int, Any] = {}
    with survey.rehearsal(originals) as ((function, args, kwargs), modules, _), contextlib.ExitStack() as stack:

        def run() -> None:
            try:
                function(*args, **kwargs)
            except KernelwrightError:
                raise
            except Exception as error:
                raise TaskError(f"The step raised {type(error).__name__} on its example: {error}") from error

        with (
            mock.patch("torch.autograd.backward", mock.Mock(wraps=torch.autograd.backward)) as backward,
            register_optimizer_step_pre_hook(update := mock.Mock(return_value=None)),
        ):
            places = _outermost(modules, run)
            if not backward.called and not update.called:
                return None
            backward.reset_mock()
        recorded = {at: stack.enter_context(record(modules[at])) for at in places}
        for _ in range(RECORDED_STEPS):
            run()
        for kind in (kind for calls in recorded.values() for kind in calls.kinds.values()):
            kind.samples = deep_copy(kind.samples, dict(originals))  # so that they are of the user's own classes
    for at, calls in recorded.items():
        calls.module = survey.modules[at]
    return {at: calls for at, calls in recorded.items() if len(calls)}


def _outermost(modules: Sequence[nn.Module], run: Callable[[], None]) -> list[int]:
    called: set[int] = set()

    def noting(at: int, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(type(modules[at]).forward)
        def note(_: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            called.add(at)
            return forward(*args, **kwargs)

        return types.MethodType(note, modules[at])

    with contextlib.ExitStack() as stack:
        for at, each in enumerate(modules):  # a hook would miss a direct call of `forward`
            stack.callback(vars(each).update, {"forward": each.forward} if "forward" in vars(each) else {})
            stack.callback(vars(each).pop, "forward", None)
            vars(each)["forward"] = noting(at, each.forward)
        run()
    inner = {id(each) for at in called for each in modules[at].modules() if each is not modules[at]}
    return [at for at in sorted(called) if id(modules[at]) not in inner and list(modules[at].parameters())]


def _problem(survey: Survey, parts: dict[int, Any], settings: dict[str, bool]) -> str:
    def effects(**settings: bool) -> check.Effects:
        return _released(check.effects_of(survey, lambda step, modules: FastStep(step, modules, parts, **settings)))

    eager = _released(check.effects_of(survey, lambda step, _: step))
    try:
        if not check.difference(ours := effects(**settings), eager):
            return ""
        # The modules' rounding, which the referee has accepted, may have grown over the steps.
        far = check.difference(ours, effects(**dict.fromkeys(settings, False)))
    except Exception as error:
        return f"with them it raised {type(error).__name__}: {error}"
    return far and f"with them it differs from eager in {far}"
