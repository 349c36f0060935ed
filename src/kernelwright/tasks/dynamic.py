"""Which dimensions of a task's inputs are left to run time, and inputs in which they differ."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from kernelwright.core.errors import UsageError
from kernelwright.tasks.loading import Inputs, LoadedTask, load
from kernelwright.tasks.objects import map_tensors, tensors_in
from kernelwright.tasks.sizing import resized, sizes

Dims = dict[int, dict[int, str]]
"""By the id of a tensor, the name of each dimension that varies. Those of one name change by the same amount."""
DIMENSION = re.compile(r"(\*|#?\w+):(-?\d+)(?:=(\w+))?", re.ASCII)
FORMS = "Give a module-level size, or ARGUMENT:DIMENSION with an optional =NAME, such as x:0=batch."


def varying_dims(loaded: LoadedTask, inputs: Inputs) -> Dims:
    found: Dims = {}
    for entry in loaded.policy.dynamic:
        match = DIMENSION.fullmatch(entry)
        named = _of_argument(loaded, inputs, *match.groups()) if match else _of_size(loaded, inputs, entry)
        if not named:
            known = ", ".join([*loaded.parameter_names()[: len(inputs[0])], *inputs[1]])
            raise UsageError(f"The dynamic size {entry} is no dimension of any input ({known})", FORMS)
        for tensor, dim, name in named:
            found.setdefault(id(tensor), {})[dim] = name
    return found


def _of_argument(loaded: LoadedTask, inputs: Inputs, argument: str, dim: str, name: str | None) -> list[Any]:
    args, kwargs = inputs
    given = {**dict(zip(loaded.parameter_names(), args, strict=False)), **kwargs, "*": inputs}
    given |= {str(at): value for at, value in enumerate(args)}
    given |= {f"#{at}": tensor for at, tensor in enumerate(tensors_in(inputs))}
    tensors = [each for each in tensors_in(given.get(argument)) if -each.dim() <= int(dim) < each.dim()]
    firsts: dict[int, int] = {}
    return [
        (each, at, name or f"dim{at}{f'_{number + 1}' * bool(number)}")
        for each in tensors
        for at in [int(dim) % each.dim()]
        for number in [firsts.setdefault(each.shape[at], len(firsts))]
    ]


def _of_size(loaded: LoadedTask, inputs: Inputs, name: str) -> list[Any]:
    size = sizes(loaded.task).get(name) if loaded.task.source else None
    if not isinstance(size, int):
        raise UsageError(f"The task {loaded.task.name} has no module-level whole number named {name}", FORMS)
    other = load(resized(loaded.task, {name: 2 * size}), loaded.policy)
    if repr(other.init_args(0)) != repr(loaded.init_args(0)):
        raise UsageError(f"{name} sets the size of the model itself, so it cannot be dynamic", "Use --set for it.")
    return [
        (ours, dim, name if after - before == size else f"{name}_{after - before}")
        for ours, theirs in zip(tensors_in(inputs), tensors_in(other.inputs(0)), strict=False)
        for dim, (before, after) in enumerate(zip(ours.shape, theirs.shape, strict=False))
        if before != after
    ]


def example_sizes(inputs: Inputs, dims: Dims) -> dict[str, int]:
    """The least dimension of each name."""
    found: dict[str, int] = {}
    for tensor in tensors_in(inputs):
        for dim, name in dims.get(id(tensor), {}).items():
            found[name] = min(found.get(name, tensor.shape[dim]), tensor.shape[dim])
    return found


def at_other_sizes(loaded: LoadedTask, seed: int, resize: Callable[[int, int], int]) -> Inputs:
    """`resize` takes a dynamic size's number and its value. Tensors are cut, or continued from their start."""
    named = [entry for entry in loaded.policy.dynamic if not DIMENSION.fullmatch(entry)]
    if named:
        own: Mapping[str, Any] = sizes(loaded.task)
        task = resized(loaded.task, {name: resize(at, own[name]) for at, name in enumerate(named)})
        loaded = load(task, loaded.policy.with_(dynamic=tuple(filter(DIMENSION.fullmatch, loaded.policy.dynamic))))
    dims = varying_dims(loaded, inputs := loaded.inputs(seed))
    before = example_sizes(inputs, dims)
    changes = {name: resize(at, size) - size for at, (name, size) in enumerate(before.items(), len(named))}

    def changed(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in dims:
            return tensor
        order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
        for dim, name in dims[id(tensor)].items():
            length = tensor.shape[dim]
            tensor = tensor.index_select(dim, torch.arange(length + changes[name], device=tensor.device) % length)
        return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)

    return map_tensors(changed, inputs)
