"""The table of lowerings: functions that rewrite one ATen op as graph nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from kernelwright.compiler.ir.graph import Node, Shape


class Unsupported(Exception):
    """This use of the op stays in PyTorch, for the reason given."""


class Complex(Unsupported):
    """Nothing but its complex numbers stands against it."""


@dataclass(frozen=True)
class Result:
    """What PyTorch says that the op's first result is. Each lowering gets this, then the op's arguments."""

    shape: Shape
    dtype: torch.dtype
    checks: list[tuple[Node, str]] = field(default_factory=list)

    def require(self, condition: Node, message: str) -> None:
        """The call fails, as in PyTorch, unless the condition holds at every position."""
        self.checks.append((condition, message))


Lowering = Callable[..., Any]
LOWERINGS: dict[str, Lowering] = {}


def lowers(names: str) -> Callable[[Lowering], Lowering]:
    """Register for each op in `names`: `add` means all of its overloads, and `max.dim` only one.

    An op that is not ATen's has its namespace first, as in `library::name`.
    """

    def register(function: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names.split(), function))
        return function

    return register


OPTIONAL = "this plan leaves it to the library"
"""The reason of a call whose operands all suit kernels, and which a pass may write out. See passes/formulas.py."""


def optional(*_: Any, **__: Any) -> NoReturn:
    """The lowering of an op that the tuner measures against PyTorch's own."""
    raise Unsupported(OPTIONAL)


def known(*values: Any) -> None:
    """Insist on values that are fixed at compile time."""
    if not all(value is None or isinstance(value, bool | int | float | str) for value in values):
        raise Unsupported("one of its settings is known only at run time")


def wrap_dims(dims: int | Sequence[int] | None, rank: int) -> list[int]:
    """Dimensions counted from the front. None and [] mean all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted(dim % rank for dim in listed) if rank else []
