"""Lets threads load Triton's launchers at the same time."""

import functools
import threading
from types import SimpleNamespace
from typing import Any


@functools.cache
def keep_launchers_apart() -> None:
    """They are C modules of one name. When Python loads one again, it fills the module that has that name already,
    so a thread could get the launcher of another's kernel."""
    from triton.runtime import build

    lock, load = threading.Lock(), getattr(build, "_load_module_from_path", None)

    def load_a_copy(name: str, path: str) -> Any:
        assert load
        with lock:
            return SimpleNamespace(**vars(load(name, path)))

    if load:
        build._load_module_from_path = load_a_copy
