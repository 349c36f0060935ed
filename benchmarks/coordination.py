"""What one trial costs `serve --ray` and Ray's head, and from that, on paper, how many GPUs they can keep busy.

All is real but the judging, for which a stand-in waits and gives back a stored verdict. The cluster
has two nodes on loopback, inside bubblewrap. Run it on a quiet machine.

python benchmarks/coordination.py
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernelwright import cli, referee, tasks
from kernelwright.core.policy import Policy
from kernelwright.core.task import Candidate
from kernelwright.service import backends
from kernelwright.service.submission import Finding
from kernelwright.toolchain import processes

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from loopback_ray import is_sealed, loopback_cluster, run_sealed
from serving import KERNEL, TASK, running_server

IN_FLIGHT, TRIALS, LONG_S = 8, 1000, 15
VERDICTS_AN_HOUR, JOBS = 2000, 4
"""For each GPU: the load that the paper limits assume."""


def serve_with_stand_in(finding_file: str, arguments: list[str]) -> int:
    finding = Finding.model_validate_json(Path(finding_file).read_bytes()).model_dump_json()

    def stand_in(submission, device, access, progress):
        time.sleep(submission.sizes["seconds"])
        return Finding.model_validate_json(finding)

    backends.evaluate = stand_in
    return cli.run(arguments)


def measure(folder: Path) -> None:
    task, kernel = tasks.task_from_source(TASK, "task"), Candidate(name="kernel", source=KERNEL)
    verdict = referee.judge(task, kernel, Policy(baselines=("eager",)))
    assert verdict.accepted, verdict.reason
    (folder / "finding.json").write_text(Finding(verdict=verdict).model_dump_json())
    with loopback_cluster() as cluster:
        head = cluster.add_node(num_cpus=0)
        cluster.add_node(num_cpus=IN_FLIGHT)
        arguments, program = ("--ray", cluster.address, "--jobs", str(IN_FLIGHT)), (__file__, folder / "finding.json")
        with running_server(folder, *arguments, program=program) as server, ThreadPoolExecutor(IN_FLIGHT) as pool:
            on_head = [head.all_processes[name][0].process.pid for name in ("gcs_server", "raylet")]
            parts = {"the server": [server.process.pid], "Ray's head": on_head}

            def trial(seconds: float) -> float:
                started = time.monotonic()
                assert server.verdict(KERNEL, sizes={"seconds": seconds}).json()["verdict"] == "accepted"
                return time.monotonic() - started

            def cost(work: Callable[[], object], idle: dict[str, float]) -> dict[str, float]:
                """Processor seconds of each part, less what it uses at rest."""
                before = {name: sum(map(processes.cpu_seconds, pids)) for name, pids in parts.items()}
                started = time.monotonic()
                work()
                spent = {name: sum(map(processes.cpu_seconds, pids)) - before[name] for name, pids in parts.items()}
                return {name: max(0, spent[name] - idle.get(name, 0) * (time.monotonic() - started)) for name in parts}

            list(pool.map(trial, [3] * 2 * IN_FLIGHT))  # starts the workers
            idle = {name: spent / 10 for name, spent in cost(lambda: time.sleep(10), {}).items()}
            round_trip = statistics.median(trial(0) for _ in range(100))
            short = cost(lambda: list(pool.map(trial, [0] * TRIALS)), idle)
            long = cost(lambda: list(pool.map(trial, [LONG_S] * IN_FLIGHT)), idle)
    print(f"{verdict.target.name}: a trial's round trip takes {round_trip * 1e3:.1f} ms")
    trial_s = 3600 / VERDICTS_AN_HOUR * JOBS
    for name in parts:
        fixed = short[name] / TRIALS
        each_second = max(0, long[name] / IN_FLIGHT - fixed) / LONG_S
        whole = fixed + each_second * trial_s
        print(
            f"{name}: {fixed * 1e3:.2f} ms of a core for a trial, and {each_second * 1e3:.2f} ms for each second of it"
        )
        print(f"  so {whole * 1e3:.1f} ms for one of {trial_s:g} s: one core coordinates {3600 / whole:,.0f} an hour")
        for gpus in (64, 1000):
            print(
                f"  {gpus} GPUs at {VERDICTS_AN_HOUR} an hour need {gpus * VERDICTS_AN_HOUR / 3600 * whole:.2f} cores"
            )


if __name__ == "__main__":
    if not is_sealed():
        sys.exit(run_sealed([sys.executable, __file__]).returncode)
    if sys.argv[1:]:
        sys.exit(serve_with_stand_in(sys.argv[1], sys.argv[2:]))
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch))
