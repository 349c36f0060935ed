"""The least time that the reference's work could take on a device."""

from typing import Literal

from kernelwright.core.verdict import Roofline, Target

LAUNCH_S = {"cpu": 2e-6, "cuda": 5e-6}
"""Below about this, a call is bound by the cost of making it."""


def roofline(
    bytes_moved: int, flops: dict[str, int], target: Target, seconds: float, baseline_s: float | None = None
) -> Roofline | None:
    if not target.bandwidth_gb_s or not target.flops_tf_s:
        return None
    memory_s = bytes_moved / (target.bandwidth_gb_s * 1e9)
    arithmetic_s = sum(count / (_best_rate(kind, target.flops_tf_s) * 1e12) for kind, count in flops.items())
    floor_s = max(memory_s, arithmetic_s)
    bound: Literal["memory", "arithmetic", "launches"] = "memory" if memory_s >= arithmetic_s else "arithmetic"
    return Roofline(
        bytes_moved=bytes_moved,
        flops=sum(flops.values()),
        floor_ms=floor_s * 1e3,
        bound="launches" if floor_s < LAUNCH_S[target.device.partition(":")[0]] else bound,
        share=floor_s / seconds,
        sol_score=None if baseline_s is None else sol_score(seconds, baseline_s, floor_s),
    )


def _best_rate(kind: str, rates: dict[str, float]) -> float:
    """On tensor cores, one fp16 product is as accurate as TF32, and three are as accurate as float32."""
    in_fp16 = rates.get("float16", 0.0) * {"tf32": 1, "float32": 1 / 3}.get(kind, 0)
    return max(rates.get(kind, rates["float32"]), in_fp16)


def sol_score(seconds: float, baseline_s: float, floor_s: float) -> float:
    """SOL-ExecBench's score: 0.5 at the baseline and 1 at the floor, where it is capped."""
    if seconds <= floor_s or baseline_s <= floor_s:
        return float(seconds <= floor_s)
    return 1 / (1 + (seconds - floor_s) / (baseline_s - floor_s))


def explain_beating(found: Roofline, target: Target) -> str | None:
    """The answers were checked, so a time under the floor means that the floor's assumptions do not hold."""
    if found.share <= 1.15:
        return None
    if found.bound == "arithmetic":
        cause = "it does less arithmetic than the reference, or does it on faster units"
        cause += ", or the processor was slower when its peak was measured" * (target.device == "cpu")
    elif target.device == "cpu":
        cause = f"its {found.bytes_moved / 1e6:.3g} MB can stay in the caches, and the floor assumes main memory"
    else:
        cause = "it moves fewer bytes than the reference needs, or its writes stay in the L2 cache"
    return f"The time is {found.share:.2f}x under the roofline with right answers: {cause}."
