"""A profile's timeline in Chrome's trace event format, which Perfetto opens."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from kernelwright.core.files import ensure_writable, write_atomically
from kernelwright.core.profile import Profile, Span


def _nested(spans: Iterable[Span]) -> Iterator[Span]:
    """The format's slices must nest. A kernel that starts before the last has ended goes on a further track."""
    ends: dict[str, list[int]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: (span.start_us, -span.duration_us)):
        start, end = round(1000 * span.start_us), round(1000 * (span.start_us + span.duration_us))
        for number in count(1):
            track = span.track + f" ({number})" * (number > 1)
            ends[track] = [each for each in ends[track] if each > start]
            if all(end <= each for each in ends[track]):
                break
        ends[track].append(end)
        yield span.with_(track=track, start_us=start / 1000, duration_us=(end - start) / 1000)


def write_trace(profile: Profile, path: Path) -> None:
    spans = list(_nested(profile.spans))
    tracks = {name: number for number, name in enumerate(sorted({span.track for span in spans}), 1)}
    details = {kernel.name: kernel.resources.model_dump() for kernel in profile.kernels if kernel.resources}
    events: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "args": {"name": profile.name}}]
    events += [{"ph": "M", "name": "thread_name", "tid": tid, "args": {"name": name}} for name, tid in tracks.items()]
    for span in spans:
        place = {"tid": tracks[span.track], "ts": span.start_us, "dur": span.duration_us}
        events.append({"ph": "X", "name": span.name, **place, "args": details.get(span.name, {})})
    ensure_writable(path.parent)
    write_atomically(path, json.dumps({"traceEvents": [each | {"pid": 1} for each in events], "displayTimeUnit": "ns"}))
