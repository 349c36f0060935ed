"""Renders the docs' tables of figures from the measured rows in benchmarks/figures/.

python benchmarks/tables.py            # rewrite whatever stands between <!-- figures: NAME --> and <!-- end -->
python benchmarks/tables.py --check    # fail if a page is out of date
python benchmarks/tables.py --take RUN --into FILE --command COMMAND [--hardware NAME]

The last stores the rows of a `kernelwright bench` run first. Each replaces the row of its task and precision.
"""

import argparse
import re
import statistics
import sys
from collections.abc import Callable, Iterable
from decimal import Decimal
from pathlib import Path

from figure_rows import Row, read, take

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
BENCH_FILES = ("atrex", "examples", "kernelbench", "workloads", "workloads_unseen")
MEMORY_BOUND = {*range(19, 50), *range(51, 54), *range(88, 97), *range(98, 101)}
"""The ids in KernelBench's level 1 that have no GEMM or convolution."""

Columns = dict[str, str | Callable[[Row], str]]
"""By heading: a field's name, or a function of the row."""


def grouped(rows: Iterable[Row], *fields: str) -> dict[tuple[str, ...], list[Row]]:
    groups: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[field] for field in fields), []).append(row)
    return groups


# Scores, by the rules of docs/suites.md


def has(row: Row, *notes: str) -> bool:
    return any(note in row.get("notes", "").split("; ") for note in notes)


def scored(rows: list[Row]) -> list[Row]:
    return [row for row in rows if not has(row, "degenerate", "lost baseline")]


def credited(row: Row) -> float:
    return min(float(row["speedup"]), 1.0) if has(row, "no win", "original returned") else float(row["speedup"])


def geomean(rows: list[Row]) -> str:
    if len(grouped(rows, "hardware", "precision")) > 1:
        raise ValueError("A geomean must not mix kinds of hardware or precisions")
    return f"{statistics.geometric_mean(map(credited, rows)):.2f}x" if rows else ""


# Markdown


def markdown(headings: Iterable[str], lines: Iterable[Iterable[str]]) -> str:
    headings = list(headings)
    first, *rest = (f"| {' | '.join(cells)} |" for cells in (headings, *lines))
    return "\n".join([first, "|---" * len(headings) + "|", *rest])


def table(rows: list[Row], columns: Columns) -> str:
    """The rows' commands, and then the rows, each with its hardware and, of several commands, the number of its own."""
    commands = list(dict.fromkeys(row["command"] for row in rows if row["command"]))
    first, *rest = columns.items()
    columns = dict([first, ("Hardware", "hardware"), ("Precision", "precision"), *rest])
    if len(commands) > 1:
        labels = {command: f"({number})" for number, command in enumerate(commands, 1)}
        columns["Command"] = lambda row: labels.get(row["command"], "")
        commands = [f"{command}  # {labels[command]}" for command in commands]
    lines = ([row[each] if isinstance(each, str) else each(row) for each in columns.values()] for row in rows)
    return "\n\n".join(filter(None, ["\n".join(f"    {each}" for each in commands), markdown(columns, lines)]))


def speedup(row: Row) -> str:
    return f"{row['speedup']}x"


def baseline(row: Row) -> str:
    return f"{row['baseline_ms']} ({row['baseline']})" if row["baseline"] else ""


def over(row: Row, field: str) -> str:
    return f"{float(row[field]) / float(row['ours_ms']):.2f}x"


def with_ratio(field: str) -> Callable[[Row], str]:
    return lambda row: f"{row[field]} ({over(row, field)})"


def pair(*fields: str) -> Callable[[Row], str]:
    return lambda row: " / ".join(f"{Decimal(row[field]):,}" if row[field] else "" for field in fields)


TIMES: Columns = {"PyTorch's best, ms": baseline, "Ours, ms": "ours_ms", "Speed-up": speedup}


# KernelBench


def level_and_id(row: Row) -> tuple[int, int]:
    level, number = row["task"].removeprefix("level").split("/")
    return int(level), int(number)


def is_memory_bound(row: Row) -> bool:
    level, number = level_and_id(row)
    return level == 1 and number in MEMORY_BOUND


def kernelbench(precision: str, keep: Callable[[Row], bool] = bool) -> list[Row]:
    return sorted(filter(keep, read("kernelbench", precision=precision)), key=level_and_id)


