"""Capturing a model whole, or else the largest submodules that can be."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from kernelwright.compiler.frontend.arguments import Arguments, describe_arguments, generalised, with_ones, with_repeats
from kernelwright.compiler.frontend.capture.inference import capture
from kernelwright.compiler.frontend.capture.regions import Region
from kernelwright.compiler.frontend.capture.training import capture_training
from kernelwright.compiler.frontend.guards import NotCapturable
from kernelwright.compiler.frontend.signatures import function_of
from kernelwright.compiler.frontend.sources import defined_at, raised_at
from kernelwright.core.report import LeftOp

MAX_CALLS = 24
"""Of each submodule, in each run of the model."""
Calls = Mapping[str, Sequence[Arguments] | NotCapturable]


def capture_forms(
    model: nn.Module, forms: Iterable[Arguments], device: torch.device, backward: bool, path: str = ""
) -> list[Region]:
    """A region, or a pair of them, for each form of call. Raises NotCapturable if that fails for the first."""

    def captured(form: Arguments) -> list[Region]:
        found = capture_training(model, form, device, path) if backward else [capture(model, form, device, path)]
        repeating = with_repeats(form) if found[0].guards.compares_tensors else None
        return captured(repeating) if repeating else found

    regions: list[Region] = []
    for form in forms:
        try:
            regions += captured(form)
        except NotCapturable:
            if not regions:
                raise
    return regions


def record_calls(
    model: nn.Module,
    runs: Iterable[tuple[Any, Any]],
    callers: dict[str, set[str]] | None = None,
    backward: bool = False,
) -> Calls:
    """Run the model on each set of arguments, and give the forms in which each submodule was called.

    `callers` gets, for each, the submodules from which that was.
    """
    calls: dict[str, list[Arguments]] = defaultdict(list)
    refusals: dict[str, NotCapturable] = {}
    most, running = 0, list[str]()

    def recorder(path: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def record(*args: Any, **kwargs: Any) -> Any:
            if callers is not None:
                callers.setdefault(path, set()).add(running[-1] if running else "")
            try:
                calls[path] += [describe_arguments(args, kwargs)] if len(calls[path]) < most else []
            except NotCapturable as reason:
                refusals.setdefault(path, reason)
            running.append(path)
            try:
                return forward(*args, **kwargs)
            finally:
                running.pop()

        return record

    with contextlib.ExitStack() as undo:
        for path, each in model.named_modules():  # a hook would miss a direct call of `forward`
            own = vars(each)
            undo.callback(own.update, {"forward": own["forward"]} if "forward" in own else {})
            undo.callback(own.pop, "forward", None)
            own["forward"] = recorder(path, each.forward)
        for args, kwargs in runs:
            most += MAX_CALLS
            with torch.set_grad_enabled(backward):
                model(*args, **kwargs)
    return {path: seen or refusals[path] for path, seen in calls.items()}


def capture_parts(
    model: nn.Module,
    calls: Calls,
    device: torch.device,
    backward: bool = False,
    callers: Mapping[str, set[str]] | None = None,
    ones: bool = False,
) -> Iterator[list[Region] | LeftOp]:
    """The regions of the largest modules that can be captured, and why the modules above them cannot.

    One inside a captured module counts too if `callers` shows a call from outside, as `generate` makes to an encoder.
    With `ones`, each module's commonest form of call also gets regions for sizes of 1.
    """

    def parts(module: nn.Module, path: str, captured: str | None) -> Iterator[list[Region] | LeftOp]:
        outsiders = (each for each in (callers or {}).get(path, ()) if not f"{each}.".startswith(f"{captured}."))
        if path in calls and (captured is None or (captured and next(outsiders, None) is not None)):
            try:
                if isinstance(seen := calls[path], NotCapturable):
                    raise seen
                first, *rest = generalised(seen)
                yield capture_forms(module, [*(with_ones(first) if ones else [first]), *rest], device, backward, path)
                captured = path
            except NotCapturable as reason:
                source = raised_at(reason) or defined_at(function_of(module))
                op = f"{path or 'the model'} ({type(module).__name__}.forward)"
                yield LeftOp(op=op, reason=str(reason), source=str(source or ""))
                captured = None
        for name, child in module.named_children():
            yield from parts(child, f"{path}.{name}".lstrip("."), captured)

    return parts(model, "", None)
