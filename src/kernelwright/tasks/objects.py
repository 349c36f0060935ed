"""Plain objects that hold tensors, such as key-value caches, seen as containers."""

import copy
import dataclasses
import enum
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

MAX_DEPTH = 8
_TRACED = torch.SymInt | torch.SymFloat | torch.SymBool


def is_plain_object(value: Any) -> bool:
    """An instance of a Python class whose whole state is its `__dict__`."""
    kind = type(value)
    is_special = isinstance(value, type | torch.nn.Module | enum.Enum | types.ModuleType | _TRACED) or callable(value)
    is_bare = kind is types.SimpleNamespace or kind.__new__ is object.__new__
    has_slots = any(vars(each).get("__slots__") for each in kind.__mro__)
    return hasattr(value, "__dict__") and is_bare and not is_special and not has_slots


def with_state(kind: type, state: dict[str, Any]) -> Any:
    made: Any = kind.__new__(kind)  # type: ignore[call-overload]
    vars(made).update(state)
    return made


def _is_holder(value: Any, depth: int = 0) -> bool:
    """An empty cache holds no tensor yet, but has a list to put them in."""
    if not is_plain_object(value) or depth > MAX_DEPTH:
        return False
    inner = pytree.tree_leaves(list(vars(value).values()))
    has_list = any(type(each) is list for each in vars(value).values())
    return has_list or any(isinstance(each, torch.Tensor) or _is_holder(each, depth + 1) for each in inner)


@dataclasses.dataclass
class _Opened:
    """A tree node that turns back into the object when it is unflattened. Only tensors are its leaves."""

    kind: type
    settings: dict[str, Any]
    parts: dict[str, Any]
    order: list[str]


def _own(setting: Any) -> Any:
    return copy.deepcopy(setting) if type(setting) in (list, dict, set) or hasattr(setting, "__dict__") else setting


def _closed(parts: Any, context: Any) -> Any:
    kind, settings, names, order = context
    state = {name: _own(item) for name, item in settings.items()} | dict(zip(names, parts, strict=True))
    return with_state(kind, {name: state[name] for name in order})


def _context(node: _Opened) -> Any:
    return node.kind, node.settings, list(node.parts), node.order


pytree.register_pytree_node(
    _Opened,
    lambda node: (list(node.parts.values()), _context(node)),
    _closed,
    flatten_with_keys_fn=lambda node: ([(pytree.GetAttrKey(k), v) for k, v in node.parts.items()], _context(node)),
)


def opened(value: Any, depth: int = 0) -> Any:
    """`value` as a tree that reaches the tensors in its objects. Unflattening it makes new objects."""

    def visit(leaf: Any) -> Any:
        if depth > MAX_DEPTH or not (_is_holder(leaf) or (dataclasses.is_dataclass(leaf) and is_plain_object(leaf))):
            return leaf
        state = {name: opened(item, depth + 1) for name, item in vars(leaf).items()}
        is_record = dataclasses.is_dataclass(leaf)
        parts = {name: item for name, item in state.items() if is_record or _has_tensors(item)}
        settings = {name: item for name, item in vars(leaf).items() if name not in parts}
        return _Opened(type(leaf), settings, parts, list(state))

    return pytree.tree_map(visit, value, is_leaf=_is_size)


def _is_size(value: Any) -> bool:
    return isinstance(value, torch.Size)


def _has_tensors(tree: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(tree))


def has_objects(value: Any) -> bool:
    """Whether a call could change it without writing to a tensor."""
    return any(_is_holder(leaf) and not dataclasses.is_dataclass(leaf) for leaf in pytree.tree_leaves(value))


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    return (leaf for leaf in pytree.tree_leaves(opened(value)) if isinstance(leaf, torch.Tensor))


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Apply `function` to each tensor in nested containers and objects."""
    return pytree.tree_map_only(torch.Tensor, function, opened(value), is_leaf=_is_size)
