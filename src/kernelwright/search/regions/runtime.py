"""Helpers that are copied into files with written regions. The package reads this file and never imports it."""

from typing import Any


def _load_region(number: int, source: str) -> Any:
    """Each has a module of its own, since their names may clash."""
    import linecache
    import sys
    import types

    module = sys.modules[f"{__name__}_region_{number}"] = types.ModuleType(f"{__name__}_region_{number}")
    linecache.cache[module.__name__] = (len(source), None, source.splitlines(keepends=True), module.__name__)
    exec(compile(source, module.__name__, "exec"), vars(module))
    return module.ModelNew
