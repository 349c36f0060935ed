"""Loops whose body the host calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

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


def _recorded(
    body: Callable[..., Any], strides: Sequence[Any], sizes: Sequence[int], goes_on: Any, state: Any, fixed: Any
) -> Any:
    """`body` gives whether to go on, the next state, and what its gradient reads. The last result lists those."""
    state = [x.new_empty_strided(x.shape, steps).copy_(x) for x, steps in zip(state, strides, strict=False)]
    fixed, tape = list(map(_operand, fixed, strides[len(state) :])), []
    while goes_on:
        goes_on, *results = body(*state, *fixed, *sizes)
        tape.append(results[len(state) :])
        state = list(map(_laid_out, results[: len(state)], strides))
    return [*(each.clone() for each in state), tape]  # the caller may overwrite them


def _unwound(body: Callable[..., Any], strides: Any, sizes: Any, sums: Any, tape: Any, state: Any, fixed: Any) -> Any:
    """A loop's gradient. `body` adds to those of the fixed operands, and gives those of the state before its step."""
    zeros = zip(sums, strides, strict=False)
    sums = [state[0].new_empty_strided(shape, steps, dtype=dtype).zero_() for (shape, dtype), steps in zeros]
    fixed, strides = list(map(_operand, fixed, strides[len(strides) - len(fixed) :])), strides[len(sums) :]
    for saved in reversed(tape):
        state = body(*sums, *map(_operand, [*state, *saved], strides), *fixed, *sizes)
    return [*sums, *(x if tape else x.clone() for x in state)]


def _operand(value: Any, strides: Any) -> Any:
    """It may be a number or a tape."""
    return _laid_out(value, strides) if isinstance(value, torch.Tensor) else value


def _stepped(
    body: Callable[..., Any], strides: Any, sizes: Sequence[int], count: int, state: Any, sequences: Any, fixed: Any
) -> Any:
    """`body` also gets its step's part of each sequence. It gives the next state, and then what is stacked."""
    first, outputs = len(state) + len(sequences), []
    fixed = [x if steps is None else _laid_out(x, steps) for x, steps in zip(fixed, strides[first:], strict=True)]
    for step in range(count):
        results = body(*map(_laid_out, [*state, *(x[step] for x in sequences)], strides), *fixed, *sizes)
        state = results[: len(state)]
        outputs.append(results[len(state) :])
    return [*state, *map(torch.stack, zip(*outputs, strict=True))]
