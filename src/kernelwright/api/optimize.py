"""Optimising a task, a module or a function."""

import math
import os
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

from kernelwright import languages
from kernelwright.api import by_regions
from kernelwright.api.generate import is_generate
from kernelwright.api.progress import status_line
from kernelwright.core.errors import UsageError
from kernelwright.core.files import cache_folder, claimed, ensure_writable
from kernelwright.core.policy import Policy
from kernelwright.core.record import Progress, digest_of, silent
from kernelwright.core.report import UNCHANGED, Report
from kernelwright.core.shortages import was_killed
from kernelwright.core.task import Task
from kernelwright.reports import wording
from kernelwright.search.evaluator import LOCAL, Evaluator
from kernelwright.search.job import RESULT_FILE, Job, OtherCall, write_result
from kernelwright.search.llm import run as llm_search
from kernelwright.search.llm.results import WRITTEN_FILE
from kernelwright.search.llm.settings import MODEL_OPTIONS, ModelSearch, prepare, search_from
from kernelwright.toolchain import locks, workers

DEFAULT_BUDGET_S = 60.0
MODEL_BUDGET_S = 600.0


def optimize_task(
    task: Task,
    policy: Policy,
    out: Path,
    *,
    budget_s: float | None = None,
    language: str | None = None,
    early_result: bool = True,
    search: ModelSearch | None = None,
    evaluator: Evaluator = LOCAL,
    progress: Progress = silent,
    regions: bool = True,
    debug: Path | None = None,
    calls: Sequence[OtherCall] = (),
) -> Report:
    """Leave the fastest verified implementation, its reports and its trials in `out`.

    `calls` are all the kinds of call that it must serve, the task's own first.
    """
    budget_s = _budget(budget_s, search)
    if task.path and Path(task.path).resolve() == (out / RESULT_FILE).resolve():
        raise UsageError(f"The result would replace the task {task.path}", "Choose another folder with --out.")
    policy = policy.for_untrusted_code() if search and search.llm else policy
    debug = debug and ensure_writable(debug).absolute()
    job = Job(task, policy, out.absolute(), budget_s, language, early_result, evaluator=evaluator, debug=debug)
    job = replace(job, frequency=calls[0].frequency, others=tuple(calls[1:])) if calls else job
    with claimed(out):
        return _with_model(job, search, regions, progress) if search else evaluator.search(_compiled, job, progress)


def _with_model(job: Job, search: ModelSearch, regions: bool, progress: Progress) -> Report:
    task, budget_s = job.task, job.budget_s
    workers.preload("kernelwright.search.llm.describing")
    prepared = prepare(search, job.language, job.policy, job.evaluator)
    if search.start and search.start.path in (str(job.out / RESULT_FILE), str(job.out / WRITTEN_FILE)):
        raise UsageError(f"The result would replace {search.start.path}", "Choose another folder with --out.")
    compilers_s = min(DEFAULT_BUDGET_S, budget_s / 2)
    folder = ensure_writable(search.comparison / "compiler" / task.digest).absolute() if search.comparison else job.out
    start = compilers_best(replace(job, out=folder, budget_s=compilers_s), progress)
    job = replace(job, budget_s=budget_s - compilers_s, stage="model")
    if regions and (found := by_regions.top_regions(job, search, progress)):
        return by_regions.search_regions(job, search, found, start, partial(optimize_task, regions=False), progress)
    return llm_search.search(job, prepared, start, progress)


def _budget(given: float | None, search: ModelSearch | None) -> float:
    if given is not None and (not isinstance(given, Real) or not 0 <= given < math.inf):
        raise UsageError(f"The budget is {given!r}", "Give a number of seconds, or 0 for no tuning.")
    return usual_budget(search) if given is None else given


def usual_budget(search: ModelSearch | None) -> float:
    return MODEL_BUDGET_S if search and search.llm else DEFAULT_BUDGET_S


def compilers_best(job: Job, progress: Progress) -> tuple[str, Report]:
    """Its file and its report. Where it lacks the job's language, it uses its own."""
    try:
        report = job.evaluator.search(_compiled, job, progress)
    except UsageError:
        if job.language in (None, languages.native(job.policy.device)):
            raise
        report = job.evaluator.search(_compiled, replace(job, language=None), progress)
    return (job.out / RESULT_FILE).read_bytes().decode(), report


