"""From a patch's rewrites, choices and schedules to a tuned plan. What the patch leaves alone stays as it was."""

import dataclasses
import tempfile
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from kernelwright import tasks
from kernelwright.compiler.api import (
    Backend,
    Choices,
    Plan,
    capture_rewritten,
    describe_arguments,
    step_names,
    with_ones,
)
from kernelwright.core.record import Progress, digest_of
from kernelwright.search.autotune import winners
from kernelwright.search.autotune.tuner import Tuner
from kernelwright.search.capturing import SEED
from kernelwright.search.job import Job
from kernelwright.search.plan_summary import START
from kernelwright.store import STORE_FILE, Store
from kernelwright.tasks.dynamic import varying_dims
from kernelwright.tasks.loading import autocast
from kernelwright.toolchain import device

Tuned = tuple[Plan, dict[str, Any], dict[str, float]]
"""A plan, its schedules and its steps' times."""


class BadPatch(Exception):
    """The text is for its writer."""


def rewritten_plan(loaded: "tasks.LoadedTask", rewrites: Mapping[str, Any], backend: Backend) -> Plan:
    """Raises NotCapturable."""
    policy = loaded.policy
    with autocast(policy), device.exclusive(policy.device):
        model, inputs = loaded.reference(SEED), loaded.inputs(SEED)
        forms = with_ones(describe_arguments(*inputs, varying_dims(loaded, inputs), loaded.untrained(model, inputs)))
        regions = capture_rewritten(
            model, forms, rewrites, torch.device(policy.device), policy.backward, lambda: inputs
        )
    return Plan.initial(regions, backend)


class _KeepingTuner(Tuner):
    """Tunes only the kernels that are new."""

    known: Tuned
    keeps_plan = False

    def choose_methods(self) -> None:
        if not self.keeps_plan:
            super().choose_methods()

    def choose_plan(self) -> None:
        if not self.keeps_plan:
            super().choose_plan()

    def subjects_of(self, plan: Plan, keys: Iterable[str]) -> list[Any]:
        keys, (_, schedules, times) = list(keys), self.known
        settled = [key for key in keys if key in schedules and key not in self.subjects]
        found = super().subjects_of(plan, keys)
        for key in settled:
            subject = self.subjects[key]
            subject.starts, subject.best, subject.explored = [schedules[key]], schedules[key], {schedules[key]}
            subject.times |= {schedules[key]: times[key]} if key in times else {}
        return found


class Planner:
    def __init__(self, job: Job, tunings: Mapping[str, str], progress: Progress) -> None:
        self.job, self.tunings, self.progress = job, tunings, progress
        self.found: dict[str, str] = {}
        """The tunings that are new."""

    def tuned(self, first: Plan, is_rewritten: bool, choices: Any) -> Tuned:
        """A rewrite starts from the compiler's own choices, and `choices` are then applied to whatever won."""
        best = winners.from_text(first, self.tunings.get(START, "")) or (first, first.defaults(), {})
        if is_rewritten:  # only the kernels with a time have been tuned
            timed = {key: schedule for key, schedule in best[1].items() if key in best[2]}
            best = self._tune(best[0], (best[0], timed, best[2]), keeps_plan=False)
        if choices:
            best = self._tune(with_choices(best[0], choices), best, keeps_plan=True)
        return best

    def _tune(self, plan: Plan, known: Tuned, keeps_plan: bool) -> Tuned:
        key = digest_of(sorted(plan.counts.items()), keeps_plan)
        if recalled := winners.from_text(plan, self.tunings.get(key, "")):
            return recalled
        best: Tuned = plan, plan.defaults() | known[1], known[2]
        if self.job.budget_s > 0:
            store, target = Store(Path(tempfile.mkdtemp()) / STORE_FILE), device.describe(self.job.policy.device)
            tuner = _KeepingTuner(plan, target, [store], self.job, time.monotonic(), self.progress)
            tuner.known, tuner.keeps_plan = known, keeps_plan
            tuner.run()
            best = tuner.plan, tuner.schedules() | known[1], known[2] | tuner.times()
        self.found[key] = winners.as_text(*best)
        return best


def _dict_of(value: Any, name: str) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise BadPatch(f"{name} must be a dict.")
    return value


def _require_among(names: Iterable[Any], known: Iterable[str], what: str) -> None:
    known = list(known)
    if unknown := [each for each in names if each not in known]:
        raise BadPatch(f"There is no {what} named {unknown[0]!r}. There are: {', '.join(known) or 'none'}.")


def _changed(record: Any, changes: Mapping[str, Any], what: str) -> Any:
    """A dataclass with other values, of the types that it has."""
    _require_among(changes, (each.name for each in dataclasses.fields(record)), what)
    changes = {name: tuple(value) if isinstance(value, list) else value for name, value in changes.items()}
    for name, value in changes.items():
        if (old := getattr(record, name)) is not None and type(value) is not type(old):
            raise BadPatch(f"The {what} {name} is {old!r} now, and cannot be {value!r}.")
    return dataclasses.replace(record, **changes)


def with_choices(plan: Plan, given: Any) -> Plan:
    changes = dict(_dict_of(given, "CHOICES"))
    families = _dict_of(changes.pop("families", {}), "families")
    changes["families"] = tuple(({} if "family" in changes else dict(plan.choices.families)).items())
    choices: Choices = _changed(plan.choices, changes, "choice")
    _require_among([*choices.without, *choices.extra], (each.of.name for each in plan.outcomes[0]), "pass")
    plan = dataclasses.replace(plan, choices=choices)
    offered = dict.fromkeys(family for each in plan.candidates.values() for family in each)
    _require_among([choices.family] if changes.get("family") else [], offered, "family")
    _require_among(families, plan.candidates, "contraction")
    for signature, family in families.items():
        _require_among([family], plan.candidates[signature], f"family for {signature}")
        plan = plan.with_family(signature, family)
    return plan


def keys_of(plan: Plan, names: Iterable[str], what: str = "step") -> list[str]:
    keys = {name: key for key, name in step_names(plan).items() if what == "step" or key in plan.kernels}
    _require_among(names := list(names), keys, what)
    return [keys[name] for name in names]


def changed_schedules(plan: Plan, schedules: Mapping[str, Any], given: Any) -> dict[str, Any]:
    """By key. Where the present kind of schedule lacks a knob, another kind that has it is taken."""
    changed = {}
    for key, knobs in zip(keys_of(plan, _dict_of(given, "SCHEDULES"), "kernel"), given.values(), strict=True):
        starts, knobs = [schedules[key], *plan.backend.seeds(plan.kernels[key])], _dict_of(knobs, "A schedule")
        start = next((each for each in starts if knobs.keys() <= dataclasses.asdict(each).keys()), starts[0])
        changed[key] = _changed(start, knobs, "knob")
    return changed
