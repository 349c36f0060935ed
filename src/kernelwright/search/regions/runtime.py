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


def _replace_regions(model: Any, regions: Any) -> Any:
    """The modules on the way to each are copied, and so the user's own are left as they are."""
    import copy

    model.__dict__ = dict(vars(model))
    for paths, faster in regions.items():
        for path in paths:
            holder, (*way, last) = model, path.split(".")
            for name in way:
                child = holder._modules[name]
                if "parametrizations" in child._modules:  # PyTorch refuses to copy such a module
                    twin = object.__new__(type(child))
                    vars(twin).update(vars(child))
                else:
                    twin = copy.copy(child)
                vars(holder)["_modules"] = {**holder._modules, name: twin}
                holder = twin
            vars(holder)["_modules"] = {**holder._modules, last: faster(holder._modules[last])}
    return model
