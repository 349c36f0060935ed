import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from kernelwright.core.errors import UsageError
from kernelwright.core.report import Report, Trial
from kernelwright.store import Store


def trial(key, **fields):
    return Trial(key=key, task="task", kind="schedule", subject="kernel", **fields)


def test_the_latest_row_for_a_key_wins_and_none_is_lost(tmp_path):
    store = Store(tmp_path / "s")
    store.append(trial("a", time_ms=2))
    store.append(trial("a", time_ms=1))
    store.append_result("a", "source", Report(name="task", verdict="accepted", reason="", error=float("inf")))
    again = Store(tmp_path / "s")
    assert (again.find("a").time_ms, again.find("b"), len(again.trials("task"))) == (1, None, 2)
    assert again.find_result("a")[1].error == float("inf")


def test_threads_may_create_and_fill_one_store(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: Store(tmp_path / "s").append(trial(str(index))), range(12)))
    assert len(Store(tmp_path / "s").trials("task")) == 12


def test_a_kill_loses_no_trial_that_was_appended(tmp_path):
    code = (
        "import itertools, sys; from kernelwright.store import Store; from kernelwright.core.report import Trial\n"
        "store = Store(sys.argv[1])\n"
        "for n in itertools.count():\n"
        "    store.append(Trial(key=str(n), task='task', kind='plan', subject='')); print(n, flush=True)"
    )
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "s"], stdout=subprocess.PIPE, text=True) as writer:
        keys = [writer.stdout.readline().strip() for _ in range(5)]
        writer.send_signal(signal.SIGKILL)
        keys += writer.stdout.read().split()
    assert [found.key for found in Store(tmp_path / "s").trials("task")][: len(keys)] == keys


@pytest.mark.parametrize(("change", "message"), [("user_version = 99", "Upgrade"), ("application_id = 1", "not a")])
def test_another_format_is_refused(tmp_path, change, message):
    Store(tmp_path / "s")
    with closing(sqlite3.connect(tmp_path / "s")) as db:
        db.execute(f"PRAGMA {change}")
    with pytest.raises(UsageError, match=message):
        Store(tmp_path / "s")


def test_a_file_that_is_no_database_is_refused(write):
    with pytest.raises(UsageError, match="Move that file"):
        Store(write("s", "some notes of the user's own\n" * 20))


def test_a_damaged_record_is_named(tmp_path):
    store = Store(tmp_path / "trials.sqlite")
    with closing(sqlite3.connect(store.path)) as db, db:
        db.execute("INSERT INTO trials (key, task, record) VALUES ('k', 't', ?)", ("[" * 5000,))
    with pytest.raises(UsageError, match="damaged"):
        store.find("k")
