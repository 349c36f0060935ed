"""Showing long work to someone who is watching."""

import contextlib
import shutil
import sys
import time
from collections.abc import Iterator

from kernelwright.core.record import Progress, silent
from kernelwright.reports.wording import printable


@contextlib.contextmanager
def status_line() -> Iterator[Progress]:
    """One line that is written over, in a terminal or a notebook. A log gets nothing."""
    stream, started, width = sys.stderr, time.monotonic(), min(shutil.get_terminal_size().columns, 120) - 1
    if not (stream and (stream.isatty() or "ipykernel" in sys.modules)):
        yield silent
        return

    def show(line: str) -> None:
        text = f"kernelwright, {time.monotonic() - started:.0f} s: {' '.join(printable(line).split())}"
        print(f"\r{text[:width]:{width}}", end="", file=stream, flush=True)

    try:
        yield show
    finally:
        print(f"\r{'':{width}}\r", end="", file=stream, flush=True)
