"""Geometry for the charts. The templates draw it as SVG, and escape its labels."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from kernelwright.core.race import EAGER, Race
from kernelwright.core.report import Trial
from kernelwright.core.verdict import Verdict
from kernelwright.reports import wording

WIDTH, HEIGHT, LABEL_HEIGHT, CHARACTER_WIDTH = 520, 300, 14, 7
LEFT, RIGHT, TOP, BOTTOM = 62, WIDTH - 16, 12, HEIGHT - 44


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: float
    end: float
    logarithmic: bool = True

    @classmethod
    def around(cls, values: Iterable[float], start: float, end: float, margin: float) -> "Axis":
        """A logarithmic axis that reaches `margin` times beyond the values."""
        known = [value for value in values if plottable(value)] or [1.0]
        return cls(min(known) / margin, max(known) * margin, start, end)

    def __call__(self, value: float) -> float:
        scale = math.log if self.logarithmic else float
        share = (scale(min(max(value, self.low), self.high)) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        if not self.logarithmic or self.high / self.low < 4:
            span = self.high - self.low
            unit = 10 ** math.floor(math.log10(span / 6))
            step = next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= 6)
            values = [step * index for index in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
        else:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            factors = (1, 2, 5) if self.high / self.low < 100 else (1,)
            values = [factor * 10.0**power for power in powers[:: len(powers) // 9 + 1] for factor in factors]
        return [(self(value), f"{value:g}") for value in values if self.low <= value <= self.high]

    def ticks_apart(self, gap: float) -> list[tuple[float, str]]:
        """Those whose labels have room, counted from 1."""
        kept: list[tuple[float, str]] = []
        for tick in sorted(self.ticks, key=lambda tick: abs(tick[0] - self(1))):
            kept += [tick] * all(abs(tick[0] - other) >= gap for other, _ in kept)
        return kept


@dataclass(frozen=True)
class Categories(Axis):
    """Evenly spaced, at 0, 1, 2 and so on."""

    labels: tuple[str, ...] = ()

    @property
    def ticks(self) -> list[tuple[float, str]]:
        fitting = max(1, int((self.end - self.start) / (CHARACTER_WIDTH * (max(map(len, self.labels)) + 1))))
        return [(self(at), label) for at, label in enumerate(self.labels)][:: math.ceil(len(self.labels) / fitting)]


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    style: str
    title: str


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis
    x_title: str
    y_title: str
    points: list[Point]
    lines: list[tuple[str, list[tuple[float, float]]]] = field(default_factory=list)
    legend: dict[str, str] = field(default_factory=dict)
    levels: list[tuple[float, str]] = field(default_factory=list)
    """Labels for horizontal lines."""


def plottable(value: float | None) -> bool:
    return value is not None and 1e-30 < value < 1e30


def speedup_axis(verdicts: Sequence[Verdict]) -> Axis:
    """In percent of a table cell's width. It always shows 1x."""
    values = [
        value
        for verdict in verdicts
        if verdict.speedup
        for value in (verdict.speedup, *(verdict.speedup_interval or ()))
    ]
    return Axis.around([1.0, *values], 0, 100, margin=1.15)


def roofline_plot(named: Sequence[tuple[str, Verdict]], with_baselines: bool) -> Plot | None:
    """Rates reached against arithmetic per byte, under the device's measured limits."""
    spots: list[tuple[float, float, str, str]] = []
    bandwidth, peaks = 0.0, {}
    for name, verdict in named:
        work, target = verdict.roofline, verdict.target
        if not (work and target and target.bandwidth_gb_s and work.bytes_moved and verdict.time_ms):
            continue
        bandwidth, peaks = target.bandwidth_gb_s, target.flops_tf_s
        operations = max(work.flops, work.bytes_moved / 100)
        times = [(wording.baseline(key), ms, "other") for key, ms in verdict.baselines_ms.items() if with_baselines]
        for label, ms, style in [*times, (name, verdict.time_ms, "ours")]:
            if plottable(ms):
                title = f"{label}: {wording.duration(ms)}"
                spots.append((operations / work.bytes_moved, operations / ms / 1e6, style, title))
    roofs = {name: rate * 1000 for name, rate in peaks.items() if plottable(rate)}
    if not spots or not roofs:
        return None
    x = Axis.around([*(spot[0] for spot in spots), *(roof / bandwidth for roof in roofs.values())], LEFT, RIGHT, 4)
    y = Axis.around([*(spot[1] for spot in spots), *roofs.values(), x.low * bandwidth], BOTTOM, TOP, 1.6)
    corner = max(roofs.values())
    lines = [("roof", [(x(x.low), y(x.low * bandwidth)), (x(corner / bandwidth), y(corner))])]
    lines += [("roof", [(x(roof / bandwidth), y(roof)), (x(x.high), y(roof))]) for roof in roofs.values()]
    limits = ", ".join(f"{name} {roof:,.0f}" for name, roof in sorted(roofs.items(), key=lambda item: -item[1]))
    legend = {"ours": "this result" if with_baselines else "a task"} | (
        {"other": "baselines"} if with_baselines else {}
    )
    legend["roof"] = f"limits: {bandwidth:.0f} GB/s; GFLOP/s: {limits}"
    moves_only = any(spot[0] < 0.0101 for spot in spots)
    x_title = "FLOP per byte" + " (0.01 where there is no matmul or convolution)" * moves_only
    points = [Point(x(intensity), y(rate), style, title) for intensity, rate, style, title in spots]
    return Plot(x, y, x_title, "GFLOP/s", points, lines, legend, _levels({k: y(roof) for k, roof in roofs.items()}))


