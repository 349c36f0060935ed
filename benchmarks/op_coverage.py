"""Which entries of PyTorch's op_db become kernels on a CPU. It writes benchmarks/figures/op_coverage.csv.

Each entry is planned on its largest sample that is not empty, in float32 if it takes that. If it has kernels, they are
built, run and compared with eager on that sample. op_db.py draws other samples, types and layouts.
"""

import argparse
import csv
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from compiling import plan_for
from op_samples import DTYPES, OPS, compared, function_of

from kernelwright.compiler.frontend.guards import NotCapturable

TABLE = Path(__file__).parent / "figures" / "op_coverage.csv"


def _gives_elements(function: Any, tensors: list[torch.Tensor]) -> bool:
    results = tree_leaves(function(*(each.clone() for each in tensors)))
    return all(each.numel() for each in results if isinstance(each, torch.Tensor))


def coverage(op: Any) -> tuple[str, str]:
    """The outcome, and the ops that are left to PyTorch."""
    torch.manual_seed(0)
    dtype = next((each for each in DTYPES if each in op.supported_dtypes("cpu")), None)
    calls = list(filter(None, (function_of(op, each) for each in (op.sample_inputs("cpu", dtype) if dtype else ()))))
    if not calls:
        return "no sample", ""
    calls.sort(key=lambda call: (all(x.numel() for x in call[1]), sum(x.numel() for x in call[1])), reverse=True)
    function, tensors = next((call for call in calls if _gives_elements(*call)), calls[0])
    try:
        plan = plan_for(function, tuple(tensors), "cpp")
    except NotCapturable:
        return "not captured", ""
    steps = (step for program in plan.programs for step in program.steps)
    left = " ".join(sorted({x.call.function.split(".")[1] for x in steps if hasattr(x, "call") and x.call.reason}))
    if plan.kernels:
        outcome = compared(op, function, tensors, False, op.formatted_name, "cpp")
        if outcome.fault or not outcome.ran_kernels:
            print(outcome.fault or "Its kernels did not run", file=sys.stderr)
            return "wrong" if outcome.fault else "not run", left
        return "kernels and library calls" if left else "kernels", left
    return "library calls" if left else "no work", left


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("entries", nargs="*", help="plan only these again, and keep the other rows")
    entries = parser.parse_args().entries
    if unknown := set(entries) - {op.formatted_name for op in OPS}:
        parser.error(f"op_db has no entry {min(unknown)}")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    rows = {row[0]: row[1:] for row in list(csv.reader(TABLE.read_text().splitlines()))[1:]} if entries else {}
    for op in (each for each in OPS if each.formatted_name in entries or not entries):
        rows[op.formatted_name] = list(coverage(op))
        print(op.formatted_name, *rows[op.formatted_name], sep=",", flush=True)
    with open(TABLE, "w", newline="", encoding="utf-8") as file:
        lines = [[name, *rest] for name, rest in sorted(rows.items())]
        csv.writer(file, lineterminator="\n").writerows([["entry", "outcome", "left"], *lines])
    if failed := [name for name, (outcome, _) in rows.items() if outcome in ("wrong", "not run")]:
        sys.exit(f"Wrong, or not run: {' '.join(failed)}")


if __name__ == "__main__":
    main()
