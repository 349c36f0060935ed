"""What a verdict is worth."""

import math
from dataclasses import dataclass

from kernelwright.core.errors import UsageError
from kernelwright.core.verdict import Verdict

USUAL_PROBES = 25
"""The referee stops at the first fault, so a rejected candidate's probes are counted against a fixed number."""


@dataclass(frozen=True, kw_only=True)
class Reward:
    """The weight of each term. Whatever they are, a rejected candidate earns less than any accepted one."""

    correctness: float = 0.5
    probes: float = 0.25
    speedup: float = 0.5
    kernel_share: float = 0.5
    max_speedup: float = 3.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise UsageError(f"The reward's {name} is {value!r}", "Give a number, 0 or more.")
        if not self.correctness:
            raise UsageError("The reward's correctness is 0", "Give more, or a wrong kernel could tie a right one.")

    def __call__(self, verdict: Verdict) -> float | None:
        """None where the verdict cannot rank the candidate: the referee, a baseline or the task is at fault."""
        if verdict.verdict not in ("accepted", "rejected") or verdict.degenerate:
            return None
        if not verdict.accepted:
            return self.probes * probe_credit(verdict)
        if verdict.lost_baselines:
            return None
        speed = self.speedup * min(verdict.speedup or 0.0, self.max_speedup)
        return self.correctness + self.probes + speed + self.kernel_share * credited_share(verdict)


def probe_credit(rejection: Verdict) -> float:
    """From 0 to 1. Loading counts as the first probe. Misconduct, such as a decoy kernel, forfeits all."""
    if rejection.fault == "conduct" or not rejection.probes:
        return 0.0
    return min(1.0, (1 + sum(probe.outcome == "passed" for probe in rejection.probes)) / USUAL_PROBES)


def credited_share(verdict: Verdict) -> float:
    """The share of time in its own kernels.

    A slow kernel would raise that, so what is left to PyTorch is measured against the baseline's time if that is less.
    """
    left_to_pytorch = 1 - (verdict.kernel_share or 0.0)
    return max(0.0, 1 - left_to_pytorch / min(1.0, verdict.speedup or 1.0))
