"""Runs a language's toolchain and build check in workers, so that no driver or compiler loads in the caller."""

import ast
import os
import tempfile
from collections.abc import Sequence

from kernelwright import languages
from kernelwright.core.errors import KernelwrightError, UsageError
from kernelwright.core.record import Progress
from kernelwright.toolchain import readable, sandbox, workers

TIMEOUT_S = 120
MAX_LOG_CHARS = 4000


def toolchain(name: str) -> str:
    """What builds this language here. Raises UsageError if nothing does."""
    return str(workers.call(f"{__name__}:_toolchain", name, timeout_s=TIMEOUT_S))


def _toolchain(name: str, progress: Progress) -> str:
    try:
        return languages.find(name).toolchain()
    except KernelwrightError:
        raise
    except Exception as error:
        raise UsageError(f"Cannot build {name} kernels: {error}") from None


def syntax_error(source: str) -> str | None:
    try:
        ast.parse(source)
    except SyntaxError as error:
        return f"SyntaxError at line {error.lineno}: {error.msg}\n{(error.text or '').rstrip()}"
    except (ValueError, RecursionError, MemoryError) as error:
        return f"Python cannot parse the file: {error}"
    return None


def build_error(name: str, source: str, timeout_s: float = TIMEOUT_S, allow_read: Sequence[str] = ()) -> str | None:
    """The compiler's complaint about a candidate, found without running it. None leaves the rest to the referee."""
    return syntax_error(source) or _ask_confined(name, "check", source, timeout_s, allow_read) or None


def remarks(name: str, source: str, allow_read: Sequence[str] = ()) -> str:
    """What the compiler says of the code that it made for a candidate, if the language can tell."""
    return _ask_confined(name, "remarks", source, TIMEOUT_S, allow_read) if languages.find(name).remarks else ""


def _ask_confined(name: str, function: str, source: str, timeout_s: float, allow_read: Sequence[str]) -> str:
    with tempfile.TemporaryDirectory(prefix="kernelwright-") as scratch:
        try:
            log = workers.call(
                f"{__name__}:_confined", name, function, source, scratch, allow_read, timeout_s=timeout_s
            )
        except workers.WorkerDied:
            return ""
    return str(log or "").strip()[:MAX_LOG_CHARS]


def _confined(
    name: str, function: str, source: str, scratch: str, allow_read: Sequence[str], progress: Progress
) -> str | None:
    """A compiler reads what the source tells it to, so it is confined as a candidate is."""
    environment, reads = sandbox.environment(scratch), readable.software().with_(allow_read)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = scratch
    sandbox.confine(scratch, (), sandbox.default_memory_limit(), reads)
    return getattr(languages.find(name), function)(source)
