"""Decoding, parsing and editing source text, within stated limits."""

import ast
import codecs
import io
import itertools
import tokenize
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from kernelwright.core.errors import KernelwrightError, TaskError

MAX_SOURCE_BYTES = 8 << 20
NESTING_LIMIT = "200 open brackets, 100 levels of indentation or about 1,000 chained operators"

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def read_text(path: Path, what: str, error_type: type[KernelwrightError], limit: int = MAX_SOURCE_BYTES) -> str:
    """The file's text with LF line ends, however it was saved. `what` names its role in messages."""
    try:
        with open(path, "rb") as stream:
            data = stream.read(limit + 1)
    except FileNotFoundError:
        raise error_type(f"The {what} {path} does not exist", "Check the path.") from None
    except IsADirectoryError:
        raise error_type(f"The {what} {path} is a folder", "Name one file; `bench` takes folders.") from None
    except OSError as error:
        raise error_type(f"Cannot read the {what} {path}: {error.strerror}", "Check its path and mode.") from None
    if len(data) > limit:
        raise error_type(f"The {what} {path} is over the size limit of {limit >> 20} MiB", "Split it, or trim it.")
    return _decode(data).replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").rstrip("\x1a")


def _decode(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return data.decode(encoding, errors="replace")
    if len(data) >= 4 and (data[:4:2] == b"\0\0") != (data[1:4:2] == b"\0\0"):  # UTF-16 with no mark
        return data.decode("utf-16-le" if data[0] else "utf-16-be", errors="replace")
    try:
        return data.decode(tokenize.detect_encoding(io.BytesIO(data).readline)[0])
    except (SyntaxError, UnicodeError, LookupError):
        pass
    try:
        return data.decode()
    except UnicodeError:
        return data.decode("cp1252", errors="replace")  # what Windows editors save without saying so


def parse(source: str, where: str) -> ast.Module:
    """The syntax tree, or a TaskError that points at the line."""
    too_deep = TaskError(f"{where} is nested past the limit of {NESTING_LIMIT}", "Split it into more statements.")
    if "\0" in source:
        raise TaskError(f"{where} is not a text file", "Name a Python source file.")
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except SyntaxError as error:
        if error.msg.startswith(("too many nested", "too many levels")):
            raise too_deep from None
        cause = f"{where}, line {error.lineno}: syntax error: {error.msg}"
        raise TaskError(cause, "Correct that line.") from None
    except (RecursionError, MemoryError):
        raise too_deep from None


def module_statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Statements that run in the module's own scope on import, those under `if`, `try` and `with` included."""
    waiting = body[::-1]  # no recursion: each `elif` is one level deeper
    while waiting:
        if is_main_block(statement := waiting.pop()):
            continue
        yield statement
        if isinstance(statement, ast.If | ast.Try | ast.With):
            parts, fields = (statement, *getattr(statement, "handlers", ())), ("body", "orelse", "finalbody")
            waiting += [each for part in parts for field in fields for each in getattr(part, field, [])][::-1]


def defined_names(tree: ast.Module) -> set[str]:
    """Names that the module itself defines, as opposed to imports."""
    names = set()
    for statement in module_statements(tree.body):
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names.add(statement.name)
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            names |= stored_names(statement)
    return names


def stored_names(node: ast.AST) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)}


def is_main_block(node: ast.stmt) -> bool:
    if not isinstance(node, ast.If) or node.orelse or not isinstance(node.test, ast.Compare):
        return False
    is_flat = all(isinstance(each, ast.Name | ast.Constant) for each in (node.test.left, *node.test.comparators))
    return is_flat and ast.unparse(node.test) in ("__name__ == '__main__'", "'__main__' == __name__")


def replace_nodes(source: str, edits: Iterable[tuple[Any, str]]) -> str:
    """Swap each syntax node's text for new text. Comments and layout elsewhere are kept."""
    data = source.encode()  # the tree's columns count UTF-8 bytes
    starts = [0, *itertools.accumulate(len(line) + 1 for line in data.split(b"\n"))]
    pieces, position = [], 0
    for node, text in sorted(edits, key=lambda edit: (edit[0].lineno, edit[0].col_offset)):
        pieces += [data[position : starts[node.lineno - 1] + node.col_offset], text.encode()]
        position = starts[node.end_lineno - 1] + node.end_col_offset
    return b"".join([*pieces, data[position:]]).decode()
