"""What a template gives the compiler: candidate algorithms for a contraction, and how each is put into the graph."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Contraction, Convolution, Matmul
from kernelwright.compiler.ir.graph import Call, Graph, Node, Reindex, nodes_in
from kernelwright.compiler.ir.index import dense_strides
from kernelwright.compiler.ir.rebuild import Rebuilder
from kernelwright.compiler.target import Target


class Expansion(Rebuilder):
    """A graph whose contractions are being replaced by their algorithms."""

    def __init__(self, old: Graph, target: Target) -> None:
        super().__init__(old)
        self.target, self.readers = target, old.readers()
        seen_outside = [*nodes_in([old.outputs, old.updates])]
        seen_outside += [operand for node in old.nodes() if isinstance(node, Call) for operand in node.operands]
        self.pinned = {node.source if isinstance(node, Reindex) else node for node in seen_outside}
        """Old nodes that must keep PyTorch's strides."""
        self.channels_last_ranks: dict[Node, int] = {}
        """For old nodes that follow a channels-last convolution, its rank."""
        self.shared: dict[object, Any] = {}
        """What several contractions may use, such as a packed operand, so that it is made once."""


@dataclass(frozen=True)
class Algorithm:
    """One way to do a contraction. `str` names it in reports."""

    def build(self, expansion: Expansion, old: Any, node: Any) -> Node:
        """What stands in for `node`, which is `old` with its new operands."""
        raise NotImplementedError

    def with_symbolic_sizes(self, node: Any, target: Target) -> Self | None:
        """None if it is built round a size."""
        return None

    def writes_channels_last(self, feeds_convolution: bool) -> bool:
        return False


@dataclass(frozen=True)
class Candidate:
    family: str
    """The tuner builds a plan for each family, in which every contraction uses it that can."""
    algorithm: Algorithm
    priority: int
    """The lowest is used when nothing is measured. The library has 0."""
    pays: bool = True
    """False if it would be right, but cannot be the fastest at this size."""
    fallback: str = ""
    """A family that rounds less, for when the referee rejects this one."""
    changes_fusion: bool = False
    """Its own steps can misjudge it, so the tuner also tries it in the whole plan."""
    replaces: tuple[str, ...] = ()
    group: str = ""
    leads: bool = False
    """In a large model, where each family costs many builds: it is measured in place of the families that it
    `replaces`; only the first of a `group` is measured; and one that `leads` is the default."""
    is_only: bool = False
    """Every other would store an operand that is far larger than what it comes from."""
    proposer: object = field(default=None, compare=False)
    """Selection sets this."""


AlgorithmOf = Callable[[Contraction], Algorithm]
Proposer = Callable[[Any, Target], Iterable[Candidate]]
Preparation = Callable[[Graph, AlgorithmOf], Graph]
F = TypeVar("F", bound=Proposer)
PROPOSERS: list[tuple[tuple[type[Contraction], ...], Proposer]] = []
FOR_ANY_SIZES: list[tuple[type[Contraction], Proposer]] = []
"""Proposers that look at where operands come from, and so get the contraction itself if its sizes are symbolic."""
PREPARATIONS: list[Preparation] = []


def proposes(*kinds: type[Contraction]) -> Callable[[F], F]:
    """Registers a function that gives the candidates for a contraction of these kinds, at fixed sizes.

    The first line of its docstring says when it applies. A dump shows that where it offers nothing.
    """

    def register(function: F) -> F:
        PROPOSERS.append((kinds, function))
        return function

    return register


def before_expansion(function: Preparation) -> Preparation:
    """Registers a change to what surrounds a contraction, which its algorithm needs."""
    PREPARATIONS.append(function)
    return function


def with_bias(total: Node, node: Contraction) -> Node:
    """The contraction's result, from its sums."""
    if node.bias and isinstance(node, Matmul):
        total = build.add(total, build.reshape(build.expand(node.bias, node.flat_shape), node.shape))
    elif node.bias and isinstance(node, Convolution):
        total = build.add(total, build.along(node.bias, 1, len(node.shape)))
    return build.copy(total, node.dtype)


def channels_last(node: Node, channels: int = 1) -> tuple[int, ...]:
    return dense_strides(node.shape, sorted(range(len(node.shape)), key=lambda dim: dim == channels))
