"""Kernel languages. Each is a module, found through the entry-point group `kernelwright.languages`."""

import pkgutil
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata

from kernelwright.core.errors import UsageError

GROUP = "kernelwright.languages"
SHIPPED = ("cpp", "cuda", "opencl", "pallas", "sycl", "triton", "wgsl")
"""These are found in a checkout that has not been installed, too."""
_REQUIRED = ("DEVICES", "PATTERN", "NOTES", "EXAMPLE", "toolchain", "check")

EXAMPLE_TASK = """\
class Model(torch.nn.Module):
    def forward(self, a, b):
        return a + 2 * b
"""
"""What each language's EXAMPLE implements, for two float32 tensors of one shape."""


@dataclass(frozen=True)
class Language:
    """A plug-in's attributes, which docs/languages.md describes."""

    name: str
    devices: tuple[str, ...]
    pattern: re.Pattern[str]
    notes: str
    example: str
    helper: str
    toolchain: Callable[[], str]
    check: Callable[[str], str | None]
    remarks: Callable[[str], str] | None

    def is_used_in(self, source: str) -> bool:
        return bool(self.pattern.search(source))


def _targets() -> dict[str, str]:
    installed = {point.name: point.value for point in metadata.entry_points(group=GROUP)}
    return installed | {name: f"{__name__}.{name}" for name in SHIPPED}


def names() -> list[str]:
    return sorted(_targets())


def native(device: str) -> str:
    return "cpp" if device == "cpu" else "triton"


def all_used_in(source: str) -> Iterator[Language]:
    """The languages of a file's kernels. A broken plug-in is passed over."""
    for name in names():
        with suppress(UsageError):
            if (language := find(name)).is_used_in(source):
                yield language


def used_in(source: str) -> str | None:
    """The first of those."""
    return next((each.name for each in all_used_in(source)), None)


def find(name: str, device: str | None = None) -> Language:
    """The language with this name, which must run on `device` if one is given."""
    if (target := _targets().get(name)) is None:
        raise UsageError(f"There is no language named {name!r}", f"Choose from: {', '.join(names())}.")
    try:
        plugin = pkgutil.resolve_name(target)
        devices, pattern, notes, example, toolchain, check = (getattr(plugin, each) for each in _REQUIRED)
        helper, remarks, sign = getattr(plugin, "HELPER", ""), getattr(plugin, "remarks", None), re.compile(pattern)
        language = Language(name, tuple(devices), sign, notes, example, helper, toolchain, check, remarks)
    except Exception as error:
        cause = f"The plug-in for {name} ({target}) is broken: {type(error).__name__}: {error}"
        raise UsageError(cause, f"It must define {', '.join(_REQUIRED)}. Mend it or uninstall it.") from None
    if device and device.partition(":")[0] not in language.devices:
        remedy = f"Use --device {' or '.join(language.devices)}, or --language {native(device)}."
        raise UsageError(f"Kernels in {name} do not run on {device}", remedy)
    return language
