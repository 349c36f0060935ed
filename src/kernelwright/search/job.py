"""What to optimise and where the result goes. Imports no torch, so a finished job is answered at once."""

import os
import platform
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from kernelwright import reports
from kernelwright.core.files import write_atomically
from kernelwright.core.policy import Policy
from kernelwright.core.record import digest_of
from kernelwright.core.report import Imports, Report
from kernelwright.core.task import Task
from kernelwright.core.version import source_digest
from kernelwright.search.evaluator import LOCAL, Evaluator
from kernelwright.store import STORE_FILE, Store

RESULT_FILE = "model_new.py"
MACHINE_SETTINGS = ("CXX", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")


@dataclass(frozen=True)
class OtherCall:
    """A further kind of call of the same module, which the result serves too."""

    task: Task
    policy: Policy
    frequency: int = 1


@dataclass(frozen=True)
class Job:
    task: Task
    policy: Policy
    out: Path
    budget_s: float
    language: str | None
    early_result: bool = True
    """Whether an untuned result is verified and written before tuning starts."""
    stage: str = ""
    """Tells the results of a later stage, such as a model's search, from the compiler's."""
    evaluator: Evaluator = LOCAL
    debug: Path | None = None
    """A folder for the compiler's stages."""
    frequency: int = 1
    others: tuple[OtherCall, ...] = ()

    def key(self, final: bool) -> str:
        machine = (platform.node(), os.cpu_count(), metadata.version("torch"), *map(os.environ.get, MACHINE_SETTINGS))
        asked = (self.task.digest, self.policy.digest, self.budget_s, self.language, self.stage)
        others = [(each.task.digest, each.policy.digest, each.frequency) for each in self.others]
        return digest_of(asked, self.frequency, others, machine, source_digest(), final)

    def stored(self, final: bool) -> tuple[str, Report] | None:
        """None too if a file that the search imported has changed since, such as a library of the user's own."""
        store, key = Store(self.out / STORE_FILE), self.key(final)
        imported = store.imports(key).stamps
        return store.find_result(key) if imported == _stamps(imported) else None

    def finished(self) -> tuple[str, Report] | None:
        """An earlier run's result, if there is no reason to search again."""
        found = self.stored(final=True)
        is_marred = found and (found[1].short_of_memory or found[1].lost_baselines)  # which may be mended by now
        return None if is_marred else found

    def publish(self, source: str, report: Report, final: bool) -> None:
        store, key = Store(self.out / STORE_FILE), self.key(final)
        store.append_imports(key, Imports(stamps=_stamps(_imported_files())))
        store.append_result(key, source, report)
        write_result(source, report, self.out)


def _imported_files() -> list[str]:
    """Without those of the packages that the key covers, or that only they use."""
    known = {*sys.stdlib_module_names, "kernelwright", "torch", "triton", "sympy", "mpmath", "networkx", "pydantic"}
    modules = (
        each for name, each in list(sys.modules.items()) if name.partition(".")[0] not in known and name[:1] != "_"
    )
    files = (getattr(each, "__dict__", {}).get("__file__") for each in modules)
    return [file for file in files if isinstance(file, str) and os.path.isfile(file)]


def _stamps(files: Iterable[str]) -> dict[str, tuple[int, int]]:
    found = {}
    for file in files:
        with suppress(OSError):
            status = os.stat(file)
            found[file] = (status.st_mtime_ns, status.st_size)
    return found


def write_result(source: str, report: Report, out: Path) -> None:
    write_atomically(out / RESULT_FILE, source)
    reports.write_report(report, out)
