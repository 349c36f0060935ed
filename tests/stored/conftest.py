import json
import runpy
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from kernelwright import cli

V1 = Path(__file__).with_name("v1")


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """Works in a copy of v1/ and its sources, in which each dump is a database again."""
    shutil.copytree(V1, tmp_path, dirs_exist_ok=True)
    shutil.copytree(V1 / "sources", tmp_path, dirs_exist_ok=True)
    for dump in tmp_path.rglob("*.sql"):
        with closing(sqlite3.connect(dump.with_suffix(".sqlite"))) as db:
            db.executescript(dump.read_text())
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def origin():
    return json.loads((V1 / "origin.json").read_text())


@pytest.fixture
def perceptron():
    return runpy.run_path("perceptron.py", run_name="perceptron")["Model"]().eval()


@pytest.fixture
def kernelwright(capsys):
    """Runs a command that must succeed, and gives its JSON."""

    def run(line):
        code = cli.run([*line.split(), "--json"])
        out, err = capsys.readouterr()
        assert code == 0, out + err
        return json.loads(out)

    return run
