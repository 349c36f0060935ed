"""Wall time of whole calls of `generate`, in turns with transformers' own."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kernelwright.core.verdict import DROPPED, Verdict
from kernelwright.toolchain import device as devices

ROUNDS = 5


def compiled(generate: Any) -> Callable[..., Any]:
    """With a static cache and a compiled step. What that leaves behind stays on a copy of the model's attributes."""
    from transformers import CompileConfig

    twin: Any = object.__new__(type(generate.__self__))
    twin.__dict__ = dict(vars(generate.__self__))
    config: Any = CompileConfig()
    config._compile_all_devices = True
    return functools.partial(generate.__func__, twin, cache_implementation="static", compile_config=config)


def seconds(call: Callable[[], object], device: torch.device) -> float:
    wait = functools.partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    call()
    wait()
    return time.perf_counter() - start


def timed(
    verdict: Verdict,
    original: Any,
    candidate: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    baselines: Sequence[str],
) -> Verdict:
    """All sides make the same number of tokens. The interval is the range of the rounds' ratios."""
    device, lost = original.__self__.device, dict[str, str]()
    settings = {**kwargs, "min_new_tokens": kwargs.get("max_new_tokens")}
    calls = {
        "candidate": functools.partial(candidate, *args, **settings),
        "eager": functools.partial(original, *args, **settings),
    }
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        if set(baselines) - {"eager"}:
            settings.pop("cache_implementation", None)
            try:
                (call := functools.partial(compiled(original), *args, **settings))()
                calls["compile"] = call
            except Exception as error:
                lost["compile"] = f"{type(error).__name__}: {str(error).strip()[:200]}"
        with devices.exclusive(str(device)):
            rounds = [{name: 1e3 * seconds(call, device) for name, call in calls.items()} for _ in range(ROUNDS + 1)][
                1:
            ]
    medians = {name: statistics.median(each[name] for each in rounds) for name in calls}
    time_ms = medians.pop("candidate")
    ratios = {name: [each[name] / each["candidate"] for each in rounds] for name in medians}
    intervals = {name: (min(each), max(each)) for name, each in ratios.items()}
    best = min(medians, key=medians.__getitem__)
    return verdict.with_(
        time_ms=time_ms,
        baselines_ms=medians,
        speedup=medians[best] / time_ms,
        speedup_interval=intervals[best],
        speedup_intervals=intervals,
        in_model=True,
        lost_baselines=lost,
        warnings=tuple(DROPPED.format(*each) for each in lost.items()),
    )
