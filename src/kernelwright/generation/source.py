"""The text of a result: the steps' kernels, and the runtime that drives them."""

import functools
from collections.abc import Mapping
from typing import Any

from kernelwright.compiler.api import Built, Plan, python_helpers, run_source, with_helpers

FILES = [
    f"runtime/{each}.py" for each in ("step", "quantised", "substitutes", "workspace", "session", "loop", "engine")
]
HEAD = """Written by kernelwright.

ModelNew(model.generate) is called as that method is. It shares the model's weights and leaves the model as it is.
A step that has no kernels runs the original code, and warns once for each reason. `usage` has the counts."""
ENTRY = """def ModelNew(original):
    layout = _Layout({dtype}, {layers}, {crossed}, {encoder_width})
    return _Generate(original, [_STEPS[:{prefills}], _STEPS[{prefills}:]], layout, replays={replays})"""


@functools.cache
def runtime() -> dict[str, Any]:
    """What capture needs of it. Guards know these classes and functions by their code, so a result's copies pass."""
    return run_source(with_helpers(python_helpers(__package__, FILES, "_Step, _Substituted, _Workspace, _is_dynamic")))


def result_source(
    plan: Plan, built: Mapping[str, Built], layout: Any, prefills: int, replays: tuple[bool, bool]
) -> str:
    """The first `prefills` regions take prompts, and the others one token."""
    lists = {name: _repeated(getattr(layout, name)) for name in ("layers", "crossed")}
    entry = ENTRY.format(**layout._asdict() | lists, prefills=prefills, replays=replays)
    return plan.steps_source(built, HEAD, f"{python_helpers(__package__, FILES, entry)}\n\n\n{entry}")


def _repeated(rows: list[Any]) -> str:
    return f"{len(rows)} * {rows[:1]}" if len(set(rows)) == 1 else str(rows)
