"""Finding the stores of runs, and the samples in them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from kernelwright.core.attempts import Attempt, Exchange
from kernelwright.core.errors import UsageError
from kernelwright.core.policy import Policy
from kernelwright.core.record import digest_of
from kernelwright.core.report import Report
from kernelwright.core.verdict import Verdict
from kernelwright.dataset.samples import Sample, Setting
from kernelwright.dataset.sections import task_in
from kernelwright.search.llm.assembly import is_the_compilers
from kernelwright.search.llm.briefing import mode_of
from kernelwright.store import STORE_FILE
from kernelwright.store.history import History, read_history
from kernelwright.suites.formats.base import files_under

ASKING_FOR_CODE = ("write", "improve", "mutate", "crossover")
_CODE = re.compile(r"(?ms)^[ \t]*(`{3,}|~{3,}).*?(?:^[ \t]*\1[ \t]*$|\Z)|^<{5,} SEARCH.*?^>{5,} REPLACE")


def stores_under(runs: Iterable[Path]) -> list[Path]:
    """Each once, however often it is named."""
    found: set[Path] = set()
    for run in runs:
        if not run.exists():
            raise UsageError(f"There is no run at {run}", "Name a folder that `optimize` or `bench` wrote.")
        stores = [path for path in files_under(run) if path.name == STORE_FILE] if run.is_dir() else [run]
        if not stores:
            remedy = "Name a folder that `optimize` or `bench` wrote. With --candidates, `bench` stores no code."
            raise UsageError(f"{run} holds no {STORE_FILE}", remedy)
        found |= {path.resolve() for path in stores}
    return sorted(found)


def samples_in(store: Path, dropped: Counter[str]) -> list[Sample]:
    """`dropped` counts what cannot be used, by the reason."""
    history = read_history(store)
    searches: dict[str, list[Attempt]] = defaultdict(list)
    for attempt in sorted(history.attempts, key=lambda each: each.number):
        searches[attempt.search].append(attempt)
    written = (sample for attempts in searches.values() for sample in _searched(attempts, history, dropped))
    return [*_compiled(history, dropped), *written]


def _compiled(history: History, dropped: Counter[str]) -> Iterator[Sample]:
    """A search publishes its winner, or the compiler's result once more, and that is no further sample."""
    searched = {each.source for each in history.attempts if each.origin != "compiler"}
    for source, report in dict(history.results).items():
        if source in searched or not is_the_compilers(source):
            continue
        if not report.kernels:
            dropped["no_kernel"] += 1
        elif not (task := task_in(source)):
            dropped["no_task_source"] += 1
        else:
            languages = [kernel.language for kernel in report.kernels]
            setting = _setting(report.name, task, max(languages), report, report.policy)  # Triton, if CUDA is beside it
            verdict = Verdict(**{name: getattr(report, name) for name in Verdict.model_fields})
            yield Sample(setting, source, verdict, origin="compiler", author="compiler")


def _searched(attempts: list[Attempt], history: History, dropped: Counter[str]) -> Iterator[Sample]:
    search = attempts[0].search
    # A model may have edited the task in the compiler's file.
    untouched = (each.source for each in attempts if each.origin == "compiler" or not is_the_compilers(each.code))
    source, report = _result_of(attempts, history)
    task = next(filter(None, map(task_in, [*untouched, source])), None)
    timed = next((each.verdict for each in attempts if each.verdict and each.verdict.speedup), None)
    timed = timed or next((each.verdict for each in attempts if each.verdict and each.verdict.target), report)
    exchanges: dict[int | None, list[Exchange]] = defaultdict(list)
    for exchange in history.exchanges:
        if exchange.search == search and not exchange.problem and exchange.purpose != "precheck":
            exchanges[exchange.attempt].append(exchange)
    samples: dict[int, Sample] = {}
    for attempt in attempts:
        if attempt.duplicate_of is not None:
            dropped["duplicate"] += 1
        elif not attempt.code:
            dropped["no_code"] += 1
        elif not attempt.verdict or attempt.verdict.verdict not in ("accepted", "rejected"):
            dropped["not_judged"] += 1
        elif not task:
            dropped["no_task_source"] += 1
        else:
            setting = _setting(attempt.task, task, attempt.language, timed, report.policy if report else None)
            known = all(number in samples for number in attempt.parents)
            parents = tuple(samples[number] for number in attempt.parents) if known else ()
            samples[attempt.number] = _sample(attempt, setting, parents, exchanges[attempt.number])
    return (sample for sample in samples.values() if sample.origin != "compiler")


def _result_of(attempts: list[Attempt], history: History) -> tuple[str, Report | None]:
    """The first that lists one of the search's trials, for a folder may hold searches on other terms too."""
    keys = {digest_of(each.search, each.number) for each in attempts}
    named = [each for each in history.results if each[1].name == attempts[0].task]
    listing = (each for each in named if any(trial.key in keys for trial in each[1].trials))
    return next(listing, named[-1] if named else ("", None))


def _sample(attempt: Attempt, setting: Setting, parents: tuple[Sample, ...], exchanges: list[Exchange]) -> Sample:
    assert attempt.verdict is not None
    spent = sum(len(each.reasoning) + len(_CODE.sub("", each.reply).strip()) for each in exchanges)
    spent += parents[0].reasoning_chars if parents else 0
    exchange = next((each for each in reversed(exchanges) if each.purpose in ASKING_FOR_CODE), None)
    author = exchange.model if exchange else attempt.origin
    if attempt.origin == "tuner" and parents:
        exchange, author = parents[0].exchange, parents[0].author
    return Sample(
        setting, attempt.code, attempt.verdict, attempt.origin, author, exchange, parents, attempt.plan, spent
    )


def _setting(name: str, task: str, language: str, timed: Verdict | None, policy: Policy | None) -> Setting:
    target = timed and timed.target
    policy = policy or Policy(device=target.device if target else "cpu")
    cast = f" Floats and weights are cast to {policy.dtype}." * bool(policy.dtype)
    mode = mode_of(policy.with_(device=policy.device.partition(":")[0]))
    hardware = target.hardware if target else policy.device
    signature = f"Its arguments are those of get_inputs().{cast}\n{mode}"
    return Setting(name, task, language, signature, hardware, not timed or not timed.speedup or timed.in_model)
