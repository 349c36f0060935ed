"""Laying out generated Python."""

import textwrap
from collections.abc import Iterable


def indented(lines: Iterable[str], depth: int = 1) -> str:
    return textwrap.indent("\n".join(lines), "    " * depth)


def tuple_of(items: list[str], depth: int = 0) -> str:
    if sum(map(len, items)) < 70:
        return f"({', '.join(items)}{',' * (len(items) == 1)})"
    return f"(\n{indented((f'{item},' for item in items), depth + 1)}\n{'    ' * depth})"


def table(name: str, maker: str, rows: Iterable[str]) -> str:
    return f"{name} = {maker}(\n{indented(f'{row},' for row in rows)}\n)"
