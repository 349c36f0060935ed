"""One side's timed calls, and what is concluded from them."""

import math
import statistics
from dataclasses import dataclass, field

from kernelwright.referee.contestant import Contestant
from kernelwright.referee.jobs import Reply


@dataclass
class Side:
    name: str
    contestant: Contestant
    rival: "Side | None" = None
    """For a baseline, the candidate."""
    variant: str = ""
    estimate_s: float = 0.0
    calls: int = 1
    host_s: float = 0.0
    """An estimate of the time until a call returns."""
    rounds: list[list[float]] = field(default_factory=list)
    reported_s: list[float] = field(default_factory=list)
    least_means: list[float] = field(default_factory=list)
    """For each round, a time under which its calls cannot have been on average."""
    unaccounted_s: list[float] = field(default_factory=list)
    """For each round: the judge's own measure of the block, less the calls that the side reported."""
    disturbed: bool = False
    """By other work on the machine, which only ever adds time."""

    def record(self, reply: Reply, head_start_s: float) -> None:
        """Add a round. Call this before the contestant is asked anything else."""
        walls = reply.seconds
        self.reported_s.append(sum(walls))
        self.unaccounted_s.append(self.contestant.round_trip_s - sum(walls))
        if reply.device_seconds:
            self.rounds.append(list(map(steady_state, walls[::2], reply.host_seconds[::2], reply.device_seconds)))
            waited_s = len(reply.device_seconds) * (2 * head_start_s + 2e-4)
            self.least_means.append((sum(walls) - waited_s) / len(walls) / 2)
        else:
            self.rounds.append(walls)
            self.least_means.append(statistics.fmean(walls) / 1.5)

    def afresh(self, calls: int) -> "Side":
        """The same contestant, with no rounds yet."""
        return Side(self.name, self.contestant, self.rival, self.variant, self.estimate_s, calls, self.host_s)

    @property
    def waits_for_host(self) -> bool:
        return self.host_s > self.estimate_s / 2

    @property
    def medians(self) -> list[float]:
        """Of each round, without the first third of its calls."""
        return [statistics.median(block[len(block) // 3 :]) for block in self.rounds]

    @property
    def seconds(self) -> float:
        """The median, unless even the best round's mean is well above it: rare slow calls are not free."""
        if self.disturbed:
            typical = sorted(self.medians)[len(self.rounds) // 10]
        elif self.rival:  # pairing the rounds cancels drift in the machine's speed
            typical = statistics.median(self.rival.medians) * statistics.median(_ratios(self.rival, self))
        else:
            typical = statistics.median(self.medians)
        return max(typical, min(self.least_means))


def steady_state(alone_s: float, host_s: float, device_s: float) -> float:
    """In a stream of GPU calls the host runs ahead, so a call costs the greater of its host and device times.

    `alone_s` is the call on an idle GPU, until every stream is idle again. Only host time can be taken off that.
    """
    return min(alone_s, max(host_s, device_s, alone_s - host_s))


def _ratios(side: Side, baseline: Side) -> list[float]:
    return sorted(theirs / ours for ours, theirs in zip(side.medians, baseline.medians, strict=True))


def interval(side: Side, baseline: Side) -> tuple[float, float]:
    """A 95% interval for the speed-up, from the order statistics of the rounds' ratios."""
    ratios = _ratios(side, baseline)
    count, outside = len(ratios), 0
    while sum(math.comb(count, below) for below in range(outside + 2)) <= 0.025 * 2**count:
        outside += 1
    speedup = baseline.seconds / side.seconds
    return min(ratios[outside], speedup), max(ratios[-1 - outside], speedup)
