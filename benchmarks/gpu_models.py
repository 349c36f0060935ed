"""Whole models on a GPU: each is optimised and verified, and then timed beside eager, torch.compile and their graphs.

All are built at once, each in a process of its own. Each is timed alone on the GPU when it is ready, and again when all
are, with the cores idle too. Training is the loss and its gradients, with no update. Each row is a line of JSON.
As in a verdict, `speedup` is also over graphs that copy nothing in or out (+replay), and `standalone_speedup` is not.
`floor_share` is the time of an inference's arithmetic alone, over ours. No plan of a model in `inference_held_back` was
looked at while the compiler was written.

python benchmarks/gpu_models.py --out runs/models [--only 'inference/bert:*'] [--budget 60]
"""

import argparse
import fnmatch
import json
import multiprocessing
import os
import statistics
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MODELS = Path(__file__).with_name("models")
ROUNDS, BLOCK_S = 7, 0.03


def cases(patterns: str) -> list[str]:
    names = [f"{path.parent.name}/{path.stem}" for path in sorted(MODELS.glob("*/*.py"))]
    every = [f"{name}:{dtype}" for name in names for dtype in ("float32", "bfloat16")]
    return [case for pattern in patterns.split(",") for case in fnmatch.filter(every, pattern)]


def measure(case: str, settings: argparse.Namespace, ready) -> None:
    import torch
    from floors import floor_ms
    from kernel_times import kernel_times

    from kernelwright import tasks
    from kernelwright.api.optimize import optimize_task
    from kernelwright.core.policy import Policy
    from kernelwright.referee.calls.inputs import Inputs
    from kernelwright.referee.worker import baselines
    from kernelwright.toolchain.device import exclusive

    name, dtype = case.split(":")
    path, out, trains = (
        MODELS / f"{name}.py",
        settings.out / case.replace("/", "_").replace(":", "_"),
        "training" in name,
    )
    task = tasks.read_task(path)
    task = tasks.resized(task, {k: v for k, v in map(tasks.parse_setting, settings.set) if k in tasks.sizes(task)})
    policy = Policy(device=settings.device, dtype=dtype, train=trains, backward=trains, timing=False, timeout_s=300)
    policy = policy.with_(lazy_logits=trains)
    started, is_gpu = time.monotonic(), settings.device != "cpu"

    def say(line: str) -> None:
        with open(f"{out}.log", "a") as log:
            print(f"{time.monotonic() - started:5.0f} s  {line}", file=log)

    def wait() -> None:
        if is_gpu:
            torch.cuda.synchronize()

    with ThreadPoolExecutor(1) as pool:
        search = pool.submit(
            optimize_task, task, policy, out, budget_s=settings.budget, early_result=False, progress=say
        )
        torch.set_grad_enabled(trains)
        loaded = tasks.load(task, policy)
        model, inputs = loaded.reference(0), Inputs.of(loaded.inputs(0))
        values = inputs.values()
        compiled = baselines.compiled(
            model, "compile", lambda forward: forward(*inputs.arguments(values)[0]), small=True
        )
        say("torch.compile is built")
        report = search.result()
    ours = loaded.construct(tasks.load_candidate(tasks.read_candidate(out / "model_new.py"), loaded), 0)
    ours.load_state_dict(model.state_dict(keep_vars=True), assign=True)
    sources = [each for each in model.parameters() if each.requires_grad]

    def step(forward, args=None) -> None:
        result = forward(*args or inputs.arguments(values)[0])
        if trains:
            torch.autograd.grad(getattr(result, "loss", result), sources)

    def seconds(forward, calls: int) -> float:
        fresh = [inputs.arguments(values)[0] for _ in range(calls)]  # a cache among them is as it was at first
        wait()
        began = time.perf_counter()
        while fresh:
            step(forward, fresh.pop())
        wait()
        return (time.perf_counter() - began) / calls

    def peak_mb(forward) -> float | None:
        if not is_gpu:
            return None
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step(forward)
        return (torch.cuda.max_memory_allocated() - before) / 1e6

    sides = {"ours": ours, "eager": model, "compile": compiled}
    row = {"case": case, "method": report.method, "notes": report.notes, "search_s": report.search_s}
    row["weights_mb"] = sum(each.nbytes for each in model.parameters()) / 1e6
    with exclusive(settings.device):
        row["floor_ms"] = None if trains else floor_ms(lambda: step(model), dtype, settings.device)
        row["peak_mb"] = {side: (step(sides[side]), peak_mb(sides[side]))[1] for side in ("ours", "eager")}
        for side in ("eager", "compile") if is_gpu and not trains else ():
            try:
                graph = baselines.graphed(sides[side], *inputs.arguments(values))
                sides |= {f"{side}+graph": graph.call, f"{side}+replay": lambda *_, graph=graph: graph.replay()}
            except Exception as error:
                row[f"{side}+graph"] = str(error)[:200]
    for is_quiet in (False, True):
        with exclusive(settings.device):
            calls = {
                side: (seconds(each, 3), max(2, int(BLOCK_S / seconds(each, 1))))[1] for side, each in sides.items()
            }
            rounds = [{side: seconds(each, calls[side]) for side, each in sides.items()} for _ in range(ROUNDS)]
            if is_gpu:
                torch.cuda.empty_cache()
        times = {side: 1e3 * statistics.median(each[side] for each in rounds) for side in sides}
        rivals = {side: ms / times["ours"] for side, ms in times.items() if side != "ours"}
        alone = min(ratio for side, ratio in rivals.items() if not side.endswith("+replay"))
        figures = {"ms": times, "speedup": min(rivals.values()), "standalone_speedup": alone}
        figures["floor_share"] = row["floor_ms"] and row["floor_ms"] / times["ours"]
        print(json.dumps({**row, "quiet": is_quiet, **figures}), flush=True)
        if settings.profile and is_quiet:
            with exclusive(settings.device):
                for side in ("ours", "compile"):
                    Path(f"{out}.{side}.txt").write_text(kernel_times(lambda side=side: step(sides[side])))
        ready()


def work(case: str, settings: argparse.Namespace, done, go) -> None:
    try:
        measure(case, settings, lambda: (done.set(), go.wait()))
    except Exception:
        print(json.dumps({"case": case, "failure": traceback.format_exc()[-1500:]}), flush=True)
    done.set()


def main(settings: argparse.Namespace) -> None:
    # Or torch.compile names a folder of its own, and the kernels that a search built are built again.
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton" / "cache"))
    settings.out.mkdir(parents=True, exist_ok=True)
    context, go = multiprocessing.get_context("spawn"), multiprocessing.get_context("spawn").Event()
    events = {case: context.Event() for case in cases(settings.only)}
    workers = [context.Process(target=work, args=(case, settings, done, go)) for case, done in events.items()]
    for worker in workers:
        worker.start()
    deadline = time.monotonic() + settings.patience
    while time.monotonic() < deadline and any(
        w.is_alive() and not e.is_set() for w, e in zip(workers, events.values(), strict=True)
    ):
        time.sleep(0.5)
    for worker, done in zip(workers, events.values(), strict=True):
        if not done.is_set():
            worker.kill()
    go.set()
    for worker in workers:
        worker.join()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", default="*")
    parser.add_argument("--budget", type=float, default=60)
    parser.add_argument(
        "--patience", type=float, default=3600, help="Seconds after which unfinished models are dropped."
    )
    parser.add_argument("--profile", action="store_true", help="Also write each kernel's time.")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE")
    main(parser.parse_args())
