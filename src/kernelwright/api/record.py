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

    @property
    def key(self) -> str:
        """Without the Nones, so that a cache that is filled in the first call makes no new kind."""
        return repr([[pair for pair in self.switches.items() if pair[1] is not None], self.gradients, self.autocast])


class Kind:
    """Calls that differ only in sizes and values. It keeps a few of them, and which dimensions move together."""

    def __init__(self, mode: Mode, sizes: dict[Dim, int]) -> None:
        self.mode, self.first, self.count = mode, sizes, 0
        self.groups = dict.fromkeys(sizes, 0)
        self.seen: dict[Dim, set[int]] = {dim: set() for dim in sizes}
        self.samples: list[Any] = []
        self.draw = random.Random(0)

    def wants_sample(self) -> bool:
        return self.draw.randrange(self.count + 1) < MAX_SAMPLES

    def add(self, sizes: dict[Dim, int], sample: Any) -> None:
        self.count += 1
        numbers: dict[tuple[int, int], int] = {}
        for dim, size in sizes.items():
            self.groups[dim] = numbers.setdefault((self.groups[dim], size - self.first[dim]), len(numbers))
            if len(self.seen[dim]) < ENOUGH_SIZES:
                self.seen[dim].add(size)
        if sample is not None:
            slot = len(self.samples) if len(self.samples) < MAX_SAMPLES else self.draw.randrange(MAX_SAMPLES)
            self.samples[slot : slot + 1] = [sample]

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
            steps = tensor.stride() if tensor.layout == torch.strided else ()
            once = tensor.detach()[tuple(slice(None) if step else slice(1) for step in steps)] if 0 in steps else tensor
            copy = once.detach().clone()
            copies[id(tensor)] = (copy.expand(tensor.shape) if 0 in steps else copy).requires_grad_(
                tensor.requires_grad
            )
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

    @contextlib.contextmanager
    def noting(self, call: Any) -> Iterator[None]:
        """The arguments are taken before the call, which may change them. One that raises does not count."""
        try:
            mode, sizes = self.mode_of(tensors := list(tensors_in(call))), _sizes(call)
            key = mode.key, _form(call, tensors), tuple(mode.gradients and each.requires_grad for each in tensors)
            is_wanted = self.kinds[key].wants_sample() if key in self.kinds else len(self.kinds) < MAX_KINDS
            sample, problem = _copied(call) if is_wanted else None, ""
        except Exception as error:  # recording must not break the user's program
            problem = f"their arguments cannot be copied ({type(error).__name__})"
        yield
        with self._lock:
            if not problem and key not in self.kinds and len(self.kinds) >= MAX_KINDS:
                problem = f"there were over {MAX_KINDS} kinds of call"
            if problem:
                self.skipped[problem] += 1
            else:
                self.kinds.setdefault(key, Kind(mode, sizes)).add(sizes, sample)

    def mode_of(self, tensors: list[torch.Tensor]) -> Mode:
        weights = list(self.module.parameters())
        device = "cuda" if any(each.is_cuda for each in (*tensors, *weights[:1])) else "cpu"
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        gradients = torch.is_grad_enabled() and any(each.requires_grad for each in (*tensors, *weights))
        return Mode(switches_of(self.module), gradients, autocast)


def _order(tensor: torch.Tensor) -> list[int]:
    """Empty for rows in the usual order; else its dimensions by their strides, and those that are expanded."""
    steps = (
        {dim: step for dim, step in enumerate(tensor.stride()) if tensor.shape[dim] > 1}
        if tensor.layout == torch.strided
        else {}
    )
    order = sorted(steps, key=lambda dim: -steps[dim])
    return [] if order == list(steps) and all(steps.values()) else [dim if steps[dim] else ~dim for dim in order]


def _form(call: Any, tensors: list[torch.Tensor]) -> str:
    forms = [(each.dtype, each.device, each.dim(), _order(each)) for each in tensors]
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
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_watched = self is module and calls.is_open and not torch.compiler.is_compiling()
        with calls.noting((args, kwargs)) if is_watched else contextlib.nullcontext():
            if own is None:
                return type(self).forward(self, *args, **kwargs)
            return _bound_anew(own, module, self)(*args, **kwargs)

    # An attribute, not a hook: it also sees `.forward(...)`, and any autocast that a library wraps round it.
    vars(forward)["_recorded_over"] = forward, own, calls
    vars(module)["forward"] = types.MethodType(forward, module)
    try:
        yield calls
    finally:
        calls.is_open = False
        stop_recording(module)


def _bound_anew(function: Any, module: nn.Module, copy: nn.Module) -> Any:
    is_bound = isinstance(function, types.MethodType) and function.__self__ is module
    return types.MethodType(function.__func__, copy) if is_bound else function


def stop_recording(root: Any) -> None:
    """Takes off each recorder that has ended, as in a copy that was made meanwhile. One that a library wraps stays."""
    for module in root.modules() if isinstance(root, nn.Module) else ():
        for name, method in [pair for pair in vars(module).items() if isinstance(pair[1], types.MethodType)]:
            recorder, own, calls = getattr(method.__func__, "_recorded_over", (None, None, None))
            if recorder is method.__func__ and calls is not None and not calls.is_open:
                vars(module)[name] = (
                    _bound_anew(own, calls.module, module) if own else types.MethodType(type(module).forward, module)
                )
                if name == "forward" and not own:  # under any other name, a library keeps it to restore later
                    del vars(module)[name]
