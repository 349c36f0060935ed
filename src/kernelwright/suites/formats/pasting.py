"""Writing the source of converted tasks and candidates."""

import ast
import functools
import keyword
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any


@functools.cache
def _functions() -> dict[str, str]:
    text = Path(__file__).with_name("embedded.py").read_text(encoding="utf-8")  # importing it would import torch
    nodes = (node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef))
    return {node.name: ast.get_source_segment(text, node) or "" for node in nodes}


def with_helpers(code: str) -> str:
    """`code`, after the functions of embedded.py that it calls."""
    used = [text for name, text in _functions().items() if re.search(rf"\b{name}\(", code)]
    return "\n\n\n".join(["from typing import Any\n\nimport torch", *used, code])


def variable_names(names: Iterable[str], source: str) -> dict[str, str]:
    """A module-level name for each size: its own where that is free, so that `--set` finds it."""
    scope = compile(source, "", "exec", dont_inherit=True)
    taken = {
        *scope.co_names,
        *keyword.kwlist,
        "torch",
        "Model",
        "Any",
        "self",
        "inspect",
        "device",
        "inputs",
        "outputs",
    }
    variables = {}
    for name in names:
        variable = re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)
        while variable in taken:
            variable += "_size"
        taken.add(variable)
        variables[name] = variable
    return variables


def keyword_sizes(init: dict[str, Any], inputs: dict[str, Any], source: str) -> dict[str, str]:
    """The text of `sizes`, a variable for each keyword, and of the dicts `init` and `inputs`, which read those."""
    values = {key: value for key, value in (init | inputs).items() if init.get(key, value) == value}
    variables = variable_names(values, source)

    def spelled(keywords: dict[str, Any]) -> str:
        return "{" + ", ".join(f"{key!r}: {variables.get(key) or repr(value)}" for key, value in keywords.items()) + "}"

    sizes = "\n".join(f"{variables[key]} = {value!r}" for key, value in values.items())
    return {"sizes": sizes, "init": spelled(init), "inputs": spelled(inputs)}


def kernel_loader(
    files: dict[str, str], binding: str, entry: str = "", flags: dict[str, list[str]] | None = None
) -> str:
    """Statements that set `_kernel` to the module that `files` make. `binding` is python, torch or tvm-ffi."""
    load = f"_build_extension(_unpack(_files), list(_files), {binding!r}, {flags or {}!r})"
    if binding == "python":
        load = f"_import_python(_unpack(_files), {entry!r})"
    return f"_files = {files!r}\n_kernel = {load}\n"
