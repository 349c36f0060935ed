"""How figures and untrusted text are shown, in the terminal and in HTML alike."""

import re

from kernelwright.core.attempts import ModelUse
from kernelwright.core.plurals import counted
from kernelwright.core.profile import Resources
from kernelwright.core.race import EAGER, Race, Ratio
from kernelwright.core.report import Report
from kernelwright.core.verdict import KernelBenchResult, Roofline, Verdict
from kernelwright.reports.records import Scores

MISSING = "-"
NOTABLE_GAIN = 1.02
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_BASELINE_NAMES = {"compile": "torch.compile"}


def printable(text: object) -> str:
    """Control characters and direction overrides are spelled out, so that they cannot act."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def scaled(value: float | None, units: tuple[str, ...], step: int = 1000) -> str:
    """Three significant digits, in the largest unit that keeps the figure at 1 or more."""
    if value is None:
        return MISSING
    index = 0
    while abs(value) >= step - 0.5 and index < len(units) - 1:
        value, index = value / step, index + 1
    return f"{value:{'.0f' if abs(value) >= 999.5 else '.3g'}} {units[index]}"


def duration(ms: float | None) -> str:
    return scaled(None if ms is None else ms * 1000, ("us", "ms", "s"))


def size(count: float | None) -> str:
    return scaled(count, ("B", "KiB", "MiB", "GiB"), 1024)


def flops(count: float | None) -> str:
    return scaled(count, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"))


def work(roofline: Roofline) -> str:
    """Only matmuls, convolutions and the like count as arithmetic."""
    return f"moving {size(roofline.bytes_moved)}" + (f" and doing {flops(roofline.flops)}" if roofline.flops else "")


def ratio(value: float | None) -> str:
    return MISSING if value is None else f"{value:{'.2g' if value < 0.1 else '.2f'}}x"


def percent(share: float | None) -> str:
    return MISSING if share is None else f"{share:.{1 if 0 < share < 0.1 else 0}%}"


def error(value: float | None) -> str:
    return MISSING if value is None else f"{value:.1e}" if value else "0"


def speedup(verdict: Verdict) -> str:
    """With its interval, and all that qualifies it."""
    shown = ratio(verdict.speedup)
    if verdict.speedup is not None and verdict.speedup_interval is not None:
        low, high = verdict.speedup_interval
        shown += f" ({ratio(low)[:-1]} to {ratio(high)[:-1]})"
    return ", ".join([shown, *caveats(verdict)])


def caveats(verdict: Verdict) -> list[str]:
    """What must be said wherever the speed-up is shown."""
    is_standalone = verdict.speedup is not None and not verdict.in_model
    return list(filter(None, ["launch overhead included" * is_standalone, losses(verdict)]))


def losses(verdict: Verdict) -> str:
    return ", ".join(f"{baseline(name)} was dropped" for name in verdict.lost_baselines)


def overhead_gain(verdict: Verdict) -> float | None:
    """The standalone speed-up, where launch overhead makes it clearly more than a model would keep."""
    alone = verdict.standalone_speedup
    return alone if alone and verdict.speedup and alone > NOTABLE_GAIN * verdict.speedup else None


def outcome(report: Report) -> str:
    """Of a search with no win."""
    if report.build_failure:
        return "some of our kernels could not be built or run"
    if report.lost_baselines:
        return f"no win can be claimed, since {losses(report)}"
    if (alone := overhead_gain(report)) and alone > NOTABLE_GAIN and not report.within_noise:
        return f"the only gain is in launch overhead, {ratio(alone)} when called alone"
    return "any gain is within the noise" if report.within_noise else "nothing beat PyTorch"


def baseline(name: str) -> str:
    return _BASELINE_NAMES.get(name, name)


def kernelbench(result: KernelBenchResult | None) -> str:
    if result is None:
        return MISSING
    if not result.correct:
        return "wrong" if result.compiled else "not compiled"
    timed = result.time_ms and result.reference_ms and result.reference_ms / result.time_ms
    return f"correct, {ratio(timed)}" if timed else "correct"


def dollars(amount: float | None) -> str:
    return MISSING if amount is None else f"${amount:.{4 if 0 < amount < 0.1 else 2}f}"


def model_use(use: ModelUse) -> str:
    best = f", the best at {ratio(use.best_speedup)} over eager" if use.best_speedup else ""
    passes = "".join(f" pass@{k} {percent(share)}." for k, share in use.pass_at_k.items())
    tokens = f"{'about ' * use.estimated}{use.input_tokens:,} tokens in and {use.output_tokens:,} out"
    trials = counted(use.trials, "trial")
    cost = "no price known" if use.cost_usd is None else dollars(use.cost_usd)
    return (
        f"{use.model} ({use.strategy}, {use.language}): {use.accepted} of {trials} accepted{best}.{passes} "
        f"{counted(use.requests, 'request')}, {tokens}, {cost}. Stopped: {use.stopped}."
    )


def figures(verdict: Verdict) -> list[tuple[str, str]]:
    """The short table that closes a run. Rows that were not measured are left out."""
    rows = [("Time", duration(verdict.time_ms))]
    for name, ms in verdict.baselines_ms.items():
        interval = verdict.speedup_intervals.get(name)
        rows.append(
            (
                baseline(name),
                duration(ms) + (f" (speed-up {ratio(interval[0])} to {ratio(interval[1])})" if interval else ""),
            )
        )
    rows.append(("Speed-up", speedup(verdict)))
    if alone := overhead_gain(verdict):
        best = duration(min(verdict.standalone_baselines_ms.values(), default=None))
        rows.append(("With launch overhead", f"{ratio(alone)} (PyTorch's best takes {best} when called alone)"))
    if len(verdict.device_ms) > 1:
        best = duration(min(ms for name, ms in verdict.device_ms.items() if name != "candidate"))
        rows.append(("Device time", f"{duration(verdict.device_ms.get('candidate'))} (PyTorch's best {best})"))
    rows.append(("Back to back", duration(verdict.back_to_back_ms)))
    if roofline := verdict.roofline:
        limit = f"floor {duration(roofline.floor_ms)}, bound by {roofline.bound}"
        rows.append(("Share of roofline", f"{percent(roofline.share)} ({limit})"))
        if roofline.sol_score is not None:
            rows.append(("SOL score", f"{roofline.sol_score:.2f}"))
    rows.append(("Time in own kernels", percent(verdict.kernel_share)))
    if verdict.peak_memory_bytes is not None:
        eager = "" if verdict.eager_peak_memory_bytes is None else f" (eager {size(verdict.eager_peak_memory_bytes)})"
        rows.append(("Peak memory", size(verdict.peak_memory_bytes) + eager))
    if verdict.error is not None:
        reference = "" if verdict.reference_error is None else f" (PyTorch {error(verdict.reference_error)})"
        rows.append(("Error against float64", error(verdict.error) + reference))
    if verdict.kernelbench:
        rows.append(("By KernelBench's rules", kernelbench(verdict.kernelbench)))
    return [row for row in rows if row[1] != MISSING]


def tally(scores: Scores) -> str:
    lost = f" Left out of the speed-ups for a lost baseline: {scores.lost_baseline}." * bool(scores.lost_baseline)
    failures = f"{scores.rejected} rejected, {scores.unusable} unusable, {scores.errors} not judged"
    return f"{failures}, {scores.degenerate} degenerate.{lost}"


def score_columns(scores: Scores, overall: Scores) -> dict[str, str]:
    """One row of the table of scores. `overall` decides which columns there are."""
    columns = {"Tasks": str(scores.tasks), "Accepted": str(scores.accepted), "Geomean": ratio(scores.geomean)}
    if overall.algebraic:
        columns["Without algebra"] = ratio(scores.geomean_without_algebraic)
    columns |= {"Median": ratio(scores.median), "Slowest": ratio(scores.slowest)}
    columns |= {f"fast_{p}": percent(scores.fast_p.get(p)) for p in overall.fast_p}
    if len(overall.pass_at_k) > 1:
        columns |= {f"pass@{k}": percent(scores.pass_at_k.get(k)) for k in overall.pass_at_k}
    return columns


def resources(found: Resources) -> dict[str, str]:
    return {
        "Grid": f"{found.blocks} x {found.threads}",
        "Registers": str(found.registers),
        "Spills": MISSING if found.local_bytes is None else f"{found.local_bytes} B",
        "Shared memory": f"{found.shared_bytes} B",
        "Occupancy": f"{found.occupancy:.0%} ({found.limited_by})",
        "Waves": f"{found.waves:.2f}",
    }


def with_interval(found: Ratio | None) -> str:
    return f"{ratio(found.value)} [{found.low:.2f}, {found.high:.2f}]" if found else ""


def race_table(race: Race) -> tuple[list[str], list[list[str]]]:
    """Headings and rows. Each candidate is set against eager PyTorch, and against the first."""
    first, *others = (entry.name for entry in race.heats[0].entries)
    rivals = [EAGER, *[first] * bool(others)]
    rows = []
    for heat in race.heats:
        for at, entry in enumerate(heat.entries):
            name = entry.name + " (fastest)" * (heat.winner == entry.name and len(heat.ranking) > 1)
            ratios = (with_interval(entry.speedups.get(rival)) for rival in rivals)
            rows.append(
                [heat.label * (not at), name, duration(entry.time_ms) if entry.time_ms else "rejected", *ratios]
            )
    return ["Size", "Candidate", "Time", *(f"Over {rival}" for rival in rivals)], rows


def race_outcome(race: Race) -> str:
    winners = [heat.winner for heat in race.heats if len(heat.ranking) > 1]
    if not winners:
        return "Only one candidate was timed." if any(heat.ranking for heat in race.heats) else "Nothing was timed."
    words = {name: f"{name} is the fastest" if name else "no lead is beyond doubt" for name in winners}
    counts = {name: f" at {winners.count(name)} of {len(race.heats)} sizes" * (len(race.heats) > 1) for name in words}
    return "Result: " + "; ".join(words[name] + counts[name] for name in words) + "."


def race_faults(race: Race) -> list[str]:
    entries = [(heat, entry) for heat in race.heats for entry in heat.entries if not entry.verdict.accepted]
    return [f"{entry.name} is rejected{_at(heat.label)}. {entry.verdict.reason}" for heat, entry in entries] + [
        f"{each.name} has regressed{_at(each.label)}: {with_interval(each.now)} over eager, "
        f"from {with_interval(each.before)}."
        for each in race.regressions
    ]


def race_warnings(race: Race) -> list[str]:
    found = list(race.warnings)
    for heat in race.heats:
        found += [f"{heat.label}: {line}" if heat.label else line for line in heat.warnings]
    return found


def _at(label: str) -> str:
    return f" at {label}" * bool(label)
