"""A suite's `suite.toml`: other sizes for its tasks, kept where whoever reads a task does not see them."""

import tomllib
from collections.abc import Sequence
from dataclasses import replace

from pydantic import ValidationError

from kernelwright.core.errors import UsageError
from kernelwright.core.policy import Policy
from kernelwright.core.record import Record
from kernelwright.suites.formats.base import Case, Suite
from kernelwright.tasks.sizing import Size
from kernelwright.tasks.text import read_text

SETTINGS_FILE = "suite.toml"
Sizes = dict[str, Size]


class Settings(Record):
    """Of one task. The unseen sizes are laid over the device's usual ones."""

    gpu: Sizes = {}
    unseen_cpu: Sizes = {}
    unseen_gpu: Sizes = {}
    half: bool = True
    """Whether the task makes sense in 16 bits."""

    def sizes(self, on_gpu: bool, unseen: bool) -> Sizes | None:
        """None if the task lacks those that are wanted."""
        usual, others = (self.gpu, self.unseen_gpu) if on_gpu else ({}, self.unseen_cpu)
        return usual if not unseen else usual | others if others else None


def read_settings(suite: Suite) -> dict[str, Settings]:
    path = suite.root / SETTINGS_FILE
    remedy = f"Give each task a table, with any of these keys: {', '.join(Settings.model_fields)}."
    try:
        tables = tomllib.loads(read_text(path, "file of settings", UsageError)) if path.is_file() else {}
    except ValueError as error:  # bad TOML, or an integer of too many digits
        raise UsageError(f"Cannot read {path}: {error}", remedy) from None
    except RecursionError:
        raise UsageError(f"Cannot read {path}: it is nested too deeply", remedy) from None
    if strangers := tables.keys() - {case.name for case in suite.cases}:
        raise UsageError(f"{path} names {min(strangers)}, which is no task", "Name tasks by their paths, without .py.")
    for name, table in tables.items():
        try:
            tables[name] = Settings.model_validate(table)
        except ValidationError as error:
            fault = error.errors()[0]
            raise UsageError(f"{path}: {'.'.join(map(str, (name, *fault['loc'])))}: {fault['msg']}", remedy) from None
    return tables


def sized_cases(suite: Suite, cases: Sequence[Case], policy: Policy, unseen: bool) -> list[Case]:
    """Those that suit the policy, each with its sizes for the device."""
    settings, is_half, suited = read_settings(suite), policy.dtype in ("float16", "bfloat16"), []
    for case in cases:
        own = settings.get(case.name, Settings())
        if (own.half or not is_half) and (sizes := own.sizes(policy.device != "cpu", unseen)) is not None:
            suited.append(replace(case, sizes=sizes))
    if not suited:
        wanted = " and ".join(["has unseen sizes"] * unseen + [f"runs in {policy.dtype}"] * is_half)
        raise UsageError(f"None of these tasks {wanted}", f"The suite's {SETTINGS_FILE} says which do.")
    return suited
