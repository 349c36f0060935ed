"""Which written candidates to confirm, and in what order.

Scores come from separate verdicts, each with its own time for eager PyTorch. So they only pick the leaders, which
then race each other and the compiler's result.
"""

import math

from kernelwright.core.attempts import Attempt, speed_to_beat
from kernelwright.core.errors import JudgeError
from kernelwright.core.record import Progress, digest_of
from kernelwright.core.report import Trial
from kernelwright.search.llm.candidate_evaluator import CandidateEvaluator
from kernelwright.search.llm.tree import GAIN

MOST_LEADERS = 4
CLEAR_LEAD = 1.25
"""A score may be this far from the truth."""
START = "the compiler's result"


def challengers(evaluator: CandidateEvaluator, progress: Progress | None) -> list[Attempt]:
    """Those that are faster than the compiler's result, the fastest first. With no `progress`, no new race is run."""
    assert evaluator.start is not None
    mark = speed_to_beat(evaluator.start[1])
    ranked = [each for each in evaluator.tree.ranking() if each.origin != "compiler"]
    leaders = {f"candidate {each.number}": each for each in ranked[:MOST_LEADERS] if each.score * CLEAR_LEAD > mark}
    by_score = [each for each in leaders.values() if each.score > GAIN * mark]
    is_clear = len(leaders) == 1 and ranked[0].score > CLEAR_LEAD * mark
    if not leaders or is_clear or not (times := _race(evaluator, leaders, progress)):
        return by_score
    ahead = [name for name in leaders if name in times and GAIN * times[name] < times.get(START, math.inf)]
    return [leaders[name] for name in sorted(ahead, key=times.__getitem__)]


def _race(evaluator: CandidateEvaluator, leaders: dict[str, Attempt], progress: Progress | None) -> dict[str, float]:
    """The times of those that finish. They are stored, so that asking twice gives a file no second chance."""
    assert evaluator.start is not None
    sources = {START: evaluator.start[0]} | {name: each.source for name, each in leaders.items()}
    keys = {name: digest_of(evaluator.job.key(final=True), sorted(sources.values()), name, "race") for name in sources}
    stored = {name: trial for name, key in keys.items() if (trial := evaluator.store.find(key))}
    if len(stored) < len(sources):
        if not progress:
            return {}
        progress(f"Racing {', '.join(sources)}")
        try:
            heat = evaluator.race(sources, progress)
        except JudgeError:  # they may not fit in memory together
            return {}
        for entry in heat.entries:
            if entry.name in leaders and not entry.verdict.accepted:
                evaluator.record(leaders[entry.name].with_(verdict=entry.verdict))
            stored[entry.name] = Trial(
                key=keys[entry.name],
                task=evaluator.job.task.name,
                kind="verdict",
                subject="race",
                detail=entry.name,
                time_ms=entry.time_ms,
                failure=None if entry.verdict.accepted else entry.verdict.reason,
                elapsed_s=evaluator.elapsed_s + evaluator.start[1].search_s,
            )
            evaluator.store.append(stored[entry.name])
    return {name: trial.time_ms for name, trial in stored.items() if trial.time_ms}
