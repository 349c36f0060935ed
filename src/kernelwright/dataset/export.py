"""From stores to the files of a data set."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelwright.core.errors import UsageError
from kernelwright.core.files import claimed
from kernelwright.core.record import Progress, silent
from kernelwright.dataset import curation, files, rows, runs
from kernelwright.dataset.cleaning import cleaned
from kernelwright.dataset.pairing import Composition, paired_stores
from kernelwright.dataset.samples import Sample
from kernelwright.dataset.splits import split_of
from kernelwright.llm.prompts import Prompts


def export(
    folders: Sequence[Path],
    out: Path,
    *,
    test_share: float,
    min_speedup: float,
    composition: Composition | None = None,
    prompts: Path | None = None,
    progress: Progress = silent,
) -> files.Summary:
    """Nothing of an earlier export is replaced until every run has been read and every row made."""
    templates, stores, dropped = Prompts(prompts), runs.stores_under(folders), Counter[str]()
    samples: list[Sample] = []
    for store in stores:
        progress(f"Reading {store}")
        samples += runs.samples_in(store, dropped)
    files.claim(out)
    with claimed(out):
        composed = paired_stores(composition, out / "composed", min_speedup, progress) if composition else []
        new = [store for store in composed if store.resolve() not in stores]
        samples += [each for store in new for each in runs.samples_in(store, dropped)]
        candidates = len(samples) + dropped.total()
        table: dict[tuple[str, str], list[rows.Row]] = defaultdict(list)
        tasks: dict[str, set[str]] = {split: set() for split in files.SPLITS}
        for group in cleaned(samples, dropped):
            setting = group[0].setting
            split = split_of(setting.source, test_share)
            for kind, row in _rows_of(group, min_speedup, templates):
                table[kind, split].append(row)
                tasks[split].add(setting.task_key)
        if not table:
            reasons = ", ".join(f"{reason.replace('_', ' ')}: {count}" for reason, count in (+dropped).items())
            cause = f"No row comes of the {candidates} candidates found" + f" (dropped: {reasons})" * bool(reasons)
            raise UsageError(cause, "Add runs with accepted kernels, or lower --min-speedup.")
        summary = files.Summary(
            rows={kind: {split: len(table[kind, split]) for split in files.SPLITS} for kind in files.KINDS},
            tasks={split: len(keys) for split, keys in tasks.items()},
            candidates=candidates,
            dropped=dict(sorted((+dropped).items())),
            composed=len(composed),
            test_share=test_share,
            min_speedup=min_speedup,
        )
        files.write(out, table, summary)
        return summary


def _rows_of(samples: list[Sample], min_speedup: float, prompts: Prompts) -> Iterator[tuple[str, rows.Row]]:
    for sample in curation.demonstrations(samples, min_speedup):
        yield "supervised", rows.supervised_row(sample, prompts)
    for sample in curation.improving_steps(samples):
        yield "steps", rows.step_row(sample, prompts)
    for winner, loser in curation.preferences(samples):
        yield "preferences", rows.preference_row(winner, loser, prompts)
