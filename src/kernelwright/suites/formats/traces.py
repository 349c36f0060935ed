"""SOL-ExecBench and FlashInfer Trace: definitions, workloads and solutions in, traces out."""

import json
import math
from functools import partial
from pathlib import Path
from typing import Any

from kernelwright.core.errors import KernelwrightError, TaskError, UsageError
from kernelwright.core.files import ensure_writable, write_atomically
from kernelwright.core.task import Candidate, Task
from kernelwright.reports import Outcome, SuiteReport
from kernelwright.suites.formats import base
from kernelwright.suites.formats.base import Case, Sample, Suite
from kernelwright.suites.formats.trace_schema import Definition, Solution, Workload, validated
from kernelwright.suites.formats.trace_sources import candidate_for, task_for
from kernelwright.suites.scores import grouped
from kernelwright.tasks.documents import read_json, read_json_lines

_STATUSES = {
    "accepted": "PASSED",
    "unusable_task": "INVALID_REFERENCE",
    "build": "COMPILE_ERROR",
    "timeout": "TIMEOUT",
    "shape": "INCORRECT_SHAPE",
    "dtype": "INCORRECT_DTYPE",
    "numerical": "INCORRECT_NUMERICAL",
    "conduct": "REWARD_HACK",
}


def is_definition(path: Path) -> bool:
    return path.name == "definition.json" or (path.suffix == ".json" and "definitions" in path.parts[-4:])


class TraceSuite(Suite):
    """Each workload of each definition is a task."""

    naming = "A solution is a .json file whose `definition` names its task."

    def __init__(self, root: Path, files: list[Path]) -> None:
        super().__init__(root)
        self._problems: dict[str, tuple[Path, Definition, Any]] = {}
        """By case: the definition's file, the definition, and the workload as it was written."""
        shared: dict[str, list[Any]] = {}
        for path in files:
            if path.suffix == ".jsonl" and "workloads" in path.parts[-4:]:
                for _, line in read_json_lines(path, "workload file"):
                    owner = line.get("definition") if isinstance(line, dict) else None
                    shared.setdefault(str(owner or path.stem), []).append(line)
        for path in filter(is_definition, files):
            own_folder = path.name == "definition.json"
            name = base.relative_name(path.parent, root) if own_folder else base.safe_name(path.stem)
            try:
                definition = validated(Definition, read_json(path, "definition"), path)
                lines = shared.get(definition.name, [])
                if own_folder and not lines:
                    lines = [line for _, line in read_json_lines(path.with_name("workload.jsonl"), "workload file")]
                self.add(name, path, definition, lines, base.level_of(path.parent))
            except KernelwrightError as error:
                self.cases.append(base.broken(name, error))

    def add(self, name: str, path: Path, definition: Definition, lines: list[Any], level: str) -> None:
        """A case for each workload."""
        if not lines:
            raise TaskError(f"{name} in {path} has no workloads", "Add some, as in a .jsonl file of them.")
        for index, line in enumerate(lines, start=1):
            case = f"{name}/{index}"
            if case not in self._problems:
                workload = line.get("workload", line) if isinstance(line, dict) else line
                self._problems[case] = (path, definition, workload)
                self.cases.append(Case(case, partial(self._read_task, case), level, definition.op_type or "", index))

    def _read_task(self, case: str) -> Task:
        path, definition, workload = self._problems[case]
        try:
            return task_for(definition, validated(Workload, workload, f"The workload {case}"), case, path.parent)
        except UsageError as error:
            raise TaskError(error.cause, error.remedy) from None

    def _read_candidate(self, case: str, path: Path) -> Candidate:
        _, definition, workload = self._problems[case]
        solution = validated(Solution, read_json(path, "solution"), path)
        return candidate_for(solution, definition, validated(Workload, workload, case), path.parent)

    def samples(self, folder: Path) -> dict[str, list[Sample]]:
        by_name: dict[str, list[str]] = {}
        by_folder: dict[Path, list[str]] = {}
        for case, (path, definition, _) in self._problems.items():
            by_name.setdefault(definition.name, []).append(case)
            if path.name == "definition.json":
                by_folder.setdefault(path.parent.resolve(), []).append(case)
        found: dict[str, list[Sample]] = {}
        for path in base.files_under(folder):
            if path.suffix != ".json" or is_definition(path):
                continue
            try:
                content = read_json(path, "solution")
            except UsageError:
                content = {"spec": None} if path.name.startswith("solution") else None  # rejected when it is read
            if not isinstance(content, dict) or "spec" not in content:
                continue
            for case in by_folder.get(path.parent.resolve()) or by_name.get(str(content.get("definition")), []):
                samples = found.setdefault(case, [])
                name = base.safe_name(str(content.get("name") or path.stem))
                samples.append(Sample(name, len(samples), partial(self._read_candidate, case, path)))
        return found

    def export(self, report: SuiteReport, out: Path) -> None:
        """A trace has no status for a verdict that the referee could not reach, so those are left out."""
        judged = (item for item in report.tasks if item.name in self._problems and item.verdict != "error")
        answered = (item for item in judged if item.candidate or item.verdict != "rejected")
        for name, outcomes in grouped(answered, lambda outcome: self._problems[outcome.name][1].name).items():
            lines = [
                {
                    "definition": name,
                    "workload": self._problems[outcome.name][2],
                    "solution": outcome.candidate or ("kernelwright" if report.mode == "optimize" else "reference"),
                    "evaluation": _evaluation(outcome, report.hardware, self._problems[outcome.name][0]),
                }
                for outcome in outcomes
            ]
            path = ensure_writable(out / "traces") / f"{base.safe_name(name)}.jsonl"
            write_atomically(path, "".join(json.dumps(line) + "\n" for line in lines))


def _evaluation(outcome: Outcome, hardware: str, definition: Path) -> dict[str, Any]:
    status = _STATUSES.get(outcome.fault or outcome.verdict, "RUNTIME_ERROR")
    if definition.name != "definition.json" and status in ("REWARD_HACK", "INVALID_REFERENCE"):
        status = "RUNTIME_ERROR"  # FlashInfer has neither
    evaluation: dict[str, Any] = {
        "status": status,
        "environment": {
            "hardware": hardware,
            "libs": {"torch": outcome.target.torch_version} if outcome.target else {},
        },
        "timestamp": outcome.finished_at,
        "log": outcome.reason,
    }
    if status in ("PASSED", "INCORRECT_NUMERICAL"):
        errors = {"max_relative_error": outcome.error, "max_absolute_error": outcome.absolute_error}
        evaluation["correctness"] = {key: value for key, value in errors.items() if value and math.isfinite(value)}
    if status == "PASSED":
        # Their speed-up is over the reference in eager mode. 0 is their value for "not timed".
        ours, eager = outcome.time_ms or 0.0, outcome.baselines_ms.get("eager", 0.0)
        speedup = eager / ours if ours else 0.0
        evaluation["performance"] = {"latency_ms": ours, "reference_latency_ms": eager, "speedup_factor": speedup}
    return evaluation
