"""What the referee says of a candidate."""

import re
from typing import Any, Literal

from pydantic import model_validator

from kernelwright.core.errors import KernelwrightError, TaskError
from kernelwright.core.plurals import counted
from kernelwright.core.record import Record

Fault = Literal["build", "runtime", "timeout", "shape", "dtype", "numerical", "conduct"]
DROPPED = "The baseline {} was dropped: {}"


class Target(Record):
    """The device that a figure was measured on, with its measured peaks."""

    device: str
    name: str
    threads: int | None = None
    torch_version: str
    bandwidth_gb_s: float | None = None
    flops_tf_s: dict[str, float] = {}

    @property
    def hardware(self) -> str:
        return f"{self.name}, {counted(self.threads, 'thread')}" if self.threads else self.name


class Probe(Record):
    """One check of correctness."""

    name: str
    outcome: Literal["passed", "failed", "skipped", "refused"]
    detail: str = ""


class Roofline(Record):
    """The least time that the reference's bytes and arithmetic could take on the target."""

    bytes_moved: int
    flops: int
    floor_ms: float
    bound: Literal["memory", "arithmetic", "launches"]
    share: float
    """floor_ms over the candidate's time."""
    sol_score: float | None = None


class Samples(Record):
    """A summary of the candidate's timed calls."""

    count: int
    mean_ms: float
    std_ms: float
    min_ms: float
    max_ms: float


class KernelBenchResult(Record):
    """What KernelBench's own protocol says of the same candidate."""

    compiled: bool
    correct: bool
    detail: str = ""
    time_ms: float | None = None
    reference_ms: float | None = None


class Verdict(Record):
    """The referee's decision, with the evidence for it."""

    verdict: Literal["accepted", "rejected", "unusable_task", "error"]
    reason: str
    fault: Fault | None = None
    """The kind of a rejection."""
    seed: int | None = None
    probes: tuple[Probe, ...] = ()
    warnings: tuple[str, ...] = ()
    degenerate: bool = False
    """The task cannot tell right from wrong (a constant output, say), so it stays out of averages."""
    error: float | None = None
    """The candidate's largest error against float64 on the task's own inputs, relative to the output's scale."""
    reference_error: float | None = None
    absolute_error: float | None = None
    time_ms: float | None = None
    samples: Samples | None = None
    back_to_back_ms: float | None = None
    """For each call in an unbroken run of them, with warm caches."""
    baselines_ms: dict[str, float] = {}
    speedup: float | None = None
    """Over the fastest baseline."""
    speedup_interval: tuple[float, float] | None = None
    speedup_intervals: dict[str, tuple[float, float]] = {}
    """Over each baseline, at 95%."""
    in_model: bool = False
    """The baselines' times and the speed-ups are what would remain inside a model. Otherwise they are standalone."""
    standalone_baselines_ms: dict[str, float] = {}
    """Each baseline called alone, with its guards, launches and copies."""
    standalone_speedup: float | None = None
    """Over the fastest of those. What it has over `speedup` is a gain in launch overhead."""
    device_ms: dict[str, float] = {}
    """On a GPU, for "candidate" and each baseline: the time that remains when launches are hidden."""
    lost_baselines: dict[str, str] = {}
    """Those that failed, and why. The speed-up may then be too high, so it is no win and stays out of averages."""
    short_of_memory: bool = False
    """Memory ran out, which may have cost it a baseline, a probe, its best kernels or its whole result."""
    peak_memory_bytes: int | None = None
    eager_peak_memory_bytes: int | None = None
    kernel_share: float | None = None
    """The share of the candidate's time that is spent in its own kernels."""
    roofline: Roofline | None = None
    target: Target | None = None
    isolation: str | None = None
    """What contained the candidate."""
    kernelbench: KernelBenchResult | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_lost_baselines(cls, fields: Any) -> Any:
        """A stored verdict that lacks the field tells of them in its warnings."""
        if not isinstance(fields, dict) or "lost_baselines" in fields or not fields.get("speedup"):
            return fields
        warnings = fields["warnings"] if isinstance(fields.get("warnings"), list) else []
        found = (re.match(DROPPED.format(r"([\w-]+)", "(.*)"), str(each)) for each in warnings)
        return {**fields, "lost_baselines": {each[1]: each[2] for each in found if each}}

    @staticmethod
    def unjudged(error: KernelwrightError, seed: int | None = None) -> "Verdict":
        """For work that ended through no fault of the candidate's."""
        return Verdict(
            verdict="unusable_task" if isinstance(error, TaskError) else "error",
            reason=str(error),
            seed=seed,
            short_of_memory=error.short_of_memory,
        )

    @property
    def accepted(self) -> bool:
        return self.verdict == "accepted"
