"""Candidates timed against each other."""

from typing import Any

from kernelwright.core.policy import Policy
from kernelwright.core.record import Record
from kernelwright.core.verdict import Target, Verdict

RACE_FORMAT = 1
EAGER = "eager"
LEAST_LEAD = 1.02
"""Two processes with the same code can differ by this much in every round."""


class Ratio(Record):
    """How many times as fast one side is as another, with its 95% interval."""

    value: float
    low: float
    high: float


class Entry(Record):
    """One candidate in one heat."""

    name: str
    verdict: Verdict
    """Whether it is right. Only one that is has times."""
    time_ms: float | None = None
    speedups: dict[str, Ratio] = {}
    """Over eager PyTorch and over each other candidate, from the same rounds."""


class Heat(Record):
    """A race at one size."""

    label: str = ""
    sizes: dict[str, Any] = {}
    entries: tuple[Entry, ...]
    eager_ms: float | None = None
    target: Target | None = None
    warnings: tuple[str, ...] = ()

    @property
    def ranking(self) -> list[Entry]:
        """Those that were timed, the fastest first."""
        return sorted((each for each in self.entries if each.time_ms), key=lambda each: each.time_ms or 0)

    @property
    def winner(self) -> str | None:
        """The candidate whose lead over every other is beyond doubt, if there is one."""
        for entry in self.ranking[:1]:
            leads = (ratio for name, ratio in entry.speedups.items() if name != EAGER)
            if all(each.low > 1 and each.value > LEAST_LEAD for each in leads):
                return entry.name
        return None


class Regression(Record):
    """A candidate's speed-up over eager PyTorch in an earlier race, and now."""

    name: str
    label: str
    before: Ratio
    now: Ratio


class Race(Record):
    """What race.json holds."""

    format_version: int = RACE_FORMAT
    task: str
    policy: Policy
    heats: tuple[Heat, ...]
    regressions: tuple[Regression, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        """Every candidate is right at every size, and none has regressed."""
        return not self.regressions and all(each.verdict.accepted for heat in self.heats for each in heat.entries)
