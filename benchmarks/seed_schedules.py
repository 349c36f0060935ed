"""Adds the tuned schedules of results to the table of seeds that ships with the compiler.

python benchmarks/seed_schedules.py runs/models/*/report.json

Use results that were tuned on an idle GPU. A later one replaces an earlier one of the same kind.
"""

import csv
import sys
from collections import Counter
from pathlib import Path

from kernelwright.compiler.codegen.seeds import TABLE
from kernelwright.core.report import Report

LEAST_TRIALS = 5

if __name__ == "__main__":
    with TABLE.open(encoding="utf-8") as file:
        rows = {row["kind"]: row["schedule"] for row in csv.DictReader(file)}
    for path in sys.argv[1:]:
        report = Report.model_validate_json(Path(path).read_bytes())
        trials = Counter(each.subject for each in report.trials)
        kernels = {each.name: each for each in report.kernels if each.kind and trials[each.name] >= LEAST_TRIALS}
        # The tuner takes the costliest first.
        rows |= {kernels[name].kind: kernels[name].schedule for name in reversed(trials) if name in kernels}
    with TABLE.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("kind", "schedule"), *sorted(rows.items())])
