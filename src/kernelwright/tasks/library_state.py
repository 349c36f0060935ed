"""What a module relies on in a library's globals, which a copy in another process would lack."""

import contextvars
import pkgutil
import sys
from importlib import import_module
from typing import Any

import torch

REGISTRIES = (("transformers.utils.output_capturing", "_CAN_RECORD_REGISTRY"),)
"""Dicts that a constructor fills, by the text of its class. Without this one a model returns no hidden states."""

Entries = dict[tuple[str, str], dict[str, Any]]


def registered(module: torch.nn.Module) -> Entries:
    kinds = {str(type(each)) for each in module.modules()}
    found = {place: getattr(sys.modules.get(place[0]), place[1], {}) for place in REGISTRIES}
    own = {place: {key: each[key] for key in sorted(kinds & each.keys())} for place, each in found.items()}
    return {place: entries for place, entries in own.items() if entries}


def register(entries: Entries) -> None:
    for (home, name), own in entries.items():
        dict.update(getattr(import_module(home), name), own)


def by_name(value: Any) -> tuple[Any, ...] | None:
    """How to pickle a global that holds a context variable, as the hooks of such a model do."""
    own = getattr(value, "__dict__", None) if type(value).__module__.startswith("transformers.") else None
    if type(own) is dict and any(isinstance(each, contextvars.ContextVar) for each in own.values()):
        home = sys.modules[type(value).__module__]
        for name in (name for name, each in vars(home).items() if each is value):
            return pkgutil.resolve_name, (f"{home.__name__}:{name}",)
    return None
