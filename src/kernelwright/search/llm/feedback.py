"""Verdicts and profiles, put as a writer of kernels needs them."""

import difflib
import re

from kernelwright.core.attempts import Attempt, speed_to_beat, speedup_over_eager
from kernelwright.core.profile import Profile
from kernelwright.core.report import PlanSummary, Report, StepSummary
from kernelwright.core.verdict import Roofline, Verdict
from kernelwright.referee.timing.roofline import explain_beating
from kernelwright.reports import wording
from kernelwright.search.llm.tree import GAIN, Tree

MOST_LISTED = 8
MOST_STEPS = 24
LONGEST_DIFF = 1500
FAR_FROM_FLOOR = 0.25
CALL_MS = 0.03
"""A call that takes longer is not explained by the cost of making it."""
NO_KERNEL_RAN = (
    "No kernel of its own reached the result. Check that forward calls one, and that ModelNew leaves the weights, "
    "submodules and settings of Model as they are: otherwise every call is sent to Model.forward."
)
INTERPRETED = "Its Triton kernels ran in the interpreter, so its time says nothing of a GPU's."
NO_STEPS = "The compiler has no steps for this module yet. A rewrite that it can trace would get some."
NOTHING_CHANGED = "The patch changes nothing, so it was not judged."
UNGUARDED = (
    "This ModelNew does not inherit from Model, so no call is sent to the original: its kernels get every shape and "
    "layout, and calls that need gradients."
)


def in_written_lines(reason: str, code: str, lines_before: int) -> str:
    """The referee counts lines in the whole file. The writer has seen only `code`."""
    lines = code.split("\n")

    def moved(found: re.Match[str]) -> str:
        at = int(found[1]) - lines_before
        return f" at line {at} (`{lines[at - 1].strip()[:160]}`)" if 0 < at <= len(lines) else ""

    return re.sub(r" at line (\d+)(?=:|$)", moved, reason, count=1)


def on_verdict(verdict: Verdict, to_beat: Report | None = None) -> str:
    if not verdict.accepted:
        hint = f"\n{UNGUARDED}" * (UNGUARDED in verdict.warnings)
        return f"{'Rejected' if verdict.verdict == 'rejected' else 'Not judged'}. {verdict.reason}{hint}"
    score = speedup_over_eager(verdict)
    low, high = verdict.speedup_intervals.get("eager", (score, score))
    spread = f" ({wording.ratio(low)} to {wording.ratio(high)})"
    parts = [f"Accepted: {wording.duration(verdict.time_ms)}, {wording.ratio(score)} over eager PyTorch{spread}."]
    if to_beat:
        mark = speed_to_beat(to_beat)
        ahead, behind = score > GAIN * mark and low > mark, GAIN * score < mark and high < mark
        side = "ahead of" if ahead else "behind" if behind else "within noise of"
        parts.append(f"That is {side} the result to beat, which runs at {wording.ratio(mark)}.")
    if alone := wording.overhead_gain(verdict):
        parts.append(f"Gains in launch overhead do not count: alone it is {wording.ratio(alone)} of PyTorch's best.")
    elif not verdict.in_model:
        parts.append("These figures include launch overhead.")
    if verdict.roofline:
        parts.append(_on_roofline(verdict.roofline))
    if verdict.kernel_share is not None and verdict.kernel_share < 0.9:
        library = f"{wording.percent(1 - verdict.kernel_share)} of its time is in PyTorch's ops."
        parts.append(library if verdict.kernel_share else NO_KERNEL_RAN)
    on_floor = explain_beating(verdict.roofline, verdict.target) if verdict.roofline and verdict.target else None
    return " ".join([*parts, *(each for each in verdict.warnings if each != on_floor)])


def on_check(verdict: Verdict) -> str:
    if not verdict.accepted:
        return on_verdict(verdict)
    errors = f" Its error is {verdict.error:.1e}, and PyTorch's {verdict.reference_error:.1e}." if verdict.error else ""
    return f"Right on the task's own inputs.{errors} A verdict also tries huge, tiny, infinite and NaN values."


