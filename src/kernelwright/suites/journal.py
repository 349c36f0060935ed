"""A suite's finished verdicts, one JSON line each, so that a killed run resumes where it stopped."""

import fcntl
import json
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

from kernelwright.core.errors import UsageError
from kernelwright.reports import Outcome

JOURNAL_FILE = "journal.jsonl"
FORMAT = 1


class Journal:
    """Locks its folder against a second run. Only the lines' places are held in memory."""

    def __init__(self, out: Path) -> None:
        self.path = out / JOURNAL_FILE
        self._lock = threading.Lock()
        self._places: dict[str, tuple[int, int]] = {}
        try:
            self._file = open(self.path, "a+b")  # noqa: SIM115 - closed by __exit__
        except OSError as error:
            raise UsageError(f"Cannot write {self.path}: {error.strerror}", "Choose another folder.") from None
        try:
            self._claim()
            self._index()
        except BaseException:
            self._file.close()
            raise

    def _claim(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"Another run is writing to {self.path.parent}", "Wait, or choose another folder."
            ) from None

    def _index(self) -> None:
        self._file.seek(0)
        offset, line = 0, b"\n"
        for line in self._file:
            with suppress(ValueError, KeyError, TypeError, RecursionError):  # a line torn by a kill
                entry = json.loads(line)
                if entry["format_version"] > FORMAT:
                    cause = f"{self.path} has format {entry['format_version']}; this release reads {FORMAT}"
                    raise UsageError(cause, "Upgrade kernelwright.")
                self._places[entry["key"]] = (offset, len(line))
            offset += len(line)
        if not line.endswith(b"\n"):
            self._file.write(b"\n")

    def find(self, key: str) -> Outcome | None:
        if key in self._places:
            offset, length = self._places[key]
            with suppress(ValueError, KeyError, RecursionError):
                return Outcome.model_validate(json.loads(os.pread(self._file.fileno(), length, offset))["outcome"])
        return None

    def append(self, key: str, outcome: Outcome) -> None:
        line = f'{{"format_version": {FORMAT}, "key": "{key}", "outcome": {outcome.model_dump_json()}}}\n'
        try:
            with self._lock:
                self._file.write(line.encode())
                self._file.flush()
                os.fsync(self._file.fileno())
        except OSError as error:
            raise UsageError(f"Cannot write {self.path}: {error.strerror}", "Free some space and run again.") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock, suppress(OSError):
            self._file.close()
