"""The HTML reports: one file each, with no script and nothing to fetch."""

import functools
from collections import Counter
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from kernelwright.core.race import Race
from kernelwright.core.report import Report
from kernelwright.reports import charts, wording
from kernelwright.reports.records import SuiteReport


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_as_text,
    )
    environment.globals |= {"say": wording, "charts": charts}
    environment.filters["relative_link"] = lambda path: "./" + quote(path)
    return environment


def _as_text(value: Any) -> Any:
    return wording.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def task_page(report: Report) -> str:
    rejections = Counter((trial.subject, trial.detail, trial.failure) for trial in report.trials if trial.failure)
    return (
        _templates()
        .get_template("task.html")
        .render(
            report=report,
            rejections=rejections,
            roofline=charts.roofline_plot([("this result", report)], with_baselines=True),
            search=charts.search_plot(report.trials),
        )
    )


def suite_page(report: SuiteReport) -> str:
    sound = [outcome for outcome in report.tasks if outcome.accepted and not outcome.degenerate]
    counted = [outcome for outcome in sound if not outcome.lost_baselines]
    sections = {
        "Tasks": [outcome for outcome in counted if not outcome.algebraic],
        "Algebraic wins": [outcome for outcome in counted if outcome.algebraic],
        "Tasks that lost a baseline": [outcome for outcome in sound if outcome.lost_baselines],
        "Degenerate tasks": [outcome for outcome in report.tasks if outcome.accepted and outcome.degenerate],
    }
    return (
        _templates()
        .get_template("suite.html")
        .render(
            report=report,
            sections=sections,
            is_standalone=any(outcome.speedup and not outcome.in_model for outcome in sound),
            warnings=[(outcome, text) for outcome in report.tasks if outcome.accepted for text in outcome.warnings],
            failures=[outcome for outcome in report.tasks if not outcome.accepted],
            # An algebraic win does not do the arithmetic that would place it.
            roofline=charts.roofline_plot([(each.name, each) for each in sections["Tasks"]], with_baselines=False),
        )
    )


def race_page(race: Race) -> str:
    hardware = next((heat.target.hardware for heat in race.heats if heat.target), "")
    return _templates().get_template("race.html").render(race=race, hardware=hardware, plot=charts.race_plot(race))
