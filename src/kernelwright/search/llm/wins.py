"""Written code that won, kept by the compiler's steps that it stood in for, and found again where those recur."""

import re
from dataclasses import dataclass
from pathlib import Path

from kernelwright.core.attempts import Attempt, Precedent
from kernelwright.core.compilation import Compilation
from kernelwright.core.report import PlanSummary
from kernelwright.search.llm import assembly
from kernelwright.store import CacheStore

LONGEST = 20_000
RECORDS_READ = 1000
MOST_OFFERED = 3
LEAST_SHARE = 0.5
"""Of a win's steps. Those at a region's edge may have fused with other neighbours."""


@dataclass(frozen=True)
class Offer:
    code: str
    """With this task's names for the steps."""
    steps: tuple[str, ...]
    gain: float
    """Over the compiler's result, in the model where it won."""
    is_ready: bool
    """It only replaces steps that are all here, so it can be judged as it is."""


class Wins:
    """For one kind of device, and one model's server: no other is shown the code."""

    def __init__(self, path: Path, task: str, device_type: str, server: str) -> None:
        self._store, self._task, self._device_type, self._server = CacheStore(path), task, device_type, server

    def keep(self, winner: Attempt, start: PlanSummary, gain: float) -> None:
        after = Compilation.model_validate_json(winner.compilation or "{}")
        kept = {each.key for each in after.steps if not each.is_replaced}
        steps = {each.key: each.name for each in start.steps if each.key not in kept}
        is_new = all(each.code != winner.code or each.steps != steps for each in self._known())
        if steps and is_new and len(winner.code) <= LONGEST and not assembly.is_the_compilers(winner.code):
            win = Precedent(
                task=self._task, language="any", category=self._category, ops=(), code=winner.code, score=gain
            )
            self._store.append_precedent(win.with_(server=self._server, steps=steps))

    def offers(self, start: PlanSummary) -> list[Offer]:
        """From other tasks, the largest gain first."""
        here, found = {each.key: each.name for each in start.steps}, dict[str, Offer]()
        for win in sorted((each for each in self._known() if each.task != self._task), key=lambda each: -each.score):
            names = {name: here[key] for key, name in win.steps.items() if key in here}
            if len(names) >= LEAST_SHARE * len(win.steps):
                only_replaces = assembly.is_patch(win.code) and not re.search(r"@rewrites\(|(?m:^CHOICES)", win.code)
                code, is_ready = _renamed(win.code, names), only_replaces and len(names) == len(win.steps)
                found.setdefault(code, Offer(code.strip(), tuple(names.values()), win.score, is_ready))
        return list(found.values())[:MOST_OFFERED]

    @property
    def _category(self) -> str:
        return f"wins on {self._device_type}"

    def _known(self) -> list[Precedent]:
        return [
            each for each in self._store.precedents("any", self._category, RECORDS_READ) if each.server == self._server
        ]


def _renamed(code: str, names: dict[str, str]) -> str:
    """In `replaces(...)`, and among the keys of a dict."""
    quoted = r"""(?<=replaces\(["'])\w+(?=["']\))|(?<=["'])\w+(?=["']: \{)"""
    return re.sub(quoted, lambda found: names.get(found[0], found[0]), code)