def _on_roofline(roofline: Roofline) -> str:
    if roofline.bound == "launches" and roofline.floor_ms < roofline.share * CALL_MS:
        return "The work is so small that the cost of calls and allocations decides."
    if roofline.bound == "launches":
        return "Its bytes and matmuls would take almost no time, so other arithmetic, latency or launches decide."
    far = ", so the limit for now is elsewhere: in instructions, branches, latency or extra passes"
    return (
        f"The floor for {wording.work(roofline)} is {wording.duration(roofline.floor_ms)}, set by {roofline.bound}; "
        f"it reaches {wording.percent(roofline.share)} of that{far * (roofline.share < FAR_FROM_FLOOR)}."
    )


def on_start(report: Report) -> str:
    """The compiler's result, and what it could not do."""
    times = ", ".join(f"{wording.baseline(name)} {wording.duration(ms)}" for name, ms in report.baselines_ms.items())
    lines = [f"{report.method[:1].upper()}{report.method[1:]}. {on_verdict(report.with_(kernel_share=None))}"]
    lines += [f"PyTorch's times: {times}."]
    lines += [f"Left to PyTorch: {each.op} ({each.reason})" for each in report.left_to_pytorch[:MOST_LISTED]]
    return "\n".join(lines)


def on_steps(plan: PlanSummary) -> str:
    """In running order. Of many, the costliest."""

    def cost(step: StepSummary) -> tuple[bool, bool, float]:
        return step.is_replaced, step.time_ms is None, (step.time_ms or 0) * step.count

    steps, lines, firsts = plan.steps, ["The steps:"], dict[str, str]()
    listed = sorted(steps, key=cost, reverse=True)[:MOST_STEPS]
    for step in (each for each in steps if each in listed):
        first = firsts.setdefault(step.signature, step.name)
        signature = step.signature if first == step.name else f"the signature of {first}"
        facts = [wording.duration(step.time_ms)] if step.time_ms else []
        facts += [f"yours {wording.duration(step.written_ms)}" if step.written_ms else "replaced"] * step.is_replaced
        facts += [f"{step.count} times"] * (step.count > 1)
        facts += [f"schedule: {step.schedule}"] * bool(step.schedule and not step.is_replaced)
        lines.append(f"- {step.name}" + f" ({'; '.join(facts)})" * bool(facts) + f": {signature}")
    lines += [f"- and {len(steps) - len(listed)} more"] * (len(steps) > len(listed))
    return "\n".join([*lines, f"The choices: {plan.choices[:LONGEST_DIFF]}"]) if steps else ""


def on_profile(profile: Profile) -> str:
    lines = [
        f"One call takes {wording.duration(profile.time_ms)}. "
        f"Launching takes {wording.duration(profile.launch_ms)}, for {profile.launches:g} launches or ops."
    ]
    lines += [_on_roofline(profile.roofline)] if profile.roofline else []
    for kernel in sorted(profile.kernels, key=lambda kernel: -kernel.share)[:MOST_LISTED]:
        cost = f"{wording.duration(kernel.time_ms)} ({wording.percent(kernel.share)}), calls: {kernel.calls:g}"
        lines.append(f"- {kernel.name[:100]}: {cost}")
        used = wording.resources(kernel.resources) if kernel.resources else {}
        lines += [f"  - {', '.join(f'{name.lower()}: {value}' for name, value in used.items())}"] * bool(used)
        lines += [f"  - {name} = {value:.4g}" for name, value in kernel.counters.items()]
    return "\n".join(lines)


def outcome(attempt: Attempt, tree: Tree) -> str:
    """One line: what was tried, and what came of it."""
    tried = " ".join((attempt.plan or attempt.move or attempt.origin).split())[:200]
    if attempt.duplicate_of is not None:
        return f"{tried}: the same code as candidate {attempt.duplicate_of}"
    if not attempt.accepted:
        return f"{tried}: {' '.join(attempt.verdict.reason.split())[:200] if attempt.verdict else 'not judged yet'}"
    before = tree[attempt.parents[0]].score if attempt.parents else 0
    return f"{tried}: {wording.ratio(attempt.score)}" + f", from {wording.ratio(before)}" * bool(before)


def change(attempt: Attempt, tree: Tree) -> str:
    """How it differs from its parent."""
    if not attempt.parents or not attempt.code:
        return ""
    diff = difflib.unified_diff(tree[attempt.parents[0]].code.splitlines(), attempt.code.splitlines(), n=0, lineterm="")
    return "\n".join(line for line in list(diff)[2:] if not line.startswith("@@"))[:LONGEST_DIFF]
