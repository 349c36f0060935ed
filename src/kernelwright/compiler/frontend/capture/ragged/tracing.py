"""Runs a call under the rules, and tries other strategies until it can be captured."""

import contextlib
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from kernelwright.compiler.frontend import data_loops
from kernelwright.compiler.frontend.capture.ragged.batched import Batched, needs_gradient, selected
from kernelwright.compiler.frontend.capture.ragged.context import (
    CURRENT,
    NeedsExample,
    Refused,
    Restart,
    Strategy,
    Tracer,
    refuse,
    storage_of,
)
from kernelwright.compiler.frontend.capture.ragged.dispatch import (
    Dispatching,
    dispatch,
    leaves,
    mapped,
    name_of,
    reads_data,
    real,
)
from kernelwright.compiler.frontend.capture.ragged.hooks import HOOKS
from kernelwright.compiler.frontend.capture.ragged.reach import assume_reached
from kernelwright.compiler.frontend.capture.ragged.repeats import Repeats
from kernelwright.compiler.frontend.capture.ragged.steps import Uneven
from kernelwright.compiler.frontend.capture.reads import Reads
from kernelwright.compiler.frontend.capture.results import Selected
from kernelwright.compiler.frontend.guards import ChangesItself, NotCapturable
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.graph import Graph

MAX_TRACES, MAX_PEELED = 16, 2
NOTE = "sizes and branches that depend on data stay on the device"
DEPENDS = "depends on the values"
_DRAWS_FOR_DROPOUT = re.compile(r"scaled_dot.*attention|^aten\.(lstm|gru|rnn_tanh|rnn_relu|_cudnn_rnn)\.")
R = TypeVar("R")


class _ReadsData(BaseException):
    """Ends a plain trace."""


class _Repeats(BaseException):
    """So does a long loop."""


class _Detecting(TorchFunctionMode):
    def __init__(self, rolls: bool) -> None:
        super().__init__()
        self.repeats = Repeats() if rolls else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if reads_data(func, args, kwargs or {}):
            raise _ReadsData
        result = func(*args, **(kwargs or {}))
        if self.repeats and self.repeats.is_loop(name_of(func), args, result):
            raise _Repeats
        return result


@dataclass
class _Attempt:
    device: torch.device
    strategy: Strategy | None
    """None for a plain trace, which ends where data is first read."""
    rolls: bool = False
    """Whether a plain one also ends in a long loop."""
    tracer: Tracer | None = None
    conditions: list[int] = field(default_factory=list)


_ATTEMPT: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)
_EXAMPLE: ContextVar[Callable[[], dict[str, set[bool]]] | None] = ContextVar("example", default=None)


