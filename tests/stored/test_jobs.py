"""A server takes over a file of jobs in format version 1."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

from serving import running_server


def test_finished_jobs_keep_their_results_and_an_unfinished_one_is_judged():
    with closing(sqlite3.connect("state/jobs.sqlite")) as db:
        findings = dict(db.execute("SELECT id, finding FROM jobs"))
    assert findings["unfinished"] is None
    with running_server(Path.cwd()) as server:
        server.await_status("unfinished", "completed", "failed")
        results = {name: server.http.get(f"/results/{name}").json() for name in findings}
        verdicts = {name: server.http.get(f"/verdict/{name}").json() for name in findings}
    assert {name: (each["status"], each["correctness"]) for name, each in results.items()} == {
        "right": ("completed", True),
        "wrong": ("completed", False),
        "cancelled": ("failed", False),
        "unfinished": ("completed", True),
    }
    for name in ("right", "wrong"):
        assert json.loads(findings[name])["verdict"].items() <= verdicts[name].items()
