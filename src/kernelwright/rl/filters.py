"""Which turns to train on."""

import math
import random
from collections.abc import Sequence
from typing import TYPE_CHECKING, Union

from kernelwright.core.errors import UsageError
from kernelwright.core.verdict import Verdict
from kernelwright.rl.rewards import credited_share

if TYPE_CHECKING:
    from torch import Tensor

LogProbs = Union[Sequence[float], "Tensor"]


def keep_by_profile(
    verdict: Verdict,
    *,
    threshold: float = 0.3,
    ramp: float = 0.1,
    keep_speedup: float = math.inf,
    rng: random.Random | None = None,
) -> bool:
    """Profiling-based rejection sampling: a right kernel that does little of the work is likely to be dropped.

    Its chance rises from 0 at a share of `threshold` to 1 at `threshold + ramp`. A wrong one is always kept, and so is
    one that reaches `keep_speedup`.
    """
    if not (0 <= threshold <= 1 and ramp >= 0):
        raise UsageError(f"threshold is {threshold} and ramp is {ramp}", "Give shares from 0 to 1.")
    if not verdict.accepted or (not verdict.lost_baselines and (verdict.speedup or 0.0) >= keep_speedup):
        return True
    excess = credited_share(verdict) - threshold
    return (rng or random).random() < excess / ramp if ramp else excess >= 0


def keep_by_mismatch(
    train_logprobs: LogProbs,
    rollout_logprobs: LogProbs,
    *,
    low: float = 0.999,
    high: float = 1.001,
    veto: float = 1e-4,
) -> bool:
    """Whether the trainer and the sampler agree on one turn, given each one's log-probabilities of its tokens.

    The geometric mean of their ratios must be from `low` to `high`, and no token's ratio under `veto`.
    """
    if not (0 <= veto <= low <= high and low > 0):
        raise UsageError(f"veto is {veto}, low is {low} and high is {high}", "Give ratios in that order of size.")
    train, rollout = (each.tolist() if hasattr(each, "tolist") else each for each in (train_logprobs, rollout_logprobs))
    if len(train) != len(rollout) or any(isinstance(each, Sequence) for each in (*train[:1], *rollout[:1])):
        raise UsageError("The log-probabilities do not pair up", "Give one turn's tokens in each, without padding.")
    log_ratios = [ours - theirs for ours, theirs in zip(train, rollout, strict=True)]
    if not log_ratios or not all(map(math.isfinite, log_ratios)) or (veto and min(log_ratios) < math.log(veto)):
        return False
    return math.log(low) <= math.fsum(log_ratios) / len(log_ratios) <= math.log(high)
