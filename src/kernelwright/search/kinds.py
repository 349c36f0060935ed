"""Judging one candidate on several kinds of call."""

from collections.abc import Sequence

from kernelwright import referee
from kernelwright.core.record import Progress
from kernelwright.core.task import Candidate
from kernelwright.core.verdict import Verdict
from kernelwright.search.job import OtherCall


def judge_others(
    verdict: Verdict, candidate: Candidate, others: Sequence[OtherCall], progress: Progress, trusted: bool = False
) -> tuple[Verdict, int]:
    """`verdict` is for the first kind, which alone is timed. It gets the probes of all.

    Also the place among all kinds, from 0, of the one that was not accepted.
    """
    if not verdict.accepted:
        return verdict, 0
    for number, each in enumerate(others, 2):
        progress(f"Judging kind of call {number} of {len(others) + 1}")
        other = referee.judge(each.task, candidate, each.policy.with_(timing=False, trusted=trusted), progress)
        if not other.accepted:
            return other.with_(reason=f"In kind of call {number}: {other.reason}"), number - 1
        probes = (probe.with_(name=f"call {number}: {probe.name}") for probe in other.probes)
        warnings = tuple(dict.fromkeys([*verdict.warnings, *other.warnings]))
        verdict = verdict.with_(probes=(*verdict.probes, *probes), warnings=warnings)
    return verdict, 0
