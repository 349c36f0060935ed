"""Telling when two candidates differ only in comments and spacing."""

import ast
import functools
import re

from kernelwright.core.record import digest_of
from kernelwright.search.llm import constants

_C_TOKEN = re.compile(r"""(?s)//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|\w+|[-+*/%&|^<>=!]+|\S|\n)""")


@functools.lru_cache(maxsize=1024)
def fingerprint(code: str) -> str:
    try:
        tree = ast.parse(code)
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
                del node.body[0]
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and {"\n", ";"} <= set(node.value):
                node.value = _tokens(node.value)
        return digest_of(ast.dump(tree), constants.declared(code))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return digest_of(code)


def _tokens(c_source: str) -> str:
    """Line ends stay, because they end a directive."""
    lines = " ".join(filter(None, _C_TOKEN.findall(c_source))).split("\n")
    return "\n".join(filter(None, map(str.strip, lines)))
