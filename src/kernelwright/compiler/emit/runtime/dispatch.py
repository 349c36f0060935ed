"""Helpers that find the kernels for a call, and count and explain the calls that have none."""

import sys
import threading
import warnings
from typing import Any, NamedTuple

import torch

_MISSED = object()


class _Usage:
    """How often the kernels ran, and how often and why the original did."""

    def __init__(self) -> None:
        self.kernel_calls = self.fallback_calls = 0
        self.reasons: dict[str, int] = {}
        self._refuse: Any = None
        self._lock = threading.Lock()

    def _fell_back(self, reason: str) -> None:
        with self._lock:
            self.fallback_calls += 1
            self.reasons[reason] = count = self.reasons.get(reason, 0) + 1
        if self._refuse:
            self._refuse(reason)
        if count == 1:
            frame, level = sys._getframe(), 1
            while frame.f_back and (frame.f_globals is globals() or "/torch/" in frame.f_code.co_filename):
                frame, level = frame.f_back, level + 1
            warnings.warn(f"This call runs the original code, not the kernels: {reason}.", stacklevel=level)

    def __repr__(self) -> str:
        return f"Usage(kernel_calls={self.kernel_calls}, fallback_calls={self.fallback_calls}, reasons={self.reasons})"


class _Given(NamedTuple):
    """A tensor argument. A size that may vary is None."""

    shape: tuple[Any, ...]
    dtype: torch.dtype
    device: str
    contiguous: bool = False
    copied: str = ""
    """The layouts from which a contiguous copy changes nothing: "sliced", or "any"."""
    trained: bool = False

    def laid_out(self, value: Any) -> Any:
        if not self.copied or type(value) is not torch.Tensor or value.layout != torch.strided or value.is_nested:
            return value
        if vars(value) or (value.requires_grad and not torch.is_grad_enabled()):  # a copy would hide that
            return value
        steps = value.stride()
        is_sliced = 0 not in steps and all(
            steps[at - 1] >= steps[at] + (value.shape[at] > 1) for at in range(1, len(steps))
        )
        return value.contiguous() if is_sliced or self.copied == "any" else value

    def differences(self, name: str, value: Any) -> list[str]:
        if not isinstance(value, torch.Tensor):
            return [f"`{name}` was a tensor"]
        if value.layout != torch.strided or value.is_nested or value.dim() != len(self.shape):
            return [f"`{name}` was dense, with {len(self.shape)} dimensions,"]
        sizes = enumerate(zip(self.shape, value.shape, strict=True))
        found = [f"dimension {dim} of `{name}` was {size}" for dim, (size, now) in sizes if size not in (None, now)]
        found += [f"`{name}` was {self.dtype}"] * (value.dtype != self.dtype)
        found += [f"`{name}` was not empty"] * (not value.numel() and 0 not in self.shape)
        found += [f"`{name}` was contiguous"] * (self.contiguous and not self.laid_out(value).is_contiguous())
        found += [f"`{name}` needed no gradient"] * (torch.is_grad_enabled() and value.requires_grad > self.trained)
        return found + [f"`{name}` was on {self.device}"] * (value.device.type != self.device)


