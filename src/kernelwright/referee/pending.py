"""A candidate that is still being made while its verdict begins."""

import time
from dataclasses import dataclass
from pathlib import Path

from kernelwright.core.errors import JudgeError
from kernelwright.core.files import write_atomically
from kernelwright.core.task import Candidate

POLL_S = 0.02


@dataclass(frozen=True)
class PendingCandidate:
    path: Path
    """Where it will be. Removing its folder calls the verdict off."""

    def deliver(self, candidate: Candidate) -> None:
        write_atomically(self.path, candidate.model_dump_json())

    def wait(self) -> Candidate:
        while not self.path.exists():
            if not self.path.parent.exists():
                raise JudgeError("The candidate never came")
            time.sleep(POLL_S)
        return Candidate.model_validate_json(self.path.read_bytes())
