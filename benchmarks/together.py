"""Prepares many measurements at once, each in a process of its own, and takes them when all are ready."""

import json
import multiprocessing
import os
import random
import statistics
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

ROUNDS = 7


def seconds_per_call(call: Callable[[], object], calls: int, is_gpu: bool) -> float:
    """On a GPU the clock starts behind one more call, so that the host is ahead, as in a stream of calls."""
    import torch

    if not is_gpu:
        began = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - began) / calls
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    start.record()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls / 1e3


def median_ms(timers: Mapping[str, Callable[[int], float]], block_s: float) -> dict[str, float]:
    """Each timer takes a number of calls. Their order is drawn anew, since a side's heat slows the one after it."""
    calls = {side: (timer(2), max(2, int(block_s / timer(1))))[1] for side, timer in timers.items()}
    orders = [random.Random(at).sample(list(timers), len(timers)) for at in range(ROUNDS)]
    rounds = [{side: timers[side](calls[side]) for side in order} for order in orders]
    return {side: 1e3 * statistics.median(each[side] for each in rounds) for side in timers}


def _work(measure: Callable[..., dict], job: tuple, done, go) -> None:
    try:
        row = measure(*job, lambda: (done.set(), go.wait()))
    except Exception:
        row = {"case": job[:-1], "failure": traceback.format_exc()[-1500:]}
    print(json.dumps(row), flush=True)
    done.set()


def run(measure: Callable[..., dict], jobs: Sequence[tuple], patience_s: float) -> None:
    """`measure` takes a job and a function to call when it is ready, and gives a row."""
    # Or torch.compile names a folder of its own, and the kernels that a search built are built again.
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton" / "cache"))
    context = multiprocessing.get_context("spawn")
    go, events = context.Event(), [context.Event() for _ in jobs]
    workers = [
        context.Process(target=_work, args=(measure, job, done, go)) for job, done in zip(jobs, events, strict=True)
    ]
    for worker in workers:
        worker.start()
    deadline, pairs = time.monotonic() + patience_s, list(zip(workers, events, strict=True))
    while time.monotonic() < deadline and any(worker.is_alive() and not done.is_set() for worker, done in pairs):
        time.sleep(0.5)
    for worker, done in pairs:
        if not done.is_set():
            worker.kill()
    go.set()
    for worker in workers:
        worker.join()