def _levels(heights: dict[str, float]) -> list[tuple[float, str]]:
    """Lines that are too close for a label each share one."""
    levels: list[tuple[float, str]] = []
    for name, height in sorted(heights.items(), key=lambda item: item[1]):
        if levels and height - levels[-1][0] < LABEL_HEIGHT:
            levels[-1] = (levels[-1][0], f"{levels[-1][1]}, {name}")
        else:
            levels.append((height, name))
    return levels


def search_plot(trials: Sequence[Trial]) -> Plot | None:
    """Each timed trial, with the best so far for each kernel and for the whole module."""
    timed = sorted(
        ((trial.elapsed_s, trial.time_ms or 0.0, trial) for trial in trials if plottable(trial.time_ms)),
        key=lambda item: item[0],
    )
    if not timed:
        return None
    x = Axis(0, max(0.1, *(trial.elapsed_s for trial in trials)) * 1.04, LEFT, RIGHT, logarithmic=False)
    y = Axis.around((ms for _, ms, _ in timed), BOTTOM, TOP, 1.2)
    steps: dict[str | None, list[tuple[float, float]]] = {}
    points = []
    for seconds, ms, trial in timed:
        of_kernel = trial.kind == "schedule"
        title = f"{trial.subject} {trial.detail}: {wording.duration(ms)}"
        points.append(Point(x(seconds), y(ms), "other" if of_kernel else "ours", title))
        line = steps.setdefault(trial.subject if of_kernel else None, [])
        if not trial.failure and (not line or y(ms) > line[-1][1]):
            line += [(x(seconds), line[-1][1])] if line else []
            line.append((x(seconds), y(ms)))
    points += [Point(x(trial.elapsed_s), BOTTOM, "failed", trial.failure[:200]) for trial in trials if trial.failure]
    lines = [("other" if key else "ours", [*line, (RIGHT, line[-1][1])]) for key, line in steps.items() if line]
    names = {"ours": "whole module", "other": "one kernel's schedule", "failed": "rejected"}
    legend = {style: name for style, name in names.items() if any(point.style == style for point in points)}
    return Plot(x, y, "seconds of search", "time, ms", points, lines, legend)


def race_plot(race: Race) -> Plot | None:
    """Each candidate's speed-up over eager PyTorch at each size, with a bar for its interval."""
    timed = [(at, heat, entry) for at, heat in enumerate(race.heats) for entry in heat.ranking]
    if not timed:
        return None
    names = [entry.name for entry in race.heats[0].entries]
    labels = tuple(", ".join(map(str, heat.sizes.values())) or heat.label.split(", ")[0] for heat in race.heats)
    x = Categories(-0.5, len(labels) - 0.5, LEFT, RIGHT, logarithmic=False, labels=labels)
    ends = [end for _, _, entry in timed for end in (entry.speedups[EAGER].low, entry.speedups[EAGER].high)]
    y = Axis.around([1.0, *ends], BOTTOM, TOP, 1.15)
    lines, points = [("other", [(float(LEFT), y(1)), (float(RIGHT), y(1))])], []
    for number, name in enumerate(names):
        style, line = f"s{number}", []
        for at, heat, entry in (each for each in timed if each[2].name == name):
            ratio, across = entry.speedups[EAGER], x(at) + 4 * (number - (len(names) - 1) / 2)
            title = f"{name} {heat.label}: {wording.duration(entry.time_ms)}, {wording.with_interval(ratio)}"
            points.append(Point(across, y(ratio.value), style, title))
            lines.append((style, [(across, y(ratio.low)), (across, y(ratio.high))]))
            line.append((across, y(ratio.value)))
        lines.append((style, line))
    drawn = {entry.name for _, _, entry in timed}
    legend = {f"s{number}": name for number, name in enumerate(names) if name in drawn} | {"other": "eager PyTorch"}
    return Plot(x, y, ", ".join(race.heats[0].sizes) or "inputs", "speed-up over eager", points, lines, legend)
