"""Watching a module's calls, to learn which kinds a program makes."""

import contextlib
import functools
import math
import random
import threading
import types
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from kernelwright.api.switches import Switches, switches_of
from kernelwright.compiler.api import NotCapturable, form_of
from kernelwright.core.errors import UsageError
from kernelwright.tasks.copying import deep_copy
from kernelwright.tasks.objects import map_tensors, tensors_in

MAX_KINDS, MAX_SAMPLES, ENOUGH_SIZES = 32, 4, 3
Dim = tuple[int, int]
"""A tensor's place among a call's tensors, and one of its dimensions."""


@dataclass(frozen=True)
class Mode:
    switches: Switches
    gradients: bool
    autocast: torch.dtype | None


class Kind:
    """Calls that differ only in sizes and values. It keeps a few of them, and which dimensions move together."""

    def __init__(self, mode: Mode, sizes: dict[Dim, int]) -> None:
        self.mode, self.first, self.count = mode, sizes, 0
        self.groups = dict.fromkeys(sizes, 0)
        self.seen: dict[Dim, set[int]] = {dim: set() for dim in sizes}
        self.samples: list[Any] = []
        self.draw = random.Random(0)

    def add(self, call: Any, sizes: dict[Dim, int]) -> None:
        self.count += 1
        numbers: dict[tuple[int, int], int] = {}
        for dim, size in sizes.items():
            self.groups[dim] = numbers.setdefault((self.groups[dim], size - self.first[dim]), len(numbers))
            if len(self.seen[dim]) < ENOUGH_SIZES:
                self.seen[dim].add(size)
        slot = len(self.samples) if len(self.samples) < MAX_SAMPLES else self.draw.randrange(self.count)
        if slot < MAX_SAMPLES:
            self.samples[slot : slot + 1] = [_copied(call)]

    def example(self) -> Any:
        """One of middling size, with as few varying sizes of 1 as can be."""

        def ones(call: Any) -> int:
            return sum(size == 1 and len(self.seen[dim]) > 1 for dim, size in _sizes(call).items())

        fewest = min(map(ones, self.samples))
        best = sorted((each for each in self.samples if ones(each) == fewest), key=_elements)
        return best[len(best) // 2]

    def dynamic(self) -> tuple[str, ...]:
        """Unequal sizes that moved together get one name only if that cannot well be chance."""
        names: dict[tuple[int, int], str] = {}
        entries = []
        for (at, dim), seen in self.seen.items():
            if len(seen) > 1:
                key = self.groups[at, dim], self.first[at, dim] * (len(seen) < ENOUGH_SIZES)
                entries.append(f"#{at}:{dim}={names.setdefault(key, f'size{len(names) + 1}')}")
        return tuple(entries)

    @property
    def work(self) -> float:
        """A rough measure of the time that its calls took."""
        return self.count * _elements(self.example()) * (3 if self.mode.gradients else 1)


def _sizes(call: Any) -> dict[Dim, int]:
    return {(at, dim): size for at, each in enumerate(tensors_in(call)) for dim, size in enumerate(each.shape)}


def _elements(call: Any) -> int:
    return max((math.prod(each.shape) for each in tensors_in(call)), default=1)


def _copied(call: Any) -> Any:
    """A slice of a large tensor keeps only its own elements."""
    copies: dict[int, torch.Tensor] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return copies[id(tensor)]

    with torch.inference_mode(False), torch.no_grad():
        return deep_copy(map_tensors(copy, call), {id(each): each for each in copies.values()})


class Calls:
    """What `record` has seen. Pass it to `optimize` in place of example inputs."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.is_open = module, True
        self.kinds: dict[Any, Kind] = {}
        self.skipped: Counter[str] = Counter()
        """Calls that no kernels can be made for, by the reason."""
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return sum(each.count for each in self.kinds.values())

    def __repr__(self) -> str:
        return f"<{len(self)} recorded calls of {type(self.module).__name__}, of {len(self.kinds)} kinds>"

    def add(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = args, dict(sorted(kwargs.items()))
        tensors, weights = list(tensors_in(call)), list(self.module.parameters())
        device = max((each.device.type for each in (*tensors, *weights[:1])), key="cpu".__ne__, default="cpu")
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        gradients = torch.is_grad_enabled() and any(each.requires_grad for each in (*tensors, *weights))
        mode = Mode(switches_of(self.module), gradients, autocast)
        key = repr(mode), _form(call, tensors), tuple(gradients and each.requires_grad for each in tensors)
        with self._lock:
            if key not in self.kinds and len(self.kinds) == MAX_KINDS:
                self.skipped[f"there were over {MAX_KINDS} kinds of call"] += 1
                return
            kind = self.kinds.get(key) or Kind(mode, _sizes(call))
            try:
                kind.add(call, _sizes(call))
                self.kinds[key] = kind
            except Exception as error:  # recording must not break the user's program
                self.skipped[f"its arguments cannot be copied ({type(error).__name__})"] += 1


def _form(call: Any, tensors: list[torch.Tensor]) -> str:
    forms = [(each.dtype, each.device, each.dim()) for each in tensors]
    try:
        return repr([form_of(*call), forms])
    except NotCapturable:  # its submodules may still be
        return repr([list(map(type, call[0])), {name: type(each) for name, each in call[1].items()}, forms])


@contextlib.contextmanager
def record(module: nn.Module) -> Iterator[Calls]:
    """Notes each call of `module` within the block, whoever makes it. The calls themselves run as ever."""
    if not isinstance(module, nn.Module):
        raise UsageError(f"Expected a module, not a {type(module).__name__}", "Record the nn.Module that it calls.")
    calls, own = Calls(module), vars(module).get("forward")

    @functools.wraps(type(module).forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self is module and calls.is_open and not torch.compiler.is_compiling():
            calls.add(args, kwargs)
        if own is None:
            return type(self).forward(self, *args, **kwargs)
        return (types.MethodType(own.__func__, self) if _is_bound_to(own, module) else own)(*args, **kwargs)

    # An attribute, not a hook: it also sees `.forward(...)`, and any autocast that a library wraps round it.
    vars(forward)["_recorded_over"] = forward, own
    vars(module)["forward"] = types.MethodType(forward, module)
    try:
        yield calls
    finally:
        calls.is_open = False
        stop_recording(module)


def _is_bound_to(function: Any, module: nn.Module) -> bool:
    return isinstance(function, types.MethodType) and function.__self__ is module


def stop_recording(module: nn.Module) -> None:
    """Takes the recorder off, unless a library has wrapped it since. It then passes calls on until it is bare again."""
    function = getattr(vars(module).get("forward"), "__func__", None)
    recorder, own = getattr(function, "_recorded_over", (..., None))
    if recorder is function:
        del vars(module)["forward"]
        vars(module).update({"forward": own} if own else {})