def _compiled(job: Job, progress: Progress) -> Report:
    if not job.debug and (finished := job.finished()):
        progress("The compiler's search has been done already")
        write_result(*finished, job.out)
        return finished[1]
    workers.preload("kernelwright.search.run", "kernelwright.search.warm_imports")
    try:
        for _ in range(2):  # a search that was killed goes on from its stored trials
            try:
                return workers.call("kernelwright.search.run:search", job, progress=progress)
            except workers.WorkerDied as death:
                cause = death
                if not was_killed(death.status):
                    break
        if job.budget_s and not cause.short_of_memory:
            with suppress(workers.WorkerDied):
                return workers.call("kernelwright.search.run:without_tuner", job, cause, progress=progress)
        return workers.call("kernelwright.search.run:without_compiler", job, cause, progress=progress)
    except KeyboardInterrupt:
        if so_far := job.stored(final=True) or job.stored(final=False):
            write_result(so_far[0], so_far[1].with_(interrupted=True), job.out)
        raise


def optimize(
    module: Callable[..., Any],
    example_inputs: Any = (),
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    budget: float | None = None,
    language: str | None = None,
    progress: Progress | None = None,
    debug: str | os.PathLike[str] | None = None,
    strict: bool = False,
    **options: Any,
) -> Any:
    """A drop-in for a module or function that runs verified kernels on calls like the example.

    `example_inputs` is a tuple or list of arguments, a dict of keyword arguments, one tensor, or the calls from
    `record`. The device is that of the tensors, and the mode is the module's own.
    `options` are those of `verify`, such as `allow_tf32=True`,
    and those of a model search, such as `llm="NAME"` and `max_trials=20`. `debug` is a folder for the stages.
    The result shares the module's weights, and has `.report`, `.usage` and `.save(directory)`. With `strict`, a call
    that would run the original raises instead.
    """
    from kernelwright.api import footprint, live, result
    from kernelwright.api.code_digest import code_digest
    from kernelwright.api.examples import described, examples_from
    from kernelwright.api.in_process_check import refusal_here
    from kernelwright.search.llm.live_source import source_of

    own = {"language": language, "debug": debug, "strict": strict}
    if step := _as_step(module, example_inputs, example_kwargs, budget, progress, own | options):
        return step
    search = search_from({name: options.pop(name) for name in MODEL_OPTIONS if name in options})
    examples, left_out = examples_from(module, example_inputs, example_kwargs, options)
    if not search and "lazy_logits" not in options:  # only the compiler's own results may return them
        examples = [replace(x, policy=x.policy.with_(lazy_logits=x.policy.backward)) for x in examples]
    module = result.original_of(module)
    search = search and search.with_(reference=source_of(module))
    if search and (strict or examples[1:]):
        cause = "`strict`" if strict else "several kinds of recorded call"
        raise UsageError(f"A model search does not take {cause}", "Give one example, or leave the model out.")
    if search and examples[0].policy.lazy_logits:
        raise UsageError("A model search does not take `lazy_logits`", "Leave one of them out.")
    stages = None if debug is None else Path(debug).expanduser()
    if not search and is_generate(module, examples[0].policy):
        with status_line() as shown:
            made = _generating(module, examples[0], budget, language, stages, progress or shown)
        if made:
            report = made[1].with_(
                code_digest=code_digest(module), capability=live.capability(examples[0].policy.device)
            )
            return result.drop_in(module, result.Saved(made[0], report, described(examples)), strict)
    footprint.require_room(module, [each.policy.with_(trusted=not search) for each in examples])
    workers.preload("kernelwright.search.run", "kernelwright.search.warm_imports", "kernelwright.referee.judging")
    workers.preload(*live.library_modules(module))  # while the snapshot is written
    calls = [each.of(module) for each in examples]
    task, policy = calls[0].task, calls[0].policy
    with tempfile.TemporaryDirectory() as folder, ExitStack() as held:
        out = Path(folder)
        if search:  # replies are paid for, so they are kept where the same call finds them again
            out = cache_folder("searches", digest_of(task.digest, policy.digest, language, search.llm, search.strategy))
            held.enter_context(locks.lock(f"search-{out.name}"))  # an equal call waits, and then resumes this one
        report = optimize_task(
            task,
            policy,
            out,
            budget_s=budget,
            language=language,
            early_result=False,
            search=search,
            progress=progress or held.enter_context(status_line()),
            debug=stages,
            calls=calls,
        )
        source = (out / RESULT_FILE).read_bytes().decode()
    for each in left_out:
        warnings.warn(f"{each}.", stacklevel=2)
    if report.lost_baselines:
        warnings.warn(f"The speed-up may be too high: {wording.losses(report)}. See report.warnings.", stacklevel=2)
    timed, lender = next((x for x in calls if x.policy == report.policy), calls[0]), None if search else module
    source, report = _checked_here(timed, source, report, lender)
    if calls[1:] and report.kernels:
        refusals = [refusal_here(each.task, source, each.policy, lender) for each in calls]
        examples = [each for each, refusal in zip(examples, refusals, strict=True) if not refusal.is_whole]
        for refusal in dict.fromkeys(each for each in refusals if each.reason):
            outcome = "get no kernels" if refusal.is_whole else "run partly as the original, and count as fallbacks"
            warnings.warn(f"Some recorded calls {outcome}: {refusal.reason}. See report.notes.", stacklevel=2)
    report = report.with_(code_digest=code_digest(module), capability=live.capability(policy.device))
    saved = result.Saved(source, report, described(examples))
    return result.drop_in(module, saved, strict, why_plain=live.shadowing(module) or _why_plain(report))


