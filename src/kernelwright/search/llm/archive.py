"""A MAP-Elites archive: the fastest attempt for each way of using memory, algorithm and synchronisation."""

import random
import re
from collections.abc import Iterable

from kernelwright.core.attempts import Attempt

Cell = tuple[int, ...]

AXES = (
    (
        ("", "reads memory plainly"),
        (
            r"\bsimd\b|_mm\d*_\w*load|vector_size|\bfloats\b|\b(float|half)(2|4|8|16)\b|\bvload|tl\.arange|BlockSpec",
            "loads and stores whole vectors",
        ),
        (r"__shared__|__local\b|tl\.dot|(?i:\btile)|\bscratch", "keeps tiles in shared memory or in cache"),
        (
            r"prefetch|cp\.async|num_stages|_mm\d*_stream|TensorDescriptor|tensor_descriptor|(?i:double.?buffer)",
            "blocks for registers and prefetches or pipelines its loads",
        ),
    ),
    (
        ("", "follows the reference step by step"),
        (r"(?i)fuse|(one|single).pass", "fuses its steps into one pass"),
        (r"(?i)online|welford|flash|running_(max|sum)|polynomial", "is reformulated, as an online algorithm is"),
        (r"(?i)winograd|\bfft|strassen|separable|precomput|algebra", "does less arithmetic than the reference"),
    ),
    (
        ("", "needs no synchronisation"),
        (r"__syncthreads|barrier|reduction\s*\(", "shares a reduction within a block or a team of threads"),
        (r"__shfl|sub_group|_reduce_\w+_p[sd]|\bacross\(|tl\.(sum|max|min)\(", "reduces across the lanes of a vector"),
        (r"(?i)atomic|partials?\b|split.?k", "splits a reduction into partial results and a second pass"),
    ),
)
"""For each level of each axis: what shows it in the source, and how to ask for it. A wrong guess costs only variety."""


def cell_of(code: str) -> Cell:
    return tuple(max(level for level, (sign, _) in enumerate(axis) if re.search(sign, code)) for axis in AXES)


def elites(ranking: Iterable[Attempt]) -> dict[Cell, Attempt]:
    """`ranking` has the fastest first."""
    found: dict[Cell, Attempt] = {}
    for attempt in ranking:
        found.setdefault(cell_of(attempt.code), attempt)
    return found


def direction(cell: Cell, archive: dict[Cell, Attempt], chance: random.Random) -> str:
    """A step along one axis. Empty cells are favoured, and so are levels that are fast elsewhere in the archive."""
    top = max(each.score for each in archive.values()) or 1
    steps = [(axis, level) for axis, now in enumerate(cell) for level in (now - 1, now + 1) if 0 <= level < 4]

    def appeal(axis: int, level: int) -> float:
        elsewhere = [each.score / top for other, each in archive.items() if other[axis] == level]
        is_empty = (*cell[:axis], level, *cell[axis + 1 :]) not in archive
        return max(elsewhere, default=0.5) + is_empty + (level > cell[axis])

    axis, level = chance.choices(steps, [appeal(*step) + 0.01 for step in steps])[0]
    return AXES[axis][level][1]
