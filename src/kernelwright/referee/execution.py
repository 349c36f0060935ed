"""One call of a module, made in the same way for the reference, the baselines and the candidate."""

import dataclasses
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor

from kernelwright.core.policy import Policy
from kernelwright.referee.inputs import Inputs, View
from kernelwright.tasks.loading import autocast
from kernelwright.tasks.objects import has_objects

Outcome = dict[str, Any]
"""All that a call produced, by a name for people: tensors, and text for anything else."""

MAX_DEPTH = 32


@dataclass(frozen=True)
class Effects:
    """What the reference does besides returning, and so what is collected from each side."""

    written_buffers: tuple[int, ...] = ()
    written_weights: tuple[str, ...] = ()
    trained_weights: tuple[str, ...] = ()
    untrained_inputs: tuple[str, ...] = ()
    upstream_types: dict[str, torch.dtype] = field(default_factory=dict)


def weights_of(module: torch.nn.Module) -> dict[str, Tensor]:
    """The live tensors of the state dict."""
    return {
        name: value
        for name, value in module.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor) and value.layout == torch.strided and not torch.nn.parameter.is_lazy(value)
    }


def loose_tensors(module: torch.nn.Module) -> list[Tensor]:
    """Buffers, and tensors kept as plain attributes."""
    found = (value for part in module.modules() for value in (*vars(part).values(), *part._buffers.values()))
    return [value for value in found if isinstance(value, Tensor) and value.layout == torch.strided]


def flatten(value: Any, name: str = "output", depth: int = 0) -> Outcome:
    if isinstance(value, Tensor):
        return {name: value}
    if isinstance(value, bool | int | float | complex | numpy.number | numpy.ndarray):
        return {f"{name} (not a tensor)": torch.as_tensor(numpy.asarray(value))}
    if value is None or isinstance(value, str | torch.dtype):
        return {name: repr(value)}
    if depth > MAX_DEPTH:
        raise ValueError(f"the output is nested past the limit of {MAX_DEPTH} levels")
    if isinstance(value, tuple | list):
        parts = [(f"[{index}]", item) for index, item in enumerate(value)]
    elif isinstance(value, Mapping):
        parts = [(f"[{key!r}]", item) for key, item in value.items()]
    elif dataclasses.is_dataclass(value):
        parts = [(f".{part.name}", getattr(value, part.name)) for part in dataclasses.fields(value)]
    elif hasattr(value, "__dict__") and not callable(value):
        parts = [(f".{key}", item) for key, item in vars(value).items() if not key.startswith("_")]
    else:
        return {name: f"a {type(value).__name__}"}
    return {path: leaf for step, item in parts for path, leaf in flatten(item, name + step, depth + 1).items()}


def describe(leaf: Any) -> str:
    """Two sides agree in form when their descriptions are equal."""
    if not isinstance(leaf, Tensor):
        return str(leaf)
    if type(leaf) not in (Tensor, torch.nn.Parameter):
        return f"a tensor subclass ({type(leaf).__name__})"
    if any(hasattr(Tensor, name) for name in vars(leaf)):
        return "a tensor with replaced methods"
    layout = "" if leaf.layout == torch.strided else f" {str(leaf.layout).removeprefix('torch.')}"
    return f"{str(leaf.dtype).removeprefix('torch.')}{layout} {list(leaf.shape)} on {leaf.device}"


def dense(leaf: Tensor) -> Tensor:
    return leaf.detach() if leaf.layout == torch.strided else leaf.detach().to_dense()


class Call:
    """`prepare`, then `run`, which is all that is timed, then `collect`. May be repeated."""

    def __init__(
        self,
        forward: Callable[..., Any],
        weights: Callable[[], Mapping[str, Tensor]],
        inputs: Inputs,
        effects: Effects,
        backward: bool,
        seed: int,
        policy: Policy,
    ) -> None:
        self._autocast = partial(autocast, policy) if policy.autocast else None
        self.changes_objects = has_objects(inputs.arguments())
        """If so, each run needs its own `prepare`."""
        self._forward, self._weights, self._inputs, self._effects = forward, weights, inputs, effects
        self._backward, self._seed = backward, seed
        self._upstream: dict[str, Tensor] = {}
        self._sources: dict[str, Tensor] = {}
        self._differentiated = set(inputs.floating()) - set(effects.written_buffers) if backward else set()
        self._trained: dict[str, Tensor] = {}
        if backward:
            live = weights()
            self._trained = {name: live[name] for name in effects.trained_weights if name in live}

    def prepare(self) -> None:
        torch.set_grad_enabled(self._backward)
        values = self._inputs.values()
        self._sources = {
            leaf.name: value.requires_grad_()
            for leaf, value in zip(self._inputs.leaves, values, strict=True)
            if isinstance(leaf, View)
            and leaf.buffer in self._differentiated
            and leaf.name not in self._effects.untrained_inputs
        } | self._trained
        self._args, self._kwargs = self._inputs.arguments(values)

    def run(self) -> Outcome:
        if self._autocast:
            with self._autocast():
                result = self._forward(*self._args, **self._kwargs)
        else:
            result = self._forward(*self._args, **self._kwargs)
        outcome = {"output": result} if type(result) is Tensor else flatten(result)
        return outcome | self._gradients(outcome) if self._backward else outcome

    def collect(self, outcome: Outcome) -> Outcome:
        """Add the inputs and weights that the call was to update."""
        torch.set_grad_enabled(False)
        outcome = dict(outcome)
        for index in self._effects.written_buffers:
            view, buffer = self._inputs.first_view(index), self._inputs.buffers[index]
            whole = view.of(self._inputs.buffers)
            outcome[f"{view.name} after the call"] = whole if whole.numel() == buffer.numel() else buffer
        for name, value in (*enumerate(self._args), *self._kwargs.items()) if self.changes_objects else ():
            outcome |= flatten(value, f"argument {name} after the call") if has_objects(value) else {}
        live = self._weights() if self._effects.written_weights else {}
        for name in self._effects.written_weights:
            if name in live:
                outcome[f"{name} after the call"] = live[name].detach()
        return outcome

    def _gradients(self, outcome: Outcome) -> Outcome:
        outputs = {name: leaf for name, leaf in outcome.items() if isinstance(leaf, Tensor) and leaf.requires_grad}
        sources = {name: source for name, source in self._sources.items() if source.requires_grad}
        found: dict[str, Tensor | None] = {}
        if outputs and sources:
            upstream = [self._upstream_for(name, leaf) for name, leaf in outputs.items()]
            gradients = torch.autograd.grad(list(outputs.values()), list(sources.values()), upstream, allow_unused=True)
            found = dict(zip(sources, gradients, strict=True))
        return {
            f"the gradient of {name}": torch.zeros_like(source) if (gradient := found.get(name)) is None else gradient
            for name, source in self._sources.items()
        }

    def _upstream_for(self, name: str, leaf: Tensor) -> Tensor:
        """The same values on every side: drawn from the seed and rounded as the reference's output is."""
        if name not in self._upstream:
            generator = torch.Generator(leaf.device).manual_seed(self._seed + zlib.crc32(name.encode()))
            dtype = self._effects.upstream_types.get(name, leaf.dtype)
            with torch._C.DisableTorchFunction():  # the float64 run would widen the draw, and so change it
                drawn = torch.empty(leaf.shape, device=leaf.device, dtype=dtype).normal_(generator=generator)
            self._upstream[name] = drawn.to(leaf.dtype)
        return self._upstream[name]
