"""Replays the model-written kernels in patches/hopper through MCP, and prints rows for figures/agent_kernels.csv.

    python benchmarks/mcp_replay.py [WORKLOAD...] [--budget SECONDS] [--jobs N]

Each workload gets a server of its own, with the suite's sizes for a GPU. Both times are the referee's.
"""

import argparse
import os
import re
import statistics
import sys
import tempfile
import tomllib
from pathlib import Path

import anyio
from figure_rows import read, three_digits
from mcp import Client, StdioServerParameters

ROOT = Path(__file__).absolute().parents[1]
SUITE = ROOT / "src/kernelwright/suites/workloads"
SETTINGS = tomllib.loads((SUITE / "suite.toml").read_text())
KERNELS = {
    Path(task).name: (task, file)
    for file in sorted((ROOT / "benchmarks/patches/hopper").glob("*.py"))
    for task in SETTINGS
    if Path(task).name.startswith(file.stem)
}


class Refused(Exception):
    """With the server's answer."""


def milliseconds(answer: str) -> float:
    if not (found := re.search(r"Accepted: ([\d.]+) (us|ms|s)", answer)):
        raise Refused(answer)
    return float(found[1]) * {"us": 1e-3, "ms": 1, "s": 1e3}[found[2]]


async def replay(client: Client, name: str, budget_s: float) -> list[str]:
    async def call(tool: str, **arguments: object) -> str:
        result = await client.call_tool(tool, arguments)
        if result.is_error:
            raise Refused(result.content[0].text)
        return result.content[0].text

    (task, file), [recorded] = KERNELS[name], read("workloads", task=name)
    terms = {"sizes": SETTINGS[task]["gpu"], "dtype": "bfloat16" if recorded["precision"] == "bf16" else None}
    facts = await call("describe_task", path=f"{SUITE / task}.py", device="cuda", baselines=["eager"], **terms)
    task_id, hardware = facts.split()[1], re.search(r"(?m)^(?:NVIDIA )?(\w+).*: compute capability", facts)[1]
    written = milliseconds(await call("submit", task_id=task_id, path=str(file)))
    print(f"# {name}: accepted, at {three_digits(written)} ms", file=sys.stderr, flush=True)
    compiled = milliseconds(await call("compile_task", task_id=task_id, budget_s=budget_s))
    times = [three_digits(compiled), three_digits(written), f"{compiled / written:.2f}"]
    return [name, hardware, recorded["precision"], *times]


async def main(names: list[str], budget_s: float, jobs: int, cache: str) -> bool:
    environment = os.environ | {"KERNELWRIGHT_CACHE": cache}
    server = StdioServerParameters(command=sys.executable, args=["-m", "kernelwright", "mcp"], env=environment)
    command, turns = f"python benchmarks/mcp_replay.py --budget {budget_s:g} --jobs {jobs}", anyio.Semaphore(jobs)
    ratios = []

    async def one(name: str) -> None:
        async with turns, Client(server) as client:
            try:
                row = await replay(client, name, budget_s)
            except Refused as answer:
                return print(f"# {name}: {answer}", file=sys.stderr, flush=True)
            ratios.append(float(row[-1]))
            print(*row, command, sep=",", flush=True)

    print("task,hardware,precision,compiler_ms,ours_ms,speedup,command", flush=True)
    async with anyio.create_task_group() as group:
        for name in names:
            group.start_soon(one, name)
    if ratios:
        print(f"# Geomean of {len(ratios)}: {statistics.geometric_mean(ratios):.2f}x", file=sys.stderr)
    return len(ratios) == len(names)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(KERNELS)}; all by default")
    parser.add_argument("--budget", type=float, default=15, help="for the compiler's tuning")
    parser.add_argument("--jobs", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.workloads) - KERNELS.keys():
        parser.error(f"there is no kernel for {min(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not anyio.run(main, options.workloads or list(KERNELS), options.budget, options.jobs, scratch))
