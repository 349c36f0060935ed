"""What a client asks to have judged, and what comes of it."""

from typing import Any

from kernelwright.core.policy import Policy
from kernelwright.core.profile import KernelTime
from kernelwright.core.record import Record
from kernelwright.core.verdict import Verdict
from kernelwright.search.llm.facts import Facts


class Submission(Record):
    """Stored as it is, so a change of fields is a change of the jobs file's format."""

    task: str
    candidate: str
    policy: Policy
    """Its device is set where it runs."""
    sizes: dict[str, Any] = {}
    kind: str | None = None
    """Of the device. None is the server's own."""
    count_kernels: bool = False
    """Also profile it, if it is accepted."""
    detect_decoy: bool = False
    """Say whether it has no kernel of its own."""
    survey: bool = False
    """Judge nothing, and give the facts about the task that prompts need."""


class KernelCounts(Record):
    """Distinct kernels in a profile."""

    own: int
    total: int
    slowest: tuple[KernelTime, ...] = ()
    time_ms: float = 0.0
    """Of them all."""


class Finding(Record):
    verdict: Verdict
    kernels: KernelCounts | None = None
    decoy: bool = False
    cancelled: bool = False
    facts: Facts | None = None

    @classmethod
    def unjudged(cls, reason: str, cancelled: bool = False) -> "Finding":
        return cls(verdict=Verdict(verdict="error", reason=reason), cancelled=cancelled)
