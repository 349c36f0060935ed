"""Logits that are returned beside their loss, as the call that would make them again if the caller reads them."""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from kernelwright.compiler.frontend.capture.aliasing import Aliasing
from kernelwright.compiler.frontend.capture.walks import reachable_from
from kernelwright.compiler.frontend.guards import literal
from kernelwright.compiler.frontend.symbolic_sizes import hint
from kernelwright.compiler.ir.contractions import gives_logits

METHODS = "float to contiguous tanh mul div add __mul__ __rmul__ __truediv__"
"""What a head does to its logits, with numbers at most. None of these changes their shape."""
_is_allowed = contextvars.ContextVar("lazy_logits", default=False)


@contextlib.contextmanager
def with_lazy_logits(is_allowed: bool) -> Iterator[None]:
    token = _is_allowed.set(is_allowed)
    try:
        yield
    finally:
        _is_allowed.reset(token)


def logits_are_lazy() -> bool:
    return _is_allowed.get()


class Recipe(NamedTuple):
    text: str
    """An expression in `operands`: the hidden states, the weight, and perhaps a bias."""
    make: Callable[..., torch.Tensor]
    """The same, as a function of them."""
    operands: tuple[torch.Tensor, ...]
    product: torch.Tensor
    versions: tuple[tuple[torch.Tensor, int], ...]
    """Of all the tensors on the way."""

    @property
    def still_holds(self) -> bool:
        return all(each._version == version for each, version in self.versions)


def _is_constant(value: Any) -> bool:
    return isinstance(value, int | float | torch.dtype)


def _picks_rows(index: Any, rank: int) -> bool:
    """As `[..., :-1, :]` does."""
    parts = index if type(index) is tuple else (index,)
    dots = sum(each is ... for each in parts)
    if not parts or sum(type(each) is slice for each in parts) + dots < len(parts):
        return False
    return parts[-1] == slice(None) or (len(parts) - dots < rank and (not dots or parts[-1] is ...))


class Recipes(TorchFunctionMode):
    """Notes how each tensor follows from a linear layer onto a vocabulary.

    A slice of the logits' rows is computed from that slice of the hidden states, so that a loss reads whole matmuls.
    """

    def __init__(self) -> None:
        super().__init__()
        self.known: dict[int, Recipe] = {}
        self.slices: list[tuple[Recipe, torch.Tensor, int]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        source = self.known.get(id(args[0])) if args and torch.is_grad_enabled() else None
        is_slice = source and name == "__getitem__" and _picks_rows(args[1], args[0].dim())
        if source and is_slice and source.still_holds:
            result = source.make(source.operands[0][args[1]], *source.operands[1:])
            self.slices.append((source, result, result._version))
            return result
        result, settings = func(*args, **kwargs), [*args[1:], *kwargs.values()]
        if func is torch.nn.functional.linear and not kwargs and torch.is_grad_enabled():
            self.note_head(result, tuple(each for each in args if each is not None))
        elif source and name in METHODS.split() and result is not args[0] and all(map(_is_constant, settings)):
            words = [*map(literal, args[1:]), *(f"{key}={literal(each)}" for key, each in kwargs.items())]
            self.known[id(result)] = source._replace(
                text=f"{source.text}.{name}({', '.join(map(str, words))})",
                make=lambda *operands: func(source.make(*operands), *args[1:], **kwargs),
                versions=(*source.versions, (result, result._version)),
            )
        return result

    def note_head(self, result: torch.Tensor, operands: tuple[torch.Tensor, ...]) -> None:
        sizes = [hint(each) for each in (*operands[0].shape[:-1], *operands[1].shape)]
        if operands[1].dim() != 2 or not all(sizes) or not gives_logits(math.prod(sizes[:-2]), *sizes[-2:]):
            return
        kind, dtype = result.device.type, result.dtype

        def make(*operands: torch.Tensor) -> torch.Tensor:
            with torch.autocast(kind, enabled=False):
                return torch.nn.functional.linear(*(each.to(dtype) for each in operands))

        text = f"torch.nn.functional.linear(*(each.to({dtype}) for each in operands))"  # as autocast would
        self.known[id(result)] = Recipe(
            text, make, operands, result, tuple((x, x._version) for x in (*operands, result))
        )

    def slices_act_as_views(self, outputs: Sequence[torch.Tensor], aliasing: Aliasing) -> bool:
        """Whether nothing has shown that they are not."""
        returned = set(map(aliasing.base, outputs))
        return all(
            source.still_holds and each._version == version and aliasing.base(each) not in returned
            for source, each, version in self.slices
        )

    def forms(self, output: torch.Tensor) -> list[torch.Tensor]:
        """It, and what stands for slices of it."""
        product = id(output) in self.known and self.known[id(output)].product
        return [output, *(each for source, each, _ in self.slices if source.product is product)]

    def lazy(self, outputs: Sequence[Any], inputs: Sequence[torch.Tensor], aliasing: Aliasing) -> dict[int, Recipe]:
        """By their places among `outputs`."""
        found = {at: self.known[id(each)] for at, each in enumerate(outputs) if id(each) in self.known}
        losses = [each for each in outputs if found and not each.dim()]
        in_losses, bases = set().union(*map(autograd_nodes, losses)), [aliasing.base(x) for x in outputs if found]

        def suits(at: int, recipe: Recipe) -> bool:
            has_weights = all(any(each is given for given in inputs) for each in recipe.operands[1:])
            forms = [recipe.product, *(each for source, each, _ in self.slices if source.product is recipe.product)]
            is_in_loss = any(each.grad_fn in in_losses for each in forms)
            return recipe.still_holds and has_weights and is_in_loss and bases.count(bases[at]) == 1

        return {at: recipe for at, recipe in found.items() if suits(at, recipe)}


def autograd_nodes(result: torch.Tensor) -> set[Any]:
    roots: list[Any] = [] if result.grad_fn is None else [result.grad_fn]
    return reachable_from(roots, lambda node: [each for each, _ in node.next_functions if each is not None])