def kernelbench_table(rows: list[Row]) -> str:
    return table(rows, {"Task": lambda row: f"{row['task']} {row['title']}", **TIMES, "Notes": "notes"})


def kernelbench_summary() -> str:
    def sample(precision: str, *levels: int) -> list[Row]:
        rows = kernelbench(precision, lambda row: row["task"].endswith(("3", "8")))
        return [row for row in rows if level_and_id(row)[0] in levels]

    sets = [
        *((f"Level {level}, the sample", sample("bf16", level)) for level in (1, 2, 3)),
        ("Levels 1-3, the sample", sample("bf16", 1, 2, 3)),
        ("Levels 1-3, the sample's tasks with a GEMM", sample("tf32", 1, 2, 3)),
        ("Level 1, no GEMM or convolution", kernelbench("fp32", is_memory_bound)),
        ("Level 1, the sample's GEMMs and convolutions", [x for x in sample("fp32", 1) if not is_memory_bound(x)]),
        *((f"Level {level}, the sample", sample("fp32", level)) for level in (2, 3)),
    ]
    lines = []
    for title, members in sets:
        for kind, rows in sorted(grouped(members, "hardware", "precision").items()):
            counted = scored(rows)
            plain = [row for row in counted if not has(row, "algebraic")]
            without = geomean(plain) if plain != counted else ""
            slowest = f"{min(map(credited, counted)):.2f}x" if counted else ""
            lines.append([title, *kind, f"{len(counted)} of {len(rows)}", geomean(counted), without, slowest])
    headings = ["Tasks", "Hardware", "Precision", "Rows scored", "Geomean", "Without algebraic wins", "Slowest"]
    return markdown(headings, lines)


def kernelbench_held_out() -> str:
    columns: Columns = {
        "Level": "level",
        "Geomean": lambda row: f"{row['geomean']}x",
        "Without algebraic wins": lambda row: row["without_algebraic"] and f"{row['without_algebraic']}x",
    }
    return table(read("kernelbench_held_out"), columns)


# Workloads


def goal_of(row: Row) -> list[Row]:
    return read("workload_goals", task=row["task"].removesuffix(", with backward"))


def goals(row: Row) -> list[tuple[str, bool]]:
    """Each part of a workload's goal, and whether the row meets it."""
    (goal,), parts = goal_of(row), []
    if least := goal["speedup"]:
        parts.append((f"{least}x", credited(row) >= float(least) and not has(row, "original returned")))
    if least := goal["memory_saving"]:
        parts.append((f"1/{least} of eager's memory", float(row["eager_mib"]) >= float(least) * float(row["ours_mib"])))
    if least := goal["roofline_percent"]:
        parts.append((f"{least}% of the roofline", float(row["roofline_percent"].lstrip("<")) >= float(least)))
    if least := goal["over_bf16_gemm"]:
        gemms = read("workload_libraries", task=row["task"], library="bf16 GEMM", hardware=row["hardware"])
        is_met = any(float(each["library_ms"]) >= float(least) * float(each["ours_ms"]) for each in gemms)
        parts.append((f"{least}x the bf16 GEMM", is_met))
    return parts


def goals_met() -> str:
    counts = [
        f"{sum(all(is_met for _, is_met in goals(row)) for row in rows)} of {len(rows)} on an {hardware}"
        for (hardware,), rows in grouped(filter(goal_of, read("workloads")), "hardware").items()
    ]
    return f"Measured workloads that meet their goals: {', and '.join(counts)}."


def workloads() -> str:
    columns: Columns = {
        "Workload": "task",
        **TIMES,
        "Goal": lambda row: "; ".join(f"{text}: {'met' if is_met else '**missed**'}" for text, is_met in goals(row)),
        "Roofline": lambda row: row["roofline_percent"] and f"{row['roofline_percent']}%",
        "Memory, MiB: ours / eager": pair("ours_mib", "eager_mib"),
        "Left to PyTorch": "left_to_pytorch",
    }
    return f"{goals_met()}\n\n{table(list(filter(goal_of, read('workloads'))), columns)}"


def irregular_workloads() -> str:
    rows = [row for row in read("workloads") if not goal_of(row)]
    mean = statistics.geometric_mean(credited(row) for row in rows if "backward" not in row["task"])
    return f"{table(rows, {'Workload': 'task', **TIMES, 'Notes': 'notes'})}\n\nGeomean in inference: **{mean:.2f}x**."


