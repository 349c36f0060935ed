"""The user's own classes among a pickled task's arguments.

Each process that loads the task makes them anew. Arguments that are sent from one to another must take the classes of
the receiver, or its module's `isinstance` and its comparisons of enums would fail.
"""

import io
import weakref
from contextlib import suppress
from typing import Any

import cloudpickle
import torch

Key = tuple[str, str, int]
"""A class's module and name, and how many others had those before it."""
_latest = weakref.WeakValueDictionary[Key, type]()
_keys = weakref.WeakKeyDictionary[type, Key]()


class _Noting(cloudpickle.Pickler):
    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.classes: dict[type, None] = {}

    def persistent_id(self, value: Any) -> int | None:
        if issubclass(type(value), type) and self.reducer_override(value) is not NotImplemented:  # it has no import
            self.classes[value] = None
        return 0 if issubclass(type(value), type | torch.Tensor) else None


def note_classes(arguments: Any) -> None:
    noting, names = _Noting(), list[tuple[str, str]]()
    with suppress(Exception):  # whoever sends them will say why that cannot be done
        noting.dump(arguments)
    for each in noting.classes:
        name = each.__module__, each.__qualname__
        _keys[each] = key = (*name, names.count(name))
        _latest[key] = each
        names.append(name)


def _noted(key: Key) -> type:
    return _latest[key]


class _Sending(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        key = _keys.get(obj) if issubclass(type(obj), type) else None
        return (_noted, (key,)) if key else super().reducer_override(obj)


def pickle_arguments(value: Any) -> bytes:
    """For a process that has loaded the same task."""
    _Sending(file := io.BytesIO()).dump(value)
    return file.getvalue()
