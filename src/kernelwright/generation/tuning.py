"""Tunes a step's CUDA kernels in place: each trial times the whole step, as its graph."""

import itertools
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from kernelwright.compiler.api import Kernel, Plan, describe, run_source, size_hint
from kernelwright.core.record import Progress
from kernelwright.core.report import Trial
from kernelwright.toolchain.device import exclusive

LEAST_GAIN, REPLAYS = 0.998, 9


class StepTuner:
    def __init__(self, plan: Plan, namespace: dict[str, Any], engine: Any, schedules: dict[str, Any]) -> None:
        """`namespace` is that of the running result. It is left with the best kernels, and `schedules` with theirs."""
        self.plan, self.namespace, self.engine, self.schedules = plan, namespace, engine, schedules
        self.trials: list[Trial] = []
        self.started = time.monotonic()

    def tune(self, batch: int, length: int, encoded: int, budget_s: float, progress: Progress) -> None:
        names, device, deadline = self.namespace, self.engine.device(), time.monotonic() + budget_s
        sizes = names["_Sizes"](batch, names["_bucket"](length + 1), encoded, encoded)
        space = names["_Workspace"](self.engine.layout, sizes, device)
        for each in torch.utils._pytree.tree_leaves((space.cache, space.encoded)):
            each.normal_(generator=torch.Generator(device)) if each.is_floating_point() else each.fill_(1)
        space.mask.fill_(True)
        space.counters.fill_(length)
        space.tokens.copy_(torch.arange(batch)[:, None])
        _, run, operands, _ = self.engine.find(True, space.arguments())
        program = self.plan.programs[[each[2] for each in names["_STEPS"]].index(run)]
        kernels = {each.fingerprint: each for each in program.kernels if each.payload}
        traffic = {
            key: sum(size_hint(x.bytes_moved) for y in program.kernels if y.fingerprint == key for x in y.members)
            for key in kernels
        }
        waiting, tried = sorted(kernels, key=lambda key: -traffic[key]), {(key, self.schedules[key]) for key in kernels}
        run(*operands)
        while waiting and time.monotonic() < deadline:
            progress(f"Tuning {len(waiting)} kernels in a step for a batch of {batch}")
            with ThreadPoolExecutor() as pool:
                builds = {}
                for key in waiting:
                    near = self.plan.backend.neighbours(kernels[key], self.schedules[key])
                    fresh = [
                        x
                        for x in dict.fromkeys([*self.plan.backend.seeds(kernels[key]), *near])
                        if (key, x) not in tried
                    ]
                    tried.update((key, each) for each in fresh)
                    builds[key] = {each: pool.submit(self.builder(key, kernels[key], each)) for each in fresh}
            with exclusive(str(device)):
                launchers = {
                    key: {x: made for x, y in each.items() if (made := y.result())} for key, each in builds.items()
                }
                waiting = [key for key in waiting if self.improves(key, launchers[key], lambda: run(*operands))]

    def builder(self, key: str, kernel: Kernel, schedule: Any) -> Callable[[], Any]:
        """Renders now. What it returns compiles on any thread, and gives None for a kernel that cannot stand in."""
        backend, name = self.plan.backend, self.plan.names[key]
        rendered = backend.render(kernel, schedule, name)
        is_plain = rendered.language == "cuda" and len(rendered.functions) == 1
        source = backend.section(rendered.functions) if is_plain else ""

        def build() -> Any:
            if not source:
                return None
            backend.build(namespace := run_source(source), rendered.functions)
            return namespace[name]

        return build

    def improves(self, key: str, launchers: dict[Any, Any], step: Callable[[], object]) -> bool:
        name, now = self.plan.names[key], self.schedules[key]
        launchers = {now: self.namespace[name], **launchers}

        def measured(schedule: Any) -> float:
            self.namespace[name] = launchers[schedule]
            return self.step_ms(step)

        times = {each: measured(each) for each in launchers} if len(launchers) > 1 else {}
        elapsed_s = time.monotonic() - self.started
        self.trials += [
            Trial(
                key=f"{key} {describe(x)}",
                task="generate",
                kind="schedule",
                subject=name,
                detail=describe(x),
                time_ms=ms,
                elapsed_s=elapsed_s,
            )
            for x, ms in times.items()
        ]
        best = min(times, key=times.__getitem__, default=now)
        self.schedules[key] = best if best != now and measured(best) < LEAST_GAIN * measured(now) else now
        self.namespace[name] = launchers[self.schedules[key]]
        return self.schedules[key] != now

    def step_ms(self, step: Callable[[], object]) -> float:
        capture = self.namespace["_Capture"]
        with capture.lock:
            graph = capture.of(step)[0]
        events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
        for each in events:
            graph.replay()
            each.record()
        events[-1].synchronize()
        return statistics.median(first.elapsed_time(second) for first, second in itertools.pairwise(events))
