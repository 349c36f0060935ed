"""Comparing accepted results, and PyTorch's own, by what would remain of them in a model."""

import math
from collections.abc import Sequence

from kernelwright.core.verdict import Verdict


def fastest(verdicts: Sequence[Verdict]) -> int:
    """Its index. Only the baselines that all of them kept count, so that losing one is no advantage."""
    common = set.intersection(*(set(each.baselines_ms) for each in verdicts))
    if not any(each.lost_baselines for each in verdicts) or not common:
        speedups = [each.speedup or 1 for each in verdicts]
    else:
        speedups = [min(each.baselines_ms[name] for name in common) / (each.time_ms or 1) for each in verdicts]
    return speedups.index(max(speedups))


def gain_from(baseline: str, verdict: Verdict) -> float:
    """What handing over this baseline in place of the judged file would multiply the speed-up by; 0 if unknown.

    As a result it is a module like any other, and pays its own launch overhead in every call.
    """
    alone, device = verdict.standalone_baselines_ms, verdict.device_ms
    if baseline not in alone or not verdict.time_ms:
        return 0.0

    def speedup(name: str, call_ms: float) -> float:
        on_device = min(device[each] for each in alone) / device[name] if device else math.inf
        return min(min(alone.values()) / call_ms, on_device)

    return speedup(baseline, alone[baseline]) / speedup("candidate", verdict.time_ms)
