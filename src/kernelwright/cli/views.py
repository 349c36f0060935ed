"""Each kind of result as it is shown in a terminal."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.text import Text

from kernelwright.cli import terminal
from kernelwright.cli.terminal import say, table, text
from kernelwright.core.plurals import counted
from kernelwright.core.profile import Profile
from kernelwright.core.race import Race
from kernelwright.core.report import Report
from kernelwright.core.verdict import Verdict
from kernelwright.reports import Outcome, SuiteReport, wording
from kernelwright.reports.races import RACE_PAGE
from kernelwright.reports.strategies import COMPARISON_FILE, Comparison, StrategySummary, summary_of

if TYPE_CHECKING:
    from kernelwright.api.doctor import Check

LISTED = 8
KERNELS_SHOWN = 20
_LABELS = {
    "accepted": ("Accepted", "green"),
    "rejected": ("Rejected", "red"),
    "unusable_task": ("Unusable task", "yellow"),
    "error": ("Not judged", "yellow"),
}


def _label(verdict: Verdict, end: str = "") -> Text:
    word, colour = _LABELS[verdict.verdict]
    return text(word + end, f"bold {colour}")


def _evidence(verdict: Verdict) -> None:
    for warning in verdict.warnings:
        say(text("Warning:", "yellow"), warning)
    table(wording.figures(verdict))


def show_verdict(verdict: Verdict) -> None:
    say(_label(verdict, "."), verdict.reason)
    counts = {
        kind: sum(probe.outcome == kind for probe in verdict.probes)
        for kind in ("passed", "failed", "refused", "skipped")
    }
    if verdict.probes:
        summary = ", ".join(f"{count} {kind}" for kind, count in counts.items() if count)
        say(text(f"Probes: {summary}. Seed {verdict.seed}.", "dim"))
    if skipped := [probe.name for probe in verdict.probes if probe.outcome == "skipped"]:
        say(text(f"Skipped: {'; '.join(skipped)}.", "dim"))
    _evidence(verdict)


def show_report(report: Report, out: Path) -> None:
    if not report.accepted:
        return show_verdict(report)
    if report.improved and not report.lost_baselines:
        claim = f"{report.name}: verified, and {wording.ratio(report.speedup)} as fast as PyTorch's best"
        say(text(f"{', '.join([claim, *wording.caveats(report)])}.", "bold green"))
    else:
        say(text(f"{report.name}: {wording.outcome(report)}.", "bold yellow"), report.reason)
    say(text("; ".join(filter(None, (report.method, report.hardware))), "dim"))
    if left := [f"{item.op} at {item.source}" if item.source else item.op for item in report.left_to_pytorch]:
        more = f" and {len(left) - LISTED} more" if len(left) > LISTED else ""
        say(f"Left to PyTorch: {', '.join(left[:LISTED])}{more}")
    if report.given:
        say(_shortened(f"The kernel that was given: {report.given}", 400))
    if report.llm:
        say(wording.model_use(report.llm))
    written = f", {out / 'model_llm.py'}" if report.llm and report.llm.best_speedup else ""
    say(f"Wrote {out / 'model_new.py'}{written} and {out / 'report.html'}")
    _evidence(report)


def show_race(race: Race, out: Path | None) -> None:
    headings, rows = wording.race_table(race)
    table(rows, headings, numeric=range(2, len(headings)))
    say(text(wording.race_outcome(race), "bold"))
    for line in wording.race_faults(race):
        say(text(line, "red"))
    for warning in wording.race_warnings(race):
        say(text("Warning:", "yellow"), warning)
    if out:
        say(text(f"The plot is in {out / RACE_PAGE}", "dim"))


def show_profile(profile: Profile) -> None:
    say(text(f"{profile.name}: bound by {profile.bound}", "bold"), text(f"on {profile.target.name}", "dim"))
    for warning in profile.warnings:
        say(text("Warning:", "yellow"), warning)
    kernels = sorted(profile.kernels, key=lambda kernel: -kernel.share)
    shown, rest = kernels[:KERNELS_SHOWN], kernels[KERNELS_SHOWN:]
    rows = [
        (
            _shortened(item.name, 90) + " (own)" * (item.own and profile.target.device != "cpu"),
            f"{item.calls:g}",
            wording.duration(item.time_ms),
            wording.percent(item.share),
        )
        for item in shown
    ]
    if rest:
        time_ms, share = sum(item.time_ms for item in rest), sum(item.share for item in rest)
        rows.append(
            (
                f"{len(rest)} more",
                f"{sum(item.calls for item in rest):g}",
                wording.duration(time_ms),
                wording.percent(share),
            )
        )
    table(rows, ("Kernel", "Calls", "Time", "Share"), numeric=(1, 2, 3))
    if used := {_shortened(each.name, 40): wording.resources(each.resources) for each in shown if each.resources}:
        headings = ("Kernel", *next(iter(used.values())))
        table([(name, *row.values()) for name, row in used.items()], headings, numeric=range(1, len(headings)))
    for kernel in shown:
        table(
            [(name, f"{value:.4g}") for name, value in kernel.counters.items()],
            (_shortened(kernel.name, 60), ""),
            numeric=[1],
        )
    figures = [
        ("Time", wording.duration(profile.time_ms)),
        ("Back to back", wording.duration(profile.back_to_back_ms)),
        ("After an idle gap", wording.duration(profile.idle_gap_ms)),
        ("Launch time", f"{wording.duration(profile.launch_ms)} for {counted(profile.launches, 'launch', 'launches')}"),
        ("Queue time", wording.duration(profile.queue_ms or None)),
        ("Peak memory", wording.size(profile.peak_memory_bytes)),
    ]
    if roofline := profile.roofline:
        figures.append(("Hardware limit", f"{wording.duration(roofline.floor_ms)} for {wording.work(roofline)}"))
        figures.append(("Share of roofline", wording.percent(roofline.share)))
    table(row for row in figures if row[1] != wording.MISSING)


def _shortened(line: str, length: int) -> str:
    line = " ".join(line.split())
    return line if len(line) <= length else line[: length - 3] + "..."


def _title(outcome: Outcome) -> str:
    return f"{outcome.name} ({outcome.candidate})" if outcome.candidate else outcome.name


def _remark(outcome: Outcome) -> str:
    if not outcome.accepted:
        return _shortened(outcome.reason, 300)
    alone = wording.overhead_gain(outcome)
    marks = {
        f"{wording.ratio(alone)} with launch overhead": alone,
        "degenerate": outcome.degenerate,
        "algebraic": outcome.algebraic,
        "not improved": outcome.improved is False,
        "the model's kernel": outcome.llm and outcome.llm.won,
        "the model failed": outcome.llm and outcome.llm.problem,
    }
    return ", ".join([*wording.caveats(outcome), *(mark for mark, applies in marks.items() if applies)])


def _second_opinion(outcome: Outcome) -> str:
    return f"KernelBench: {wording.kernelbench(outcome.kernelbench)}" if outcome.kernelbench else ""


class BenchProgress:
    """A line for each finished task, above the tasks in flight."""

    def __init__(self, activity: terminal.Activity) -> None:
        self.activity = activity
        self.total = self.done = 0

    def planned(self, count: int) -> None:
        self.total, self.done = count, 0
        self.activity.heading = f"0 of {count} done"

    def working(self, slot: int, line: str) -> None:
        self.activity(line, slot)

    def finished(self, outcome: Outcome, resumed: bool) -> None:
        self.done += 1
        self.activity.heading = f"{self.done} of {self.total} done"
        ratio = wording.ratio(outcome.speedup) if outcome.speedup else ""
        facts = ", ".join(filter(None, (ratio, _remark(outcome))))
        took = "from the last run" if resumed else f"{outcome.elapsed_s:.0f} s"
        parts = [
            text(f"[{self.done}/{self.total}] {_title(outcome)}:"),
            _label(outcome, "" if outcome.accepted else "."),
            *[text(facts)] * bool(facts),
        ]
        self.activity.log(*parts, text(f"({took})", "dim"))


def show_suite(report: SuiteReport, out: Path) -> None:
    rows = [
        (
            _title(outcome),
            _label(outcome),
            wording.duration(outcome.time_ms),
            wording.ratio(outcome.speedup),
            wording.percent(outcome.roofline.share if outcome.roofline else None),
            "; ".join(filter(None, (_remark(outcome) if outcome.accepted else "", _second_opinion(outcome)))),
        )
        for outcome in report.tasks
    ]
    table(rows, ("Task", "Verdict", "Time", "Speed-up", "Roofline", ""), numeric=(2, 3, 4))
    groups = [(label, wording.score_columns(scores, report.scores)) for label, scores in report.groups]
    for wanted in (False, True):  # two tables, so that each fits 80 columns
        headings = [heading for heading in groups[0][1] if heading.startswith(("fast_", "pass@")) == wanted]
        if headings:
            figures = [(label, *(columns[heading] for heading in headings)) for label, columns in groups]
            table(figures, ("", *headings), numeric=range(1, len(headings) + 1))
    if any(outcome.llm for outcome in report.tasks):
        _show_strategies([summary_of(report)])
    say(f"\n{wording.tally(report.scores)}")
    say(f"Wrote {out / 'report.html'} and {out / 'results.csv'}")


def show_comparison(comparison: Comparison, out: Path) -> None:
    _show_strategies(comparison.strategies)
    say(f"\nWrote {out / COMPARISON_FILE}, and each strategy's reports in a folder of its name")


def _show_strategies(summaries: Sequence[StrategySummary]) -> None:
    rows = [
        (
            each.strategy,
            wording.ratio(each.scores.geomean),
            f"{each.solved} of {each.scores.tasks}",
            str(each.won),
            wording.ratio(each.written_geomean),
            f"{each.accepted} of {each.trials}",
            f"{each.tokens:,}",
            wording.dollars(each.cost_usd),
        )
        for each in summaries
    ]
    table(rows, ("Strategy", "Geomean", "Solved", "Won", "Own kernels", "Trials", "Tokens", "Cost"), range(1, 8))
    for each in summaries:
        if each.pass_at_k:
            say(f"{each.strategy}:", ", ".join(f"pass@{k} {wording.percent(p)}" for k, p in each.pass_at_k.items()))
        if each.failed:
            say(
                text("Warning:", "yellow"),
                f"{each.strategy}: the model failed on {counted(each.failed, 'task')}. Run it again.",
            )


def show_checks(checks: Sequence["Check"]) -> None:
    marks = {True: text("ok", "green"), False: text("missing", "yellow")}
    table([(check.name, marks[check.works], " ".join(filter(None, (check.detail, check.remedy)))) for check in checks])
