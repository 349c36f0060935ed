"""Copies of modules that are slow to construct. A task with hidden state needs a new one for every probe."""

import copy
import time
from collections.abc import Callable, Hashable

import torch

SLOW_S = 0.5
ADDRESS = 1 << 32
"""A larger integer may point into the module's own memory, and a copy's is elsewhere."""


class ModulePool:
    def __init__(self) -> None:
        self._seen: set[Hashable] = set()
        self._pristine: dict[Hashable, torch.nn.Module] = {}

    def new(self, key: Hashable, construct: Callable[[], torch.nn.Module]) -> torch.nn.Module:
        """Equal keys construct equal modules. One is kept only once it has been asked for twice."""
        if key in self._pristine:
            return copy.deepcopy(self._pristine[key])
        started = time.monotonic()
        module = construct()
        if key in self._seen and time.monotonic() - started > SLOW_S and _is_plain(module, set()):
            self._pristine[key] = copy.deepcopy(module)
        self._seen.add(key)
        return module


def _is_plain(value: object, seen: set[int]) -> bool:
    """Whether it is data alone. A copy of a closure or a hook would still act on the original."""
    if isinstance(value, torch.Tensor):
        return type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_leaf and value.layout == torch.strided
    if isinstance(value, int):
        return abs(value) < ADDRESS
    if isinstance(value, torch.nn.Module | dict | list | tuple | set):
        if id(value) in seen:
            return True
        seen.add(id(value))
        held = vars(value) if isinstance(value, torch.nn.Module) else value
        return all(_is_plain(each, seen) for each in (held.values() if isinstance(held, dict) else held))
    return value is None or isinstance(value, float | str | torch.dtype | torch.device)
