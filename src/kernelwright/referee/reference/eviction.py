"""Lets the reference run with only a layer of its mapped weights in memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from kernelwright.core.pages import Span
from kernelwright.referee.isolation.weights import Weights
from kernelwright.tasks.large_parameters import large_parameters, spans_of
from kernelwright.toolchain import paging


@contextmanager
def evicting_after_use(module: torch.nn.Module, weights: Weights) -> Iterator[None]:
    """The hook is a global one, since a module's own would turn off PyTorch's fused transformer layers."""
    if not (weights.file and weights.file.is_on_disk):
        yield
        return
    large = {id(each): spans_of([each]) for each in large_parameters(module).values()}
    spans = {id(part): [x for each in part.parameters() for x in large.get(id(each), ())] for part in module.modules()}
    recent: list[Span] = []

    def evict(part: torch.nn.Module, *_: object) -> None:
        if own := spans.get(id(part)):
            paging.drop_clean([*recent, *own])  # reading one weight maps the end of its neighbour too
            recent[:] = own

    with torch.nn.modules.module.register_module_forward_hook(evict):
        yield
    paging.drop_clean(spans[id(module)])
