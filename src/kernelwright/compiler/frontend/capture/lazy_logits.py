"""Logits that are returned beside their loss, as the call that would make them again if the caller reads them."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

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
    operands: tuple[torch.Tensor, ...]
    versions: tuple[tuple[torch.Tensor, int], ...]
    """Of all the tensors on the way."""


class Recipes(TorchFunctionMode):
    """Notes how each tensor follows from a linear layer onto a vocabulary."""

    def __init__(self) -> None:
        super().__init__()
        self.known: dict[int, Recipe] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if func is torch.nn.functional.linear and not kwargs and torch.is_grad_enabled():
            self.note_head(result, tuple(each for each in args if each is not None))
        elif name in METHODS.split() and args and id(args[0]) in self.known and result is not args[0]:
            source, settings = self.known[id(args[0])], [*args[1:], *(kwargs or {}).values()]
            if torch.is_grad_enabled() and all(isinstance(each, int | float | torch.dtype) for each in settings):
                words = [*map(literal, args[1:]), *(f"{key}={literal(each)}" for key, each in (kwargs or {}).items())]
                text, versions = f"{source.text}.{name}({', '.join(map(str, words))})", ((result, result._version),)
                self.known[id(result)] = Recipe(text, source.operands, source.versions + versions)
        return result

    def note_head(self, result: torch.Tensor, operands: tuple[torch.Tensor, ...]) -> None:
        rows = hint(result.numel() // result.shape[-1]) if result.dim() and operands[1].dim() == 2 else None
        if rows and all(map(hint, operands[1].shape)) and gives_logits(rows, *map(hint, operands[1].shape)):  # type: ignore[call-arg]
            text = f"torch.nn.functional.linear(*(each.to({result.dtype}) for each in operands))"  # as autocast would
            self.known[id(result)] = Recipe(text, operands, tuple((x, x._version) for x in (*operands, result)))

    def lazy(self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], aliasing: Any) -> dict[int, Recipe]:
        """By their places among `outputs`."""
        losses = [each for each in outputs if not each.dim() and each.requires_grad]
        bases = [aliasing.base(each) for each in outputs]

        def suits(output: torch.Tensor, recipe: Recipe) -> bool:
            is_as_made = all(each._version == version for each, version in recipe.versions)
            has_weights = all(any(each is given for given in inputs) for each in recipe.operands[1:])
            is_in_loss = any(recipe.versions[len(recipe.operands)][0].grad_fn in autograd_nodes(x) for x in losses)
            return is_as_made and has_weights and is_in_loss and bases.count(aliasing.base(output)) == 1

        found = ((at, each, self.known.get(id(each))) for at, each in enumerate(outputs))
        return {at: recipe for at, each, recipe in found if recipe and suits(each, recipe)}


def autograd_nodes(result: torch.Tensor) -> set[Any]:
    seen: set[Any] = set()
    stack: list[Any] = [result.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [each for each, _ in node.next_functions]
    return seen
