"""Gradients of code that may not run. It then sends none back, and eager leaves at None those that only it gives."""

import contextlib
import functools
import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelwright.compiler.frontend.capture.ragged.batched import Batched, needs_gradient
from kernelwright.compiler.frontend.capture.ragged.context import (
    Condition,
    NeedsExample,
    Restart,
    Scope,
    Tracer,
    tracer,
)

MAX_TERMS = 32
Terms = set[frozenset[int]]
"""A disjunction of conjunctions of a trace's conditions."""
ALWAYS = frozenset[int]()


def clock() -> int:
    """The number that autograd gives its next node."""
    return int(torch._C._autograd._get_sequence_nr())


def nodes_since(start: int, roots: Iterable[Any]) -> list[Any]:
    found, pending, end = dict[Any, None](), list(roots), clock()
    while pending:
        if (node := pending.pop()) is not None and node not in found and start <= node._sequence_nr() < end:
            found[node] = None
            pending += [each for each, _ in node.next_functions]
    return list(found)


def masked(flag: Tensor, gradients: Sequence[Any], *_: Any) -> tuple[Any, ...]:
    """For code that eager's backward pass would not run. Zeros sent through it could give 0 * inf."""
    return tuple(None if each is None else torch.where(flag.reshape(()), each, 0) for each in gradients)


@contextlib.contextmanager
def under_predicate() -> Iterator[list[Tensor]]:
    """Round an op with a gradient in a branch. It is masked for the tensors that are put in the list."""
    trace, start, results = tracer(), clock(), list[Tensor]()
    yield results
    for node in (nodes := nodes_since(start, (each.grad_fn for each in results))):
        if any(x is not None and x not in nodes for x, _ in node.next_functions):
            node.register_hook(functools.partial(masked, trace.scope.active))  # type: ignore[arg-type]
    _note_conditional(start, trace.scopes)


def _note_conditional(start: int, scopes: Sequence[Scope]) -> None:
    trace = tracer()
    for scope in itertools.takewhile(lambda each: each.active is not None, reversed(scopes)):
        assert scope.active is not None
        if scope.condition is None:
            scope.condition = len(trace.conditions)
            trace.conditions.append(Condition(scope.active, "" if trace.bodies else scope.site, scope.test))
        for number in range(start, clock()):
            trace.conditional[number].add(scope.condition)


def taken_in(scope: Scope, value: Any) -> Any:
    """What a side of a branch writes, or leaves in a variable. Eager sends it a gradient only if that side is taken."""
    if scope.loop or not needs_gradient(value):
        return value
    start, data = clock(), value.data if isinstance(value, Batched) else value
    alias = data.view_as(data)
    _note_conditional(start, [*tracer().scopes, scope])
    return Batched(alias, value.sizes) if isinstance(value, Batched) else alias


def _simplified(terms: Terms, opposites: dict[int, int]) -> Terms:
    """Dropping terms only makes what is assumed stronger."""
    while joined := {x - {at} for x in terms for at in x if x - {at} | {opposites.get(at, -1)} in terms} - terms:
        terms = terms | joined
    least = (each for each in terms if not any(other < each for other in terms))
    return set(sorted(least, key=lambda each: (len(each), sorted(each)))[:MAX_TERMS])


def inputs_reached(trace: Tracer, results: Iterable[Tensor]) -> dict[int, Terms]:
    """By place, the inputs that get gradients from these, and when."""
    trained = {at: x.grad_fn or x for at, x in enumerate(trace.inputs) if getattr(x, "requires_grad", False)}
    places, sides = {id(each): at for at, each in trained.items()}, defaultdict(list)
    for at, each in enumerate(trace.conditions):
        sides[each.test or object()].append(at)
    opposites = {a: b for pair in sides.values() for a, b in itertools.permutations(pair, 2)}
    ways, queue, found = dict[Any, Terms](), list[Any](), dict[int, Terms]()

    def reach(node: Any, terms: Terms) -> None:
        if node is not None and node not in ways:  # the latest first, but a leaf's number is the greatest
            heapq.heappush(
                queue, (not node.next_functions or id(node) in places, -node._sequence_nr(), len(ways), node)
            )
        ways[node] = ways.get(node, set()) | terms

    for result in results:
        reach(result.grad_fn, {ALWAYS})
    while queue:
        node = heapq.heappop(queue)[-1]
        own = trace.conditional.get(node._sequence_nr(), ALWAYS)
        terms = _simplified({each | own for each in ways[node]}, opposites)
        if (place := places.get(id(getattr(node, "variable", node)))) is not None:
            found[place] = terms
        for each, _ in node.next_functions[getattr(node, "anchors", 0) :]:
            reach(each, terms)
    return found


def assume_reached(trace: Tracer, results: Iterable[Tensor]) -> None:
    """That each input with a gradient has one in eager too. Branches that decide it get guards, if they can."""
    for terms in dict.fromkeys(map(frozenset, inputs_reached(trace, results).values() if trace.conditions else ())):
        if ALWAYS in terms:
            continue
        if all(sites := [trace.conditions[at].site for at in sorted(ALWAYS.union(*terms))]):
            if (sides := trace.strategy.sides) is None:
                raise NeedsExample
            if steady := {site for site in sites if len(sides.get(site, ())) == 1}:
                trace.strategy.guarded |= steady
                trace.strategy.limits, trace.strategy.trained = {}, {}
                raise Restart
        flags = ([trace.conditions[at].flag for at in sorted(each)] for each in sorted(terms, key=sorted))
        each_holds = (functools.reduce(torch.logical_and, each) for each in flags)
        trace.assumed.append(functools.reduce(torch.logical_or, each_holds).all())
