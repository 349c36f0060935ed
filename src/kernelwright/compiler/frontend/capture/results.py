"""What a call leaves behind, as source text that rebuilds it from a graph's outputs."""

import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

import torch

from kernelwright.compiler.frontend.capture.observer import Observer
from kernelwright.compiler.frontend.guards import NotCapturable, attribute, is_record, literal
from kernelwright.tasks.objects import MAX_DEPTH, is_plain_object
from kernelwright.tasks.pickling import is_users_file


def _mark(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_mark(item) for item in value]
    if isinstance(value, dict):
        return {key: _mark(item) for key, item in value.items()}
    return literal(value) or id(value)


def _holders(value: Any, path: str, in_object: bool = False) -> Iterator[tuple[str, Any]]:
    """The plain objects in some arguments, and the lists and dicts in those."""
    is_object = is_plain_object(value)
    if is_object or (in_object and type(value) in (list, dict)):
        yield path, value
    if is_object:
        steps = [(attribute(path, name), item) for name, item in vars(value).items()]
    elif isinstance(value, dict | list | tuple):
        keyed = value.items() if isinstance(value, dict) else enumerate(value)
        steps = [(f"{path}[{key!r}]", item) for key, item in keyed]
    else:
        return
    for step, item in steps:
        yield from _holders(item, step, in_object or is_object)


def _contents(holder: Any) -> dict[Any, Any]:
    return dict(enumerate(holder) if type(holder) is list else holder if type(holder) is dict else vars(holder))


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


@dataclasses.dataclass
class Selected:
    """A result whose size depends on data, and that has a gradient. Its rows are taken outside the graph."""

    rows: torch.Tensor
    valid: torch.Tensor
    layout: str
    """Calls that arrange them."""


class Results:
    """Made before the call. Its texts are format strings with a numbered field for each of `outputs`."""

    def __init__(
        self, args: Any, kwargs: Any, observer: Observer, selections: dict[int, tuple[int, str]] | None = None
    ) -> None:
        self.selections = selections
        self.observer, self.given, self.marks = observer, (args, kwargs), _mark((args, kwargs))
        holders = [*_holders(args, "args"), *_holders(kwargs, "kwargs")]
        self.before = [(path, holder, _contents(holder)) for path, holder in holders]
        self.paths = {id(holder): path for path, holder in holders}
        self.outputs: list[Any] = []

    def changes(self) -> list[str]:
        """Statements that leave the arguments, the innermost first, and all other objects as the call did."""
        if _mark(self.given) != self.marks:
            raise NotCapturable("forward changes a list or dict that it is given")
        lines = []
        for path, holder, before in reversed(self.before):
            now = _contents(holder)
            changed = [key for key, item in now.items() if key not in before or item is not before[key]]
            if before.keys() - now.keys():
                raise NotCapturable(f"forward removes something from {path}")
            for key in changed:
                if type(holder) is list and key not in before:
                    lines.append(f"{_escaped(path)}.append({self.text(now[key])})")
                else:
                    place = path if type(holder) in (list, dict) else f"{path}.__dict__"
                    lines.append(f"{_escaped(f'{place}[{key!r}]')} = {self.text(now[key])}")
        effects = self.observer.effects
        return lines + [f"{_escaped(each.before)}{self.text(each.value)}{each.after}" for each in effects]

    def text(self, value: Any, depth: int = 0) -> str:
        def inner(item: Any) -> str:
            return self.text(item, depth + 1)

        if isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
            at = next((at for at, each in enumerate(self.outputs) if each is value), len(self.outputs))
            self.outputs[at : at + 1] = [value]
            return f"{{{at}}}"
        if isinstance(value, Selected):
            rows, valid = inner(value.rows), inner(value.valid)
            if self.selections is None:
                return f"{rows}[{valid}]{value.layout}"
            self.selections[int(rows[1:-1])] = int(valid[1:-1]), value.layout
            return rows
        if isinstance(value, type):
            return self.class_path(value)
        if (text := self.paths.get(id(value)) or self.observer.path_of(value) or literal(value)) is not None:
            return _escaped(text)
        if depth > 2 * MAX_DEPTH:
            raise NotCapturable("its result is nested too deeply")
        kind = type(value)
        if is_record(value) and not is_plain_object(value):
            names = [each.name for each in dataclasses.fields(value) if each.init]
            return f"{self.class_path(kind)}({', '.join(f'{name}={inner(getattr(value, name))}' for name in names)})"
        if isinstance(value, dict):
            items = ", ".join(f"{inner(key)}: {inner(item)}" for key, item in value.items())
            return f"{{{{{items}}}}}" if kind is dict else f"{self.class_path(kind)}({{{{{items}}}}})"
        if isinstance(value, tuple | list):
            items = ", ".join(map(inner, value))
            if kind in (tuple, list):
                return f"[{items}]" if kind is list else f"({items}{',' * (len(value) == 1)})"
            return self.class_path(kind) + (f"({items})" if hasattr(value, "_fields") else f"([{items}])")
        if is_plain_object(value):
            return f"_with_state({self.class_path(kind)}, {inner(dict(vars(value)))})"
        raise NotCapturable(f"it returns a {kind.__name__}, which is no tensor, number or container of them")

    def class_path(self, kind: type) -> str:
        home = sys.modules.get(kind.__module__)
        is_named = not kind.__module__.startswith("_") and getattr(home, kind.__name__, None) is kind
        is_installed = is_named and not is_users_file(getattr(home, "__file__", None) or "")
        if not is_installed and (path := self.observer.path_of(kind)):
            return path
        if is_named:
            return f"_imported({kind.__module__!r}, {kind.__name__!r})"
        raise NotCapturable(f"it returns a {kind.__name__}, a class that cannot be found by name")