def atrex() -> str:
    rows = sorted(read("atrex"), key=lambda row: row["task"])
    ours, ratios = sum(not has(row, "original returned") for row in rows), list(map(credited, scored(rows)))
    summary = f"{ours} of {len(rows)} return our kernels. The median of the {len(ratios)} that are scored is "
    summary += f"**{statistics.median(ratios):.2f}x**, and the slowest is {min(ratios):.2f}x."
    return f"{summary}\n\n{table(rows, {'Operator and shape': 'task', **TIMES, 'Notes': 'notes'})}"


def ragged() -> str:
    columns: Columns = {"Loop": "task", "Ours, ms": "ours_ms", "Eager, ms": with_ratio("eager_ms")}
    return table(read("ragged"), columns | {"Beside": "other", "Its ms": with_ratio("other_ms")})


def agent_kernels() -> str:
    def recorded(row: Row) -> str:
        (known,) = read("workloads", task=row["task"])
        return f"{known['ours_ms']} ({known['hardware']})"

    columns: Columns = {"Workload": "task", "The compiler, ms": "compiler_ms", "Model-written, ms": "ours_ms"}
    columns |= {"Speed-up": speedup, "The compiler's own row, ms": recorded}
    rows = read("agent_kernels")
    best = (min(float(x) for x in (row["compiler_ms"], recorded(row).split()[0])) for row in rows)
    mean = statistics.geometric_mean(ms / float(row["ours_ms"]) for ms, row in zip(best, rows, strict=True))
    return f"{table(rows, columns)}\n\nGeomean over the faster of the compiler's two times: **{mean:.2f}x**."


# Whole models and the CPU


def model_geomeans() -> list[list[str]]:
    """Of inference, for the models that the compiler was developed on and for those held back."""
    rows = [row for row in read("gpu_models") if row["mode"].startswith("inference")]
    return [
        [f"{len(each)} {'held back' if 'held back' in mode else 'used in development'}", *kind, geomean(each)]
        for (mode, *kind), each in grouped(rows, "mode", "precision", "hardware").items()
    ]


def gpu_models() -> str:
    columns: Columns = {"Model": "model", "Mode": "mode", **TIMES, "PyTorch's best, ms": "baseline_ms"}
    columns["Share of the floor"] = lambda row: row["floor_percent"] and f"{row['floor_percent']}%"
    columns |= {"Peak memory, MB: ours / eager": pair("ours_mb", "eager_mb"), "Commit": "commit"}
    summary = markdown(["Models", "Precision", "Hardware", "Geomean of inference"], model_geomeans())
    return f"{table(read('gpu_models'), columns)}\n\n{summary}"


def cpu_models() -> str:
    columns: Columns = {
        "Model": lambda row: f"{row['model']}, {row['input']}",
        "Ours, ms": "ours_ms",
        "Eager, ms": with_ratio("eager_ms"),
        "Frozen `torch.compile`, ms": with_ratio("compile_ms"),
        "ONNX Runtime, ms": with_ratio("onnxruntime_ms"),
        "Optimising, s": "optimising_s",
        "Peak memory, MB: ours / eager": pair("ours_mb", "eager_mb"),
        "Prepacked weights, MB": "prepacked_mb",
    }
    return table(read("cpu_models"), columns)


def example_geomeans() -> list[tuple[str, int, str]]:
    groups = grouped(scored(read("examples", precision="fp32")), "hardware")
    return [(hardware, len(rows), geomean(rows)) for (hardware,), rows in groups.items()]


def examples() -> str:
    columns: Columns = {"Task": "task", "Eager, ms": "eager_ms", "`torch.compile`, ms": "compile_ms"}
    columns |= {"Ours, ms": "ours_ms", "Speed-up": lambda row: "; ".join(filter(None, [speedup(row), row["notes"]]))}
    means = [f"Geomean on {name}: **{mean}**." for name, _, mean in example_geomeans()]
    return f"{table(read('examples'), columns)}\n\n{' '.join(means)}"


# The README


def readme_model() -> str:
    (row,) = read("cpu_models", model="distilgpt2")
    headings = [f"{row['hardware']}, {row['precision']}", "`fast`", "`model`", "Frozen `torch.compile`", "ONNX Runtime"]
    sides = ("eager_ms", "compile_ms", "onnxruntime_ms")
    times = ["One call", f"**{row['ours_ms']} ms**", *(f"{row[each]} ms ({over(row, each)})" for each in sides)]
    after = f"`optimize` took {row['optimising_s']} s there. [Whole models](docs/models.md#cpu) has the method."
    return f"{markdown(headings, [times])}\n\n{after}"


