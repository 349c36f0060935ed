"""The user's own module or function: the terms on which it is called."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kernelwright.api.wrappers import is_wrapped
from kernelwright.core.errors import UsageError
from kernelwright.tasks.objects import tensors_in

SLOW_LIBRARIES = ("transformers", "diffusers", "peft", "sentence_transformers", "timm")
MOST_PRELOADED = 4
"""Requests wait in a short queue while the server imports."""


def call_of(inputs: Any, kwargs: Mapping[str, Any] | None) -> tuple[Sequence[Any], Mapping[str, Any] | None]:
    if isinstance(inputs, Mapping) and kwargs is None:
        return (), inputs
    return inputs if isinstance(inputs, tuple | list) else (inputs,), kwargs


def weights_of(module: Any) -> list[torch.Tensor]:
    owner = getattr(module, "__self__", module)
    return [*owner.parameters(), *owner.buffers()] if isinstance(owner, torch.nn.Module) else []


def library_modules(module: Any) -> list[str]:
    """The Python modules that define its layers, in libraries that are slow to import and safe to fork from."""
    owner = getattr(module, "__self__", module)
    names = (type(each).__module__ for each in owner.modules()) if isinstance(owner, torch.nn.Module) else ()
    return [each for each in dict.fromkeys(names) if each.partition(".")[0] in SLOW_LIBRARIES][:MOST_PRELOADED]


def capability(device: str) -> str:
    if device == "cpu":
        return ""
    properties = torch.cuda.get_device_properties(device)
    return str(properties.gcnArchName) if torch.version.hip else f"sm_{properties.major}{properties.minor}"


def terms(module: Any, inputs: Any, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The device and options under which the result will be called."""
    owner = getattr(module, "__self__", module)
    devices = {str(leaf.device) for leaf in (*tensors_in(inputs), *weights_of(module))}
    device = max(devices, key=lambda name: name != "cpu", default="cpu")
    if others := sorted(name for name in devices if name.partition(":")[0] not in ("cpu", "cuda")):
        raise UsageError(
            f"There are no kernels for the device {others[0]}", "Put the module and its inputs on cpu or cuda."
        )
    options = {"train": isinstance(owner, torch.nn.Module) and owner.training, **options}
    if torch.is_autocast_enabled(kind := device.partition(":")[0]):
        options = {"autocast": torch.get_autocast_dtype(kind), **options}
    if (asked := str(options.pop("device", None) or device)) not in (device, device.partition(":")[0]):
        raise UsageError(f"The module and its inputs are on {device}, not {asked}", "Move them first, with .to().")
    if options.get("dtype") is not None:
        raise UsageError("`dtype` applies to task files only", "Cast the module and its inputs first, with .to().")
    return device, options


def shadowing(module: Any) -> str:
    """A result shares its module's attributes, so one named `forward` hides the kernels."""
    is_hidden = isinstance(module, torch.nn.Module) and "forward" in vars(module) and not is_wrapped(module)
    return "the module has a `forward` attribute, which hides the kernels. Optimise that function itself" * is_hidden
