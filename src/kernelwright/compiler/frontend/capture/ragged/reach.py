"""When eager's backward pass reaches each of autograd's nodes. It leaves at None the gradients that it does not."""

import functools
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from kernelwright.compiler.frontend.capture.followers import stands_for
from kernelwright.compiler.frontend.capture.ragged.conditions import clock, masked
from kernelwright.compiler.frontend.capture.ragged.context import (
    Condition,
    Iterations,
    NeedsExample,
    Restart,
    spread,
    storage_of,
    tracer,
)
from kernelwright.compiler.frontend.capture.walks import Edge, reachable_from

MAX_TERMS = 8
Terms = frozenset[frozenset[int]]
"""A disjunction of conjunctions of a trace's conditions."""
ALWAYS, NEVER = Terms([frozenset()]), Terms()
SOURCES = "kernelwright_sources"
"""In the metadata of a node whose edges are not eager's: for each result, where its gradient goes, and when."""
FLAGS = "kernelwright_flags"
"""Beside that: for the results that get a gradient only for some data, whether they do."""
R = TypeVar("R")


def edge_to(node: Any, at: int) -> Edge:
    """Only a node with `SOURCES` tells its results apart."""
    return node, at if SOURCES in node.metadata else 0


def _sources(edge: Edge) -> dict[Edge, Terms]:
    node, at = edge
    if SOURCES in node.metadata:
        return dict(node.metadata[SOURCES].get(at, {}))
    return {edge_to(*each): ALWAYS for each in node.next_functions if each[0] is not None}


def _roots(results: Iterable[Tensor]) -> list[Edge]:
    return [edge_to(each.grad_fn, each.output_nr) for each in results if each.grad_fn is not None]


def _places(nodes: Iterable[Any], inputs: Sequence[Any]) -> dict[Any, int]:
    """Of those that stand for inputs."""
    places = {id(x.grad_fn or x): at for at, x in enumerate(inputs) if getattr(x, "requires_grad", False)}
    return {node: places[key] for node in nodes if (key := id(getattr(node, "variable", node))) in places}


def inputs_reached(result: Tensor, inputs: Sequence[Any]) -> set[int]:
    """The places of those to which it may send a gradient."""
    seen = reachable_from(_roots([result]), _sources)
    return {*_places((node for node, _ in seen), inputs).values(), *(at for at, x in enumerate(inputs) if x is result)}


def when(flag: Tensor, test: object = None) -> Terms:
    """A new condition."""
    (conditions := tracer().conditions).append(Condition(flag, test=test))
    return Terms([frozenset([len(conditions) - 1])])


def _once(function: Callable[..., R]) -> Callable[..., R]:
    """For each trace."""

    @functools.wraps(function)
    def remembered(*args: Any) -> Any:
        if (key := (function, *args)) not in (known := tracer().derived):
            known[key] = function(*args)
        return known[key]

    return remembered


@_once
def flag_of(terms: Terms, loop: Iterations | None = None) -> Tensor:
    """They are not `ALWAYS`. With a vectorised loop, there may be a flag for each of its iterations."""
    if not terms:
        return torch.zeros(1, dtype=torch.bool, device=tracer().device)
    return functools.reduce(torch.logical_or, (_term(each, loop) for each in sorted(map(sorted, terms))))


def _term(places: list[int], kept: Iterations | None) -> Tensor:
    """The conditions of one vectorised loop must hold in the same iteration."""
    groups = defaultdict(list)
    for at in places:
        groups[tracer().conditions[at].loop].append(at)
    flags = {loop: _all_hold(*each) for loop, each in groups.items()}
    return functools.reduce(
        torch.logical_and, (x if loop in (None, kept) else x.any()[None] for loop, x in flags.items())
    )


@_once
def _all_hold(first: int, *others: int) -> Tensor:
    flag = tracer().conditions[first].flag
    return flag & _all_hold(*others) if others else flag


@_once
def _as_one_condition(terms: Terms) -> Terms:
    return when(flag_of(terms))


def replace_value(tensor: Tensor, value: Tensor, flag: Tensor | None = None) -> None:
    """Where eager has the value itself in place of the tensor: always, or if the flag holds."""
    ways = [(value, ALWAYS)] if flag is None else [(value, when(flag, test := object())), (tensor, when(~flag, test))]
    sources = {edge_to(*get_gradient_edge(x)[:2]): terms for x, terms in ways if x.requires_grad}
    originals = [(x.grad_fn, x.output_nr) for x, _ in ways]
    tensor.copy_(value if flag is None else torch.where(flag.reshape(()), value, tensor))
    tracer().versions[storage_of(tensor)] += 1
    if tensor.grad_fn is not None and torch.is_grad_enabled():
        tensor.grad_fn.metadata[SOURCES] = {0: sources}  # type: ignore[index]
        stands_for(tensor, *originals)