def readme_speed() -> str:
    lines = [[f"[Whole models](docs/models.md#gpu), {models}", *rest] for models, *rest in model_geomeans()]
    for kind, rows in grouped(read("kernelbench_held_out"), "precision", "hardware").items():
        means = [
            f"{row['geomean']}x"
            + (f" ({plain}x without algebraic wins)" if (plain := row["without_algebraic"]) else "")
            for row in rows
        ]
        levels = " / ".join(row["level"] for row in rows)
        title = f"[KernelBench](docs/benchmarks.md#held-out-tasks) levels {levels}, held-out tasks"
        lines.append([title, *kind, " / ".join(means)])
    for hardware, count, mean in example_geomeans():
        lines.append([f"The {count} shipped [`examples`](docs/benchmarks.md#cpu)", "fp32", hardware, mean])
    return markdown(["Tasks", "Precision", "Hardware", "Speed-up"], lines)


# Text generation


def share_of_floor(row: Row, skipped: int = 0) -> str:
    """Of the whole call, or after its first token."""
    ms = float(row["ours_all_ms"]) - skipped * float(row["ours_first_ms"])
    return f"{(int(row['tokens']) - skipped) * float(row['floor_ms']) / ms:.0%}"


def whole_call(side: str) -> Callable[[Row], str]:
    def cell(row: Row) -> str:
        if not row[f"{side}_all_ms"]:
            return "-"
        ms = float(row[f"{side}_all_ms"])
        return f"{ms:,.0f}" + f" ({ms / float(row['ours_all_ms']):.2f}x)" * (side != "ours")

    return cell


def generation() -> str:
    columns: Columns = {
        "Model": "model",
        "Batch x prompt": lambda row: f"{row['batch']} x {int(row['prompt']):,}",
        "Ours, ms": whole_call("ours"),
        "Eager, ms": whole_call("eager"),
        "Compiled, ms": whole_call("compile"),
        "Share of the floor": share_of_floor,
        "After the first token": lambda row: share_of_floor(row, 1),
        "First token, ms: ours / eager / compiled": lambda row: " / ".join(
            f"{float(ms):.0f}" if (ms := row[f"{side}_first_ms"]) else "-" for side in ("ours", "eager", "compile")
        ),
    }
    return table(read("generation"), columns)


def readme_generation() -> str:
    lines = (
        [row["model"], whole_call("ours")(row), whole_call("compile")(row), share_of_floor(row)]
        for row in read("generation", hardware="H200", precision="bf16", batch="1", prompt="512")
        if row["compile_all_ms"]
    )
    headings = [
        "H200, bf16, 256 tokens after 512",
        "Ours, ms",
        "Compiled transformers, ms",
        "Share of the memory floor",
    ]
    return markdown(headings, lines)


def gemm() -> str:
    summaries = []
    for rows in grouped(read("gemm"), "epilogue").values():
        ratios = [float(row["cublas_ms"]) / float(row["ours_ms"]) for row in rows]
        found = {"Geomean": statistics.geometric_mean(ratios), "Worst": min(ratios), "Best": max(ratios)}
        summaries.append(rows[0] | {"Shapes": str(len(rows))} | {name: f"{x:.2f}x" for name, x in found.items()})
    return table(summaries, {"Epilogue": "epilogue"} | {name: name for name in ("Shapes", "Geomean", "Worst", "Best")})


def op_coverage() -> str:
    """The entries with no work for a kernel, and those with no sample, are only counted."""
    groups = grouped(read("op_coverage"), "outcome")
    order = ("kernels", "kernels and library calls", "library calls", "not captured", "no work", "no sample")
    named = {each: " ".join(f"`{row['entry']}`" for row in groups[each,]) for each in order[1:4]}
    return markdown(["Outcome", "Entries", "Which"], ([x, str(len(groups[x,])), named.get(x, "")] for x in order))