@contextlib.contextmanager
def _set(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def _following(trace: Tracer, forward: Any) -> Iterator[bool]:
    """Says whether `forward` could be rewritten."""
    try:
        yield HOOKS.follow(forward)
    finally:
        for function, code in trace.originals.items():
            trace.replaced.append((code, function.__code__))
            function.__code__ = code


def with_example(example: Callable[[], AbstractContextManager[Any]]) -> AbstractContextManager[None]:
    """`example` lends a module, args and kwargs. They are run once, if a branch needs a guard, to see which way."""

    @functools.cache
    def sides() -> dict[str, set[bool]]:
        trace = Tracer(Strategy(), torch.device("cpu"), dispatch)
        trace.observed = defaultdict(set)
        with example() as (model, args, kwargs), _set(CURRENT, trace), _following(trace, model), torch.no_grad():
            model(*args, **kwargs)
        return trace.observed

    return _set(_EXAMPLE, sides)


class Run:
    """One run of `forward` by a tracer. Enter it outside the observer, so that the observer sees each op first."""

    def __init__(self, inputs: list[Any]) -> None:
        self.inputs = inputs
        self.attempt, self.undo = _ATTEMPT.get(), contextlib.ExitStack()
        self.trace: Tracer | None = None

    def __enter__(self) -> "Run":
        if self.attempt and self.attempt.strategy:
            self.trace = self.attempt.tracer = Tracer(self.attempt.strategy, self.attempt.device, dispatch)
            self.trace.inputs = self.inputs
            self.trace.is_training = needs_gradient(*self.inputs)
            self.undo.enter_context(_set(CURRENT, self.trace))
        if self.attempt:
            self.undo.enter_context(Dispatching() if self.trace else _Detecting(self.attempt.rolls))
        return self

    def __exit__(self, *error: Any) -> None:
        self.undo.close()

    def marks(self) -> dict[str, Any]:
        """For the op that is being traced."""
        if not (trace := self.trace):
            return {}
        is_safe = trace.is_inside and not trace.is_users_op
        return {"is_safe": is_safe, "is_conditional": trace.is_conditional, "loops": trace.bodies}

    def __call__(self, forward: Any, args: Any, kwargs: Any, reads: Reads) -> Any:
        if not (trace := self.trace):
            return forward(*args, **kwargs)
        try:
            with _following(trace, forward) as is_rewritten:
                if not is_rewritten:
                    refuse("its source is not at hand")
                result = forward(*args, **kwargs)
        finally:
            for pair in trace.replaced:
                reads.ran_as(*pair)
            for pair in trace.stand_ins:
                reads.read_as(*pair)
        if trace.is_conditional:
            refuse("it leaves a loop or a branch half way")
        if (limits := dict.fromkeys(range(trace.unbounded), 0) | trace.limits) != trace.strategy.limits:
            trace.strategy.limits = limits
            raise Restart
        selections: dict[int, Selected] = {}

        def returned(value: Any) -> Any:
            is_ragged = isinstance(value, Batched) and value.tiled and value.tiled.fixed is None and value.real is None
            if not (is_ragged and needs_gradient(value)):
                return real(value)
            return selections.get(id(value)) or selections.setdefault(id(value), selected(value))

        with trace.inside():
            return mapped(returned, result)

    def checks(self, outputs: list[Any], text: Callable[[Any], str]) -> list[str]:
        """The statement that gives the call up if the data is not as was assumed. `text` adds to `outputs`."""
        if not (trace := self.trace) or not self.attempt:
            return []
        storages = [storage_of(each) for each in leaves(outputs) if isinstance(each, Tensor)]
        with _set(CURRENT, trace), trace.inside():
            assume_reached([each for each in leaves(outputs) if isinstance(each, Tensor)])
            shares = (_shares_memory(trace, each, storages, {}) for each in dict.fromkeys(storages))
            trace.assumed += [~each for each in shares if each is not None]
            if not (flags := [*trace.assumed, *trace.required]):
                return []
            holds = functools.reduce(torch.logical_and, flags)
            if not trace.assumed:
                torch._assert_async(holds, "index out of range")
                return []
        statement = f"if not {text(holds)}: return _MISSED"
        self.attempt.conditions = [len(outputs) - 1]
        return [statement]


def _shares_memory(trace: Tracer, storage: int, results: list[int], seen: dict[int, Tensor | None]) -> Tensor | None:
    """Whether in eager it would be an argument, a weight or another of the results. None if it never is."""
    if storage not in seen:
        seen[storage], ways = None, []
        for condition, source in trace.merged.get(storage, ()):
            if source not in trace.made or (source in results and source != next(iter(seen))):
                ways.append(
                    refuse("it returns a view whose place depends on data") if condition is None else condition.any()
                )
            elif (inner := _shares_memory(trace, source, results, seen)) is not None:
                ways.append(inner if condition is None else inner & condition.any())
        seen[storage] = functools.reduce(torch.logical_or, ways) if ways else None
    return seen[storage]


def _changed_strategy(strategy: Strategy, trace: Tracer | None) -> bool:
    """After a failure: the innermost open loop or branch that has another way takes it, or else the latest."""
    if not trace or not trace.tried:
        return False
    site = [*trace.tried, *(each.site for each in trace.scopes if each.site in trace.tried)][-1]
    if site in trace.loops:
        strategy.unrolled.add(site)
        strategy.guarded -= strategy.guarded_in.pop(site, set())
    else:
        strategy.guarded.add(site)
        for each in (each for each in trace.scopes if each.loop and each.site in trace.loops):
            strategy.guarded_in[each.site].add(site)
    strategy.limits, strategy.trained = {}, {}
    return True


def _awaits_variable(strategy: Strategy, trace: Tracer | None, error: BaseException) -> bool:
    """After reading a variable that a loop's first step changes in type, as from `inf` to a tensor."""
    found = re.search(r"variable '(\w+)'", str(error.__cause__)) if isinstance(error.__cause__, NameError) else None
    if not (trace and found and found[1] in trace.dropped):
        return False
    if (key := (trace.dropped[found[1]], found[1])) in strategy.awaited:
        return False
    strategy.awaited.add(key)
    strategy.limits, strategy.trained = {}, {}
    strategy.unbound.clear()
    return True


def _changed_rolling(strategy: Strategy, trace: Tracer | None, error: BaseException) -> bool:
    """After a failure that a loop over time may have caused: more of its steps run in turn, or else all do."""
    if not trace or not trace.rolled or (trace.is_conditional and not trace.step):
        return False
    site, uneven = trace.rolled[-1][0], Uneven(1, 0) if isinstance(error.__cause__, NameError) else error
    peeling = strategy.peeled[site]
    if trace.step and isinstance(uneven, Uneven):
        peeling.head, peeling.tail, peeling.changed = peeling.head + uneven.head, peeling.tail + uneven.tail, set()
        if max(peeling.head, peeling.tail) <= MAX_PEELED:
            return True
    strategy.not_rolled.add(site)
    return True


def _has_effect(node: fx.Node) -> bool:
    if _DRAWS_FOR_DROPOUT.search(str(node.target)):
        names = (each.name for each in node.target._schema.arguments)  # type: ignore[union-attr]
        given = dict(zip(names, node.args, strict=False)) | node.kwargs
        return bool(given.get("dropout_p") or (given.get("dropout") and given.get("train")))
    is_custom = getattr(node.target, "namespace", "aten") != "aten" and node.meta.get("has_effect")
    return bool(is_custom) or torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _check_effects(traced: fx.Graph, may_run_again: bool) -> None:
    for node in filter(_has_effect, data_loops.nodes_of(traced)):
        if may_run_again or node.meta.get("custom", {}).get("is_conditional"):
            refuse("it draws random numbers, or has other effects, and how often depends on data")


def _undoable(graph: Graph, at: int, is_training: bool) -> None:
    """The original runs after the kernels if the condition is false, so they must then have changed nothing."""
    if graph.updates and is_training:
        refuse("it updates a tensor in training, and may have to run again")
    for target, value in graph.updates.items():
        kept = build.where(graph.outputs[at], value, target)
        graph.updates[target] = kept if kept.dtype == target.dtype else build.cast(kept, target.dtype)


def following_data(
    capture: Callable[..., R], model: Any, arguments: Any, device: torch.device, path: str, rolls: bool = False
) -> R:
    """`capture` gives a region, or a list of them. What no strategy covers is traced as it is written."""
    try:
        with contextlib.suppress(_ReadsData, _Repeats), _set(_ATTEMPT, _Attempt(device, None, rolls)):
            return capture(model, arguments, device, path)
    except NotCapturable as error:
        if DEPENDS not in str(error):
            raise
    strategy, reason = Strategy(rolls=rolls), ""
    own = torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device
    for traces in itertools.count():
        if traces >= MAX_TRACES + 2 * (
            len(strategy.peeled) + len(strategy.trained) + len(strategy.awaited) + len(strategy.growing)
        ):
            break
        try:
            with _set(_ATTEMPT, attempt := _Attempt(own, strategy)):
                found = capture(model, arguments, device, path)
            region: Any = found[0] if isinstance(found, list) else found
            _check_effects(region.traced, bool(attempt.conditions))
            for at in attempt.conditions:
                _undoable(region.graph, at, isinstance(found, list))
            region.graph.rewrites += [NOTE] * bool(attempt.tracer and attempt.tracer.has_data)
            return found
        except Restart:
            continue
        except NeedsExample:
            strategy.sides = sides() if (sides := _EXAMPLE.get()) else {}
        except (Refused, NotCapturable) as error:
            if _awaits_variable(strategy, attempt.tracer, error) or _changed_rolling(strategy, attempt.tracer, error):
                continue
            reason = reason or str(error)
            if not _changed_strategy(strategy, attempt.tracer) or isinstance(error, ChangesItself):
                break
    try:
        with _set(_ATTEMPT, None):
            return capture(model, arguments, device, path)
    except NotCapturable as error:
        if reason and DEPENDS not in reason and (DEPENDS in str(error) or ".numpy()" in str(error)):
            error.args = (f"{error}, and {reason}",)
        raise