def _simplified(terms: Terms, opposites: dict[int, int]) -> Terms:
    terms = Terms(each for each in terms if each.isdisjoint(map(opposites.get, each)))
    while joined := {x - {at} for x in terms for at in x if x - {at} | {opposites.get(at, -1)} in terms} - terms:
        terms = terms | joined
    terms = Terms(each for each in terms if not any(other < each for other in terms))
    return terms if len(terms) <= MAX_TERMS else _as_one_condition(terms)


def is_since(start: int, node: Any) -> bool:
    """A leaf's number is the greatest."""
    return bool(start <= node._sequence_nr() < clock())


def reached(results: Iterable[Tensor], start: int = 0) -> dict[Edge, Terms]:
    """When each node runs in the backward pass from these. It goes no further than a node from before `start`."""
    trace, sides = tracer(), defaultdict(list)
    for at, each in enumerate(trace.conditions):
        sides[each.test or object()].append(at)
    opposites = {a: b for pair in sides.values() for a, b in itertools.permutations(pair, 2)}
    ways, queue = dict[Edge, Terms](), list[Any]()

    def reach(edge: Edge, terms: Terms) -> None:
        if edge not in ways:  # the latest first
            heapq.heappush(queue, (not is_since(start, edge[0]), -edge[0]._sequence_nr(), len(ways), edge))
        ways[edge] = ways.get(edge, NEVER) | terms

    for root in _roots(results):
        reach(root, ALWAYS)
    while queue:
        is_end, number, _, edge = heapq.heappop(queue)
        own = frozenset(() if is_end else trace.conditional.get(-number, ()))
        ways[edge] = terms = _simplified(Terms(each | own for each in ways[edge]), opposites)
        for source, further in () if is_end else _sources(edge).items():
            reach(source, Terms(a | b for a in terms for b in further))
    return ways


def mask_unreached(results: Iterable[Tensor], start: int = 0, assumed: Container[Terms] = ()) -> None:
    """Code whose result only an untaken branch reads gets zeros, and must send no 0 * inf on."""
    trace, ways = tracer(), reached(results, start)
    for (node, at), terms in ways.items():
        if terms == ALWAYS or not is_since(start, node):
            continue
        if terms == {frozenset(trace.conditional.get(number := node._sequence_nr(), ()))}:
            continue  # its branch masks it
        if number in trace.operands:
            loop, tiled = trace.operands[number]
            by_row = tiled.by_tile(flag_of(terms, loop)) if tiled else flag_of(terms, loop)
            node.register_prehook(functools.partial(_masked_rows, by_row))
        elif terms in assumed:
            continue
        elif SOURCES in node.metadata:
            node.metadata.setdefault(FLAGS, {})[at] = flag_of(terms)
        elif any(ways[x] != terms or not is_since(start, x[0]) for x in _sources((node, 0))):
            node.register_hook(functools.partial(masked, flag_of(terms)))


def _masked_rows(flags: Tensor, gradients: Sequence[Any]) -> tuple[Any, ...]:
    if (gradient := gradients[0]) is None:
        return (None,)
    return (torch.where(spread(flags, gradient.dim()) if len(flags) == len(gradient) else flags.any(), gradient, 0),)


def assume_reached(results: Sequence[Tensor]) -> None:
    """That each result sends gradients to the same inputs as in eager. Branches that decide it get guards, if they can.

    One result may be all that the caller's loss reads.
    """
    if not (trace := tracer()).conditions:
        return
    needed = dict[Terms, None]()
    for ways in (reached([each]) for each in results):
        places = _places((node for node, _ in ways), trace.inputs)
        needed |= {ways[node, 0]: None for node in places if ways[node, 0] != ALWAYS}
    for terms in needed:
        if all(sites := [trace.conditions[at].site for each in terms for at in each]):
            if (sides := trace.strategy.sides) is None:
                raise NeedsExample
            if steady := {site for site in sites if len(sides.get(site, ())) == 1}:
                trace.strategy.guarded |= steady
                trace.strategy.limits, trace.strategy.trained = {}, {}
                raise Restart
        trace.assumed.append(flag_of(terms).all())
    mask_unreached(results, assumed=needed)
