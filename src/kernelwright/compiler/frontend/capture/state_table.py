"""The graph of what a call read, as the rows of a `_State`. Equal rows, as of a repeated layer, are written once."""

import collections
import re
import types
from collections.abc import Iterator, Sequence
from typing import Any

from kernelwright.compiler.frontend.capture.snapshots import is_a
from kernelwright.compiler.frontend.capture.state import Node
from kernelwright.compiler.frontend.capture.state_runtime import _constant_text, _identity, _signature
from kernelwright.compiler.ir.names import Names


def _parts(node: Node) -> Iterator[Node]:
    for parts in node.groups.values():
        yield from parts.values() if type(parts) is dict else parts


def _title(node: Node) -> str:
    value, last = node.value, next(filter(str.isidentifier, reversed(node.path.split("."))), "object")
    if is_a(value, type, types.FunctionType):
        return f"{'class_' * is_a(value, type)}{value.__name__}"
    return type(value).__name__ if "__class__" in node.groups.get("fields", ()) else last


def table(roots: Sequence[Node], kept: Sequence[Any]) -> tuple[dict[str, Any], list[str]]:
    """The rows, and what is expected of each root. `kept` are objects that the result needs to be handed."""
    uses, waiting = collections.Counter(roots), list(dict.fromkeys(roots))
    for node in waiting:
        for part in _parts(node):
            uses[part] += 1
            waiting += [part] * (uses[part] == 1)
    places, names = {_identity(each): at for at, each in enumerate(kept)}, Names(())
    signatures = {node: _signature(node.value) for node in waiting}
    texts = {
        node: f"@{names.fresh(re.sub(r'[<>]', '', _title(node)))}"
        for node in waiting
        if signatures[node] == "object" or (uses[node] > 1 and (node.groups or signatures[node] == "tensor"))
    }
    shared, rows, known = set(texts), dict[str, Any](), dict[str, str]()

    def row_of(node: Node) -> dict[str, Any]:
        row: dict[str, Any] = {"is": signatures[node]}
        row |= {"shared": True} if node in shared else {}
        row |= {"kept": places[_identity(node.value)]} if _identity(node.value) in places else {}
        for group, parts in node.groups.items():
            if type(parts) is dict:
                row[group] = {
                    name: text_of(each) for name, each in sorted(parts.items(), key=lambda pair: str(pair[0]))
                }
            elif _constant_text(values := tuple(each.value for each in parts)) is not None:
                row[group] = _signature(values)
            else:
                row[group] = list(map(text_of, parts))
        return row

    def text_of(node: Node) -> Any:
        if node not in texts:
            if (row := row_of(node))["is"] == "tuple" and row.keys() == {"is", "items"}:
                return row["items"]
            if len(row) > 1 and repr(row) not in known:
                known[repr(row)] = name = names.fresh(re.sub(r"[<>]", "", _title(node)))
                rows[name] = row
            texts[node] = f"@{known[repr(row)]}" if len(row) > 1 else row["is"]
        return texts[node]

    for node in reversed(waiting):  # the deepest first, which keeps the recursion shallow
        if node in shared:
            rows[texts[node][1:]] = row_of(node)
        elif type(node.value) is not tuple:
            text_of(node)
    return dict(reversed(rows.items())), [texts[each] for each in roots]
