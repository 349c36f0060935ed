"""Writing out the calls that the importer left as optional. A pass that does so is measured against the library."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from kernelwright.compiler.frontend.aten import checks, fp8
from kernelwright.compiler.frontend.aten.registry import OPTIONAL, Unsupported
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import QuantisedMatmul
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.graph import Call, Graph, Input, Node, Scalar, Scatter, Shape, Unrolled, reachable
from kernelwright.compiler.ir.rebuild import Rebuilder
from kernelwright.compiler.ir.sizes import Undecided
from kernelwright.compiler.target import Target


@dataclass(frozen=True)
class Site:
    """What a formula gets before the op's arguments. The shape and the dtype are those of a single result."""

    shape: Shape
    dtype: torch.dtype
    target: Target
    checks: list[Call] = field(default_factory=list)

    def require(self, condition: Node, message: str) -> None:
        self.checks.append(checks.assertion(condition, message))


Formula = Callable[..., Node | Sequence[Node | None]]
"""It raises Unsupported to leave a call as it is. A result that it gives as None is the call's, if it is read."""
F = TypeVar("F", bound=Formula)


class Formulas(dict[str, Formula]):
    def of(self, names: str) -> Callable[[F], F]:
        """Registers for each op in `names`, with all its overloads."""

        def register(formula: F) -> F:
            self.update(dict.fromkeys(names.split(), formula))
            return formula

        return register

    def written_out(self, graph: Graph, target: Target, note: str) -> Graph:
        """`note` follows the op's name in the report, unless it is empty."""
        return _Writer(graph, self, target, note).run() if any(_op(x) in self for x in graph.nodes()) else graph


def _op(node: Node) -> str:
    return node.function.split(".")[-2] if isinstance(node, Call) and node.reason == OPTIONAL else ""


def _operand(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_operand(each) for each in value]
    is_number = isinstance(value, Input | Call) and value.strides is None and value.dtype not in fp8.DTYPES
    return Scalar((), value.dtype, value) if is_number else value


class _Writer(Rebuilder):
    def __init__(self, old: Graph, formulas: Mapping[str, Formula], target: Target, text: str) -> None:
        super().__init__(old)
        self.formulas, self.target, self.text = formulas, target, text
        self.results: dict[Node, Sequence[Node | None]] = {}
        self.checks: list[Call] = []
        self.readers = old.readers()

    def run(self) -> Graph:
        graph = super().run()
        graph.effects = [each for each in graph.effects if each not in self.results] + self.checks
        return graph

    def replace(self, old: Node, copy: Node) -> Node:
        if not isinstance(copy, Call):
            return copy
        if copy.function == "operator.getitem" and copy.strides is not None and copy.args[0] in self.results:
            result = self.results[copy.args[0]][copy.args[1]]
            return self.conformed(result, copy) if result else copy
        if (op := _op(copy)) not in self.formulas or not self.readers[old]:  # an unread call runs only to raise
            return copy
        site, kwargs = Site(copy.shape, copy.dtype, self.target), {k: _operand(x) for k, x in copy.kwargs.items()}
        try:
            made = self.formulas[op](site, *_operand(copy.args), **kwargs)
        except (Unsupported, Undecided):
            return copy
        if self.text:
            self.note(f"{op.strip('_')} {self.text}")
        self.checks += [*site.checks, *checks.of_numbers(op, copy.args, copy.kwargs, copy.dtype)]
        self.graph.origins.update(dict.fromkeys(reachable(site.checks, self.labelled), self.old.origins.get(old, op)))
        if isinstance(made, Node):
            return self.conformed(made, copy)
        self.results[copy] = made
        return copy

    def conformed(self, made: Node, call: Call) -> Node:
        """A tensor of its own, as the call would give it."""
        if not isinstance(made, Scatter | Unrolled | QuantisedMatmul) or (made.shape, made.dtype) != (
            call.shape,
            call.dtype,
        ):
            is_narrowed = call.dtype in HALVES and made.dtype == torch.float32
            made = build.reshape(made if is_narrowed else build.cast(made, call.dtype), call.shape)
            made = build.copy(made, call.dtype)
        self.graph.layouts[made] = call.strides or ()
        return made
