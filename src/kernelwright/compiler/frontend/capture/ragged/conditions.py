"""Gradients of code that may not run. It then sends none back."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelwright.compiler.frontend.capture.ragged.batched import Batched, needs_gradient
from kernelwright.compiler.frontend.capture.ragged.context import Scope, tracer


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
    trace.note_conditional(range(start, clock()), trace.scopes)


def taken_in(scope: Scope, value: Any) -> Any:
    """What a side of a branch writes, or leaves in a variable. Eager sends it a gradient only if that side is taken."""
    if not needs_gradient(value):
        return value
    start, data = clock(), value.data if isinstance(value, Batched) else value
    alias = data.view_as(data)
    tracer().note_conditional(range(start, clock()), [*tracer().scopes, scope])
    return Batched(alias, value.sizes) if isinstance(value, Batched) else alias
