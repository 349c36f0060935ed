"""A loop that data ends."""

from collections.abc import Callable, Sequence
from typing import Any

from kernelwright.compiler.emit.runtime.guards import _laid_out


def _repeated(
    body: Callable[..., Any], strides: Sequence[Any], sizes: Sequence[int], goes_on: Any, state: Any, fixed: Any
) -> Any:
    """`body` changes the first tensors of the state in place. It gives whether to go on, and the others."""
    state = [x.new_empty_strided(x.shape, steps).copy_(x) for x, steps in zip(state, strides, strict=False)]
    fixed = [x if steps is None else _laid_out(x, steps) for x, steps in zip(fixed, strides[len(state) :], strict=True)]
    while goes_on:
        goes_on, *new = body(*state, *fixed, *sizes)
        first = len(state) - len(new)
        state[first:] = map(_laid_out, new, strides[first:])
    return state
