"""A judged file carries its task. This takes the two apart again."""

import ast
import re

from kernelwright.search.llm.assembly import is_the_compilers

_HEADING = r"(?=[^\n]{108}\n)# ---- [^\n]* -+\n"
_TASK = re.compile(rf"(?ms)^# ---- The original model -+\n\n(.*?)^(?={_HEADING})")
_QUOTED, _LIVE = "Model = _load_original(", "Model = _live_model()"
"""How a file loads a task whose names clash with its own, and a module that it is handed."""


def task_in(source: str) -> str | None:
    """None for a file that was made for a live module, which has no source."""
    if not (found := _TASK.search(source)) or found[1].rstrip().endswith(_LIVE):
        return None
    text = found[1] if is_the_compilers(source) else found[1].removeprefix("import torch\n")
    if text.startswith(_QUOTED):
        try:
            text = ast.literal_eval(text.removeprefix(_QUOTED).rstrip().removesuffix(")"))
        except (SyntaxError, ValueError):
            return None
    return text.strip() + "\n"


def without_task(source: str, task: str) -> str:
    """Of the compiler's file. One in which the task is quoted, or has been edited, only works whole."""
    found = _TASK.search(source)
    if not found or found[1].strip() != task.strip():
        return source
    between = source[: found.start()].partition('\n"""\n')[2].lstrip("\n")
    return between + source[found.end() :]
