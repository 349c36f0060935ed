"""How the caller learns what the judge was doing when it could not go on."""

from typing import Self

from kernelwright.core.errors import JudgeError

RUNNING_REFERENCE = "Running the reference"
COMPILER_MODULES = ("torch._dynamo", "torch._inductor.compile_fx")
"""What the stage that builds a baseline imports."""


class Probing(str):
    """The line of progress with which a probe begins."""

    probe: str

    @classmethod
    def of(cls, probe: str) -> Self:
        line = cls(f"Checking {probe}")
        line.probe = probe
        return line


class ReferenceCrashed(JudgeError):
    """The reference spoiled the judge's GPU context."""
