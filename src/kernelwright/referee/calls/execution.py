"""One call of a module, made in the same way for the reference, the baselines and the candidate."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy
import torch
from torch import Tensor

from kernelwright.core.policy import Policy
from kernelwright.referee.calls.aliasing import Placement, placements
from kernelwright.referee.calls.gradients import PLAIN, Backward, Training
from kernelwright.referee.calls.inputs import Arguments, Inputs, View
from kernelwright.tasks.loading import autocast
from kernelwright.tasks.objects import has_objects

Outcome = dict[str, Any]
"""All that a call produced, by a name for people: tensors, and text for anything else."""

MAX_DEPTH = 32
AFTER_CALL, NOT_A_TENSOR = " after the call", " (not a tensor)"
"""The ends of an outcome's keys, for what the call updated and for the numbers that it returned."""


class Form(NamedTuple):
    """What both sides' values of one part of an outcome must have in common before they are compared."""

    kind: Literal["tensor", "overridden", "other"]
    detail: str
    """Of a tensor: its layout, shape and device."""
    dtype: str = ""

    def __str__(self) -> str:
        return f"{self.dtype} {self.detail}" if self.dtype else self.detail


@dataclass(frozen=True)
class Effects:
    """What the reference does besides returning, and so what is collected from each side."""

    written_buffers: tuple[int, ...] = ()
    written_weights: tuple[str, ...] = ()
    trained_weights: tuple[str, ...] = ()
    untrained_inputs: tuple[str, ...] = ()
    upstream_types: dict[str, torch.dtype] = field(default_factory=dict)
    writes_upstream: bool = False
    needs_gradients: bool = False
    """Its `forward` runs only with gradients enabled, as one that registers a tensor hook."""
    accumulates: bool = False
    """Its gradients can be had only from `backward()`, as with a reentrant checkpoint."""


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
        return {name + NOT_A_TENSOR: torch.as_tensor(numpy.asarray(value))}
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


def is_returned(name: str) -> bool:
    """Whether this part of an outcome is a tensor that `forward` gave its caller."""
    return name.startswith("output") and not name.endswith((AFTER_CALL, NOT_A_TENSOR))


def form_of(leaf: Any) -> Form:
    if not isinstance(leaf, Tensor):
        return Form("other", str(leaf))
    if type(leaf) not in (Tensor, torch.nn.Parameter):
        return Form("overridden", f"a tensor subclass ({type(leaf).__name__})")
    if any(hasattr(Tensor, name) for name in vars(leaf)):
        return Form("overridden", "a tensor with replaced methods")
    layout = "" if leaf.layout == torch.strided else f"{str(leaf.layout).removeprefix('torch.')} "
    return Form("tensor", f"{layout}{list(leaf.shape)} on {leaf.device}", str(leaf.dtype).removeprefix("torch."))


def one_line(error: BaseException) -> str:
    """Its message, with the bytes of a file name that are not UTF-8 escaped."""
    return " ".join(str(error).split()).encode(errors="backslashreplace").decode()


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
        training: Training = PLAIN,
    ) -> None:
        self._second: Inputs | None = None
        if training.two_forwards:
            half = len(inputs.buffers) // 2
            self._second = dataclasses.replace(inputs, buffers=inputs.buffers[half:]).map(torch.clone)
            inputs = dataclasses.replace(inputs, buffers=inputs.buffers[:half])
        self._is_trusted = policy.trusted
        self._autocast = partial(autocast, policy) if policy.autocast else None
        self.changes_objects = has_objects(inputs.arguments())
        """If so, each run needs its own `prepare`."""
        self._forward, self._weights, self._inputs, self._effects = forward, weights, inputs, effects
        self._backward, self._records = backward, backward or effects.needs_gradients
        self.backward_pass = Backward(seed, effects.upstream_types, training, effects.accumulates)
        self._sources: dict[str, Tensor] = {}
        trains_inputs = self._records and not training.weights_only
        self._differentiated = set(inputs.floating()) - set(effects.written_buffers) if trains_inputs else set()
        self._trained: dict[str, Tensor] = {}
        if backward:
            live = weights()
            self._trained = {name: live[name] for name in effects.trained_weights if name in live}

    def prepare(self) -> None:
        torch.set_grad_enabled(self._records)
        self._values = self._inputs.values()
        (self._args, self._kwargs), sources = self._arguments(self._inputs, self._values)
        self._sources = sources | self._trained

    def run(self) -> Outcome:
        result = self._forward_pass(self._args, self._kwargs)
        outcome = {"output": result} if type(result) is Tensor else flatten(result)
        if not self._backward:
            return outcome
        if self._second:
            arguments, _ = self._arguments(self._second, self._second.values())
            self._second_result = self._forward_pass(*arguments)  # kept, as a loss would keep it
        return outcome | self.backward_pass.gradients(outcome, self._sources)

    def collect(self, outcome: Outcome) -> Outcome:
        """Add the inputs and weights that the call was to update. The compiler's lazy logits are read, in `outcome`."""
        lazy = (name for name, leaf in outcome.items() if self._is_trusted and type(leaf).__name__ == "_LazyLogits")
        outcome.update({name: outcome[name].clone() for name in lazy})
        torch.set_grad_enabled(False)
        outcome = dict(outcome)
        for leaf, value in zip(self._inputs.leaves, self._values, strict=True):
            if isinstance(leaf, View) and (value.shape, value.stride()) != (leaf.shape, leaf.stride):
                outcome[f"{leaf.name} another shape or other strides, in place"] = str(list(value.shape))
        for index in self._effects.written_buffers:
            view, buffer = self._inputs.first_view(index), self._inputs.buffers[index]
            whole = view.of(self._inputs.buffers)
            outcome[view.name + AFTER_CALL] = whole if whole.numel() == buffer.numel() else buffer
        for name, value in (*enumerate(self._args), *self._kwargs.items()) if self.changes_objects else ():
            outcome |= flatten(value, f"argument {name}{AFTER_CALL}") if has_objects(value) else {}
        live = self._weights() if self._effects.written_weights else {}
        for name in self._effects.written_weights:
            if name in live:
                outcome[name + AFTER_CALL] = live[name].detach()
        return outcome

    def placements(self, outcome: Outcome) -> dict[str, Placement]:
        """Of what `forward` returned."""
        outputs = {name: leaf for name, leaf in outcome.items() if is_returned(name)}
        inputs = [(self._inputs.first_view(index).name, buffer) for index, buffer in enumerate(self._inputs.buffers)]
        weights = [weight for name, weight in self._weights().items() if name not in self._effects.written_weights]
        return placements(outputs, inputs, weights)

    def _arguments(self, inputs: Inputs, values: list[Any]) -> tuple[Arguments, dict[str, Tensor]]:
        """And those among them that get a gradient."""
        sources = {
            leaf.name: value.requires_grad_()
            for leaf, value in zip(inputs.leaves, values, strict=True)
            if isinstance(leaf, View)
            and leaf.buffer in self._differentiated
            and leaf.name not in self._effects.untrained_inputs
        }
        return inputs.arguments(values), sources

    def _forward_pass(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._autocast:
            with self._autocast():
                return self._forward(*args, **kwargs)
        return self._forward(*args, **kwargs)
