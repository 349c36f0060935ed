"""Folders of Python tasks: our own, KernelBench's and MultiKernelBench's."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from kernelwright import tasks
from kernelwright.core.errors import KernelwrightError, UsageError
from kernelwright.core.task import Candidate, Task
from kernelwright.reports import Outcome, SuiteReport
from kernelwright.suites.formats import base
from kernelwright.suites.formats.base import Case, Sample, Suite
from kernelwright.suites.scores import grouped, pass_at, sample_counts
from kernelwright.tasks.text import read_text

_RUN_FILE = re.compile(r"level_(\d+)_problem_(\d+)_sample_(\d+)_kernel\.py")
_CATEGORIES = {
    "recurrent": r"\.(LSTM|GRU|RNN)\w*\(",
    "attention": r"MultiheadAttention|scaled_dot_product|\.Transformer\w*\(",
    "convolution": r"\.[cC]onv(Transpose|_transpose)?\dd\(",
    "matmul": r"\.(matmul|b?mm|addmm|einsum|[lL]inear)\(|[\w)] @ ",
    "loss": r"Loss\(|_loss\(|cross_entropy\(|kl_div\(",
    "normalization": r"[nN]orm(\dd|alize)?\(|[sS]oftmax\(",
    "pooling": r"[pP]ool\dd\(",
    "reduction": r"\.(cum)?(sum|prod|mean|var|std|logsumexp|a?(rg)?m(ax|in))\(",
}
"""For tasks that no folder sorts: the first kind of op that the source calls."""


class PythonSuite(Suite):
    naming = (
        "Name each like its task: NAME.py, NAME_2.py, NAME/model_new.py, NAME.txt, "
        "or level_1_problem_19_sample_0_kernel.py."
    )

    def __init__(self, root: Path, files: list[Path]) -> None:
        super().__init__(root)
        self._has_replies = False
        self._task_files: set[Path] = set()
        imported: set[Path] = set()
        unread: list[tuple[Path, Case]] = []
        files = [path for path in files if path.suffix.lower() == ".py"]
        sorted_by_folder = any(path.parent != root and not base.level_of(path.parent) for path in files)
        for path in files:
            name, level = base.relative_name(path.with_suffix(""), root), base.level_of(path.parent)
            try:
                task = tasks.read_task(path)
            except KernelwrightError:
                task = None
            number = re.match(r"([0-9]{1,9})(?:_|$)", path.stem)
            kind = category_of(task.source) if task else ""
            category = base.safe_name(path.parent.name) if sorted_by_folder and path.parent != root else kind
            case = Case(name, partial(tasks.read_task, path), level, category, int(number[1]) if number else None)
            if task:
                imported |= {path.parent / sibling for sibling in task.siblings}
            if _meant_as_task(path, task):
                self.cases.append(case)
                self._task_files.add(path.resolve())
                unread += [] if task else [(path, case)]
        helpers = {case.name for path, case in unread if path in imported}
        self.cases = [case for case in self.cases if case.name not in helpers]

    def samples(self, folder: Path) -> dict[str, list[Sample]]:
        files = [path for path in base.files_under(folder, [self.root]) if path.suffix.lower() in (".py", ".txt")]
        files = [path for path in files if path.resolve() not in self._task_files]
        by_stem: dict[str, list[Case]] = {}
        by_number: dict[int | None, list[Case]] = {}
        for case in self.cases:
            by_stem.setdefault(case.name.rpartition("/")[2], []).append(case)
            by_number.setdefault(case.number, []).append(case)
        levels = {match[1] for path in files if (match := _RUN_FILE.fullmatch(path.name))}
        found: dict[str, list[Sample]] = {}
        for path in files:
            number = None
            if match := _RUN_FILE.fullmatch(path.name):
                number, only_level = int(match[3]), match[1] if len(levels) == 1 else None
                numbered = by_number.get(int(match[2]), [])
                owners = [case for case in numbered if (re.sub(r"\D", "", case.level) or only_level) == match[1]]
            else:
                owners = _owners(path.absolute(), by_stem)
            for case in owners:
                samples = found.setdefault(case.name, [])
                if number is None or any(sample.number == number for sample in samples):
                    number = max((sample.number + 1 for sample in samples), default=0)
                is_reply = path.suffix.lower() == ".txt"
                self._has_replies |= is_reply
                read = partial(_read_reply if is_reply else tasks.read_candidate, path)
                samples.append(Sample(base.relative_name(path, folder), number, read))
        return found

    def export(self, report: SuiteReport, out: Path) -> None:
        numbers = {case.name: case.number for case in self.cases}
        if self._has_replies:
            answered = (outcome for outcome in report.tasks if outcome.candidate)
            for run, outcomes in grouped(answered, lambda outcome: _run_of(outcome.candidate or "")).items():
                results = {item.name.rpartition("/")[2]: _multikernelbench_result(item, report) for item in outcomes}
                base.write_json(out / run / "result.json", results)
        numbered = (outcome for outcome in report.tasks if numbers[outcome.name] is not None)
        levels = grouped(numbered, lambda outcome: outcome.level)
        several = len({case.level for case in self.cases if case.number is not None}) > 1
        for level, outcomes in levels.items():
            problems = grouped(outcomes, lambda outcome: str(numbers[outcome.name]))
            folder = out / level if several else out  # the level is not in the file
            rows = {key: [_kernelbench_result(item, report) for item in group] for key, group in problems.items()}
            base.write_json(folder / "eval_results.json", rows)
            if any(len(group) > 1 for group in problems.values()):
                base.write_json(folder / "pass_at_k_results.json", _pass_at_k_results(problems))


def category_of(source: str) -> str:
    code = re.sub(r'(?s)""".*?"""|#[^\n]*', "", source)
    return next((name for name, pattern in _CATEGORIES.items() if re.search(pattern, code)), "other")


def _meant_as_task(path: Path, task: Task | None) -> bool:
    """A broken task counts as a failure. A helper or a candidate beside the tasks does not."""
    if task:
        return not re.search(r"^class ModelNew\b", task.source, re.MULTILINE)
    try:
        text = read_text(path, "file", UsageError)
    except UsageError:
        return True
    return not text.strip() or ("ModelNew" not in text and bool(re.search(r"\b(class Model|def get_inputs)\b", text)))


def _owners(path: Path, by_stem: dict[str, list[Case]]) -> list[Case]:
    """The task that a file is named after. Where several share a name, the folders decide."""
    names = [path.stem, re.sub(r"_\d+$", "", path.stem)]
    cases = next((by_stem[name] for name in names if name in by_stem), [])
    if not cases and path.suffix == ".py" and path.parent.name in by_stem and _mentions_candidate(path):
        cases = by_stem[path.parent.name]
    if len(cases) > 1:
        cases = [case for case in cases if set(case.name.split("/")[:-1]) <= set(path.parts)]
    return sorted(cases, key=lambda case: len(case.name))[-1:]


def _mentions_candidate(path: Path) -> bool:
    try:
        return path.stem == "model_new" or "ModelNew" in read_text(path, "file", UsageError)
    except UsageError:
        return True


def _read_reply(path: Path) -> Candidate:
    """A language model's raw reply: the code is its first fenced block, or all of it."""
    candidate = tasks.read_candidate(path)
    block = re.search(r"```(?:[\w+]*[ \t]*\n)?(.*?)```", candidate.source, re.DOTALL)
    return candidate.with_(source=block[1].strip() + "\n") if block else candidate


