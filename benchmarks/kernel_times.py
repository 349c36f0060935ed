"""Where a call's time on a GPU goes, for the benchmarks' `--profile`."""

from collections import defaultdict
from collections.abc import Callable

import torch

CALLS = 3


def kernel_times(call: Callable[[], object]) -> str:
    """A line for each kernel, the costliest first: microseconds and launches in one call, and its name."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(CALLS):
            call()
        torch.cuda.synchronize()
    times = defaultdict(list)
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name].append(event.device_time)
    rows = sorted(((sum(each) / CALLS, len(each) / CALLS, name) for name, each in times.items()), reverse=True)
    rows.insert(0, (sum(row[0] for row in rows), sum(row[1] for row in rows), "all"))
    return "".join(f"{us:9.1f} {launches:5.0f}  {name[:160]}\n" for us, launches, name in rows)