def _as_step(
    function: Any, inputs: Any, kwargs: Any, budget: float | None, progress: Progress | None, options: dict[str, Any]
) -> Any:
    """None unless it is a training step."""
    from kernelwright.api import live, steps

    cuda_graphs = bool(options.pop("cuda_graphs", True))
    with status_line() as shown:

        def optimize_part(module: Any, calls: Any, share: float) -> Any:
            if given := next((name for name in ("train", "backward", "autocast") if name in options), None):
                raise UsageError(f"A training step's own code says what `{given}` would", "Leave it out.")
            return optimize(module, calls, budget=share * _budget(budget, None), progress=progress or shown, **options)

        return steps.optimize_step(
            function, *live.call_of(inputs, kwargs), optimize_part, cuda_graphs, progress or shown
        )


def _generating(
    generate: Any, example: Any, budget: float | None, language: str | None, debug: Path | None, progress: Progress
) -> tuple[str, Report] | None:
    """None if the model has to run in transformers' loop, on transformers' cache."""
    from kernelwright.compiler.api import NotCapturable
    from kernelwright.generation.build import build

    settings = {"budget_s": _budget(budget, None), "language": language, "debug": debug and ensure_writable(debug)}
    try:
        return build(generate, example.args, example.kwargs or {}, example.policy, **settings, progress=progress)  # type: ignore[arg-type]
    except NotCapturable as reason:
        warnings.warn(f"This model keeps transformers' own cache and loop, which are slower: {reason}.", stacklevel=3)
    return None


def _checked_here(call: OtherCall, source: str, report: Report, lender: Any) -> tuple[str, Report]:
    """The original, if the kernels would not run in this process, or would give another answer."""
    from kernelwright.api.in_process_check import difference_here
    from kernelwright.compiler.api import plain_source

    rounding = (report.error or 0) + (report.reference_error or 0)
    is_comparable = report.error is not None  # and not if the kernels draw other random numbers than the module
    if not (report.kernels and is_comparable):
        return source, report
    if not (output := difference_here(call.task, source, call.policy, rounding, lender)):
        return source, report
    note = f"This process and a new one differ in {output}, perhaps through a patched library."
    notes = (f"{note} Write it as a task file that does the same set-up.",)
    plain = Report(verdict="accepted", reason=note, name=report.name, method=UNCHANGED, policy=call.policy, notes=notes)
    return plain_source(""), plain


def _why_plain(report: Report) -> str:
    if report.method != UNCHANGED:
        return ""
    left = (f"{each.op}{f' at {each.source}' if each.source else ''}: {each.reason}" for each in report.left_to_pytorch)
    causes = [report.build_failure] if report.build_failure else report.notes[:1] or list(left)[:3]
    return "; ".join(causes).rstrip(".") or "there was nothing to fuse"