def _run_of(candidate: str) -> str:
    return "/".join(part for part in candidate.split("/")[:-1] if re.fullmatch(r"run\d+", part))


def _kernelbench_result(outcome: Outcome, report: SuiteReport) -> dict[str, Any]:
    machine = {"hardware": report.hardware, "device": outcome.target.device if outcome.target else report.policy.device}
    stats, built = base.runtime_stats(outcome), base.was_built(outcome)
    metadata: dict[str, Any] = {**machine, "kernelwright_verdict": outcome.verdict}
    if not outcome.accepted:
        key = "runtime_error" if outcome.fault in ("runtime", "timeout") else "correctness_issue"
        metadata[key if built else "compilation_error"] = outcome.reason
    if outcome.kernelbench:
        metadata["kernelbench_rules"] = outcome.kernelbench.model_dump()
    return {
        "sample_id": outcome.sample,
        "compiled": built,
        "correctness": outcome.accepted,
        "metadata": metadata,
        "runtime": stats.get("mean", -1.0),
        "runtime_stats": stats | machine if stats else {},
    }


def _pass_at_k_results(problems: dict[str, list[Outcome]]) -> dict[str, Any]:
    counts = {key: (len(group), sum(item.accepted for item in group)) for key, group in problems.items()}
    ks = sample_counts(max(total for total, _ in counts.values()))
    return {
        "averages": {f"avg_pass@{k}": sum(pass_at(k, *pair) for pair in counts.values()) / len(counts) for k in ks},
        "metadata": {
            "total_problems": len(counts),
            "problems_with_samples": len(counts),
            "total_evaluated_samples": sum(total for total, _ in counts.values()),
            "total_correct_samples": sum(right for _, right in counts.values()),
            **{f"pass@{k}_count": len(counts) for k in ks},
        },
        "problems": {
            key: {
                "total_samples": total,
                "correct_samples": right,
                **{f"pass@{k}": pass_at(k, total, right) for k in ks},
            }
            for key, (total, right) in counts.items()
        },
    }


def _multikernelbench_result(outcome: Outcome, report: SuiteReport) -> dict[str, Any]:
    built = base.was_built(outcome)
    result = {
        "compiled": built,
        "correctness": outcome.accepted,
        "performance": base.runtime_stats(outcome) or None,
        "hardware": report.hardware,
        "cheating": outcome.fault == "conduct",
    }
    if not outcome.accepted:
        result["correctness_info" if built else "compile_info"] = outcome.reason
    if result["cheating"]:
        result["cheating_info"] = outcome.reason
    return result
