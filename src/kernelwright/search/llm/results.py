"""Choosing between the compiler's result and the written candidates."""

from kernelwright.core.attempts import Attempt, speed_to_beat, speedup_over_eager
from kernelwright.core.compilation import Compilation
from kernelwright.core.record import Progress, digest_of
from kernelwright.core.report import KernelSummary, PlanSummary, Report, standing
from kernelwright.core.verdict import Verdict
from kernelwright.search.llm import constants
from kernelwright.search.llm.candidate_evaluator import CandidateEvaluator
from kernelwright.search.llm.leaders import CLEAR_LEAD, START, challengers
from kernelwright.search.llm.tree import GAIN
from kernelwright.search.llm.wins import Wins

WRITTEN_FILE = "model_llm.py"
MOST_CHALLENGERS = 3


def best_result(
    evaluator: CandidateEvaluator, author: str, progress: Progress | None
) -> tuple[str, Report, Attempt | None]:
    """The file to hand over, its report, and the attempt that it comes from, unless it is the compiler's.

    The fastest of many noisy times is too good, so a challenger must win a new verdict against every baseline. With no
    `progress` there is no time for that, and its first verdict stands in.
    """
    assert evaluator.start is not None
    source, start = evaluator.start
    mark = speed_to_beat(start)
    for attempt in challengers(evaluator, progress)[:MOST_CHALLENGERS]:
        confirmed = _verdict_again(evaluator, attempt.source, f"candidate {attempt.number}", progress)
        if confirmed and confirmed.verdict == "rejected":
            evaluator.record(attempt.with_(verdict=confirmed))
        if not (verdict := confirmed or attempt.verdict) or not _beats(verdict, mark):
            continue
        if confirmed and _loses_to(start, verdict):
            continue
        if speedup_over_eager(verdict) < CLEAR_LEAD * mark:
            again = _verdict_again(evaluator, source, START, progress)
            if not again or not _beats(verdict, speed_to_beat(again)):
                continue
        return (
            attempt.source,
            _with_history(evaluator, _report(evaluator, attempt, verdict, author, bool(confirmed))),
            attempt,
        )
    return source, _with_history(evaluator, start), None


def remember(wins: Wins, evaluator: CandidateEvaluator, winner: Attempt | None, report: Report) -> None:
    """Only what a model wrote is kept for later prompts, never a user's own kernel."""
    if winner and evaluator.start and evaluator.tree.untuned(winner).origin != "user":
        wins.keep(winner, evaluator.steps, speedup_over_eager(report) / speed_to_beat(evaluator.start[1]))


def _beats(verdict: Verdict, mark: float) -> bool:
    return speedup_over_eager(verdict) > GAIN * mark and verdict.speedup_intervals["eager"][0] > mark


def _loses_to(start: Report, verdict: Verdict) -> bool:
    """On a GPU, one that is ahead against eager can be behind against PyTorch's best, through its host time."""
    is_comparable = start.device_ms and not start.lost_baselines
    return bool(is_comparable) and GAIN * (verdict.speedup or 0) < (start.speedup or 0)


def _verdict_again(evaluator: CandidateEvaluator, source: str, name: str, progress: Progress | None) -> Verdict | None:
    """It is stored, so that asking twice gives a file no second chance."""
    key = digest_of(evaluator.job.key(final=True), source, "again")
    if (known := evaluator.store.find(key)) or not progress:
        return known.verdict if known else None
    progress(f"Confirming {name}")
    verdict = evaluator.judge(source, evaluator.job.policy, progress)
    if verdict.verdict in ("accepted", "rejected"):
        evaluator.note_trial(key, f"{name}, again", verdict)
    return verdict


def _report(evaluator: CandidateEvaluator, attempt: Attempt, verdict: Verdict, author: str, confirmed: bool) -> Report:
    assert evaluator.start is not None
    start, untuned = evaluator.start[1], evaluator.tree.untuned(attempt)
    method = "the kernel that was given" if untuned.origin == "user" else f"{attempt.language} written by {author}"
    made = Compilation.model_validate_json(attempt.compilation or "{}")
    if made.steps:
        method = "fusion compiler, with " + (
            "the patch that was given" if untuned.origin == "user" else f"a patch by {author}"
        )
    kernel = KernelSummary(
        name=f"candidate {untuned.number}",
        language=attempt.language,
        ops=tuple(each.name for each in made.steps if each.is_replaced) if made.steps else evaluator.facts.ops,
        schedule=constants.setting_of(attempt.code),
        source=attempt.code,
    )
    lead = speedup_over_eager(verdict) / speed_to_beat(start)
    notes = [f"It is {lead:.2f}x as fast as the result that the search began with ({start.method})."]
    return Report(
        **dict(verdict),
        name=start.name,
        **standing(verdict, GAIN),
        method=method + ", tuned" * (attempt.origin == "tuner"),
        hardware=start.hardware,
        policy=start.policy,
        kernels=(kernel, *made.kernels),
        left_to_pytorch=made.left_to_pytorch,
        plan=PlanSummary(steps=made.steps, choices=made.choices),
        rewrites=made.rewrites,
        algebraic=made.algebraic,
        notes=(*notes, *["Not confirmed yet, and timed against eager PyTorch only."] * (not confirmed)),
    )


def _with_history(evaluator: CandidateEvaluator, report: Report) -> Report:
    assert evaluator.start is not None
    start = evaluator.start[1]
    trials = {each.digest: each for each in (*start.trials, *evaluator.store.trials(start.name))}
    return report.with_(trials=tuple(trials.values()), search_s=start.search_s + evaluator.elapsed_s)
