"""Walks over autograd's graphs and traced ones."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

Edge = tuple[Any, int]
"""One of autograd's nodes, and one of its op's results."""
T = TypeVar("T")


def reachable_from(roots: Iterable[T], step: Callable[[T], Iterable[T] | None]) -> set[T]:
    seen, pending = set[T](), list(roots)
    while pending:
        if (item := pending.pop()) not in seen:
            seen.add(item)
            pending += step(item) or ()
    return seen
