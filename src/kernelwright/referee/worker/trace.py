"""A timeline of a few calls, and on a GPU what each kernel takes of an SM."""

import gc
import json
import math
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from kernelwright.referee.isolation.machine import Machine
from kernelwright.toolchain import cuda_driver

CALLS, MOST_SPANS, LONGEST_NAME = 3, 5000, 300


def record_trace(run: Callable[[], object], machine: Machine) -> dict[str, Any]:
    """The fields `spans` and `launches` of a Reply."""
    profiler = torch.autograd.profiler.profile(use_device="cuda" if machine.is_gpu else None, use_kineto=machine.is_gpu)
    with torch.autograd.profiler.record_function("call"):  # its first use is slow
        run()
    machine.wait()
    with profiler:
        for _ in range(CALLS):
            with torch.autograd.profiler.record_function("call"):
                run()
            machine.wait()
    launches = []
    if machine.is_gpu:
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(path := f"{folder}/trace.json")
            launches = launches_in(json.loads(Path(path).read_text(errors="replace"), strict=False)["traceEvents"])
    events = sorted(profiler.function_events, key=lambda event: event.time_range.start)
    spans = [
        {
            "name": event.name[:LONGEST_NAME],
            "track": f"GPU stream {event.device_resource_id}" if on_gpu else f"CPU thread {event.thread}",
            "start_us": event.time_range.start - events[0].time_range.start,
            "duration_us": max(0.0, event.time_range.elapsed_us()),
        }
        for event in events[:MOST_SPANS]
        if not ((on_gpu := event.device_type == torch.autograd.DeviceType.CUDA) and event.is_user_annotation)
    ]
    return {"spans": spans, "launches": launches}


def launches_in(events: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """From Kineto's trace: the longest launch of each kernel."""
    kernels = [each for each in events if each.get("cat") == "kernel" and "registers per thread" in each["args"]]
    longest = {each["name"][:LONGEST_NAME]: each["args"] for each in sorted(kernels, key=lambda each: each["dur"])}
    return [
        {
            "name": name,
            "registers": args["registers per thread"],
            "shared_bytes": args["shared memory"],
            "threads": math.prod(args["block"]),
            "blocks": math.prod(args["grid"]),
        }
        for name, args in list(longest.items())[-1000:]
    ]


def local_bytes(run: Callable[[], object]) -> dict[str, int]:
    """For each thread, by kernel. Ask for it last: a capture that fails may spoil the process."""
    found: dict[str, int] = {}
    if triton := sys.modules.get("triton.compiler.compiler"):
        loaded = (each for each in gc.get_objects() if issubclass(type(each), triton.CompiledKernel))
        spills = [(each.name, 4 * each.n_spills) for each in loaded if hasattr(each, "n_spills")]
        found = {name: size for name, size in spills if {other for each, other in spills if each == name} == {size}}
    with suppress(Exception):  # a call that waits for the GPU cannot be captured
        graph = torch.cuda.CUDAGraph(keep_graph=True)
        with torch.cuda.graph(graph, capture_error_mode="relaxed"):
            run()
        sizes = sorted(cuda_driver.local_bytes_in(graph.raw_cuda_graph()), key=lambda pair: pair[1])
        found |= {torch._C._demangle(name) if name.startswith("_Z") else name: size for name, size in sizes}
    return {name[:LONGEST_NAME]: size for name, size in list(found.items())[:1000]}
