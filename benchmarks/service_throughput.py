"""Verdicts an hour from `kernelwright serve`, for small kernels that are each built, checked and timed against eager.

They are in Triton on a GPU, and in C++ on a CPU. Run it on a quiet machine. Jobs that start together end together, so
the count runs from the end of one such batch to the end of another, at least `--seconds` later.

python benchmarks/service_throughput.py [--device cuda] [--jobs N] [--seconds 60] [--enable-profiling]
"""

import argparse
import fcntl
import itertools
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from referee_figures import CPP, TASK, TRITON

from kernelwright.toolchain import locks
from kernelwright.toolchain.device import lock_name

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from serving import running_server, until

CLIENTS = 32


def main(device: str, jobs: int, seconds: float, enable_profiling: bool) -> None:
    numbers, arguments = itertools.count(1), ("--jobs", str(jobs))
    with tempfile.TemporaryDirectory() as folder, running_server(Path(folder), *arguments, device=device) as server:

        def evaluate() -> dict | None:
            """Each has a constant of its own, so that no build is spared."""
            factor = f"{1.5 + next(numbers) / 1024}"
            task, kernel = TASK.format(rows=256, columns=1024), CPP if device == "cpu" else TRITON
            body = {"task_id": factor, "enable_profiling": enable_profiling}
            body |= {"reference_code": task.replace("1.5", factor), "kernel_code": kernel.replace("1.5", factor)}
            answer = server.http.post("/evaluate", json=body)
            if answer.status_code == 503:
                return None
            assert answer.json()["speedup"] > 0, answer.text
            return answer.json()

        def client() -> None:
            while not counted.is_set() and evaluate():
                ends.append(time.monotonic())

        hardware = evaluate()["metadata"]["hardware"]  # the first also starts the fork server
        counted = threading.Event()
        ends, states, started = list[float](), Counter[str](), time.monotonic()
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(client) for _ in range(CLIENTS)]
            until(lambda: len(ends) >= jobs or any(each.done() for each in clients))
            while not any(each.done() for each in clients):
                states[state_of(device)] += 1
                time.sleep(0.1)
                if (batches := ends[jobs - 1 :: jobs])[-1] >= batches[0] + seconds:
                    break
            counted.set()
            time.sleep(0.1)
            server.stop()
        for each in clients:
            each.result()
    done, seconds = jobs * (len(batches) - 1), batches[-1] - batches[0]
    language = "C++" if device == "cpu" else "Triton"
    print(f"{hardware}, {language}: {done} verdicts in {seconds:.1f} s, or {done / seconds * 3600:,.0f} an hour")
    shares = ", ".join(f"{state} {count / states.total():.0%}" for state, count in states.most_common())
    print(f"Its lock was {shares}. The count began {batches[0] - started:.0f} s after a standing start.")


def state_of(device: str) -> str:
    with open(locks.path_of(lock_name(device)), "ab") as file:
        for mode, state in ((fcntl.LOCK_EX, "free"), (fcntl.LOCK_SH, "shared")):
            with suppress(BlockingIOError):
                fcntl.flock(file, mode | fcntl.LOCK_NB)
                return state
    return "held for one verdict"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--enable-profiling", action="store_true")
    main(**vars(parser.parse_args()))
