"""Mixed submissions from many clients, with the server killed once on the way. Does each get one right verdict?

python benchmarks/service_soak.py [--submissions 1000] [--clients 32] [--jobs 2]
"""

import argparse
import json
import os
import random
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import httpx

from kernelwright.toolchain import processes

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from serving import CRASHING, GREEDY, HANGING, KERNEL, RIGHT, TASK, WRONG, Server, until

CASES = {  # its source, its share of 300, and the fault that it must be found to have
    "right": (RIGHT, 90, None),
    "C++": (KERNEL, 45, None),
    "wrong": (WRONG, 105, "numerical"),
    "unparsable": ("def broken(:\n    pass", 30, "build"),
    "hanging": (HANGING, 10, "timeout"),
    "crashing": (CRASHING, 10, "runtime"),
    "greedy": (GREEDY, 10, "runtime"),
}
MOST_TRIES = 300
QUERY = "SELECT id, finding FROM jobs ORDER BY CAST(id AS INTEGER)"


def submit(http: httpx.Client, number: int, case: str) -> dict:
    """As a patient client does: the same id until it gets an answer. The two routes take turns."""
    source = f"{CASES[case][0]}\n# {number}\n"
    if number % 2 and case != "hanging":
        route, body = "/evaluate", {"task_id": str(number), "reference_code": TASK, "kernel_code": source}
        body["run_performance"] = False
    else:
        route, body = "/verdict", {"id": str(number), "task": TASK, "candidate": source}
        body["options"] = {"timing": False, "timeout_s": 2 if case == "hanging" else 120}
    for _ in range(MOST_TRIES):
        with suppress(httpx.TransportError):
            if (answer := http.post(route, json=body)).status_code == 200:
                return (
                    answer.json() if route == "/verdict" else http.get(f"/verdict/{number}").raise_for_status().json()
                )
        time.sleep(1)
    raise RuntimeError(f"Submission {number} got no answer")


def footprint(server: Server) -> str:
    pid = server.process.pid
    helpers = sum(map(processes.private_bytes, processes.children(pid)))
    files = len(os.listdir(f"/proc/{pid}/fd"))
    return f"server {processes.private_bytes(pid) / 1e6:.1f} MB, fork server {helpers / 1e6:.1f} MB, {files} open files"


def main(submissions: int, clients: int, jobs: int, folder: Path) -> bool:
    deck = [case for case, (_, share, _) in CASES.items() for _ in range(share)]
    cases = [deck[number * len(deck) // submissions] for number in range(submissions)]
    random.Random(0).shuffle(cases)
    arguments = ("--jobs", str(jobs), "--memory-limit", "0.5")
    server = Server(folder, *arguments)
    pool, http = ThreadPoolExecutor(clients), httpx.Client(base_url=server.url, timeout=1800, trust_env=False)
    try:
        answers = [pool.submit(submit, http, *each) for each in enumerate(cases)]
        for tenth in range(1, 11):
            until(lambda: sum(each.done() for each in answers) >= submissions * tenth // 10, 3600)  # noqa: B023
            print(f"{submissions * tenth // 10:5} answered: {footprint(server)}", flush=True)
            if tenth == 3:
                server.process.kill()
                server.stop()
                print("      killed the server, and started another")
                server = Server(folder, *arguments, port=server.port)
        verdicts = [each.result() for each in answers]
        time.sleep(1)
        left = len(processes.descendants(server.process.pid)) - len(processes.children(server.process.pid))
    finally:
        server.stop()
        pool.shutdown(wait=False, cancel_futures=True)
    with closing(sqlite3.connect(folder / "state" / "jobs.sqlite")) as db:
        stored = [(int(job_id), json.loads(finding)["verdict"]) for job_id, finding in db.execute(QUERY)]
    wrong = [
        (case, verdict["reason"])
        for case, verdict in zip(cases, verdicts, strict=True)
        if (verdict["verdict"], verdict["fault"]) != ("rejected" if CASES[case][2] else "accepted", CASES[case][2])
    ]
    once = stored == list(enumerate(verdicts))
    print(dict(Counter(cases)), *wrong, sep="\n")
    print(f"{len(wrong)} wrong verdicts in {submissions}; {len(stored)} stored; {left} processes left")
    print(f"Each has exactly one stored verdict, which is the one that its client got: {once}")
    return once and not wrong and not left


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--submissions", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--jobs", type=int, default=2)
    with tempfile.TemporaryDirectory() as state:
        sys.exit(not main(**vars(parser.parse_args()), folder=Path(state)))
