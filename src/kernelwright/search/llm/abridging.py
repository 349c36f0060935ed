"""Leaves the launchers and guards of the compiler's file out of what a writer reads: they are half of its length."""

import ast

from kernelwright.search.llm.assembly import is_the_compilers

_FIRST_SECTION, _LAST_SECTION = "\n# ---- Kernels ", "\n# ---- Forward "


def abridged(code: str) -> str:
    for marker, text in _left_out(code).items():
        code = code.replace(text, marker, 1)
    return code


def restored(code: str, parent: str) -> str:
    """For a whole file that was copied from the abridged `parent`."""
    for marker, text in _left_out(parent).items():
        code = code.replace(marker, text, 1)
    return code


def _left_out(code: str) -> dict[str, str]:
    """Each private helper's text, by the comment that stands in for it. Triton's functions are decorated, and stay."""
    if not is_the_compilers(code) or _FIRST_SECTION not in code:
        return {}
    section = code.partition(_FIRST_SECTION)[2].partition("\n")[2].partition(_LAST_SECTION)[0]
    try:
        body = ast.parse(section).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {}
    lines = section.split("\n")
    return {
        f"# ({name} is defined here, and not shown.)": "\n".join(lines[node.lineno - 1 : node.end_lineno])
        for node in body
        if (name := _private_name(node))
    }


def _private_name(node: ast.stmt) -> str:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name if node.name.startswith("_") and not node.decorator_list else ""
    name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else ""
    return name if name.startswith("_STATE") else ""
