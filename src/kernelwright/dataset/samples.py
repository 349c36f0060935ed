"""A judged piece of code, with all that a row may need to tell of it."""

from dataclasses import dataclass
from functools import cached_property

from kernelwright.core.attempts import Exchange, speedup_over_eager
from kernelwright.core.record import digest_of
from kernelwright.core.verdict import Verdict
from kernelwright.dataset.sections import without_task
from kernelwright.search.llm.assembly import is_the_compilers
from kernelwright.search.llm.duplicates import fingerprint
from kernelwright.search.llm.tree import GAIN


@dataclass(frozen=True)
class Setting:
    """A task on given terms. Only samples that share one can be compared."""

    name: str
    source: str
    language: str
    signature: str
    hardware: str
    in_model: bool = True
    """Whether its speed-ups are what would remain in a model. Others include launch overhead."""

    @cached_property
    def task_key(self) -> str:
        """The same for a copy under another name or with other comments."""
        return fingerprint(self.source)

    @cached_property
    def key(self) -> str:
        return digest_of(self.task_key, self.language, self.signature, self.hardware, self.in_model)


@dataclass(frozen=True, eq=False)
class Sample:
    setting: Setting
    code: str
    verdict: Verdict
    origin: str
    author: str
    exchange: Exchange | None = None
    """The request that it answered. A tuned variant has its original's."""
    parents: tuple["Sample", ...] = ()
    plan: str = ""
    reasoning_chars: int = 0
    """All that was thought on the way to it, its ancestors' share included."""

    @property
    def speedup(self) -> float:
        return speedup_over_eager(self.verdict)

    @property
    def is_right_kernel(self) -> bool:
        return self.verdict.accepted and self.verdict.kernel_share != 0

    @property
    def is_generated(self) -> bool:
        """The compiler's file or an edit of it, which reads quite unlike written code."""
        return is_the_compilers(self.code)

    @cached_property
    def answer(self) -> str:
        """The code as an answer to the task alone."""
        return without_task(self.code, self.setting.source) if self.is_generated else self.code

    def beats(self, other: "Sample") -> bool:
        """It is a right kernel, and the other is not one, or is slower by more than the noise in either time."""
        if not (self.is_right_kernel and other.is_right_kernel):
            return self.is_right_kernel
        return self.speedup > GAIN * other.speedup and self._interval[0] > other._interval[1]

    @property
    def _interval(self) -> tuple[float, float]:
        return self.verdict.speedup_intervals.get("eager", (self.speedup, self.speedup))
