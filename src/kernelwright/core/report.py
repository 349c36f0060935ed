"""What a search leaves behind: its trials and its report."""

from typing import Any, Literal

from kernelwright.core.attempts import ModelUse
from kernelwright.core.policy import Policy
from kernelwright.core.record import Record
from kernelwright.core.verdict import Verdict

REPORT_FORMAT = 1
UNCHANGED = "the original, unchanged"
"""As a report's method."""


class Resources(Record):
    """What a compiled GPU kernel takes: registers and local memory for each thread, shared memory for each block."""

    registers: int
    local_bytes: int
    shared_bytes: int


class Trial(Record):
    """One measurement or verdict."""

    key: str
    """A hash of everything that the outcome depends on."""
    task: str
    kind: Literal["schedule", "plan", "verdict"]
    subject: str
    """What was tried: a kernel's name, or a candidate's."""
    detail: str = ""
    """The schedule or the choices."""
    time_ms: float | None = None
    failure: str | None = None
    elapsed_s: float = 0.0
    """Since the search began."""
    verdict: Verdict | None = None
    resources: tuple[Resources, ...] = ()
    """Of each function that a schedule compiled to."""


class Imports(Record):
    """The files that a search had imported, each with the time of its last change and its size."""

    stamps: dict[str, tuple[int, int]] = {}


class KernelSummary(Record):
    """One generated kernel and the PyTorch ops that it replaced."""

    name: str
    language: str
    ops: tuple[str, ...]
    schedule: str
    source: str
    time_ms: float | None = None
    kind: str = ""
    """For a template's kernel on a GPU: what it shares with those that the same schedule should suit."""


class LeftOp(Record):
    """An op, or a part of the module, that still runs in PyTorch."""

    op: str
    reason: str
    count: int = 1
    source: str = ""
    """The file and line in the user's code."""


class StepSummary(Record):
    """A distinct kernel or library call."""

    name: str
    key: str
    """Equal for the same work in any model."""
    signature: str
    count: int = 1
    schedule: str = ""
    time_ms: float | None = None
    """Of the compiler's own, alone and on random data."""
    is_replaced: bool = False
    written_ms: float | None = None


class PlanSummary(Record):
    """The compiler's work as a patch sees it."""

    steps: tuple[StepSummary, ...] = ()
    choices: str = ""
    tunings: dict[str, str] = {}
    """The tuner's outcome for each plan that it started from, so that a patch gets the same steps."""


class Report(Verdict):
    """report.json: the verdict on model_new.py, and how that file came about."""

    format_version: int = REPORT_FORMAT
    name: str
    improved: bool = False
    within_noise: bool = False
    """Our work measured faster, but the interval does not rule out a tie."""
    build_failure: str = ""
    """With no win: why some of our kernels were never timed."""
    method: str = ""
    hardware: str = ""
    policy: Policy | None = None
    algebraic: bool = False
    """Algebra removed most of the reference's arithmetic, so suites show the win apart."""
    rewrites: tuple[str, ...] = ()
    kernels: tuple[KernelSummary, ...] = ()
    left_to_pytorch: tuple[LeftOp, ...] = ()
    plan: PlanSummary = PlanSummary()
    notes: tuple[str, ...] = ()
    trials: tuple[Trial, ...] = ()
    search_s: float = 0.0
    interrupted: bool = False
    code_digest: str = ""
    """For a result from Python: of the code that it was made for."""
    capability: str = ""
    """And the architecture of its GPU."""
    llm: ModelUse | None = None
    given: str = ""
    """How the kernel from `--from` fared."""


def standing(verdict: Verdict, least_gain: float) -> dict[str, Any]:
    """A Report's `improved` and `within_noise`. With a baseline lost, PyTorch's best is not known."""
    faster = (verdict.speedup or 0) >= least_gain and not verdict.lost_baselines
    beyond_noise = (verdict.speedup_interval or (0, 0))[0] > 1
    return {"improved": faster and beyond_noise, "within_noise": faster and not beyond_noise}
