"""The switches that a program flips on a module between calls: train mode, an active adapter, frozen weights."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

Switches = dict[tuple[str, str], Any]
"""By a submodule's path and an attribute's name, or by a parameter's path and `requires_grad`."""
TRAINED = "requires_grad"


def _is_switch(value: Any) -> bool:
    """Numbers are left out, since many are counters."""
    return type(value) in (bool, str) or (type(value) is list and all(type(each) is str for each in value))


def switches_of(module: nn.Module) -> Switches:
    """None is included, since it may be a switch that is off."""
    parts = ((path, vars(part)) for path, part in module.named_modules())
    found = {(path, name): x for path, own in parts for name, x in own.items() if x is None or _is_switch(x)}
    found = {key: list(value) if type(value) is list else value for key, value in found.items()}
    return found | {(path, TRAINED): each.requires_grad for path, each in module.named_parameters()}


def _flips(now: Any, wanted: Any) -> bool:
    """A None that has since been filled with something else, such as a cached table, stays filled."""
    return _is_switch(now) if wanted is None else bool(now != wanted)


@contextlib.contextmanager
def switched(module: Any, switches: Switches) -> Iterator[None]:
    """Afterwards the module has its very own values again."""
    parts = dict(module.named_modules()) if switches else {}
    weights = dict(module.named_parameters()) if switches else {}
    with contextlib.ExitStack() as undo:
        for (path, name), value in switches.items():
            if name == TRAINED and path in weights:
                undo.callback(weights[path].requires_grad_, weights[path].requires_grad)
                weights[path].requires_grad_(value)
            elif path in parts and name in (own := vars(parts[path])) and _flips(own[name], value):
                undo.callback(own.__setitem__, name, own[name])
                own[name] = value
        yield
