"""fast_p, pass@k and averages, as the field defines them."""

import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from kernelwright.core.sampling import pass_at, sample_counts
from kernelwright.reports import Outcome, Scores, SuiteReport

THRESHOLDS = (0, 0.5, 0.8, 1, 1.5, 2)
Key = TypeVar("Key", bound=Hashable)


def grouped(outcomes: Iterable[Outcome], key: Callable[[Outcome], Key]) -> dict[Key, list[Outcome]]:
    groups: dict[Key, list[Outcome]] = {}
    for outcome in outcomes:
        groups.setdefault(key(outcome), []).append(outcome)
    return groups


def _credited(outcome: Outcome) -> float | None:
    """Where the search found no win, a ratio above 1 is noise. So is any between the original and eager PyTorch."""
    if outcome.speedup and outcome.unchanged:
        return min(outcome.baselines_ms.values()) / outcome.baselines_ms["eager"]
    return min(outcome.speedup, 1.0) if outcome.speedup and outcome.improved is False else outcome.speedup


def score(outcomes: Iterable[Outcome]) -> Scores:
    """Everything but pass@k is taken on each task's first sample, so that more tries buy no better score."""
    tasks = [
        sorted(group, key=lambda item: item.sample) for group in grouped(outcomes, lambda item: item.name).values()
    ]
    sound = [samples for samples in tasks if not any(sample.degenerate for sample in samples)]
    verdicts = Counter(samples[0].verdict for samples in tasks)
    right = [samples[0] for samples in sound if samples[0].accepted]
    timed = [outcome for outcome in right if not outcome.lost_baselines]
    lost = len(right) - len(timed)
    speedups = [speedup for outcome in timed if (speedup := _credited(outcome))]
    plain = [speedup for outcome in timed if (speedup := _credited(outcome)) and not outcome.algebraic]
    fast = {p: sum(speedup > p for speedup in speedups) if p else len(right) for p in THRESHOLDS if speedups or not p}
    return Scores(
        tasks=len(tasks),
        accepted=verdicts["accepted"],
        rejected=verdicts["rejected"],
        unusable=verdicts["unusable_task"],
        errors=verdicts["error"],
        degenerate=len(tasks) - len(sound),
        algebraic=sum(outcome.algebraic for outcome in right),
        lost_baseline=lost,
        geomean=statistics.geometric_mean(speedups) if speedups else None,
        geomean_without_algebraic=statistics.geometric_mean(plain) if plain else None,
        median=statistics.median(speedups) if speedups else None,
        slowest=min(speedups, default=None),
        fast_p={
            f"{p:g}": fast.get(p, 0) / (len(sound) - lost * bool(p))
            for p in THRESHOLDS
            if sound and (p in fast or not right)
        },
        pass_at_k={
            str(k): statistics.fmean(pass_at(k, len(group), sum(item.accepted for item in group)) for group in sound)
            for k in sample_counts(max(map(len, sound), default=0))
        },
    )


def score_by(outcomes: Iterable[Outcome], key: Callable[[Outcome], str]) -> dict[str, Scores]:
    return {name: score(group) for name, group in sorted(grouped(outcomes, key).items()) if name}


def rescored(report: SuiteReport) -> SuiteReport:
    """A stored report's scores, by today's rules."""
    return report.with_(
        scores=score(report.tasks),
        by_level=score_by(report.tasks, lambda outcome: outcome.level),
        by_category=score_by(report.tasks, lambda outcome: outcome.category),
    )
