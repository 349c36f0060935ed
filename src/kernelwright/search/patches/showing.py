"""The compiler's stages and steps, as text for a writer who asks."""

import dataclasses
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kernelwright.compiler.api import Kernel, Plan, describe, dump, kernel_text, step_names, step_signature

STAGES = ("traced", "lowered", "passes", "templates", "expanded", "fusion", "program")
LONGEST = 12_000


def shown(plan: Plan, schedules: Mapping[str, Any], wanted: Iterable[str]) -> str:
    keys = {name: key for key, name in step_names(plan).items()}
    parts = []
    for name in wanted:
        if name in keys:
            text = _step(plan, keys[name], schedules)
        elif name in STAGES:
            text = _stage(plan, name)
        else:
            text = f"There is no such stage or step. There are: {', '.join([*STAGES, *keys])}."
        parts.append(f"## {name}\n\n{text[:LONGEST]}{' (cut off)' * (len(text) > LONGEST)}")
    return "\n\n".join(parts)


def _stage(plan: Plan, name: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        dump(plan, Path(folder))
        text = next(Path(folder).glob(f"?-{name}.txt")).read_text("utf-8").strip()
    return f"```\n{text}\n```" if text else "It is empty."


def _step(plan: Plan, key: str, schedules: Mapping[str, Any]) -> str:
    if not isinstance(kernel := plan.steps[key], Kernel):
        return step_signature(plan, key)
    backend, now = plan.backend, schedules[key]
    others = dict.fromkeys(describe(x) for x in (*backend.seeds(kernel), *backend.neighbours(kernel, now)) if x != now)
    parts = [
        step_signature(plan, key),
        f"Its schedule is {dataclasses.asdict(now)}. Others that suit it: {'; '.join(others) or 'none'}.",
        f"It computes, with offsets in elements:\n```\n{kernel_text(kernel)}\n```",
        f"Its code, without its helpers:\n```\n{backend.render(kernel, now, plan.names[key]).source}\n```",
    ]
    return "\n\n".join(parts)
