"""Whole models on a GPU: each is optimised and verified, and then timed beside eager, torch.compile and their graphs.

All are built at once, each in a process of its own. Each is timed alone on the GPU when all are ready.
Training is the loss and its gradients, with no update. Each row is a line of JSON.
As in a verdict, `speedup` is also over graphs that copy nothing in or out (+replay), and `standalone_speedup` is not.
`floor_share` is the time of an inference's arithmetic alone, over ours. No plan of a model in `inference_held_back` was
looked at while the compiler was written. max-autotune's sides are only shown, and count in no speed-up.

python benchmarks/gpu_models.py --out runs/models [--only 'inference/bert:*'] [--budget 60]
"""

import argparse
import fnmatch
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import together

MODELS = Path(__file__).with_name("models")
BLOCK_S = 0.03


def cases(patterns: str) -> list[str]:
    names = [f"{path.parent.name}/{path.stem}" for path in sorted(MODELS.glob("*/*.py"))]
    every = [f"{name}:{dtype}" for name in names for dtype in ("float32", "bfloat16")]
    return [case for pattern in patterns.split(",") for case in fnmatch.filter(every, pattern)]


def autotuned(model, args, device: str):
    """With frozen weights, as in a verdict. It has the GPU to itself while it times its choices."""
    import torch
    from torch._inductor import config
    from torch._inductor.select_algorithm import AlgorithmSelectorCache

    from kernelwright.referee.worker.baselines import OPTIONS
    from kernelwright.toolchain.device import exclusive

    def alone(*args, timed=AlgorithmSelectorCache.benchmark_choices, **kwargs):
        with exclusive(device):
            return timed(*args, **kwargs)

    with (
        config.patch(OPTIONS["max-autotune"] | {"compile_threads": 4}),
        mock.patch.object(AlgorithmSelectorCache, "benchmark_choices", staticmethod(alone)),
    ):
        (compiled := torch.compile(model, dynamic=False))(*args)
    return compiled


def measure(case: str, settings: argparse.Namespace, ready) -> dict:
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
        sides = {"eager": model, "compile": compiled}
        if case in cases(settings.max_autotune):
            sides["max-autotune"] = autotuned(model, inputs.arguments(values)[0], settings.device)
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
        fresh = [inputs.arguments(values)[0] for _ in range(calls + 1)]  # a cache among them is as it was at first
        return together.seconds_per_call(lambda: step(forward, fresh.pop()), calls, is_gpu)

    def peak_mb(forward) -> float | None:
        if not is_gpu:
            return None
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step(forward)
        return (torch.cuda.max_memory_allocated() - before) / 1e6

    baseline_names, sides["ours"] = list(sides), ours
    row = {"case": case, "method": report.method, "notes": report.notes, "search_s": report.search_s}
    row["weights_mb"] = sum(each.nbytes for each in model.parameters()) / 1e6
    with exclusive(settings.device):
        row["floor_ms"] = None if trains else floor_ms(lambda: step(model), dtype, settings.device)
        row["peak_mb"] = {side: (step(sides[side]), peak_mb(sides[side]))[1] for side in ("ours", "eager")}
        for side in baseline_names if is_gpu and not trains else ():
            try:
                graph = baselines.graphed(sides[side], *inputs.arguments(values))
                sides |= {f"{side}+graph": graph.call, f"{side}+replay": lambda *_, graph=graph: graph.replay()}
            except Exception as error:
                row[f"{side}+graph"] = str(error)[:200]
        torch.cuda.empty_cache()
    say("Ready")
    ready()
    with exclusive(settings.device):
        times = together.median_ms({side: partial(seconds, each) for side, each in sides.items()}, BLOCK_S)
        for side in ("ours", "compile") if settings.profile else ():
            Path(f"{out}.{side}.txt").write_text(kernel_times(partial(step, sides[side])))
    rivals = {side: ms / times["ours"] for side, ms in times.items() if side.startswith(("eager", "compile"))}
    alone = min(ratio for side, ratio in rivals.items() if not side.endswith("+replay"))
    row |= {"ms": times, "speedup": min(rivals.values()), "standalone_speedup": alone}
    usage = getattr(type(ours).forward, "__globals__", {}).get("_USAGE")
    return row | {"floor_share": row["floor_ms"] and row["floor_ms"] / times["ours"], "usage": repr(usage)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", default="*")
    parser.add_argument("--max-autotune", default="", metavar="PATTERNS", help="Models to time with that too.")
    parser.add_argument("--budget", type=float, default=60)
    parser.add_argument(
        "--patience", type=float, default=3600, help="Seconds after which unfinished models are dropped."
    )
    parser.add_argument("--profile", action="store_true", help="Also write each kernel's time.")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE")
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    together.run(measure, [(case, given) for case in cases(given.only)], given.patience)
