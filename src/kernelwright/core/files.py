"""Writing files so that a crash never leaves half of one, and no run replaces those of another."""

import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from kernelwright.core.errors import UsageError

LOCK_FILE = ".kernelwright.lock"


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace `path` in one step. Text is written as UTF-8, with its line ends untouched."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with open(temporary, "xb") as stream:
            stream.write(content.encode() if isinstance(content, str) else content)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(temporary, path)
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}", "Choose a writable folder with free space."
        ) from None
    finally:
        if os.path.lexists(temporary):
            temporary.unlink()


def ensure_writable(folder: Path) -> Path:
    """Create `folder` if need be and prove that it takes files, before any work is spent."""
    probe = folder / f".probe.{secrets.token_hex(4)}.tmp"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe.touch(exist_ok=False)
        probe.unlink()
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"Cannot write to the folder {folder}: {reason}", "Choose a writable folder.") from None
    return folder


@contextmanager
def claimed(folder: Path, patience_s: float = 0.0) -> Iterator[Path]:
    """Create `folder` if need be, and keep every other run out of it. A killed holder gives it up."""
    path, deadline = ensure_writable(folder).absolute() / LOCK_FILE, time.monotonic() + patience_s
    while (descriptor := _locked(path)) is None:
        if time.monotonic() >= deadline:
            raise UsageError(f"Another run is writing to {folder}", "Wait, or choose another folder.")
        time.sleep(0.02)
    try:
        yield folder
    finally:
        with suppress(OSError):
            path.unlink()
        os.close(descriptor)


def _locked(path: Path) -> int | None:
    while True:
        try:
            with open(path, "ab") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                with suppress(FileNotFoundError):  # its last holder has just removed it
                    if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                        return os.dup(file.fileno())
        except BlockingIOError:
            return None
        except OSError as error:
            raise UsageError(f"Cannot lock {path}: {error.strerror}", "Choose another folder.") from None


def cache_folder(*parts: str) -> Path:
    """A folder under the user's cache, for things that can be made again."""
    folder = Path(os.environ.get("KERNELWRIGHT_CACHE") or user_cache_path("kernelwright")).absolute().joinpath(*parts)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"Cannot create the cache folder {folder}: {error.strerror}", "Set KERNELWRIGHT_CACHE to a writable folder."
        ) from None
    return folder
