"""Laying out generated Python."""

import textwrap
from collections.abc import Iterable


def indented(lines: Iterable[str], depth: int = 1) -> str:
    return textwrap.indent("\n".join(lines), "    " * depth)


def listed(items: Iterable[str]) -> str:
    """In brackets if there are many, so that the line can be wrapped."""
    items = list(items)
    return f"({', '.join(items)})" if len(items) > 4 else ", ".join(items)


def tuple_of(items: list[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def table(name: str, maker: str, rows: Iterable[str]) -> str:
    return f"{name} = {maker}(\n{indented(f'{row},' for row in rows)}\n)"
