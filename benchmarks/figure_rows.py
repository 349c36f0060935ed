"""The measured rows in benchmarks/figures/, and how a run of `kernelwright bench` gives new ones."""

import csv
import json
import sys
from decimal import Decimal
from pathlib import Path
from typing import Any

FIGURES = Path(__file__).parent / "figures"
PRECISIONS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "float64": "fp64"}

Row = dict[str, str]


def read(name: str, **wanted: str) -> list[Row]:
    with open(FIGURES / f"{name}.csv", newline="", encoding="utf-8") as file:
        return [row for row in csv.DictReader(file) if wanted.items() <= row.items()]


def three_digits(ms: float | None) -> str:
    return "" if ms is None else f"{Decimal(f'{ms:.2e}'):f}"


def mib(size: int | None) -> str:
    return "" if size is None else f"{max(size / 2**20, 0.1):.{1 if size < 10 * 2**20 else 0}f}"


def measured(outcome: dict[str, Any], policy: dict[str, Any], run: Path) -> Row:
    """Every field that a verdict can fill. Each file keeps those that it has a column for."""
    search = json.loads((run / outcome["folder"] / "report.json").read_text(encoding="utf-8"))
    task, title = outcome["name"].rpartition("/")[2], ""
    if task.isdigit():  # one shape of an operator
        task = "/".join(outcome["name"].split("/")[-2:])
    elif outcome["level"]:
        number, _, title = task.partition("_")
        task = f"{outcome['level']}/{number}"
    notes = {
        "no win": not outcome["improved"],
        "original returned": outcome["unchanged"],
        "degenerate": outcome["degenerate"],
        "lost baseline": outcome["lost_baselines"],
        "algebraic": outcome["algebraic"],
        "CUDA C++": any(kernel["language"] == "cuda" for kernel in search["kernels"]),
        "graph replay": "CUDA graph" in search["method"],
    }
    baselines, precision = outcome["baselines_ms"], PRECISIONS[policy["dtype"] or "float32"]
    precision = "its own" if outcome["name"].rpartition("/")[2].isdigit() and not policy["dtype"] else precision
    best = min(baselines, key=baselines.get)
    return {
        "task": f"{task}, with backward" if policy["backward"] else task,
        "title": " ".join(title.replace("_", " ").split()),
        "precision": "tf32" if policy["allow_tf32"] and precision == "fp32" else precision,
        "baseline": best,
        "baseline_ms": three_digits(baselines[best]),
        "eager_ms": three_digits(baselines.get("eager")),
        "compile_ms": three_digits(baselines.get("compile")),
        "ours_ms": three_digits(outcome["time_ms"]),
        "speedup": f"{outcome['speedup']:.2f}",
        "roofline_percent": f"{100 * outcome['roofline']['share']:.0f}" if outcome["roofline"] else "",
        "ours_mib": mib(outcome["peak_memory_bytes"]),
        "eager_mib": mib(outcome["eager_peak_memory_bytes"]),
        "left_to_pytorch": "All" if outcome["unchanged"] else ", ".join(x["op"] for x in search["left_to_pytorch"]),
        "notes": "; ".join(note for note, applies in notes.items() if applies),
    }


def take(run: Path, name: str, command: str, hardware: str | None) -> None:
    report, stored = json.loads((run / "report.json").read_text(encoding="utf-8")), read(name)
    if report["mode"] != "optimize" or "compile" not in report["policy"]["baselines"]:
        sys.exit(f"{run} is not comparable: the tables hold the compiler's results, timed against torch.compile too.")
    known = (row["hardware"] for row in stored if row["hardware"] in report["hardware"].split())
    hardware = hardware or next(known, report["hardware"])
    rows, path = {(row["task"], row["precision"]): row for row in stored}, FIGURES / f"{name}.csv"
    fields = path.read_text(encoding="utf-8").partition("\n")[0].split(",")
    for outcome in report["tasks"]:
        if outcome["verdict"] != "accepted" or not outcome["speedup"]:
            print(f"{outcome['name']} has no verified time, so its row is as it was.", file=sys.stderr)
            continue
        row = measured(outcome, report["policy"], run) | {"hardware": hardware, "command": command}
        rows[row["task"], row["precision"]] = row
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, fields, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows.values())
