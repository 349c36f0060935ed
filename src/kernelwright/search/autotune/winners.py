"""The outcome of tuning a whole plan, kept for a later search that has no budget."""

import ast
import dataclasses
from collections.abc import Mapping
from typing import Any

from kernelwright.compiler.api import Plan
from kernelwright.core.record import digest_of
from kernelwright.core.report import Trial
from kernelwright.search.autotune.timer import precisions
from kernelwright.store import Store


def _key(first: Plan) -> str:
    return digest_of(
        first.backend.identity(), first.version, precisions(), "winning plan", sorted(first.counts.items())
    )


def as_text(tuned: Plan, schedules: Mapping[str, Any], times: Mapping[str, float]) -> str:
    knobs = {key: (type(schedules[key]).__name__, dataclasses.asdict(schedules[key])) for key in tuned.kernels}
    return repr((dataclasses.asdict(tuned.choices), knobs, dict(times)))


def keep(store: Store, first: Plan, tuned: Plan, schedules: Mapping[str, Any], times: Mapping[str, float]) -> None:
    store.append(
        Trial(key=_key(first), task="", kind="plan", subject="winner", detail=as_text(tuned, schedules, times))
    )


def recall(store: Store, first: Plan) -> tuple[Plan, dict[str, Any], dict[str, float]] | None:
    """The plan, its schedules and its steps' times."""
    return from_text(first, known.detail) if (known := store.find(_key(first))) else None


def from_text(first: Plan, text: str) -> tuple[Plan, dict[str, Any], dict[str, float]] | None:
    try:
        choices, knobs, times = ast.literal_eval(text)
        plan = first.with_choices(**choices)
        starts = (each for kernel in plan.kernels.values() for each in plan.backend.seeds(kernel))
        kinds = {type(each).__name__: type(each) for each in starts}
        tuned = {key: kinds[kind](**each) for key, (kind, each) in knobs.items() if key in plan.kernels}
    except (KeyError, SyntaxError, TypeError, ValueError):  # a damaged record
        return None
    return plan, plan.defaults() | tuned, times
