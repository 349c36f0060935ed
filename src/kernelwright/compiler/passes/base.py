"""What a pass says of itself, and how a list of them is run."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from kernelwright.compiler.ir.graph import Graph, Input
from kernelwright.compiler.ir.sizes import Undecided
from kernelwright.compiler.target import Target


@dataclass(frozen=True)
class Context:
    target: Target
    weights: Collection[Input] = ()
    has_symbolic_sizes: bool = False
    generates: bool = False
    """The graph is a step of text generation, on a static cache that holds no NaN beyond its filled part."""
    trains: bool = False
    """It is the forward or the backward pass of a call with gradients."""


Rewrite = Callable[[Graph, Context], Graph]


@dataclass(frozen=True)
class Pass:
    rewrite: Rewrite
    name: str
    exact: bool = False
    """It changes no value. If the referee rejects everything else, it gets the plan with only these passes."""
    algebraic: bool = False
    """It changes which arithmetic is done, so the tuner also tries a plan with none of these."""
    fixed_sizes: bool = False
    needs: Callable[[Target], object] = bool
    measured: bool = False
    """It may lose to what it replaces, so the tuner tries the plan without it. It must leave a note when it applies."""
    by_default: bool = True
    """If not, the tuner tries the plan with it."""
    bounds_memory: bool = False
    """The plan without it is kept only if that needs no more memory."""
    breaks_ties: bool = False
    """Otherwise than PyTorch does, so it is the first thing to give up if the referee rejects the plan."""


def graph_pass(name: str, **traits: Any) -> Callable[[Rewrite], Pass]:
    return partial(Pass, name=name, **traits)


@dataclass(frozen=True)
class Outcome:
    of: Pass
    graph: Graph
    skipped: str = ""
    """Why it did not run."""
    applied: bool = False


def run_passes(passes: Iterable[Pass], graph: Graph, context: Context, off: Collection[str]) -> Iterator[Outcome]:
    for each in passes:
        if each.name in off:
            yield Outcome(each, graph, "it is off in this plan")
        elif not each.needs(context.target):
            yield Outcome(each, graph, "the target lacks what it needs")
        elif each.fixed_sizes and context.has_symbolic_sizes:
            yield Outcome(each, graph, "it needs fixed sizes")
        else:
            yield (outcome := _run(each, graph, context))
            graph = outcome.graph


def _run(each: Pass, graph: Graph, context: Context) -> Outcome:
    try:
        new = each.rewrite(graph, context)
    except Undecided as reason:
        return Outcome(each, graph, f"it needs the value of a symbolic size: {reason}")
    applied = len(new.rewrites) > len(graph.rewrites) if each.measured else new is not graph
    return Outcome(each, new if applied else graph, applied=applied)
