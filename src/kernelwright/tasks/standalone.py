"""A task's source in a form that can be pasted into another file."""

import ast
import inspect
import os
import re

from kernelwright.core.task import Task
from kernelwright.tasks.siblings import install_modules, privatised
from kernelwright.tasks.text import is_main_block, parse, replace_nodes

_FIRST_LINE_MARKS = re.compile(r"\A(?:#!.*\n)?(?:[ \t]*#.*?coding[:=].*\n)?")


def standalone_source(task: Task) -> str:
    """Text that defines `Model` with no file or package of ours, and that may follow other statements.

    It is empty for a pickled task, whose candidates are handed the reference module itself.
    """
    source, preamble = task.source, ""
    if task.siblings:
        package, source, siblings = privatised(source, task.siblings)
        installer = re.sub(r"  # type: .*", "", inspect.getsource(install_modules)).replace("def ", "def _", 1)
        files = "".join(f"    {name!r}: {_literal(text)},\n" for name, text in siblings.items())
        folder = f", {os.path.dirname(task.path)!r}" if task.path and "__file__" in files else ""
        call = f"_install_modules({package!r}, {{\n{files}}}{folder})"
        preamble = f"{installer}\n\n# The files that the task imports.\n{call}\n\n"
    if task.path and "__file__" in source:
        preamble += f"__file__ = {task.path!r}  # where the task looks for its data\n\n"
    tree = parse(source, task.path or task.name)
    futures = [node for node in tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    edits: list[tuple[ast.AST, str]] = [(node, "") for node in tree.body if is_main_block(node)]
    for node in futures:
        shares_line = any(other is not node and other.lineno == node.end_lineno for other in tree.body)
        edits.append((node, "pass" if shares_line else ""))
    if any(alias.name == "annotations" for node in futures for alias in node.names):
        edits += [(node, repr(ast.unparse(node))) for node in _annotations(tree)]
    body = _FIRST_LINE_MARKS.sub("", replace_nodes(source, edits)).strip("\n")
    return f"{preamble}{body}\n" if body else ""


def _annotations(tree: ast.Module) -> list[ast.expr]:
    """The annotations that `from __future__ import annotations` kept from being evaluated."""
    nodes = (node for statement in tree.body if not is_main_block(statement) for node in ast.walk(statement))
    found = (getattr(node, "annotation", None) or getattr(node, "returns", None) for node in nodes)
    return [node for node in found if node is not None and not isinstance(node, ast.Constant)]


def _literal(text: str) -> str:
    """A string literal that keeps the text's lines readable."""
    return "'''\\\n" + text.replace("\\", "\\\\").replace("'''", "\\'\\'\\'").rstrip("\n") + "\n'''"
