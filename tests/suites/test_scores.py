import pytest

from kernelwright.core.errors import UsageError
from kernelwright.reports import Outcome
from kernelwright.suites.formats.base import Case
from kernelwright.suites.journal import Journal
from kernelwright.suites.scores import pass_at, score
from kernelwright.suites.selection import select


def outcome(name, speedup=None, verdict="accepted", **fields):
    return Outcome(name=name, verdict=verdict, reason="", speedup=speedup, **fields)


def test_failures_count_and_degenerate_tasks_do_not():
    scores = score(
        [
            outcome("even", 1.0),
            outcome("fast", 4.0),
            outcome("algebra", 16.0, algebraic=True),
            outcome("constant", 1000.0, degenerate=True),
            outcome("wrong", verdict="rejected"),
            outcome("broken", verdict="unusable_task"),
        ]
    )
    assert (scores.tasks, scores.accepted, scores.degenerate, scores.median, scores.slowest) == (6, 4, 1, 4, 1)
    assert (scores.geomean, scores.geomean_without_algebraic) == pytest.approx((4, 2))
    assert (scores.fast_p["0"], scores.fast_p["0.8"], scores.fast_p["1"]) == (3 / 5, 3 / 5, 2 / 5)


def test_later_samples_raise_pass_at_k_but_not_fast_p():
    scores = score([outcome("task", 3.0, sample=1), outcome("task", verdict="rejected", sample=0)])
    assert (scores.fast_p["1"], scores.geomean, scores.pass_at_k) == (0, None, {"1": 0.5, "2": 1})
    assert pass_at(2, samples=5, correct=2) == pytest.approx(0.7)


def test_a_search_that_found_no_win_gets_no_credit_for_noise():
    scores = score([outcome("task", 1.4, improved=False)])
    assert (scores.geomean, scores.fast_p["1"]) == (1, 0)
    times = {"eager": 2.0, "compile": 1.9}
    assert score([outcome("task", 0.4, improved=False, unchanged=True, baselines_ms=times)]).slowest == 0.95


def test_an_untimed_run_has_no_score_for_speed():
    assert score([outcome("task")]).fast_p == {"0": 1}


CASES = [
    Case(f"level{level}/{number}_{op}", None, f"level{level}", "", number)
    for level in (1, 2)
    for number, op in ((3, "relu"), (7, "conv_3"), (13, "conv[x]"), (20, "pool"))
]


@pytest.mark.parametrize(
    ("only", "expected"),
    [
        ("7-13", "7 13 7 13"),
        ("*3", "3 13 3 13"),
        ("level2/20, level1/3-7", "3 7 20"),
        ("level1", "3 7 13 20"),
        ("*conv*", "7 13 7 13"),
        ("level1/13_conv[x].py", "13"),
    ],
)
def test_only_takes_ids_ranges_and_globs(only, expected):
    assert " ".join(str(case.number) for case in select(CASES, only)) == expected


def test_a_pattern_that_matches_nothing_is_a_mistake():
    with pytest.raises(UsageError, match="99 matches no task"):
        select(CASES, "3,99")


def test_the_journal_survives_a_torn_line_and_admits_one_run(tmp_path):
    with Journal(tmp_path) as journal:
        journal.append("first", outcome("a"))
        journal.append("torn", outcome("b"))
        with pytest.raises(UsageError, match="Another run"):
            Journal(tmp_path)
    journal.path.write_bytes(journal.path.read_bytes()[:-20])
    with Journal(tmp_path) as journal:
        journal.append("third", outcome("c"))
    with Journal(tmp_path) as journal:
        assert [journal.find(key) for key in ("first", "torn", "third")] == [outcome("a"), None, outcome("c")]
