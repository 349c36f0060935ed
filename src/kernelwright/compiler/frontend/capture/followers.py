"""Which results follow from which in eager, as a loss does from logits."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from kernelwright.compiler.frontend.capture.lazy_logits import autograd_nodes
from kernelwright.compiler.frontend.capture.walks import Edge, reachable_from

ORIGINALS = "kernelwright_originals"
"""In a node's metadata: for each result, the edges of the tensors that eager may have in its place."""


def stands_for(tensor: Tensor, *originals: Tensor | Edge) -> Tensor:
    """Notes that eager has one of those tensors instead, so that what reads them reads this one."""
    if (node := tensor.grad_fn) is not None:
        known = node.metadata.setdefault(ORIGINALS, {}).setdefault(tensor.output_nr, [])  # type: ignore[attr-defined]
        edges = (_edge(each) if isinstance(each, Tensor) else each for each in originals)
        known += [each for each in edges if each[0] is not None and each != _edge(tensor)]
    return tensor


@contextlib.contextmanager
def may_stay_unwritten(target: Tensor) -> Iterator[None]:
    """For a write that eager makes only for some data."""
    before = _edge(whole := target if target._base is None else target._base)
    yield
    if before[0] is not None and whole.grad_fn not in (None, before[0]):
        stands_for(whole, before, *_sources(_edge(whole)))


def followers(outputs: Sequence[Tensor], forms: Callable[[Tensor], list[Tensor]]) -> dict[int, list[int]]:
    """For each output with a gradient, those that follow from it. They come after it, unless data decides the order."""
    first = {id(each): at for at, each in reversed(list(enumerate(outputs)))}
    times = {at: node._sequence_nr() for at in first.values() if (node := outputs[at].grad_fn)}
    nodes = {at: autograd_nodes(outputs[at]) for at in sorted(times, key=times.__getitem__) if len(times) > 1}
    own = {at: {each.grad_fn for each in forms(outputs[at])} for at in nodes}
    found = {at: [x for x in nodes if times[x] > times[at] and not own[at].isdisjoint(nodes[x])] for at in nodes}
    originals = {at: reachable_from(_originals(_edge(outputs[at])) or (), _originals) for at in nodes}
    for later in nodes if any(originals.values()) else ():
        ends = (each for each in {_edge(outputs[later]), *originals[later]} if _originals(each) is None)
        read = reachable_from((source for each in ends for source in _sources(each)), _sources)
        for at in nodes:
            found[at] += [later] * (at != later and later not in found[at] and not read.isdisjoint(originals[at]))
    ordered = {}
    while found:
        waiting = set().union(*found.values())
        at = next((x for x in found if x not in waiting), max(found, key=lambda x: outputs[x].dim()))
        ordered[at] = found.pop(at)
    return ordered


def _edge(tensor: Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


def _originals(edge: Edge) -> list[Edge] | None:
    return edge[0].metadata.get(ORIGINALS, {}).get(edge[1])


def _sources(edge: Edge) -> list[Edge]:
    originals = _originals(edge)
    return [each for each in edge[0].next_functions if each[0] is not None] if originals is None else originals
