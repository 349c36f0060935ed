"""race_v1 is what `race task.py new.py wrong.py --sweep rows=16` wrote in format 1. Never write it again."""

from pathlib import Path

from kernelwright.core.race import Ratio
from kernelwright.reports import races


def test_a_stored_race_serves_to_find_regressions():
    earlier = races.read_race(Path(__file__).with_name("race_v1"))
    (heat,) = earlier.heats
    new, wrong = heat.entries
    assert (heat.label, heat.winner, wrong.verdict.fault) == ("rows=16", "new", "numerical")
    before = new.speedups["eager"]

    def regresses(factor, high, allowed):
        now = Ratio(value=before.value * factor, low=0.01, high=high)
        return bool(races.regressions(earlier, heat.with_(entries=[new.with_(speedups={"eager": now})]), allowed))

    assert regresses(0.5, before.value / 2, 0.05)
    assert not regresses(0.5, before.low, 0.05), "the intervals overlap"
    assert not regresses(0.8, before.value * 0.8, 0.3), "it is allowed"
