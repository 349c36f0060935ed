"""A module's call as a function from tensors to tensors, for a tracer."""

import contextlib
import functools
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import nn

from kernelwright.compiler.frontend.arguments import Arguments, Leaf, Repeat, classes_of, map_arguments
from kernelwright.compiler.frontend.capture.effect_tokens import error_checks_kept
from kernelwright.compiler.frontend.capture.grouped_mm import grouped_mm_as_in_eager
from kernelwright.compiler.frontend.capture.observer import Observer
from kernelwright.compiler.frontend.capture.ragged.tracing import Run
from kernelwright.compiler.frontend.capture.recurrent import lstm_states_as_in_eager
from kernelwright.compiler.frontend.capture.results import Results
from kernelwright.compiler.frontend.capture.watch import Trace
from kernelwright.compiler.frontend.guards import NotCapturable
from kernelwright.compiler.frontend.sources import noting_sources


@dataclass(frozen=True)
class FlatCall:
    model: nn.Module
    arguments: Arguments
    leaves: Mapping[str, Any]
    """By path, the tensors and numbers that the graph takes."""

    @functools.cached_property
    def observer(self) -> Observer:
        return Observer(self.model, classes_of(self.arguments))

    def __call__(self, values: Sequence[Any], trace: Trace, watch: contextlib.AbstractContextManager[Any]) -> list[Any]:
        given = dict(zip(self.leaves, values, strict=True))
        self.tie_sizes(given)

        def fill(value: Any, path: str) -> Any:
            if isinstance(value, Repeat):
                return given[value.path]
            return value if path not in given else given[path] if isinstance(value, Leaf) else given[path].item()

        args, kwargs = map_arguments(self.arguments, fill)
        forward, results = self.model.forward, Results(args, kwargs, self.observer, trace.selections)
        run = Run([*values, *self.model.parameters()])
        with noting_sources(FlatCall.__call__.__code__, run.marks), watch, run, self.observer.observing(forward):
            result = run(forward, args, kwargs, self.observer.reads)
        trace.template, trace.changes = results.text(result), results.changes()
        trace.changes[:0] = run.checks(results.outputs, results.text)
        self.observer.refuse_marked([*values, *results.outputs])
        return results.outputs

    def tie_sizes(self, given: Mapping[str, Any]) -> None:
        firsts: dict[str, tuple[Any, int]] = {}
        for path, leaf in self.leaves.items():
            for dim, name in leaf.varying.items() if isinstance(leaf, Leaf) else ():
                first, example = firsts.setdefault(name, (given[path].shape[dim], leaf.spec.shape[dim]))
                torch._check(given[path].shape[dim] == first + (leaf.spec.shape[dim] - example))


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Let `math` take traced numbers, and keep PyTorch's diagnostics quiet. Raises NotCapturable."""

    def traced(name: str, symbolic: Callable[[Any], Any]) -> Any:
        plain = getattr(math, name)
        return mock.patch.object(
            math, name, lambda x: symbolic(x) if isinstance(x, torch.SymInt | torch.SymFloat) else plain(x)
        )

    with contextlib.ExitStack() as stack:
        for name in ("sqrt", "cos", "sin", "tan", "tanh"):
            stack.enter_context(traced(name, getattr(torch, f"_sym_{name}")))
        stack.enter_context(traced("exp", lambda x: math.e**x))
        stack.enter_context(error_checks_kept())
        stack.enter_context(grouped_mm_as_in_eager())
        stack.enter_context(lstm_states_as_in_eager())
        stack.enter_context(mock.patch("torch.export._trace.print", create=True))  # of the graph so far, on failure
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        # The stack trace of each op takes a fifth of the time.
        skipped = property(lambda tracer: False, lambda tracer, value: None)
        stack.enter_context(mock.patch.object(torch.fx.proxy.TracerBase, "record_stack_traces", skipped))
        for op in (torch.backends.cudnn.conv, torch.backends.cudnn.rnn):  # type: ignore[attr-defined]
            stack.callback(setattr, op, "fp32_precision", op.fp32_precision)
        torch.backends.cudnn.allow_tf32 = _convolutions_use_tf32()  # export reads it, which raises if it disagrees
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        try:
            yield
        except NotCapturable:
            raise
        except Exception as error:
            raise NotCapturable(_explain(error)) from error


def _convolutions_use_tf32() -> bool:
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def _explain(error: Exception) -> str:
    if type(error).__name__ in ("GuardOnDataDependentSymNode", "DataDependentOutputException"):
        return "its control flow or a size depends on the values in a tensor"
    return f"tracing it raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
