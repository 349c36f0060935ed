"""A profile's timeline in Chrome's trace event format, which Perfetto opens."""

import json
from pathlib import Path
from typing import Any

from kernelwright.core.files import ensure_writable, write_atomically
from kernelwright.core.profile import Profile


def write_trace(profile: Profile, path: Path) -> None:
    tracks = {name: number for number, name in enumerate(sorted({span.track for span in profile.spans}), 1)}
    details = {kernel.name: kernel.resources.model_dump() for kernel in profile.kernels if kernel.resources}
    events: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "args": {"name": profile.name}}]
    events += [{"ph": "M", "name": "thread_name", "tid": tid, "args": {"name": name}} for name, tid in tracks.items()]
    for span in sorted(profile.spans, key=lambda span: (span.start_us, -span.duration_us)):
        place = {"tid": tracks[span.track], "ts": round(span.start_us, 3), "dur": round(span.duration_us, 3)}
        events.append({"ph": "X", "name": span.name, **place, "args": details.get(span.name, {})})
    ensure_writable(path.parent)
    write_atomically(path, json.dumps({"traceEvents": [each | {"pid": 1} for each in events], "displayTimeUnit": "ns"}))