BLOCKS: dict[str, Callable[[], str]] = {
    "generation": generation,
    "generation_cpu": lambda: table(
        read("generation_cpu"),
        {"Model": "model", "Ours, ms": "ours_ms", "llama.cpp, ms": with_ratio("llama_cpp_ms"), "Its format": "format"},
    ),
    "readme_generation": readme_generation,
    "readme_model": readme_model,
    "readme_speed": readme_speed,
    "goals_met": goals_met,
    "op_coverage": op_coverage,
    "kernelbench_held_out": kernelbench_held_out,
    "kernelbench_summary": kernelbench_summary,
    "kernelbench_bf16": lambda: kernelbench_table(kernelbench("bf16")),
    "kernelbench_tf32": lambda: kernelbench_table(kernelbench("tf32")),
    "kernelbench_memory_bound": lambda: kernelbench_table(kernelbench("fp32", is_memory_bound)),
    "kernelbench_fp32": lambda: kernelbench_table(kernelbench("fp32", lambda row: not is_memory_bound(row))),
    "kernelbench_coverage": lambda: table(read("kernelbench_coverage"), {"Outcome": "outcome", "Tasks": "tasks"}),
    "gemm": gemm,
    "hopper_features": lambda: table(
        read("hopper_features"),
        {
            "M x N x K": "shape",
            "Neither, ms": "plain_ms",
            "Persistent, ms": "persistent_ms",
            "TMA, ms": "tma_ms",
            "Both, ms": "both_ms",
            "cuBLAS, approximate ms": "cublas_ms",
        },
    ),
    "examples": examples,
    "cpu_libraries": lambda: table(
        read("cpu_libraries"),
        {"Task": "task", "Ours, ms": "ours_ms", "oneDNN, ms": "onednn_ms", "ONNX Runtime, ms": "onnxruntime_ms"},
    ),
    "compile_time": lambda: table(read("compile_time"), {"Loop": "loop", "Ops": "ops", "ms per op": "ms_per_op"}),
    "workloads": workloads,
    "irregular_workloads": irregular_workloads,
    "atrex": atrex,
    "ragged": ragged,
    "agent_kernels": agent_kernels,
    "workload_libraries": lambda: table(
        read("workload_libraries"),
        {
            "Workload": "task",
            "Library": "library",
            "Library, ms": "library_ms",
            "Ours, ms": "ours_ms",
            "Speed-up": lambda row: over(row, "library_ms"),
        },
    ),
    "workloads_unseen": lambda: table(read("workloads_unseen"), {"Workload": "task", **TIMES, "Notes": "notes"}),
    "cpu_models": cpu_models,
    "gpu_models": gpu_models,
    "padding": lambda: table(
        read("padding"),
        {
            "Batch": "batch",
            "Ours, ms": "ours_ms",
            "Skipping no rows, ms": with_ratio("unskipped_ms"),
            "Eager, ms": with_ratio("eager_ms"),
            "Frozen `torch.compile`, ms": with_ratio("compile_ms"),
        },
    ),
    "training_steps": lambda: table(
        read("training_steps"),
        {
            "Model": "model",
            "Side": "side",
            "A step, ms": "ms",
            "Its kernels, ms": "kernels_ms",
            "Peak memory, MB": pair("peak_mb"),
        },
    ),
    "suite_memory": lambda: table(
        read("suite_memory"),
        {"Tasks done": "tasks_done", "`bench`, MiB": "bench_mib", "Its fork server, MiB": "fork_server_mib"},
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--check", action="store_true", help="change nothing, and fail if a page is out of date")
    action.add_argument("--take", type=Path, metavar="RUN", help="the --out folder of a run of `kernelwright bench`")
    parser.add_argument("--into", choices=BENCH_FILES, help="the file that takes the run's rows")
    parser.add_argument("--command", help="the command that made the run")
    parser.add_argument("--hardware", help="its name in the tables, if not the report's")
    options = parser.parse_args()
    if options.take:
        if not (options.into and options.command):
            parser.error("--take needs --into and --command")
        take(options.take, options.into, options.command, options.hardware)
    outdated = []
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        text = page.read_text(encoding="utf-8")
        rendered = BLOCK.sub(lambda block: f"{block[1]}\n{BLOCKS[block[2]]()}\n\n{block[3]}", text)
        if rendered != text and options.check:
            outdated.append(str(page.relative_to(ROOT)))
        elif rendered != text:
            page.write_text(rendered, encoding="utf-8")
    if outdated:
        sys.exit(f"Out of date: {', '.join(outdated)}. Edit benchmarks/figures/, and run python benchmarks/tables.py.")


if __name__ == "__main__":
    main()
