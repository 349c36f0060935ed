"""What `bench` leaves behind."""

from typing import Literal

from kernelwright.core.attempts import ModelUse
from kernelwright.core.policy import Policy
from kernelwright.core.record import Record
from kernelwright.core.verdict import Verdict

SUITE_FORMAT = 1


class Outcome(Verdict):
    """The verdict on one candidate for one task of a suite."""

    name: str
    level: str = ""
    category: str = ""
    sample: int = 0
    candidate: str | None = None
    improved: bool | None = None
    """None where a candidate was judged rather than searched for."""
    unchanged: bool = False
    """The search gave the original back."""
    algebraic: bool = False
    sizes: dict[str, int | tuple[int, ...]] = {}
    """The sizes that the suite's settings or `--shrink` chose."""
    folder: str | None = None
    """Where its model_new.py and reports are, relative to the run."""
    elapsed_s: float = 0.0
    finished_at: str = ""
    llm: ModelUse | None = None


class Scores(Record):
    """Counts and averages over a set of tasks. Degenerate tasks are in no average."""

    tasks: int
    accepted: int
    rejected: int
    unusable: int
    errors: int
    degenerate: int
    algebraic: int
    lost_baseline: int = 0
    """Accepted, but with a baseline missing, so they are in no figure of speed."""
    geomean: float | None
    geomean_without_algebraic: float | None
    median: float | None
    slowest: float | None
    fast_p: dict[str, float]
    """By threshold p: the share of tasks, failures included, that are right and more than p times as fast."""
    pass_at_k: dict[str, float]


class SuiteReport(Record):
    """A suite's report.json."""

    format_version: int = SUITE_FORMAT
    suite: str
    mode: Literal["optimize", "verify"]
    policy: Policy
    hardware: str
    budget_s: float | None = None
    pending: int = 0
    """Verdicts still to come: more than 0 in a run that is under way or was interrupted."""
    scores: Scores
    by_level: dict[str, Scores] = {}
    by_category: dict[str, Scores] = {}
    tasks: tuple[Outcome, ...]

    @property
    def groups(self) -> list[tuple[str, Scores]]:
        """The rows of a table of scores. A grouping with one member would repeat the first row."""
        parts = [item for groups in (self.by_level, self.by_category) if len(groups) > 1 for item in groups.items()]
        return [("all", self.scores), *parts]
