"""The user's own module or function: the terms on which it is called, and a digest of its code."""

import inspect
from collections.abc import Mapping, Sequence
from types import CodeType
from typing import Any

import torch

from kernelwright.core.errors import UsageError
from kernelwright.core.record import digest_of
from kernelwright.tasks.objects import tensors_in


def call_of(inputs: Any, kwargs: Mapping[str, Any] | None) -> tuple[Sequence[Any], Mapping[str, Any] | None]:
    if isinstance(inputs, Mapping) and kwargs is None:
        return (), inputs
    return inputs if isinstance(inputs, tuple | list) else (inputs,), kwargs


def weights_of(module: Any) -> list[torch.Tensor]:
    owner = getattr(module, "__self__", module)
    return [*owner.parameters(), *owner.buffers()] if isinstance(owner, torch.nn.Module) else []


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
    options = {"train": isinstance(owner, torch.nn.Module) and owner.training, **options}
    if torch.is_autocast_enabled(kind := device.partition(":")[0]):
        options = {"autocast": torch.get_autocast_dtype(kind), **options}
    if (asked := str(options.pop("device", None) or device)) not in (device, device.partition(":")[0]):
        raise UsageError(f"The module and its inputs are on {device}, not {asked}", "Move them first, with .to().")
    if options.get("dtype") is not None:
        raise UsageError("`dtype` applies to task files only", "Cast the module and its inputs first, with .to().")
    return device, options


def code_digest(module: Any) -> str:
    """Of the code that a call may run, outside PyTorch. Kernels that were made for other code must not be used."""
    owner = getattr(module, "__self__", module)
    parts = owner.modules() if isinstance(owner, torch.nn.Module) else ()
    kinds = dict.fromkeys(
        kind for part in parts for kind in type(part).__mro__ if not kind.__module__.startswith("torch.")
    )
    members = (member for kind in kinds if "forward" in vars(kind) for member in vars(kind).values())
    waiting, seen, texts = [getattr(module, "__func__", module), *members], set(), []
    while waiting:
        function = inspect.unwrap(each) if inspect.isfunction(each := waiting.pop()) else None
        if inspect.isfunction(function) and function not in seen and function.__name__ != "__init__":
            seen.add(function)
            texts.append(_text(function.__code__))
            called = (function.__globals__.get(name) for name in function.__code__.co_names)
            waiting += [each for each in called if getattr(each, "__module__", None) == function.__module__]
    return digest_of(sorted(texts))


def _text(code: CodeType) -> str:
    """The same wherever the function stands in its file, and whatever its comments."""
    constants = [_text(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    return repr(
        [code.co_code, code.co_names, [sorted(map(repr, x)) if isinstance(x, frozenset) else x for x in constants]]
    )
