"""Runs numbered cases in worker processes, and counts those that disagree with eager PyTorch."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

CASE_SECONDS = 180


def _work(run_case: Callable[[int, str], Any], language: str, pipe: Connection) -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    while True:
        try:
            outcome = run_case(pipe.recv(), language)
            pipe.send((outcome.ran_kernels, outcome.fault, outcome.remark))
        except EOFError:
            return
        except Exception:
            pipe.send((False, traceback.format_exc(-4), ""))


def main(run_case: Callable[[int, str], Any], description: str | None) -> int:
    """`run_case` takes a seed and a language. A case that raises, hangs or ends its process counts as wrong."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the first case; the others count up from it")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--language", choices=["cpp", "triton"], default="cpp")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no case after this long")
    parser.add_argument("--remarks", action="store_true", help="say why a case ran no kernels")
    options = parser.parse_args()
    # A forked process cannot use a GPU that its parent has asked for.
    context: Any = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")
    seeds, counts = iter(range(options.seed, options.seed + options.cases)), Counter[str]()
    running: dict[Any, tuple[Any, int, float]] = {}
    start = time.monotonic()

    def feed(pipe: Any = None, worker: Any = None) -> None:
        if time.monotonic() - start > options.seconds or (seed := next(seeds, None)) is None:
            return worker and worker.kill()
        if worker is None:
            pipe, theirs = context.Pipe()
            (worker := context.Process(target=_work, args=(run_case, options.language, theirs), daemon=True)).start()
            theirs.close()
        pipe.send(seed)
        running[pipe] = worker, seed, time.monotonic()

    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(KERNELWRIGHT_CACHE=cache, TRITON_CACHE_DIR=cache)
        for _ in range(options.jobs):
            feed()
        while running:
            for worker, _, since in running.values():
                if time.monotonic() - since > CASE_SECONDS:
                    worker.kill()
            for pipe in wait(list(running), timeout=5):
                worker, seed, _ = running.pop(pipe)
                try:
                    ran_kernels, fault, remark = pipe.recv()  # type: ignore[union-attr]
                except (EOFError, OSError):
                    worker.join()
                    ran_kernels, fault, remark = False, f"its process ended with code {worker.exitcode}", ""
                counts.update(cases=1, kernels=int(ran_kernels), wrong=int(bool(fault)))
                if fault:
                    again = f"python {sys.argv[0]} --cases 1 --seed {seed} --language {options.language}"
                    print(f"WRONG: {again}\n{fault}\n", flush=True)
                    worker.kill()  # it may have spoilt its memory or its GPU context
                    feed()
                else:
                    if remark and options.remarks:
                        print(f"seed {seed}: {remark}", flush=True)
                    feed(pipe, worker)
    print(
        f"{counts['cases']} cases in {time.monotonic() - start:.0f} s: "
        f"{counts['kernels']} ran our kernels, {counts['wrong']} wrong"
    )
    return int(bool(counts["wrong"]))
