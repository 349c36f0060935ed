"""The quick subset names only tests that exist, and some from every folder."""

from pathlib import Path

from quick import QUICK

TESTS = Path(__file__).parents[1]


def test_every_entry_names_a_test():
    for entry in QUICK:
        path, _, name = entry.partition("::")
        assert (TESTS / path).exists(), entry
        assert not name or f"def {name.partition('[')[0]}(" in (TESTS / path).read_text(), entry


def test_every_folder_has_an_entry():
    assert {path.parent.name for path in TESTS.glob("*/test_*.py")} == {entry.partition("/")[0] for entry in QUICK}
