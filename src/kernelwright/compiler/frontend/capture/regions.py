"""A region is one module's `forward` as a graph, with the conditions under which that graph is the truth."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from kernelwright.compiler.frontend.arguments import Arguments, TensorSpec
from kernelwright.compiler.frontend.guards import Guards
from kernelwright.compiler.frontend.signatures import Signature
from kernelwright.compiler.ir.graph import Graph, Input, Source, Strided
from kernelwright.compiler.ir.sizes import Symbol

LIKELY_STEPS = 10
"""Of a loop that data ends. It only weighs the loop's kernels against others."""


@dataclass(frozen=True)
class LazyLogits:
    """An output that is made only if it is read. The graph gives the hidden states in its place."""

    place: int
    recipe: str
    """An expression in `operands`: the hidden states, and then the `weights`."""
    dtype: torch.dtype
    weights: tuple[Input, ...]


@dataclass(frozen=True)
class Gradients:
    """How a forward region meets its backward one. Its outputs are the results, and then what it saves."""

    results: int
    differentiable: tuple[int, ...]
    """The results whose gradients the backward region takes, after what was saved."""
    trained: tuple[Input, ...]
    """The inputs whose gradients it gives."""
    through: tuple[tuple[int, ...], ...]
    """For each of those, the results from which its gradient comes. Empty if there is only one such result."""
    tracked: frozenset[Input]
    """The inputs that may ask for a gradient: the trained ones, and those that the results do not depend on."""
    returned: tuple[tuple[int | Input, Strided | None], ...]
    """What the call returns: each is a result or an input, or a view of it."""
    flagged: tuple[tuple[int, ...], ...]
    """Sets of results. The backward region's last input says for each whether any of them has a gradient."""
    lazy: tuple[LazyLogits, ...] = ()
    chain: tuple[tuple[int, int, tuple[int, ...]], ...] = ()
    """The outputs that follow from others or lead to others, in order, with their own results and those others."""
    roots: dict[int, tuple[Input, ...]] = field(default_factory=dict)
    """For a result, the inputs of which one must need a gradient if it is to have one."""
    selections: dict[int, tuple[int, str]] = field(default_factory=dict)
    """For an output whose size depends on data: the output that says which rows exist, and calls that arrange them."""


@dataclass
class Region:
    path: str
    """Of the module within the model; empty for the model itself."""
    graph: Graph
    sources: dict[Input, str | torch.Tensor]
    """Where each input comes from: an expression, or a tensor that was written out in `forward`."""
    specs: dict[Input, TensorSpec]
    argument_facts: list[str]
    guards: Guards
    template: str
    fixed_numbers: dict[str, Source | None]
    """Arguments on whose value the control flow or a size depends, and where. Other values run the original."""
    uses_host: bool = False
    """Whether it has work for the CPU, beside launches on a GPU."""
    without_gradients: bool = False
    """All of it is under `no_grad`, whatever the caller's mode."""
    changes: list[str] = field(default_factory=list)
    """Statements that update the objects among the arguments. Like `template`, they are format strings."""
    sizes: dict[Symbol, str] = field(default_factory=dict)
    """The sizes that vary, each with the expression that reads it."""
    size_facts: list[str] = field(default_factory=list)
    autocast: torch.dtype | None = None
    gradients: Gradients | None = None
    """If set, the next region is its backward pass."""
    is_backward: bool = False
    traced: torch.fx.Graph | None = None
    """For a dump."""
    call: Arguments = ((), {})
    signature: Signature = field(default_factory=Signature)
    frequency: int = 1
    """How often it runs, relative to the others."""
    is_body: bool = False
    """Of a loop in another region, which alone calls it."""

    @cached_property
    def bodies(self) -> list["Region"]:
        """Of its loops, and of those inside them."""
        found = []
        for graph in self.graph.bodies:
            sources: dict[Input, str | torch.Tensor] = {x: f"args[{at}]" for at, x in enumerate(graph.inputs)}
            specs = {x: TensorSpec(x.shape, x.strides, x.dtype, graph.device) for x in sources if x.strides is not None}
            frequency = (graph.count or LIKELY_STEPS) * self.frequency
            settings: Any = {"sizes": self.sizes, "frequency": frequency, "is_body": True}
            found += [
                body := Region(self.path, graph, sources, specs, [], Guards(), "", {}, True, **settings),
                *body.bodies,
            ]
        return found

    @property
    def trains(self) -> bool:
        return bool(self.gradients) or self.is_backward

    @property
    def arguments(self) -> list[Input]:
        """The inputs that come with the call. The others are weights and literals."""
        fetched = ((node, source) for node, source in self.sources.items() if isinstance(source, str))
        return [node for node, source in fetched if source.startswith(("args", "kwargs"))]

    @property
    def weights(self) -> set[Input]:
        """The tensors that are fetched from the model. Those that are being trained change too often to count."""
        if self.gradients:
            return set()
        return {node for node in self.specs if isinstance(self.sources[node], str)}.difference(self.arguments)
