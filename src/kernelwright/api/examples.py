"""The calls that a result is made for, and how they are saved with it, without their data."""

import io
import pickle
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import torch
from torch import nn

from kernelwright import tasks
from kernelwright.api import live
from kernelwright.api.options import policy_from
from kernelwright.api.record import Calls, Kind, stop_recording
from kernelwright.api.switches import Switches, switched, switches_of
from kernelwright.api.wrappers import unwrapped
from kernelwright.core.errors import UsageError
from kernelwright.core.policy import Policy
from kernelwright.search.job import OtherCall

EXAMPLES_FILE, FORMAT = "examples.pickle", 1
MOST_KINDS, MOST_FREQUENT, MOST_KEPT = 8, 20, 1 << 16
MASK_FILL = -1e4


@dataclass(frozen=True)
class Example:
    args: Any
    kwargs: Any
    policy: Policy
    frequency: int = 1
    switches: Switches = field(default_factory=dict)
    """Those that a recorded program flipped."""

    def of(self, module: Any) -> OtherCall:
        with switched(module, self.switches), unwrapped(module):
            return OtherCall(tasks.pickle_task(module, self.args, self.kwargs), self.policy, self.frequency)


def examples_from(module: Any, inputs: Any, kwargs: Any, options: dict[str, Any]) -> tuple[list[Example], list[str]]:
    """The one that took most time is first. Also what was recorded but left out."""
    stop_recording(module)
    if not isinstance(inputs, Calls):
        args, kwargs = live.call_of(inputs, kwargs)
        return [Example(args, kwargs, policy_from(None, *live.terms(module, (args, kwargs), options)))], []
    _check(inputs, module, kwargs, options)
    kinds = sorted(inputs.kinds.values(), key=lambda kind: -kind.work)
    left = [f"{count} recorded calls get no kernels: {reason}" for reason, count in inputs.skipped.items()]
    if rare := sum(kind.count for kind in kinds[MOST_KINDS:]):
        left.append(f"{rare} recorded calls get no kernels: only the {MOST_KINDS} kinds with most work do")
    most = max(kind.count for kind in kinds)
    now = switches_of(module)
    flipped = {key for kind in kinds for key, value in kind.mode.switches.items() if now.get(key) != value}
    flipped |= {key for key in now if key[1] == "training"}
    return [_example(module, kind, most, flipped, options) for kind in kinds[:MOST_KINDS]], left


def _check(calls: Calls, module: Any, kwargs: Any, options: dict[str, Any]) -> None:
    if calls.module is not module:
        raise UsageError("These calls are of another module", "Pass the module that `record` was given.")
    if calls.is_open:
        raise UsageError("The recording has not ended", "Call optimize after the `with` block.")
    if not calls.kinds:
        cause = f"No call could be recorded: {next(iter(calls.skipped))}" if calls.skipped else "No call was recorded"
        raise UsageError(cause, "Run the code that calls this very module inside the `with` block.")
    if given := [
        *(name for name in ("train", "backward", "autocast") if name in options),
        *["example_kwargs"] * bool(kwargs),
    ]:
        raise UsageError(f"The recorded calls say what `{given[0]}` would", "Leave it out.")
    if live.shadowing(module):
        raise UsageError(
            "The module has a `forward` attribute, which would hide the kernels", "Record it without that."
        )


def _example(module: nn.Module, kind: Kind, most: int, flipped: set[Any], options: dict[str, Any]) -> Example:
    (args, kwargs), mode = kind.example(), kind.mode
    terms = {"train": mode.switches["", "training"], "backward": mode.gradients, "autocast": mode.autocast}
    policy = policy_from(None, *live.terms(module, (args, kwargs), options | terms))
    policy = policy.with_(dynamic=(*kind.dynamic(), *policy.dynamic))
    switches = {key: value for key, value in mode.switches.items() if key in flipped}
    return Example(args, kwargs, policy, -(-kind.count * min(most, MOST_FREQUENT) // most), switches)


class _Describing(cloudpickle.Pickler):
    """A tensor is saved as its form and its range. Only what shows structure keeps its values: masks and offsets."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.known: dict[int, tuple[Any, torch.Tensor]] = {}

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return None
        if id(value) not in self.known:
            self.known[id(value)] = (len(self.known), *_description(value.detach()), value.requires_grad), value
        return self.known[id(value)][0]


def _description(tensor: torch.Tensor) -> tuple[Any, ...]:
    if tensor.layout != torch.strided:
        raise pickle.PicklingError("a sparse tensor")
    form = tuple(tensor.shape), tensor.stride(), str(tensor.dtype).removeprefix("torch."), tensor.device.type
    if not tensor.numel() or tensor.is_complex():
        return *form, (-1.0, 1.0), None
    low, high = (each.item() for each in tensor.aminmax())
    is_mask = bool(((tensor == 0) | (tensor == 1) | ((tensor == low) & (low <= MASK_FILL))).all())
    is_whole = not tensor.is_floating_point() and tensor.dim() > 0 and tensor.shape[-1] > 1
    is_offsets = is_whole and not tensor[..., 0].any() and bool((tensor.long().diff() >= 0).all())
    kept = tensor.tolist() if (is_mask or is_offsets) and tensor.numel() <= MOST_KEPT else None
    return *form, (low, high), kept


class _Drawing(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, device: str) -> None:
        super().__init__(file)
        self.device, self.known, self.generator = device, dict[int, torch.Tensor](), torch.Generator().manual_seed(0)

    def persistent_load(self, description: Any) -> torch.Tensor:
        number, shape, strides, dtype, device, (low, high), kept, requires_grad = description
        if number not in self.known:
            dtype, spread = getattr(torch, dtype), torch.rand(shape, generator=self.generator, dtype=torch.float64)
            if kept is not None:
                values = torch.tensor(kept, dtype=dtype)
            elif dtype.is_floating_point or dtype.is_complex:
                low, high = torch.tensor([low, high], dtype=torch.float64).nan_to_num(0, 1, -1).tolist()
                values = low + spread * (high - low)
            else:
                values = (low + spread * (high - low + 1)).floor()
            device = "cpu" if device == "cpu" else self.device
            repeated = tuple(slice(None) if step else slice(1) for step in strides)
            made = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            made[repeated].copy_(values[repeated])
            self.known[number] = made.requires_grad_(requires_grad)
        return self.known[number]


def described(examples: list[Example]) -> bytes:
    """Empty if they cannot be described."""
    rows = [(x.args, x.kwargs, x.policy.model_dump(mode="json"), x.switches) for x in examples]
    try:
        _Describing(file := io.BytesIO()).dump((FORMAT, rows))
    except (pickle.PicklingError, RuntimeError, TypeError):
        return b""
    return file.getvalue()


def drawn(content: bytes, device: str) -> list[Example]:
    version, rows = _Drawing(io.BytesIO(content), device).load()
    if version != FORMAT:
        raise UsageError(f"Its examples have format {version}; this release reads {FORMAT}", "Upgrade kernelwright.")
    policies = (Policy.model_validate({**policy, "device": device}) for _, _, policy, _ in rows)
    return [
        Example(args, kwargs, each, 1, switches)
        for (args, kwargs, _, switches), each in zip(rows, policies, strict=True)
    ]
