"""One suite under several search strategies, each with the same budgets and the same result to beat."""

from collections.abc import Sequence
from dataclasses import replace

from kernelwright.core.files import claimed, write_atomically
from kernelwright.reports.strategies import COMPARISON_FILE, Comparison, summary_of
from kernelwright.search.llm.settings import ModelSearch
from kernelwright.suites.runner import Bench, Watcher, run_bench


def compare(bench: Bench, searches: Sequence[ModelSearch], watcher: Watcher) -> Comparison:
    """The comparison is written again as each strategy ends."""
    with claimed(bench.out):
        return _in_turn(bench, searches, watcher)


def _in_turn(bench: Bench, searches: Sequence[ModelSearch], watcher: Watcher) -> Comparison:
    comparison = Comparison(strategies=(), tasks=())
    for search in searches:
        turn = replace(bench, out=bench.out / search.strategy, search=search.with_(comparison=bench.out))
        report = run_bench(turn, watcher)
        summary = summary_of(report).with_(strategy=search.strategy)
        tasks = [each.with_(folder=each.folder and f"{search.strategy}/{each.folder}") for each in report.tasks]
        comparison = Comparison(strategies=(*comparison.strategies, summary), tasks=(*comparison.tasks, *tasks))
        write_atomically(bench.out / COMPARISON_FILE, comparison.model_dump_json(indent=2) + "\n")
    return comparison