class _Call(NamedTuple):
    """The calls that some kernels were made for. `...` stands for an argument that only the guard looks into."""

    arguments: dict[str, Any]
    positional: int
    parameters: tuple[str, ...]
    defaults: dict[str, Any]
    device: str
    state: Any
    gradients: bool = False
    implied: Any = None
    autocast: Any = None

    def by_name(self, args: Any, kwargs: Any) -> dict[str, Any]:
        names = [*self.parameters, *(f"/args[{at}]" for at in range(len(self.parameters), len(args)))]
        return dict(zip(names, args, strict=False)) | kwargs

    def is_default(self, name: str, value: Any) -> bool:
        default = self.defaults.get(name, _MISSED)
        is_implied = bool(self.implied) and self.implied.get(name, _MISSED) is value
        return is_implied or (type(value) is type(default) and repr(value) == repr(default))

    def restated(self, args: Any, kwargs: Any) -> Any:
        """The same call, in the form that the guard knows; None if it has no such form, or has it already."""
        given = self.by_name(args, kwargs)
        extra = [name for name in given if name not in self.arguments and not self.is_default(name, given[name])]
        if extra or len(given) < len(args) + len(kwargs) or self.arguments.keys() - given.keys() - self.defaults.keys():
            return None
        values, is_copied = {}, False
        for name in (each for each in given | self.arguments if each in self.arguments):  # in the caller's order
            value, wanted = given[name] if name in given else self.defaults[name], self.arguments[name]
            values[name] = wanted.laid_out(value) if type(wanted) is _Given else value
            is_copied |= values[name] is not value
        positional = tuple(map(values.pop, list(self.arguments)[: self.positional]))
        is_new = is_copied or len(args) != self.positional or kwargs.keys() != values.keys()
        return (positional, values) if is_new else None

    def differences(self, model: Any, args: Any, kwargs: Any) -> list[str]:
        given, found = self.by_name(args, kwargs), list[str]()
        for key in self.arguments | {name: x for name, x in given.items() if not self.is_default(name, x)}:
            name, default = key.lstrip("/"), self.defaults.get(key, _MISSED)
            wanted, value = self.arguments.get(key, default), given.get(key, default)
            if wanted is _MISSED or value is _MISSED:
                found.append(f"`{name}` was {'left out' if wanted is _MISSED else 'given'}")
            elif type(wanted) is _Given:
                found += wanted.differences(name, value)
            elif wanted is not ... and (type(value) is not type(wanted) or repr(value) != repr(wanted)):
                found.append(f"`{name}` was {wanted!r}")
        autocast = torch.get_autocast_dtype(self.device) if torch.is_autocast_enabled(self.device) else None
        found += [f"autocast was {self.autocast or 'off'}"] * (autocast != self.autocast)
        tensors = [each for each in given.values() if isinstance(each, torch.Tensor)]
        if torch.is_grad_enabled() and not self.gradients:
            needs = any(x.requires_grad for x in tensors) or any(x.requires_grad for x in model.parameters())
            found += ["gradients were off, as under torch.no_grad(),"] * needs
        found = [f"{each} in every call that the kernels were made for" for each in found]
        if len(self.state.table.roots) == 1 and self.state.read_now((model,)) is None:
            found.append(f"{self.state.mismatch or 'a tied weight'} has changed since the kernels were made")
        return found


class _Dispatch:
    """Runs the kernels that suit a call, or an equal call; else the original."""

    def __init__(self, attempt: Any, usage: _Usage, *calls: _Call) -> None:
        self.attempt, self.usage, self.calls = attempt, usage, calls

    def __call__(self, model: Any, original: Any, args: Any, kwargs: Any) -> Any:
        result = self.attempt(model, original, args, kwargs)
        if torch.compiler.is_compiling():
            return original(*args, **kwargs) if result is _MISSED else result
        for call in self.calls if result is _MISSED else ():
            if (same := call.restated(args, kwargs)) and (
                result := self.attempt(model, original, *same)
            ) is not _MISSED:
                break
        if result is not _MISSED:
            self.usage.kernel_calls += 1
            return result
        self.usage._fell_back(self.reason(model, args, kwargs))
        return original(*args, **kwargs)

    def reason(self, model: Any, args: Any, kwargs: Any) -> str:
        is_transformed = torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
        if is_transformed or torch._C._get_tracing_state():
            return "it is being traced, or is under vmap or forward-mode AD"
        found = (call.differences(model, args, kwargs) for call in self.calls)
        if nearest := min(found, key=lambda each: len(each) + (".training has" in "".join(each))):
            return nearest[0] if len(self.calls) == 1 else nearest[0].replace("every call", "the nearest call")
        return (
            "it differs from the calls that the kernels were made for in some other way, such as inside an argument, "
            "in a number or a size that the code depends on, in the order of keywords, in a weight's shape or dtype, "
            "or in values that steer a branch, a range or a lookup"
        )
