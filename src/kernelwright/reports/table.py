"""A suite's results as CSV."""

import csv
import io

from kernelwright.reports.records import SuiteReport
from kernelwright.reports.wording import losses, printable

FIELDS = (
    *("name", "level", "category", "sample", "candidate", "verdict", "improved", "degenerate", "algebraic"),
    *("time_ms", "speedup", "speedup_low", "speedup_high", "roofline_share", "sol_score", "kernel_share"),
    *("error", "reference_error", "peak_memory_bytes", "elapsed_s", "fault", "reason"),
    *("kernelbench_correct", "kernelbench_time_ms", "kernelbench_reference_ms"),
    *("in_model", "standalone_speedup", "lost_baselines"),
)


def suite_csv(report: SuiteReport) -> str:
    baselines = list(dict.fromkeys(name for outcome in report.tasks for name in outcome.baselines_ms))
    stream = io.StringIO()
    writer = csv.writer(stream)
    writer.writerow([*FIELDS, *(_cell(f"{name}_ms") for name in baselines)])
    for outcome in report.tasks:
        values = dict(outcome)
        values["speedup_low"], values["speedup_high"] = outcome.speedup_interval or (None, None)
        values["lost_baselines"] = losses(outcome)
        values["in_model"] = outcome.in_model if outcome.speedup else None
        values |= {f"kernelbench_{name}": value for name, value in outcome.kernelbench or ()}
        if outcome.roofline:
            values |= {"roofline_share": outcome.roofline.share, "sol_score": outcome.roofline.sol_score}
        writer.writerow([*(_cell(values.get(field)) for field in FIELDS), *map(outcome.baselines_ms.get, baselines)])
    return stream.getvalue()


def _cell(value: object) -> object:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    text = " ".join(printable(value).split())
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")) else text
