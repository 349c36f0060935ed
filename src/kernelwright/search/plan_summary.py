"""A plan as a writer sees it. It is in the report, and patches start from it."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from kernelwright.compiler.api import Plan, describe, step_names, step_signature
from kernelwright.core.report import PlanSummary, StepSummary
from kernelwright.search.autotune import winners

START = "the compiler's own"
"""Among the tunings, that of the module as it is written."""


def summary(
    plan: Plan, schedules: Mapping[str, Any], times: Mapping[str, float], replaced: Collection[str] = ()
) -> PlanSummary:
    steps = (
        StepSummary(
            name=name,
            key=key,
            signature=step_signature(plan, key),
            count=plan.counts[key],
            schedule=describe(schedules[key]) if key in plan.kernels else "",
            time_ms=times.get(key),
            is_replaced=key in replaced,
        )
        for key, name in step_names(plan).items()
    )
    choices = dataclasses.asdict(plan.choices) | {"families": plan.families}
    return PlanSummary(
        steps=tuple(steps),
        choices=repr({name: value for name, value in choices.items() if name not in ("generates", "shared_launches")}),
        tunings={START: winners.as_text(plan, schedules, times)},
    )
