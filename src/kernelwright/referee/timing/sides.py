"""One side's timed calls, and what is concluded from them."""

import math
import statistics
from dataclasses import dataclass, field, replace

from kernelwright.referee.isolation.jobs import Reply
from kernelwright.referee.isolation.module_worker import ModuleWorker

MODULE_CALL_S = 25e-6
"""On a GPU, torch.compile keeps this much of its overhead: the host time that any module's call and checks take."""
LEAST_S = 1e-7


@dataclass
class Side:
    name: str
    worker: ModuleWorker
    paired_with: "Side | None" = None
    """For a baseline, the candidate."""
    variant: str = ""
    estimate_s: float = 0.0
    calls: int = 1
    host_s: float = 0.0
    """An estimate of the time until a call returns."""
    rounds: list[list[float]] = field(default_factory=list)
    """The time of each call of the module alone."""
    layer_rounds: list[list[float]] = field(default_factory=list)
    """The same as a layer of a model that the host bounds, where torch.compile's guards are paid once."""
    device_rounds: list[list[float]] = field(default_factory=list)
    """And of a model that the device bounds, where launches are hidden and no graph copies its inputs."""
    reported_s: list[float] = field(default_factory=list)
    least_means: list[float] = field(default_factory=list)
    """For each round, a time under which its calls cannot have been on average."""
    unaccounted_s: list[float] = field(default_factory=list)
    """For each round: the judge's own measure of the block, less the calls that the side reported."""
    disturbed: bool = False
    """By other work on the machine, which only ever adds time."""

    def record(self, reply: Reply, head_start_s: float) -> None:
        """Add a round. Call this before the worker is asked anything else."""
        walls = reply.seconds
        self.reported_s.append(sum(walls))
        self.unaccounted_s.append(self.worker.round_trip_s - sum(walls))
        if self.paired_with is None:  # only a baseline is believed on these
            reply = reply.with_(overhead_seconds=[], replay_seconds=[])
        overheads = reply.overhead_seconds or [0.0] * len(walls)
        if reply.device_seconds:
            self._record_pairs(reply, overheads[::2])
            waited_s = len(reply.device_seconds) * (2 * head_start_s + 2e-4)
            self.least_means.append((sum(walls) - waited_s) / len(walls) / 2)
        else:
            self.rounds.append(walls)
            self.layer_rounds.append([wall - overhead for wall, overhead in zip(walls, overheads, strict=True)])
            self.device_rounds.append(self.layer_rounds[-1])
            self.least_means.append(statistics.fmean(walls) / 1.5)

    def _record_pairs(self, reply: Reply, overheads: list[float]) -> None:
        alone, layer, device = [], [], []
        for pair, (device_s, ran_ahead) in enumerate(zip(reply.device_seconds, reply.ran_ahead, strict=True)):
            wall_s, host_s = reply.seconds[2 * pair], reply.host_seconds[2 * pair]
            saved_s = max(0.0, overheads[pair] - MODULE_CALL_S)
            alone.append(steady_state(wall_s, host_s, device_s))
            layer.append(steady_state(wall_s - saved_s, host_s - saved_s, device_s))
            if reply.replay_seconds:
                hidden_s = reply.replay_seconds[pair]
            else:  # a call that waits for the device, or keeps the host for as long as a model does, hides nothing
                hidden_s = max(device_s, wall_s - host_s) if ran_ahead else math.inf
            device.append(max(LEAST_S, min(layer[-1], hidden_s)))
        self.rounds.append(alone)
        self.layer_rounds.append(layer)
        self.device_rounds.append(device)

    def without_rounds(self, calls: int) -> "Side":
        """The same worker, with no rounds yet."""
        return Side(self.name, self.worker, self.paired_with, self.variant, self.estimate_s, calls, self.host_s)

    @property
    def waits_for_host(self) -> bool:
        return self.host_s > self.estimate_s / 2

    @property
    def medians(self) -> list[float]:
        return _medians(self.rounds)

    @property
    def seconds(self) -> float:
        """The median, unless even the best round's mean is well above it: rare slow calls are not free."""
        if self.disturbed:
            typical = sorted(self.medians)[len(self.rounds) // 10]
        elif self.paired_with:  # pairing the rounds cancels drift in the machine's speed
            typical = statistics.median(self.paired_with.medians) * statistics.median(_ratios(self.paired_with, self))
        else:
            typical = statistics.median(self.medians)
        return max(typical, min(self.least_means))

    @property
    def device_s(self) -> float:
        return statistics.median(_medians(self.device_rounds))

    def in_model(self) -> "Side":
        """This baseline in whichever kind of model leaves the candidate less of a gain."""
        return min(self._in_models(), key=lambda side: side.seconds)

    def interval_in_model(self) -> tuple[float, float]:
        assert self.paired_with is not None
        lows, highs = zip(*(interval(self.paired_with, side) for side in self._in_models()), strict=True)
        return min(lows), min(highs)

    def _in_models(self) -> tuple["Side", "Side"]:
        """Device times are scaled as the candidate's is to its whole call, so that one time stands for it in both."""
        assert self.paired_with is not None
        rounds = zip(
            _medians(self.device_rounds),
            self.paired_with.medians,
            _medians(self.paired_with.device_rounds),
            strict=True,
        )
        scaled = [theirs * call / ours for theirs, call, ours in rounds]
        return self._with_medians(_medians(self.layer_rounds)), self._with_medians(scaled)

    def _with_medians(self, medians: list[float]) -> "Side":
        floors = [least * new / old for least, new, old in zip(self.least_means, medians, self.medians, strict=True)]
        return replace(self, rounds=[[each] for each in medians], least_means=floors)


def steady_state(alone_s: float, host_s: float, device_s: float) -> float:
    """In a stream of GPU calls the host runs ahead, so a call costs the greater of its host and device times.

    `alone_s` is the call on an idle GPU, until every stream is idle again. Only host time can be taken off that.
    """
    return min(alone_s, max(host_s, device_s, alone_s - host_s))


def _medians(rounds: list[list[float]]) -> list[float]:
    """Of each round, without the first third of its calls."""
    return [statistics.median(block[len(block) // 3 :]) for block in rounds]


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
