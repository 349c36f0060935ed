"""A model search on a large module: on its top regions, one by one. The whole then keeps what makes it faster."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from kernelwright.core.attempts import ModelUse
from kernelwright.core.files import ensure_writable
from kernelwright.core.record import Progress
from kernelwright.core.region import Region
from kernelwright.core.report import Report
from kernelwright.core.task import Task
from kernelwright.search.choosing import fastest
from kernelwright.search.evaluator import LOCAL
from kernelwright.search.job import RESULT_FILE, Job
from kernelwright.search.llm.settings import ModelSearch
from kernelwright.toolchain import workers

FOLDER = "regions"
SUMMED = ("trials", "accepted", "duplicates", "requests", "input_tokens", "output_tokens", "seconds")


def top_regions(job: Job, search: ModelSearch, progress: Progress) -> list[tuple[Region, Task, str]]:
    """None for a module that is small enough to be written whole."""
    is_plain = search.llm and not (search.start or search.comparison or job.policy.backward) and job.evaluator is LOCAL
    function = "kernelwright.search.regions.finding:top_tasks"
    return workers.call(function, job.task, job.policy, job.out / FOLDER, progress=progress) if is_plain else []


def search_regions(
    job: Job,
    search: ModelSearch,
    regions: Sequence[tuple[Region, Task, str]],
    start: tuple[str, Report],
    optimise: Callable[..., Report],
    progress: Progress,
) -> Report:
    """Each region gets a share of the budgets that are left, by its room."""
    (source, report), written, uses = start, {}, list[ModelUse]()
    room, policy = sum(region.room_ms for region, _, _ in regions), job.policy.with_(dynamic=(), baselines=("eager",))
    seconds = job.budget_s
    for region, task, reference in regions:
        progress(f"Searching the region {region.name}, which takes {region.share:.0%} of the time")
        share, room = region.room_ms / room, room - region.room_ms
        settings = _share_of(search, uses, share).with_(reference=reference)
        if not settings.max_trials:
            continue
        out, budget_s = job.out / FOLDER / region.name, seconds * share
        result = optimise(
            task,
            policy,
            out,
            budget_s=budget_s,
            language=job.language,
            early_result=False,
            search=settings,
            progress=progress,
        )
        seconds = max(seconds - budget_s, 0.0)
        uses += filter(None, [result.llm])
        if result.llm and result.llm.won:
            written[region.paths] = (out / RESULT_FILE).read_bytes().decode()
    notes, won = [f"A language model searched the regions {', '.join(each.name for each, _, _ in regions)}."], False
    if written:
        whole = replace(job, out=ensure_writable(job.out / FOLDER / "whole"), budget_s=0, early_result=False)
        joined = workers.call("kernelwright.search.run:with_regions", whole, written, progress=progress)
        if won := bool(joined and (not report.speedup or fastest([report, joined]) == 1)):
            source, report = (whole.out / RESULT_FILE).read_bytes().decode(), joined
        notes += ["Its kernels won alone, but did not make the whole model faster."] * (not won)
    report = report.with_(notes=(*report.notes, *notes), llm=_total(uses, won))
    job.publish(source, report, final=True)
    return report


def _share_of(search: ModelSearch, uses: Sequence[ModelUse], share: float) -> ModelSearch:
    tokens = search.max_tokens and search.max_tokens - sum(each.input_tokens + each.output_tokens for each in uses)
    cost = search.max_cost and search.max_cost - sum(each.cost_usd or 0 for each in uses)
    trials = search.max_trials - sum(each.trials for each in uses)
    return search.with_(
        max_trials=min(max(trials, 0), max(1, round(trials * share))),
        max_tokens=tokens and max(int(tokens * share), 0),
        max_cost=cost and max(cost * share, 0),
    )


def _total(uses: Sequence[ModelUse], won: bool) -> ModelUse | None:
    if not uses:
        return None
    sums = {name: sum(getattr(each, name) for each in uses) for name in SUMMED}
    cost = None if uses[0].cost_usd is None else sum(each.cost_usd or 0 for each in uses)
    return uses[-1].with_(**sums, cost_usd=cost, won=won, best_speedup=None, pass_at_k={})
