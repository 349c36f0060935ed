"""Dropping degenerate tasks and duplicates, across all the runs."""

from collections import Counter, defaultdict
from dataclasses import replace

from kernelwright.dataset.samples import Sample
from kernelwright.search.llm.duplicates import fingerprint


def cleaned(samples: list[Sample], dropped: Counter[str]) -> list[list[Sample]]:
    """The samples of each setting, in an order that does not depend on that of the runs."""
    degenerate = {each.setting.task_key for each in samples if each.verdict.degenerate}
    settings: dict[str, dict[str, list[Sample]]] = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        if sample.setting.task_key in degenerate:
            dropped["degenerate"] += 1
        else:
            settings[sample.setting.key][fingerprint(sample.answer)].append(sample)
    dropped["duplicate"] += sum(len(twins) - 1 for codes in settings.values() for twins in codes.values())
    return [[_one_of(codes[code]) for code in sorted(codes)] for _, codes in sorted(settings.items())]


def _one_of(twins: list[Sample]) -> Sample:
    """The least reasoned, with the worst verdict: one rejection outweighs any luck."""
    worst = min(twins, key=lambda each: (each.verdict.accepted, each.speedup, each.verdict.reason))
    briefest = min(twins, key=lambda each: (each.reasoning_chars, each.setting.name, each.author, each.code))
    return replace(briefest, verdict=worst.verdict)
