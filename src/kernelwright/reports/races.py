"""A race's files, and what has regressed since an earlier one."""

import json
from pathlib import Path

from pydantic import ValidationError

from kernelwright.core.errors import UsageError
from kernelwright.core.files import write_atomically
from kernelwright.core.policy import Policy
from kernelwright.core.race import EAGER, RACE_FORMAT, Heat, Race, Ratio, Regression
from kernelwright.reports.files import MAX_REPORT_BYTES
from kernelwright.reports.pages import race_page
from kernelwright.tasks.documents import explain, read_json

RACE_FILE, RACE_PAGE = "race.json", "race.html"
_TERMS = ("dtype", "allow_tf32", "train", "backward", "autocast", "idle_gap_ms")


def write_race(race: Race, out: Path) -> None:
    write_atomically(out / RACE_FILE, race.model_dump_json(indent=2) + "\n")
    write_atomically(out / RACE_PAGE, race_page(race))


def read_race(path: Path) -> Race:
    """From race.json, or its folder."""
    path, remedy = path / RACE_FILE if path.is_dir() else path, "Name a folder that `race --out` wrote."
    if not path.exists():
        raise UsageError(f"There is no race at {path}", remedy)
    content = read_json(path, "race", MAX_REPORT_BYTES)
    if not isinstance(content, dict) or "heats" not in content or not isinstance(content.get("format_version"), int):
        raise UsageError(f"{path} is not a race", remedy)
    if (version := content["format_version"]) > RACE_FORMAT:
        raise UsageError(f"{path} has format {version}; this release reads {RACE_FORMAT}", "Upgrade kernelwright.")
    try:
        return Race.model_validate_json(json.dumps(content))
    except ValidationError as error:
        raise UsageError(f"{path} is damaged: {explain(error)}", "Run that race again.") from None


def require_comparable(earlier: Race, policy: Policy, names: list[str], labels: list[str]) -> None:
    """A gate that compares nothing must not pass."""
    differing = [name for name in _TERMS if getattr(policy, name) != getattr(earlier.policy, name)]
    if differing := differing + ["device"] * ((policy.device == "cpu") != (earlier.policy.device == "cpu")):
        was = getattr(earlier.policy, differing[0])
        raise UsageError(f"The earlier race had {differing[0]}={was}", "Race on the same terms, or make a new one.")
    known = _speedups(earlier)
    if not any((label, name) in known for label in labels for name in names):
        had = "; ".join(f"{name} at {label or 'its own sizes'}" for label, name in list(known)[:4]) or "no times"
        raise UsageError("The earlier race has none of these candidates at these sizes", f"It has {had}.")


def regressions(earlier: Race, heat: Heat, max_slowdown: float) -> list[Regression]:
    """Speed-ups over eager PyTorch are compared, since times do not carry over from one machine or day to another."""
    known = _speedups(earlier)
    return [
        Regression(name=entry.name, label=heat.label, before=before, now=now)
        for entry in heat.ranking
        if (before := known.get((heat.label, entry.name)))
        and (now := entry.speedups[EAGER]).high < before.low
        and before.value / now.value > 1 + max_slowdown
    ]


def compared(race: Race, earlier: Race, max_slowdown: float) -> Race:
    known = _speedups(earlier)
    new = [(label, name) for label, name in _speedups(race) if (label, name) not in known]
    warnings = [f"The earlier race has no time for {name}{f' at {label}' * bool(label)}." for label, name in new]
    if _machine(earlier) != _machine(race):
        warnings.append(f"The earlier race ran on {_machine(earlier)}, so eager PyTorch is another yardstick here.")
    found = [each for heat in race.heats for each in regressions(earlier, heat, max_slowdown)]
    return race.with_(regressions=found, warnings=warnings)


def _speedups(race: Race) -> dict[tuple[str, str], Ratio]:
    entries = ((heat.label, entry) for heat in race.heats for entry in heat.entries)
    return {(label, entry.name): entry.speedups[EAGER] for label, entry in entries if EAGER in entry.speedups}


def _machine(race: Race) -> str:
    return next((f"{each.name} with torch {each.torch_version}" for heat in race.heats if (each := heat.target)), "")
